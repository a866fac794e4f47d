"""Row-wise dot products of two matrices, split over every OpenCL platform of this machine.

Usage: python examples/dot_products.py [number of rows]
"""

import sys
from functools import partial

import numpy as np

import gpupool

SOURCE = """
kernel void dots(global const float *a, global const float *b, global float *result,
                 global int *computed_on, int width) {
    size_t row = get_global_id(0);
    float sum = 0;
    for (size_t i = row * width; i < (row + 1) * width; i++)
        sum += a[i] * b[i];
    result[row] = sum;
    computed_on[row] = DEVICE;
}
"""

# The functions are called for each block, with the arguments that they name.
dots = partial(
    gpupool.Kernel(SOURCE, shape=lambda a: a.shape[:1], grid=lambda a: a.shape[:1]),
    width=lambda a: a.shape[1],
)


def main(rows: int = 400_000) -> None:
    a, b = np.random.default_rng(0).random((2, rows, 64), np.float32)
    # A list opens each device that it names, even one processor under two drivers.
    devices = [device for device in gpupool.devices() if not device.simulator]
    with gpupool.Pool(devices, build_options=lambda device: f"-DDEVICE={device.index}") as pool:
        pool.run_everywhere(dots, a[:1], b[:1])  # so that no device is still compiling
        products, computed_on = pool.map_blocks(dots, a, b)

    for device in devices:
        print(f"{np.mean(computed_on == device.index):4.0%} of the rows on {device}")
    np.testing.assert_allclose(products, np.einsum("ij,ij->i", a, b), rtol=1e-5)
    print(f"all {rows:,} products agree with NumPy")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
