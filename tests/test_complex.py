"""The complex header in both of its layouts, and the quirks that choose between them."""

import dataclasses

import numpy as np
import pytest

import gpupool
from gpupool.devices import quirks

STRUCT, VECTOR = "-DGPUPOOL_COMPLEX_VECTOR=0", "-DGPUPOOL_COMPLEX_VECTOR=1"
both_layouts = pytest.mark.parametrize("layout", [STRUCT, VECTOR], ids=["struct", "vector"])
both_precisions = pytest.mark.parametrize("dtype", ["complex64", "complex128"])

FUNCTIONS = {
    "C_new(C_imag(a), C_real(b))": lambda a, b: a.imag + 1j * b.real,
    "C_new(C_abs(a), C_angle(a))": lambda a, b: abs(a) + 1j * np.angle(a),
    "C_neg(a)": lambda a, b: -a,
    "C_conj(a)": lambda a, b: a.conj(),
    "C_scale(a, 3)": lambda a, b: a * 3,
    "C_add(a, b)": np.add,
    "C_sub(a, b)": np.subtract,
    "C_mul(a, b)": np.multiply,
    "C_div(a, b)": np.divide,
    "C_pow(a, b)": np.power,
    "C_pow(a, C_new(-5, 0))": lambda a, b: a**-5,
    "C_exp(a)": lambda a, b: np.exp(a),
    "C_log(a)": lambda a, b: np.log(a),
    "C_sqrt(a)": lambda a, b: np.sqrt(a),
}


def kernel_for(source, dtype, *options):
    source = "#include <gpupool/complex.h>\n" + source.replace("C_", f"{dtype}_")
    return gpupool.Kernel(source, options=options)


def random_complex(dtype, seed):
    return np.random.default_rng(seed).normal(size=2002).view(complex).astype(dtype)


@both_layouts
@both_precisions
def test_every_function(pool, dtype, layout):
    outputs = ", ".join(f"global C_t *out{k}" for k in range(len(FUNCTIONS)))
    stores = "\n".join(f"out{k}[i] = {call};" for k, call in enumerate(FUNCTIONS))
    source = f"""kernel void apply(global const C_t *as, global const C_t *bs, {outputs}) {{
        size_t i = get_global_id(0);
        C_t a = as[i], b = bs[i];
        {stores}
    }}"""
    a, b = random_complex(dtype, 1), random_complex(dtype, 2)
    results = pool.submit(kernel_for(source, dtype, layout), a, b).result()
    for (call, function), result in zip(FUNCTIONS.items(), results, strict=True):
        rtol = 128 * np.finfo(dtype).eps
        np.testing.assert_allclose(result, function(a, b), rtol=rtol, strict=True, err_msg=call)


@both_layouts
@both_precisions
def test_a_complex_scalar_argument(pool, dtype, layout):
    source = """kernel void shift(global const C_t *z, C_t by, global C_t *out) {
        out[get_global_id(0)] = C_add(z[get_global_id(0)], by);
    }"""
    z = random_complex(dtype, 1)
    result = pool.submit(kernel_for(source, dtype, layout), z, 2 - 3j).result()
    np.testing.assert_array_equal(result, z + (2 - 3j), strict=True)


# Vectors can be multiplied, part by part; structs cannot.
USES_AN_OPERATOR = """kernel void square(global const C_t *z, global C_t *out) {
    out[0] = z[0] * z[0];
}"""


@pytest.mark.parametrize(
    ("options", "is_vector"),
    [
        ([], False),
        ([VECTOR], True),
        ([quirks.FRAGILE_STRUCTS], True),
        ([quirks.FRAGILE_STRUCTS, STRUCT], False),
    ],
)
def test_the_users_choice_of_layout_overrides_the_quirks(pool, options, is_vector):
    future = pool.submit(
        kernel_for(USES_AN_OPERATOR, "complex64", *options), np.complex64([2 + 3j])
    )
    if is_vector:
        assert future.result() == [4 + 9j]
    else:
        with pytest.raises(gpupool.BuildError):
            future.result()


def test_build_options_choose_the_layout_for_a_pool(pool):
    with gpupool.Pool([pool.workers[0].device], build_options=[VECTOR]) as vectors:
        kernel = kernel_for(USES_AN_OPERATOR, "complex64")
        assert vectors.submit(kernel, np.complex64([2 + 3j])).result() == [4 + 9j]


def test_fuse_uses_vectors_whatever_the_pool_prefers(pool):
    z = random_complex("complex64", 1)
    with gpupool.Pool([pool.workers[0].device], build_options=[STRUCT]) as structs:
        result = structs.submit(gpupool.fuse(lambda z: z.conj() + z), z).result()
    np.testing.assert_array_equal(result, z.conj() + z, strict=True)


@pytest.mark.parametrize(
    ("platform", "driver_version", "is_fragile"),
    [
        ("Apple", "1.2 (Dec 9 2016 21:43:55)", True),
        ("Portable Computing Language", "0.13", True),
        ("Portable Computing Language", "3.1+debian", False),
        ("NVIDIA CUDA", "570.86.15", False),
    ],
)
def test_quirks(pool, platform, driver_version, is_fragile):
    device = dataclasses.replace(
        pool.workers[0].device, platform=platform, driver_version=driver_version
    )
    assert quirks.build_options(device) == [quirks.FRAGILE_STRUCTS] * is_fragile
