"""OpenCL C as a task: signatures, outputs, grids, scalars, files and errors."""

import codecs
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import gpupool
from gpupool import BuildError, DeviceError, Kernel, Local

I = "get_global_id(0)"  # noqa: E741
BLEND = f"""
kernel void blend(global const float *a, global const float *b, float t, global float *y) {{
    y[{I}] = (1 - t) * a[{I}] + t * b[{I}];
}}"""
DOUBLE = f"kernel void twice(global const float *x, global float *y) {{ y[{I}] = 2 * x[{I}]; }}"
X = np.arange(12, dtype=np.float32)
POINT = np.dtype([("mass", "f4"), ("id", "i4"), ("flag", "u1")], align=True)
POINT_C = "typedef struct { float mass; int id; uchar flag; } point;"


def run(pool, kernel, *args, **kwargs):
    return pool.submit(kernel, *args, **kwargs).result()


def copy(type_name, prelude="", **terms):
    head = f"kernel void copy(global const {type_name} *x, global {type_name} *y)"
    return Kernel(f"{prelude}\n{head} {{ y[{I}] = x[{I}]; }}", **terms)


def echo(type_name, prelude="", **terms):
    """A kernel that gives back its by-value argument."""
    source = f"{prelude}\nkernel void echo({type_name} v, global {type_name} *y) {{ *y = v; }}"
    return Kernel(source, **{"shape": 1, "grid": 1} | terms)


def assert_equal(result, expected):
    np.testing.assert_array_equal(result, expected, strict=True)


def test_arguments_go_by_position_or_name(pool):
    blend = Kernel(BLEND)
    assert_equal(run(pool, blend, X, 3 * X, 0.5), 2 * X)
    assert_equal(run(pool, blend, t=0.25, b=5 * X, a=X), 2 * X)
    assert_equal(run(pool, partial(partial(blend, X), t=1), 3 * X), 3 * X)
    assert_equal(pool.map(partial(blend, a=X, b=3 * X), [0, 0.5, 1]), [X, 2 * X, 3 * X])


def test_many_small_rows_each_get_their_own_scalar_and_size(pool):
    arrays = [np.full(n % 7, n, np.float32) for n in range(300)]
    results = pool.map(Kernel(BLEND), arrays, [3 * x for x in arrays], [0, 0.5, 1] * 100)
    for n, (x, y) in enumerate(zip(arrays, results, strict=True)):
        assert_equal(y, x * (1 + n % 3))


@pytest.mark.parametrize("length", [100, 16_384, 16_385, 50_001])
@pytest.mark.parametrize("step", [0, 37], ids=["uniform", "ragged"])
@pytest.mark.parametrize("inout", [(), "x"])
def test_rows_that_are_launched_together_stay_apart(pool, length, step, inout):
    kernel = Kernel(
        f"""kernel void k(global {"" if inout else "const"} int *x, constant int *table, int by,
                          global int *odd, global uchar *low) {{
            if ({I} % 2) odd[{I}] += by * x[{I}] + table[{I} % 3];
            low[{I}] = x[{I}];
            {f"x[{I}] += 1;" if inout else ""}
        }}""",
        inout=inout,
    )
    table = np.array([5, 7, 11], np.int32)
    xs = [np.arange(length + step * row, dtype=np.int32) + row for row in range(40)]
    for factors in ([3] * 40, range(40), [3] * 40):
        results = pool.map(kernel, xs, pool.broadcast(table), factors)
        for x, by, (*changed, odd, low) in zip(xs, factors, results, strict=True):
            at = np.arange(len(x))
            assert np.array_equal(odd, np.where(at % 2, by * x + table[at % 3], 0))
            assert np.array_equal(low, x.astype(np.uint8))
            assert np.array_equal(changed, [x + 1] if inout else [])


@pytest.mark.parametrize("length", [64, 64_000])
def test_a_refused_launch_among_many_changes_no_other_rows_input_twice(pool, length):
    kernel = Kernel(
        f"kernel void bump(global int *x, int group) {{ x[{I}] += 1; }}",
        inout="x",
        local=lambda group: group,
    )
    groups = [1 << 30 if row % 10 == 7 else 8 for row in range(40)]
    xs = [np.full(length, row, np.int32) for row in range(40)]
    results = pool.map(kernel, xs, groups, return_exceptions=True)
    for x, group, result in zip(xs, groups, results, strict=True):
        assert np.array_equal(result, x + 1) if group == 8 else isinstance(result, DeviceError)


def test_outputs_and_inout_arrays_return_in_parameter_order(pool):
    source = f"""kernel void k(global int *sign, global float *x, global float *negated) {{
        sign[{I}] = x[{I}] > 0; negated[{I}] = -x[{I}]; x[{I}] += 1; }}"""
    grid = X.reshape(3, 4)
    result = run(pool, Kernel(source, inout="x"), grid)
    assert type(result) is tuple
    for pair in zip(result, [(grid > 0).astype(np.int32), grid + 1, -grid], strict=True):
        assert_equal(*pair)


def test_out_names_the_outputs_of_a_kernel_with_no_const(pool):
    source = f"kernel void k(global float *x, global float *y) {{ y[{I}] = ++x[{I}]; }}"
    assert_equal(pool.map(Kernel(source, out="y"), [X] * 9), [X + 1] * 9)
    assert_equal(pool.starmap(partial(Kernel(source, out="y"), X), [()] * 9), [X + 1] * 9)
    assert_equal(X, np.arange(12, dtype=np.float32))


def test_a_kernel_with_no_output_gives_none(pool):
    assert pool.map(Kernel("kernel void k(global const float *x) {}"), [X] * 9) == [None] * 9
    assert run(pool, Kernel("kernel void k(int n) {}", grid=1), 3) is None


@pytest.mark.parametrize("size", [7, 100_001, 700_001, (4 << 20) + 1])
def test_outputs_start_as_zeros_every_time(pool, size):
    source = f"kernel void k(global const char *x, global char *y) {{ y[{I}] += x[{I}]; }}"
    ones = np.ones(size, np.int8)
    for _ in range(3):
        assert_equal(pool.map(Kernel(source), [ones] * 20), [ones] * 20)


def test_shape_grid_and_local_may_be_functions_of_the_arguments(pool):
    sums = Kernel(
        """kernel void sums(global const float *x, local float *part, global float *total) {
            part[get_local_id(0)] = x[get_global_id(0)];
            barrier(CLK_LOCAL_MEM_FENCE);
            if (get_local_id(0) == 0)
                for (int i = 0; i < get_local_size(0); i++) total[get_group_id(0)] += part[i];
        }""",
        shape=lambda x: len(x),
        grid=lambda x: x.size,
        local=lambda x: x.shape[1],
    )
    arrays = [X.reshape(3, 4), X.reshape(2, 6)] * 5
    for part in (Local(64), lambda x: Local(x[0].nbytes)):
        for x, total in zip(arrays, pool.map(partial(sums, part=part), arrays), strict=True):
            assert_equal(total, x.sum(axis=1))


def test_each_output_may_have_its_own_shape(pool):
    source = f"""kernel void k(global const uchar *x, global int *counts, global uchar *same,
                               global int *total) {{
        atomic_inc(counts + x[{I}]); same[{I}] = x[{I}]; atomic_add(total, x[{I}]); }}"""
    x = np.random.default_rng(0).integers(0, 256, (40, 50), np.uint8)
    kernel = Kernel(source, shape={"counts": 256, "total": ()}, grid=lambda x: x.size)
    counts, same, total = run(pool, kernel, x)
    assert_equal(counts, np.bincount(x.ravel(), minlength=256).astype(np.int32))
    assert_equal(same, x)
    assert_equal(total, np.array(x.sum(), np.int32))


def test_grid_and_local_reach_opencl_unchanged(pool):
    source = """kernel void k(global int *y) {
        for (int i = 0; i < 3; i++) { y[i] = get_global_size(i); y[3 + i] = get_local_size(i); }
    }"""
    kernel = Kernel(source, shape=6, grid=(8, 6, 2), local=[4, 3, 1])
    assert run(pool, kernel).tolist() == [8, 6, 2, 4, 3, 1]


def test_a_scalar_may_be_a_function_of_other_arguments_and_of_outputs(pool):
    source = "kernel void k(global const float *x, int n, int m, global int *y) { *y = 100*n + m; }"
    kernel = Kernel(source, shape=lambda n: n // 4, grid=1)
    sized = partial(kernel, n=lambda x: x.size, m=lambda y, unrelated=1: y.size + unrelated)
    assert [y.tolist() for y in pool.map(sized, [X, X[:4]])] == [[1204, 0, 0], [402]]
    with pytest.raises(TypeError, match="'n' is computed from itself"):
        run(pool, kernel, X, n=lambda y: y.size, m=0)
    with pytest.raises(TypeError, match=r"names 'image'.*\(m, n, x, y\)"):
        run(pool, kernel, X, n=lambda image: image.size, m=0)


def test_constant_and_broadcast_arrays_may_have_any_length(pool):
    source = f"""kernel void k(SPACE float *table, global const int *x, global float *y) {{
        y[{I}] = table[x[{I}]]; }}"""
    x, table = np.int32([[3, 1], [0, 3]]), pool.broadcast(X)
    assert_equal(run(pool, Kernel(source.replace("SPACE", "constant")), X, x), X[x])
    lookup = Kernel(source.replace("SPACE", "global const"))
    assert_equal(run(pool, lookup, table, x), X[x])
    with pytest.raises(ValueError, match=r"'table' has 12 elements and 'x' has 4.*grid="):
        run(pool, lookup, X, x)
    pool.release(table)


@pytest.mark.parametrize(
    ("prelude", "name", "array"),
    [
        ("typedef float real;", "real", X),
        ("typedef unsigned short a; typedef a b;", "b", X.astype("u2")),
        ("typedef long wide;", "wide", X.astype("i8")),
        ("#define T double", "T", X.astype("f8")),
        ("", "unsigned int", X.astype("u4")),
        ("", "unsigned", X.astype("u4")),
        ("", "signed char", X.astype("i1")),
        ("", "bool", X > 3),
        ("typedef struct { int w; } image_info_t;", "image_info_t", np.ones(2, [("w", "i4")])),
        ("", "size_t", X.astype("u8")),
        ("", "float4", X.reshape(3, 4)),
        ("", "float3", X.reshape(3, 4)),
        ("", "uchar2", X.astype("u1").reshape(2, 3, 2)),
        ("typedef int4 quad;", "quad", X.astype("i4").reshape(3, 4)),
        ("", "float2", X.reshape(6, 2)),
        ("", "float2", X.view("c8")),
        ("", "double2", X.astype("f8").view("c16")),
        ("typedef float2 cplx;", "cplx", X.view("c8")),
        ("#include <pyopencl-complex.h>", "cfloat_t", X.view("c8")),
        ("#include <pyopencl-complex.h>\ntypedef cfloat_t z;", "z", X.view("c8")),
        (POINT_C, "point", np.array([(1.5, 2, 3), (4.5, 5, 6)], POINT)),
        ("struct pair { int a, b; };", "struct pair", np.array([(1, 2), (3, 4)], "i4,i4")),
    ],
    ids=lambda value: value if isinstance(value, str) else str(value.dtype),
)
def test_the_compiler_says_what_each_pointer_takes(pool, prelude, name, array):
    defined = np.s_[:, :3] if name == "float3" else ...  # a copy may skip the padding
    assert_equal(run(pool, copy(name, prelude), array)[defined], array[defined])
    with pytest.raises(TypeError, match=r"copy: parameter 'x' is .*\*, but the array is int16"):
        run(pool, copy(name, prelude), X.astype(np.int16))


def test_qualifiers_and_pointer_typedefs(pool):
    source = f"""typedef global const float *input;
    __kernel void k(input a, const __global float *restrict b, float __global const *c,
                    global float d[], volatile global float *const e, const float t) {{
        d[{I}] = a[{I}] + b[{I}]; e[{I}] = c[{I}] * t; }}"""
    assert_equal(run(pool, Kernel(source), X, X, X, 3), (2 * X, 3 * X))


@pytest.mark.parametrize("name", ["half", "storage"])
def test_half_precision_storage(pool, name):
    source = f"""typedef half storage;
    kernel void k(global const {name} *x, global {name} *y) {{
        vstore_half(2 * vload_half({I}, x), {I}, y); }}"""
    assert_equal(run(pool, Kernel(source), X.astype("f2")), 2 * X.astype("f2"))


def test_a_vector_output_gets_a_last_axis(pool):
    spread = f"kernel void k(global const float *x, global float2 *y) {{ y[{I}] = x[{I}]; }}"
    assert_equal(run(pool, Kernel(spread), X), np.stack([X, X], axis=-1))
    assert_equal(run(pool, Kernel(spread, dtypes={"y": "c8"}), X), X * np.complex64(1 + 1j))
    first = f"kernel void k(global const float4 *x, global float *y) {{ y[{I}] = x[{I}].x; }}"
    assert_equal(run(pool, Kernel(first), X.reshape(3, 4)), X[::4])


def test_dtypes_names_what_the_compiler_cannot(pool):
    make = f"{POINT_C} kernel void k(global const float *x, global point *y) {{y[{I}].id=x[{I}];}}"
    assert run(pool, Kernel(make, dtypes={"y": POINT}), X)["id"].tolist() == X.tolist()
    with pytest.raises(TypeError, match=r"'y' is point\*.*dtypes=\{'y'"):
        run(pool, Kernel(make), X)
    with pytest.raises(TypeError, match=r"'y' is point\*.*another size"):
        run(pool, Kernel(make, dtypes={"y": "f8"}), X)
    assert_equal(run(pool, copy("uchar", dtypes={"x": bool, "y": bool}), X > 3), X > 3)
    days = np.arange("2020-01", "2020-02", dtype="M8[D]")
    assert_equal(run(pool, copy("long", dtypes=dict.fromkeys("xy", days.dtype)), days), days)


def test_a_void_pointer_takes_any_array(pool):
    source = f"""kernel void k(global const void *x, global void *y) {{
        ((global int *)y)[{I}] = ((global const int *)x)[{I}]; }}"""
    assert_equal(run(pool, Kernel(source), X), X)
    assert_equal(run(pool, Kernel(source, dtypes={"y": "i4"}), X), X.view("i4"))


@pytest.mark.parametrize(
    ("name", "fit", "unfit"),
    [
        ("uchar", [0, 255, True, np.True_, 7.0, np.int64(9), np.array(3)], [256, -1, 0.5, np.nan]),
        ("int", [-(2**31), np.float32(4), np.array(2.0)], [2**31, 1e10, np.inf, "1", None, 1j]),
        ("ulong", [2**64 - 1, np.uint8(1)], [2**64, np.int8(-1), [1], np.ones(1, "u8")]),
        ("long", [-(2**63), 2**53 + 1], [2**63, np.timedelta64(1, "s"), Local(8), [[1], 2]]),
        ("float", [1, 0.1, np.float64(0.1), -np.inf, 1e-60, 2**70, True], [1e39, 10**400, 1j]),
        ("double", [0.1, np.float32(0.1), 10**30], [10**400, "0.1", np.complex64(1)]),
    ],
)
def test_scalars_are_converted_or_refused(pool, name, fit, unfit):
    kernel = echo(name)
    for value, result in zip(fit, pool.map(kernel, fit), strict=True):
        assert result[0] == result.dtype.type(value)
    for error in pool.map(kernel, unfit, return_exceptions=True):
        assert isinstance(error, TypeError | ValueError)
        assert f"echo: parameter 'v' is {name}, but" in str(error)


def test_vectors_complex_numbers_structs_and_enums_by_value(pool):
    assert run(pool, echo("int4", shape=(1, 4)), (1, 2, 3, 4)).tolist() == [[1, 2, 3, 4]]
    assert run(pool, echo("float3", shape=(1, 4)), X[1:4])[0, :3].tolist() == [1, 2, 3]
    assert run(pool, echo("float2", shape=(1, 2)), 1 + 2j).tolist() == [[1, 2]]
    assert run(pool, echo("cfloat_t", "#include <pyopencl-complex.h>"), 1 + 2j) == 1 + 2j
    assert run(pool, echo("mode", "typedef enum { A, B } mode;"), 1) == 1
    point = np.array((1.5, 2, 3), POINT)
    for value in (point, point[()], (1.5, 2, 3)):
        assert run(pool, echo("point", POINT_C, dtypes=dict.fromkeys("vy", POINT)), value) == point
    for value in ((1, 2, 3, 4, 5), 1, (1, 2, 3, 0.5), (1, 2, 3)):
        with pytest.raises((TypeError, ValueError), match="parameter 'v' is int4"):
            run(pool, echo("int4", shape=(1, 4)), value)


def test_dtypes_does_not_let_an_unfit_scalar_through(pool):
    kernel = echo("int", dtypes={"v": np.uint32})
    assert run(pool, kernel, 2**32 - 1) == -1
    for unfit, value in [(kernel, 0.5), (kernel, (1, 2)), (echo("int", dtypes={"v": "i2"}), 1)]:
        with pytest.raises((TypeError, ValueError), match="parameter 'v' is int"):
            run(pool, unfit, value)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X, X.astype("f8"), 1), {}, r"blend: parameter 'b' is float\*.*b\.astype\(np\.float32\)"),
        ((X, [1.0] * 12, 1), {}, r"'b' is float\*.*list.*NumPy array"),
        ((X, X, X), {}, r"'t' is float, but an array of shape \(12,\)"),
        ((X, X), {}, r"blend takes 3 arguments \(a, b, t\), not 2. Missing: t"),
        ((X, X, 1, X), {}, r"not 4.*inout='y'.*out='y'"),
        ((X, X), {"tt": 1}, r"'tt'.*\(a, b, t\)"),
        ((X, X, 1), {"y": X}, r"inout='y'"),
    ],
)
def test_a_wrong_call_names_the_cause_and_the_fix(pool, args, kwargs, message):
    with pytest.raises(TypeError, match=message):
        run(pool, Kernel(BLEND), *args, **kwargs)
    assert_equal(run(pool, Kernel(BLEND), X, X, 1), X)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"out": "z"}, r"out names 'z'.*\(y\)"),
        ({"out": "x"}, r"out names 'x'.*non-const"),
        ({"inout": "x"}, r"inout names 'x'"),
        ({"out": "y", "inout": "y"}, r"inout names 'y'"),
        ({"dtypes": {"z": "f4"}}, r"dtypes names 'z'"),
        ({"shape": {"z": 1}, "grid": 1}, r"shape names 'z'"),
        ({"shape": -1, "grid": 1}, r"shape must be"),
        ({"grid": lambda x: x.size / 2}, r"grid must be.*6\.0"),
        ({"grid": (1, 1, 1, 1)}, r"grid must be one to three"),
        ({"grid": (3, 4), "local": 3}, r"local.*grid"),
        ({"name": "thrice"}, r"no kernel named 'thrice'.*twice"),
    ],
)
def test_a_wrong_definition_names_the_cause(pool, terms, message):
    with pytest.raises((TypeError, ValueError, DeviceError), match=message):
        run(pool, Kernel(DOUBLE, **terms), X)


def test_mistakes_that_need_no_compiler_are_refused_at_once(tmp_path):
    with pytest.raises(TypeError, match="also needs grid="):
        Kernel(DOUBLE, shape=3)
    with pytest.raises(ValueError, match=r"Path\('blur.cl'\)"):
        Kernel("blur.cl")
    with pytest.raises(FileNotFoundError):
        Kernel(tmp_path / "blur.cl")
    with pytest.raises(TypeError, match="text or a Path"):
        Kernel(DOUBLE.encode())
    with pytest.raises(TypeError, match=r"pool\.submit"):
        Kernel(DOUBLE)(X)
    with pytest.raises(ValueError, match="positive"):
        Local(0)


def test_other_refusals(pool):
    with pytest.raises(TypeError, match=r"shape is \(4, 3\).*pads 3 to 4"):
        run(pool, copy("float3"), X.reshape(4, 3))
    with pytest.raises(TypeError, match="structured dtype of 12 bytes"):
        run(pool, copy("point", POINT_C), np.zeros(2, "f4,i4,u1"))
    with pytest.raises(TypeError, match=r"gpupool\.Local"):
        run(pool, Kernel("kernel void k(local int *scratch) {}", grid=1), 64)
    with pytest.raises(TypeError, match="shape= and grid="):
        run(pool, Kernel("kernel void k(global int *y) {}"))
    with pytest.raises(TypeError, match=r"'picture' is .*image2d_t.*current\(\)"):
        run(pool, Kernel("kernel void k(read_only image2d_t picture) {}"), X)
    with pytest.raises(ValueError, match="no kernel"):
        run(pool, Kernel("float half_of(float x) { return x / 2; }"), X)


def test_tasks_that_share_a_kernel_keep_their_own_bound_values(pool):
    kernel, ones = Kernel(BLEND), np.ones_like(X)
    tasks = [partial(kernel, t=t / 8, b=ones * t) for t in range(8)]
    tasks += [partial(partial(kernel, t=9), t=t / 8) for t in range(8)]
    futures = [pool.submit(task, X, b=ones * (n % 8)) for n, task in enumerate(tasks * 3)]
    for n, future in enumerate(futures):
        t = n % 8
        assert np.array_equal(future.result(), (1 - t / 8) * X + t / 8 * t)


def test_a_calls_own_arguments_follow_and_override_bound_scalars(pool):
    task = partial(lambda *args, **kwargs: (args, kwargs), 1, None, a=2.5, b=3)
    with pool.batch() as batch:
        for submit in (pool.submit, batch.submit):
            assert submit(task, "x", b=4, fn=5).result() == task("x", b=4, fn=5)


def test_one_source_may_hold_several_kernels(pool):
    assert_equal(run(pool, Kernel(BLEND + DOUBLE, "twice"), X), 2 * X)
    with pytest.raises(ValueError, match=r"several kernels.*blend"):
        run(pool, Kernel(BLEND + DOUBLE), X)


def test_map_over_one_long_array_points_to_map_blocks(pool):
    with pytest.raises(TypeError, match="map_blocks"):
        pool.map(Kernel(DOUBLE), np.zeros(3_000_000, np.float32))


def test_an_array_larger_than_the_device_allows_is_refused_at_once(pool, device):
    huge = np.broadcast_to(np.float32(0), device.max_allocation // 4 + 1)
    for task in (Kernel(DOUBLE), gpupool.on_device(lambda x: x), gpupool.fuse(lambda x: -x)):
        with pytest.raises(DeviceError, match="map_blocks"):
            run(pool, task, huge)
        with pytest.raises(DeviceError, match="map_blocks"):
            pool.map(task, [huge])


def test_a_launch_that_the_driver_refuses_fails_only_its_own_row(pool):
    kernel = Kernel(DOUBLE, local=4)
    pid = pool.workers[0].pid
    results = pool.map(kernel, [X, X, X[:5], X, X] * 20, return_exceptions=True)
    assert [i for i, y in enumerate(results) if isinstance(y, DeviceError)] == [*range(2, 100, 5)]
    assert (results[2].code, results[2].index) == (-54, 2)
    assert "local must divide grid" in str(results[2])
    assert_equal([y for y in results if type(y) is np.ndarray], [2 * X] * 80)
    assert pool.workers[0].pid == pid


def test_a_build_error_has_the_log_on_the_users_own_lines(pool, device):
    pid = pool.workers[0].pid
    with pytest.raises(BuildError) as caught:
        pool.map(Kernel("kernel void k(global float *y) {\n\n  y[0] = oops;\n}"), [X] * 5)
    assert "oops" in caught.value.log
    assert ":3:" in caught.value.log
    assert caught.value.log in str(caught.value)
    assert (caught.value.device, pool.workers[0].pid) == (device, pid)
    with pytest.raises(BuildError, match=r"(?i)option"):
        run(pool, Kernel(DOUBLE, options="-no-such-option"), X)


def test_build_options_reach_every_kind_of_build(cpu):
    source = "kernel void k(global int *y) { *y = A + B; }"

    def build_and_run():
        import pyopencl.array

        worker = gpupool.current()
        y = pyopencl.array.zeros(worker.queue, 1, np.int32)
        worker.build(source, ["-DB=3"]).k(worker.queue, (1,), None, y.data)
        return y.get()

    for options in ("-DA=10 -w", ["-D", "A=10"], lambda device: [f"-DA={10 * (device == cpu)}"]):
        with gpupool.Pool([cpu], build_options=options) as pool:
            assert run(pool, Kernel(source, shape=1, grid=1, options="-DB=1")) == 11
            assert run(pool, Kernel(source, shape=1, grid=1, options=["-DB=2"])) == 12
            assert run(pool, build_and_run) == 13


FILE = """// Größe in µm
#include "factor.h"
#define SCALE(x) \\
    (FACTOR * (x))
kernel void scale(global const real *x, global real *y) {
    y[get_global_id(0)] = SCALE(x[get_global_id(0)]);
}
// no newline follows"""
SAVED_AS = {
    "UTF-8": str.encode,
    "BOM": lambda text: codecs.BOM_UTF8 + text.encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "Latin-1": lambda text: text.encode("latin-1"),
}


def save(folder, text=FILE, encode=str.encode, factor=3):
    folder.mkdir(exist_ok=True)
    (folder / "factor.h").write_bytes(encode(f"// µ\n#define FACTOR {factor}\ntypedef float real;"))
    (folder / "scale.cl").write_bytes(encode(text))
    return folder / "scale.cl"


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_editors_save_it(pool, form, tmp_path):
    assert_equal(run(pool, Kernel(save(tmp_path, encode=SAVED_AS[form])), X), 3 * X)
    broken = save(tmp_path, FILE.replace("= SCALE", "= oops + SCALE"), SAVED_AS[form])
    with pytest.raises(BuildError, match=r"scale\.cl:6:"):
        run(pool, Kernel(broken), X)


def test_a_utf_16_file_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match=r"scale\.cl.*UTF-8"):
        Kernel(save(tmp_path, encode=lambda text: text.encode("utf-16")))


@pytest.mark.parametrize("folder", ["my kernels (old)", 'it\'s "µ" \\ $HOME'])
def test_a_file_in_any_folder(pool, folder, tmp_path):
    assert_equal(run(pool, Kernel(save(tmp_path / folder)), X), 3 * X)


def test_a_relative_path_is_read_where_the_caller_was(pool, tmp_path, monkeypatch):
    monkeypatch.chdir(save(tmp_path).parent)
    kernel = Kernel(Path("scale.cl"))
    monkeypatch.chdir("/")
    assert_equal(run(pool, kernel, X), 3 * X)


def test_an_include_folder_with_a_space_may_be_an_option(pool, tmp_path):
    folder = save(tmp_path / "my headers").parent
    for options in (["-I", str(folder)], ["-I", folder], f"-I'{folder}'"):
        assert_equal(run(pool, Kernel(FILE, options=options), X), 3 * X)


def test_a_new_kernel_sees_an_edited_header(pool, tmp_path):
    for factor in (3, 4):
        assert_equal(run(pool, Kernel(save(tmp_path, factor=factor)), X), factor * X)
