"""Fused formulas as a user meets them: arguments, shapes, results, reductions and refusals."""

import collections
import dataclasses
import math
import subprocess
import sys
from functools import partial
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import scipy.special

import gpupool
from gpupool.tasks.fuse.dtypes import C_TYPES

X = np.linspace(-3, 3, 25, dtype=np.float32)
BYTES = np.array([0, 1, 100, 200, 255], np.uint8)
GAIN = 2.0
Pair = collections.namedtuple("Pair", "low high")


def assert_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, dict):
        assert_same(list(got.items()), list(want.items()))
    elif isinstance(want, (tuple, list)):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif np.asarray(want).dtype.kind in "fc":
        rtol = 64 * np.finfo(np.asarray(want).dtype).eps
        np.testing.assert_allclose(got, want, rtol=rtol, strict=True)
    else:
        np.testing.assert_array_equal(got, want, strict=True)


def run(pool, formula, *args, **kwargs):
    return pool.submit(gpupool.fuse(formula), *args, **kwargs).result()


def agrees(pool, formula, *args, **kwargs):
    with np.errstate(all="ignore"):
        want = formula(*args, **kwargs)
    assert_same(run(pool, formula, *args, **kwargs), want)


def source_of(formula, *args):
    return gpupool.fuse(formula).specialize(args, {}).source


@gpupool.fuse
def damped(x, rate=3):
    """A damped wave."""
    return np.exp(-x * x) * np.sin(rate * x)


def test_called_directly_it_is_the_function():
    assert_same(damped(X, rate=2), np.exp(-X * X) * np.sin(2 * X))
    assert (damped.__name__, damped.__doc__) == ("damped", "A damped wave.")
    assert_same(cloudpickle.loads(cloudpickle.dumps(damped))(X), damped(X))


def test_map_over_ragged_arrays_of_mixed_dtypes(pool):
    arrays = [X[:n].astype(dtype) for n in (0, 1, 7, 25) for dtype in (np.float32, np.float64)]
    assert_same(pool.map(damped, arrays), [damped(x) for x in arrays])


def test_many_small_arrays(pool):
    arrays = list(np.random.default_rng(0).random((500, 4, 3), np.float32))
    both = gpupool.fuse(lambda x, k: {"wave": damped(x), "count": x > k})
    rates = [0.25 * (row // 100) for row in range(500)]
    assert_same(pool.map(damped, arrays), [damped(x) for x in arrays])
    assert_same(pool.map(both, arrays, rates), list(map(both, arrays, rates)))


def test_small_arrays_share_launches(device):
    def count_launches():
        import pyopencl as cl

        launches = gpupool.current().state["launches"] = []
        launch = cl.enqueue_nd_range_kernel
        cl.enqueue_nd_range_kernel = lambda *args: launches.append(1) or launch(*args)

    formula = gpupool.fuse(lambda x, y, gain: (x + y, gain * x))
    xs = [np.arange(2 + row % 5, dtype=np.float32) + row for row in range(2000)]
    with gpupool.Pool([device], initializer=count_launches) as pool:
        results = pool.map(partial(formula, gain=2), xs, xs)
        (launches,) = pool.run_everywhere(lambda: len(gpupool.current().state["launches"]))
    assert 0 < launches < len(xs) / 4
    np.testing.assert_array_equal(np.hstack(results), [2 * np.hstack(xs)] * 2)


def test_shared_arrays(pool):
    x, out = pool.asarray(X), pool.empty(X.shape, X.dtype)
    pool.map_blocks(damped, x, out=out, block=7)
    assert_same([out.copy(), *pool.map(damped, [x[::2]])], [damped(X), damped(X[::2])])


def test_blocks_and_reductions_over_blocks(pool):
    x = np.random.default_rng(0).random((1001, 7), np.float32)
    weights = np.arange(7, dtype=np.float32)
    weighted = gpupool.fuse(lambda x, w: x * w)
    assert_same(pool.map_blocks(partial(damped, rate=2), x, block=100), damped(x, 2))
    assert_same(pool.map_blocks(weighted, x, pool.broadcast(weights), block=100), x * weights)
    largest = gpupool.fuse(lambda x: (-x).max())
    assert pool.map_reduce(largest, x, combine=max, block=100) == (-x).max()


def test_a_method_can_be_fused(pool):
    class Model:
        gain = 3

        @gpupool.fuse
        def apply(self, x):
            return self.gain * x

    assert_same(Model().apply(X), 3 * X)
    assert_same(pool.map(Model().apply, [X]), [3 * X])


def test_changed_globals_closures_and_captured_arrays_are_seen(pool, monkeypatch):
    offset, weights = 1, np.ones_like(X)
    formula = gpupool.fuse(lambda x: GAIN * x * weights + offset)
    assert_same(pool.map(formula, [X]), [2 * X + 1])
    monkeypatch.setitem(globals(), "GAIN", 5.0)
    offset, weights[:] = 7, 2
    assert_same(pool.map(formula, [X]), [10 * X + 7])


def test_constants_that_only_compare_equal_are_told_apart(pool):
    x = np.arange(-2, 3, dtype=np.int32)
    for gain in [1, 1.0, True, np.float32(1), 0.0, -0.0, 2, 1] * 2:
        formula = gpupool.fuse(lambda x, by, gain=gain: np.copysign(x * (by + gain), gain * x))
        assert_same([pool.submit(formula, x, 1).result()], [formula(x, 1)])


def test_scalars_and_names_stay_out_of_the_source():
    def scaled(gain):
        return lambda kernel, float: gain * kernel**gain + float

    assert source_of(scaled(1.5), X, 2.5) == source_of(scaled(77.25), X, 123.0)
    assert "77" not in source_of(scaled(77.25), X, 123.0)


def test_a_sweep_over_a_scalar_is_traced_once(pool):
    traces = []

    @gpupool.fuse
    def decay(x, rate):
        traces.append(rate)
        return x * (1 - rate / 2) ** 2

    rates = np.linspace(0, 1, 50).tolist()
    results = pool.map(decay, [X] * 50, rates)
    assert len(traces) == 1
    assert_same(results, [decay(X, rate) for rate in rates])


def repeated(x, n):
    for _ in range(n):
        x = x * 2 + 1
    return x


@pytest.mark.parametrize(
    ("formula", "values"),
    [
        (repeated, [1, 3, 3, 0]),
        (lambda x, a: x if a > 0 else -x, [1.0, -1.0, 2.0]),
        (lambda x, a: x * math.copysign(2, a), [0.0, -0.0]),
        (lambda x, a: x * np.float32(a), [np.float64(1), np.float64(2)]),
        (lambda x, a: x.astype(np.int32) * 2**a, [2, -1]),
        (lambda x, a: x + np.linspace(0, a, 25, dtype=np.float32), [1, 2]),
        (lambda x, a: x + (1 if a else 0), [True, False, None]),
        (lambda x, a: x.astype(a), ["int8", np.float32, np.dtype(bool)]),
        (lambda x, a: x * a, [1, 1.0, 1j, np.int8(2), np.float64(2), np.array(2.0), True]),
    ],
)
def test_each_row_gets_the_answer_for_its_own_scalar(pool, formula, values):
    results = pool.map(gpupool.fuse(formula), [X] * len(values), values)
    assert_same(results, [formula(X, value) for value in values])


def test_each_row_gets_the_answer_for_its_own_shape(pool):
    formula = gpupool.fuse(lambda x: x / x.size + len(x) * np.arange(x.shape[-1], dtype=x.dtype))
    arrays = [X[:4], X[:4], X[:6], X.reshape(5, 5)]
    assert_same(pool.map(formula, arrays), [formula(x) for x in arrays])


def in_place(x):
    y = x * 2
    alias, copy = y, y.copy()
    y += np.float64(1)
    np.multiply(y, y, out=y)
    z = y * 1j
    imag = z.imag
    z *= 2
    return alias, copy, imag


def fourier_series(x):
    return sum(np.float32(1 / k) * (x + 10.0 * k) for k in range(1, 300))


@pytest.mark.parametrize(
    ("formula", "x"),
    [
        (lambda x: (x + 1, 2 - x, x * x, 7 / x, x // 0.7, 5 % x, -x, +x, abs(x), 2**x), X),
        (lambda x: (x & 3, 5 | x, x ^ x, ~x, x << 1, 255 >> x, x**2, x / 2, x + x), BYTES),
        (lambda x: (x < 300, x == -1, x >= 2**63, x.astype("u8") > x.astype("i1")), BYTES),
        (lambda x: ((x > 1) ** 2, (x > 1) + (x < 200), (x > 1) * 1.5), BYTES),
        (lambda x: (x**2, x**0.5, x**-1, x**0, x**3), np.float32([-np.inf, -2, 0, 3, np.nan])),
        (lambda x: (np.where(x > 0, x, 0), np.where(x, 1, 2.5), np.where(True, x, 1j)), X),
        (lambda x: (x.clip(-1, 1), np.clip(x, None, 0), x.clip(min=x / 2), x.clip(2, 1)), X),
        (lambda x: (x.clip(0, 1), x.clip(np.nan, 1)), np.float32([np.nan, 2, -np.inf])),
        (lambda x: (x.clip(-5, 300), x.clip(3, 150), x.clip(0.5, 7)), BYTES),
        (lambda x: (x.real, x.imag, x.conj(), np.angle(x), np.angle(x, deg=True)), X),
        (lambda z: (z.real, np.imag(z), z.conj(), np.angle(z), z**2, z.round(1)), X + 1j * X * X),
        (lambda x: (x.round(), np.round(x, 1), np.around(x * 10, -1)), X),
        (lambda x: (x.round(), x.round(-1)), BYTES // 2),
        (lambda x: (np.zeros_like(x), np.ones_like(x, bool), np.full_like(x, 2.5)), X),
        (lambda x: (np.ndim(x), np.shape(x), np.iscomplexobj(x), x + 1), X),
        (lambda x: np.add(x, x, dtype=np.result_type(x, np.int16)), BYTES),
        (lambda x: {"same": [x, x], "pair": Pair(x - 1, x + 1), "constant": 3}, X),
        (lambda x: x * [1, 2, 3, 4, 5], BYTES),
        (lambda x: (x + np.arange(5), x + np.arange(5).reshape(5, 1)), BYTES),
        (in_place, X),
        (fourier_series, X),
    ],
)
def test_numpy_idioms(pool, formula, x):
    agrees(pool, formula, x)


def test_keyword_arguments(pool):
    agrees(pool, lambda x, *, y, scale: (x + y) * scale, X, y=X, scale=2)


@pytest.mark.parametrize(
    "shapes",
    [
        [(4, 5), (5,)],
        [(4, 1), (1, 5)],
        [(2, 1, 4, 1), (3, 1, 5)],
        [(2, 3, 4, 5), (2, 1, 1, 5)],
        [(), (3,)],
        [(), ()],
        [(1, 1), (1,)],
        [(3, 1), (0,)],
    ],
    ids=str,
)
def test_each_result_broadcasts_only_what_it_uses(pool, shapes):
    x, y = (np.arange(math.prod(shape), dtype=np.int32).reshape(shape) for shape in shapes)
    agrees(pool, lambda x, y: (1000 * x + y, x + 1, -y, x.sum(), (x * y).sum()), x, y)


def test_rows_that_broadcast_differently(pool):
    shapes = [((3, 3), (3, 3)), ((3, 3), (3, 1)), ((3, 3), (1, 3)), ((2, 5), (1, 5))] * 3
    rng = np.random.default_rng(0)
    rows = [(rng.random(a, np.float32), rng.random(b, np.float32)) for a, b in shapes]
    assert_same(pool.starmap(gpupool.fuse(np.subtract), rows), [a - b for a, b in rows])


def test_layout_does_not_matter(pool):
    x = np.arange(24, dtype=np.float32).reshape(4, 6)
    for y in np.asfortranarray(x), x[::-1, ::-1], x.astype(">f4"), np.broadcast_to(x[0], x.shape):
        agrees(pool, lambda x, y: x - 2 * y, x, y)


@pytest.mark.parametrize("dtype", C_TYPES, ids=str)
def test_reductions(pool, dtype):
    formula = gpupool.fuse(lambda x: (x.sum(), np.min(x), x.max(), x.mean(), x.any(), np.all(x)))
    values = np.random.default_rng(0).integers(1, 120, (2, 10_000))
    x = (values[0] + 1j * values[1] if dtype.kind == "c" else values[0]).astype(dtype)
    arrays = [x[:size] for size in (2, 63, 4096, 4097, 10_000)]
    arrays += [np.zeros_like(x), x if dtype.kind in "bu" else -x]
    assert_same(pool.map(formula, arrays), [formula(x) for x in arrays])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("special", [[np.nan], [np.inf], [np.inf, -np.inf], [3e38, 3e38]], ids=str)
def test_reductions_of_special_values(pool, special):
    x = np.r_[np.ones(5000), special, np.ones(100)].astype(np.float32)
    agrees(pool, lambda x: (x.sum(), x.min(), x.max()), x)


def test_reductions_of_nothing(pool):
    agrees(pool, lambda x: (x.sum(), x.any(), x.all()), X[:0])
    with pytest.raises(ValueError, match="zero-size"):
        run(pool, np.max, X[:0])


def test_a_long_float32_sum_is_as_accurate_as_numpys(pool):
    for x in np.full(3_000_000, 0.1, np.float32), np.random.default_rng(0).random(2**21, "f"):
        exact = x.sum(dtype=np.float64)
        assert abs(run(pool, np.sum, x) - exact) <= 2 * np.finfo(np.float32).eps * exact


def test_arithmetic_on_reductions(pool):
    agrees(pool, lambda x, n: (np.sqrt((x * x).sum() / n), x.max() - x.min(), x + 1), X, 4)
    agrees(pool, lambda x: (x.sum(axis=0, dtype=np.uint8), x.sum().item()), BYTES)


def test_only_double_precision_needs_it():
    def needs_fp64(formula, *args):
        kernel = gpupool.fuse(formula).specialize(args, {})
        assert ("double" in kernel.source) == kernel.needs_fp64
        return kernel.needs_fp64

    assert not needs_fp64(lambda x, a: np.sin(x * (a / 3)) // 0.1 + x * 1j, X, 0.1)
    assert needs_fp64(lambda x: (x * np.float64(2)).astype(np.float32), X)
    assert needs_fp64(lambda x: x / 2, BYTES)


def test_float64_is_refused_by_a_device_without_it(cpu):
    with gpupool.Pool([dataclasses.replace(cpu, fp64=False)]) as pool:
        assert_same(pool.map(damped, [X]), [damped(X)])
        with pytest.raises(gpupool.NoDeviceError, match="float64"):
            pool.map(damped, [X.astype(np.float64)])


def test_numpys_errors_are_raised(pool):
    whole = np.array([2, -1])
    with pytest.raises(OverflowError, match="300"):
        pool.map(gpupool.fuse(lambda x, a: x + a), [BYTES] * 2, [1, 300])
    for exponent in whole, -1:
        with pytest.raises(ValueError, match="negative integer powers"):
            run(pool, lambda x, n: x**n, whole, exponent)
    with pytest.raises(ValueError, match=r"broadcast.*\(25,\), \(5,\)"):
        run(pool, lambda x, y: x + y, X, BYTES)
    with pytest.raises(TypeError, match="float64 into a uint8"):
        run(pool, lambda x: x.__iadd__(0.5), BYTES)


@pytest.mark.parametrize(
    ("formula", "x", "message"),
    [
        (lambda x: x if x > 0 else -x, X, r"branch on data.*np\.where"),
        (lambda x: x if x.sum() > 0 else -x, X, r"branch on data.*np\.where"),
        (lambda x: max(x, 0), X, r"branch on data.*np\.where"),
        (lambda x: x.__setitem__(x > 0, 0), X, r"assignment.*np\.where"),
        (lambda x: x[1:], X, "indexing.*on_device"),
        (lambda x: np.cumsum(x), X, "cumsum.*on_device"),
        (lambda x: np.concatenate([x, x]), X, "concatenate.*on_device"),
        (lambda x: x @ x, X, "matmul.*on_device"),
        (lambda x: x.T, X, r"\.T\b.*on_device"),
        (lambda x: scipy.special.j0(x), X, "j0.*on_device"),
        (lambda x: scipy.special.erf(x * 1j), X, "erf of complex64"),
        (lambda x: np.add.accumulate(x), X, r"add\.accumulate"),
        (lambda x: np.add(x, 1, where=x > 0), X, "add with where="),
        (lambda x: math.sin(x), X, "math.sin"),
        (lambda x: np.asarray(x), X, "np.asarray"),
        (lambda x: x - x.mean(), X, "result of a reduction"),
        (lambda x: x.sum(axis=0), X.reshape(5, 5), "along an axis"),
        (lambda x: x.sum(keepdims=True), X, "sum.*keepdims"),
        (lambda x: np.sqrt(x), BYTES, "float16.*sqrt of uint8.*astype"),
        (lambda x: x + 1, X.astype("M8[s]"), "datetime64"),
        (lambda x: x + 1, np.ma.masked_less(X, 0), "MaskedArray"),
        (lambda x: x * 2, [1, 2], "a list"),
        (lambda x: x * 2, X[0], "map_blocks"),
        (lambda x: np.add(x, 1, out=np.empty_like(X)), X, "in place"),
    ],
)
def test_refusals_name_the_cause_and_the_way_out(pool, formula, x, message):
    with pytest.raises(TypeError, match=message):
        pool.map(gpupool.fuse(formula), [x])


def test_tracing_needs_neither_scipy_nor_pyopencl(script):
    script("""
        import sys, gpupool, numpy as np
        gpupool.fuse(np.sin).specialize((np.ones(3),), {})
        assert not {"scipy", "pyopencl"} & set(sys.modules)
    """)


def test_the_option_pricing_example():
    example = Path(__file__).parent.parent / "examples/option_pricing.py"
    output = subprocess.check_output([sys.executable, example, "10001"], text=True)
    assert "NumPy" in output and "largest difference" in output
