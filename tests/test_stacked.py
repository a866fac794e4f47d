"""On a GPU, many rows of a Kernel share one launch, and nothing but the time shows it."""

import os
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from conftest import all_devices

import gpupool
from gpupool import Kernel
from gpupool.tasks import grid

ROWS = 300
RANDOM = np.random.default_rng(0)


def count_launches(eager=True):
    import pyopencl as cl

    from gpupool_worker import stacked

    if eager:  # so that the first rows already share one
        stacked._LAUNCH_SECONDS = 1e9
    launch, state = cl.enqueue_nd_range_kernel, gpupool.current().state

    def counted(*args):
        state["launches"] = state.get("launches", 0) + 1
        return launch(*args)

    cl.enqueue_nd_range_kernel = counted


def launches(pool):
    return pool.submit(lambda: gpupool.current().state.pop("launches", 0)).result()


@pytest.fixture(scope="module")
def pool(device):
    if device.kind != "gpu":
        pytest.skip("a CPU device launches each row")
    with gpupool.Pool([device], initializer=count_launches) as pool:
        yield pool


def same_as_alone(pool, task, *columns, shared=True):
    """The rows' results, checked against those of one launch each."""
    alone = pool.map(task, *columns, chunksize=1)
    for _ in range(3):  # a chunk's size follows the time that earlier ones took
        launches(pool)
        together = pool.map(task, *columns)
        for mine, theirs in zip(together, alone, strict=True):
            pairs = zip(mine, theirs, strict=True) if type(mine) is tuple else [(mine, theirs)]
            for x, y in pairs:
                assert (x.shape, x.dtype, x.tobytes()) == (y.shape, y.dtype, y.tobytes())
    assert (launches(pool) < len(alone) / 2) == shared
    return together


def arrays(shapes, dtype=np.float32):
    shapes = shapes if type(shapes) is list else [shapes] * ROWS
    return [(9 * RANDOM.random(shape)).astype(dtype) for shape in shapes]


def elementwise(parameters, body, before="", **settings):
    source = f"{before}\nkernel void scale({parameters}) {{ int i = get_global_id(0); {body}; }}"
    return Kernel(source, "scale", **settings)


X_TO_Y = "global const float *x, global float *y"
RAGGED = RANDOM.integers(0, 3000, ROWS).tolist()


@pytest.mark.parametrize("shapes", [1, 1021, 1024, (3, 7), 20_011, RAGGED])
def test_each_element_is_computed_once(pool, shapes):
    xs = arrays(shapes)
    ys = same_as_alone(pool, elementwise(X_TO_Y, "y[i] += 2 * x[i] + 1"), xs)
    assert all(np.array_equal(y, 2 * x + 1) for x, y in zip(xs, ys, strict=True))


def test_rounding_is_the_same(pool, device):
    if device not in all_devices():
        pytest.skip("it only poses as a GPU")
    body = """float v = x[i], square = v * v, sum = square + v;
        for (int k = 0; k < v; k++) sum = sum * 0.3f + v * k;
        y[i] = sum * v - square * 3 + exp(-v) * sin(3 * v) + rsqrt(v + 1) + native_recip(v + 2)"""
    same_as_alone(pool, elementwise(X_TO_Y, body), arrays(RAGGED))


def test_scalars_of_any_type_differ_from_row_to_row(pool):
    pair = np.dtype([("a", "i1"), ("b", "f4")], align=True)
    kernel = elementwise(
        "global const real *x, char scale, real r, float3 v, struct pair p, int n, global real *y",
        "y[i] = x[i] * scale + r + v.z + p.a + p.b + n",
        "typedef float real; struct pair { char a; float b; };",
    )
    xs, numbers = arrays(50, np.int8), np.arange(ROWS) % 100
    xs = [x.astype(np.float32) for x in xs]
    pairs = [np.array((n, 2 * n), pair)[()] for n in numbers]
    vectors = [(0, 0, n) for n in numbers.tolist()]
    ys = same_as_alone(
        pool, partial(kernel, n=lambda x: x.size), xs, numbers, numbers, vectors, pairs
    )
    assert all(
        np.array_equal(y, x * n + 5 * n + 50) for x, y, n in zip(xs, ys, numbers, strict=True)
    )


@pytest.mark.parametrize("space", ["constant", "global const"])
def test_a_table_is_shared_and_changed_arrays_come_back(pool, space):
    kernel = elementwise(
        f"global float4 *x, {space} float *table, global int *count",
        "x[i] += table[i % 3]; count[i] = i",
        inout="x",
    )
    xs, table = arrays([(n, 4) for n in RAGGED]), np.float32([1, 2, 3])
    results = same_as_alone(pool, kernel, xs, pool.broadcast(table))
    for x, (changed, count) in zip(xs, results, strict=True):
        np.testing.assert_array_equal(count, np.arange(len(x)))
        np.testing.assert_array_equal(changed, x + table[count % 3, None])


@pytest.mark.parametrize("given", ["bound", "shared", "twice"])
def test_each_row_changes_a_copy_of_its_own(pool, given):
    kernel = elementwise("global float *y, global const float *x", "y[i] += x[99 - i]", inout="y")
    xs, one = arrays(100), np.ones(100, np.float32)
    if given == "bound":
        ys = same_as_alone(pool, partial(kernel, one), xs)
    elif given == "shared":
        ys = same_as_alone(pool, kernel, [pool.asarray(one)] * ROWS, xs)
    else:
        ys = same_as_alone(pool, kernel, xs, xs)
    for x, y in zip(xs, ys, strict=True):
        np.testing.assert_array_equal(y, (x if given == "twice" else one) + x[::-1])


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("height", ["h", "get_global_size(1)"])
def test_a_grid_of_two_axes(pool, ragged, height):
    kernel = elementwise(
        f"{X_TO_Y}, int h, int w",
        f"int j = get_global_id(1); y[i * {height} + j] = x[j * w + i]",
        shape=lambda x: x.shape[::-1],
        grid=lambda x: x.shape[::-1],
    )
    xs = arrays([(5 + ragged * row % 7, 11 + ragged * row % 5) for row in range(ROWS)])
    task = partial(kernel, h=lambda x: x.shape[0], w=lambda x: x.shape[1])
    ys = same_as_alone(pool, task, xs, shared=height == "h" or not ragged)
    assert all(np.array_equal(y, x.T) for x, y in zip(xs, ys, strict=True))


def test_a_formula_with_a_broadcast_and_numbers_of_its_own(pool):
    formula = gpupool.fuse(lambda x, dark, gain: (x - dark) * gain)
    xs, (dark,) = arrays((6, 9)), arrays([9])
    ys = same_as_alone(pool, formula, xs, pool.broadcast(dark), range(ROWS))
    assert all(np.array_equal(y, (xs[n] - dark) * n) for n, y in enumerate(ys))


def test_a_bad_row_among_them_fails_alone(pool):
    kernel, xs = elementwise(X_TO_Y, "y[i] = -x[i]"), arrays(10)
    same_as_alone(pool, kernel, xs)
    xs[150] = xs[150].astype(int)
    ys = pool.map(kernel, xs, return_exceptions=True)
    assert isinstance(ys.pop(150), TypeError)
    np.testing.assert_array_equal(ys, np.negative(xs[:150] + xs[151:]))


def test_a_wrapper_that_does_not_build_costs_nothing(pool):
    kernel = elementwise(X_TO_Y, "y[i] = -x[i]", "constant int gpupool_rows = 0;")
    same_as_alone(pool, kernel, arrays(10), shared=False)


@pytest.mark.parametrize("macro", ["ulong uint", "float int", "scale other"])
def test_a_macro_cannot_change_the_wrapper(pool, macro):
    source = """kernel void other(global const float *x, float a, global float *y) { *y = 0; }
    kernel void scale(global const float *x, float a, global float *y) { *y = a * *x; }"""
    kernel = Kernel(f"{source}\n#define {macro}", "scale")
    same_as_alone(pool, kernel, arrays(1), range(ROWS), shared=False)


def test_only_a_long_job_pays_for_a_second_build(cpu):
    kernel, xs = elementwise(X_TO_Y, "y[i] = x[i]"), arrays([4] * 900)
    with gpupool.Pool(
        [replace(cpu, kind="gpu")], initializer=partial(count_launches, False)
    ) as pool:
        counts = (pool.map(kernel, xs) and launches(pool) for _ in range(1000))
        assert next(counts) == len(xs)
        assert any(count < len(xs) / 2 for count in counts)


def test_a_wrapper_that_crashes_the_compiler_does_so_once(cpu):
    def crash_on_wrappers():
        worker = gpupool.current()
        build = worker.compile
        worker.compile = lambda text, *more: os._exit(1) if "_rows" in text else build(text, *more)
        count_launches()

    xs = arrays([4] * 5000)
    with gpupool.Pool([replace(cpu, kind="gpu")], initializer=crash_on_wrappers, retries=0) as pool:
        np.testing.assert_array_equal(pool.map(elementwise(X_TO_Y, "y[i] = x[i]"), xs), xs)
        assert pool.workers[0].restarts == 1


@pytest.mark.parametrize(
    ("body", "options", "shares"),
    [
        ("get_global_id( 1 ) + get_global_size(0) /* get_global_id(2) */", (), True),
        ("get_global_id(2)", (), False),
        ("get_global_id(1 + 1)", (), False),
        ("get_global_id(axis)", (), False),
        ("get_global_size(2)", (), False),
        ("get_work_dim()", (), False),
        ("get_local_id(0)", (), False),
        ("get_global_linear_id()", (), False),
        ('printf("row")', (), False),
        ("ID(2)", ("-DID=get_global_id",), False),
        ("1", ("-D", "ulong=uint"), False),
        ("counter++", ("-cl-std=CL2.0",), False),
    ],
)
def test_a_kernel_that_could_tell_keeps_its_own_launches(body, options, shares):
    code = grid.reachable_code(f"kernel void k(global int *y) {{ *y = {body}; }}", "k", options)
    assert grid.can_share_a_launch(code, "ulong") == shares
