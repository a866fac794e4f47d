"""The work that every contender does, in OpenCL C and in NumPy."""

import numpy as np

_FACTOR, _INCREMENT = 1664525, 1013904223

SOURCE = f"""
kernel void affine(global const float *x, global float *y) {{
    size_t i = get_global_id(0);
    y[i] = 2 * x[i] + 1;
}}

kernel void spin(global const uint *x, global uint *y, uint rounds) {{
    size_t i = get_global_id(0);
    uint state = x[i];
    for (uint r = 0; r < rounds; r++) state = state * {_FACTOR}u + {_INCREMENT}u;
    y[i] = state;
}}

kernel void partial_sums(global const float *x, global float *y, ulong n) {{
    float sum = 0;
    for (size_t i = get_global_id(0); i < n; i += get_global_size(0)) sum += x[i];
    y[get_global_id(0)] = sum;
}}
"""


def affine(x):
    """Doubling is exact, so every device gives these bits, with or without a multiply-add."""
    return 2 * x + 1


def spun(x, rounds):
    """What `spin` gives, in closed form."""
    power = pow(_FACTOR, rounds, (_FACTOR - 1) << 32)
    series = (power - 1) // (_FACTOR - 1)
    return x * np.uint32(power % 2**32) + np.uint32(series * _INCREMENT % 2**32)


def total(x):
    return x.sum()


def damped(x, xp=np):
    return xp.exp(-x * x) * xp.sin(3 * x) + 0.5 * x


DAMPED = "exp(-x * x) * sin(3 * x) + half * x"  # for numexpr, to which 0.5 would be a float64
