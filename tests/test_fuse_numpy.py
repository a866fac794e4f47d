"""Every entry in the operation table, alone and in random formulas, against NumPy."""

import numpy as np
import pytest
import scipy.special
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import gpupool
from gpupool.tasks.fuse.dtypes import C_TYPES
from gpupool.tasks.fuse.operations import SCIPY_UFUNCS, UFUNCS

pytestmark = pytest.mark.filterwarnings(
    "ignore::RuntimeWarning"  # NumPy's, about the special values
)

OPERATIONS = {getattr(np, name): operation for name, operation in UFUNCS.items()}
OPERATIONS |= {getattr(scipy.special, name): each for name, each in SCIPY_UFUNCS.items()}
NUMPY_ULPS = 4  # the table measures from the exact result, which NumPy misses too
EITHER_ZERO = {np.maximum, np.minimum, np.fmax, np.fmin}  # of 0.0 and -0.0; it varies in NumPy


def run(pool, formula, *args):
    return pool.submit(gpupool.fuse(formula), *args).result()


def special_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = [0, 1, 2, 3, 7, 8, 31, 32, 63, 64, -1, -2, -7, low, low + 1, high - 1, high]
        return np.array([value for value in values if value >= low], dtype)
    info = np.finfo(dtype)
    values = [0, 0.5, 1, 2, 1e-10, np.inf, np.nan]
    if dtype.kind == "f":
        values += [0.1, 1.5, 2.5, 3, 100, 1e10, info.max, info.tiny, info.smallest_subnormal]
    values = np.array(values + [-value for value in values], info.dtype)
    if dtype.kind == "f":
        return values
    return np.stack(np.meshgrid(values, values), axis=-1).view(dtype).ravel()


def random_values(dtype, count, rng):
    if dtype.kind == "b":
        return rng.random(count) < 0.5
    if dtype.kind in "iu":
        bits = rng.integers(2**64, size=count, dtype=np.uint64).astype(dtype)
        return bits >> rng.integers(8 * dtype.itemsize, size=count).astype(dtype)
    real, imag = rng.normal(size=(2, count)) * 10 ** rng.uniform(-2, 0.5, (2, count))
    return (real if dtype.kind == "f" else real + 1j * imag).astype(dtype)


def operands_for(dtypes, count=2000):
    """Every combination of special values, and then random ones."""
    rng = np.random.default_rng(0)
    grids = np.meshgrid(*map(special_values, dtypes))
    return [np.r_[grid.ravel(), random_values(grid.dtype, count, rng)] for grid in grids]


def ulps_apart(got, want, floor=0):
    """For complex numbers, in ulps of the larger part."""
    info = np.finfo(want.dtype)
    size = np.maximum(*[np.where(np.isfinite(p), abs(p), 0) for p in (want.real, want.imag)])
    ulp = np.maximum(np.maximum(size, floor) * info.eps, info.smallest_subnormal)
    if want.dtype.kind == "c":  # beside a NaN part, C leaves the sign of the other part open
        got, want = (
            np.where(np.isnan(z), abs(z.view(info.dtype)).view(z.dtype), z) for z in (got, want)
        )
    distances = [
        np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, abs(a - b) / ulp)
        for a, b in [(got.real, want.real), (got.imag, want.imag)]
    ]
    return np.nan_to_num(np.maximum(*distances), nan=np.inf, posinf=np.inf)


def is_extreme(z, dtype):
    """Whether a product of two such numbers can overflow or underflow."""
    limit = np.sqrt(np.finfo(dtype).max) / 4
    parts = abs(np.array([np.real(z), np.imag(z)], float))
    return (np.isfinite(parts) & (parts != 0) & ((parts > limit) | (parts < 1 / limit))).any(axis=0)


def allowed_ulps(ufunc, operands, want):
    """The table's tolerance by element; infinite where the docs promise nothing."""
    operation, x = OPERATIONS[ufunc], operands[0]
    is_complex = any(map(np.iscomplexobj, operands))
    ulps = operation.complex_ulps if is_complex else operation.ulps
    allowed = np.full(want.shape, ulps + NUMPY_ULPS if ulps else 0, float)
    if is_complex and ulps:
        for operand in operands:
            allowed[np.broadcast_to(is_extreme(operand, want.dtype), want.shape)] = np.inf
    if ufunc is np.reciprocal and want.dtype.kind in "iuc":
        return np.where(x == 0, np.inf, allowed if is_complex else 0)
    if ufunc in (np.power, np.float_power) and is_complex:
        phase = abs(operands[1] * np.log(np.asarray(x, complex)))
        is_finite = np.isfinite(x) & np.isfinite(operands[1])
        return np.where(is_finite, allowed * np.fmax(1, np.where(x == 0, 1, phase)), np.inf)
    if ufunc is np.exp2 and is_complex:
        return allowed * np.fmax(1, np.where(np.isfinite(x), abs(x), 1))
    if ufunc.__name__ in SCIPY_UFUNCS:
        # SciPy's own tails are off by x * x ulps, and it is careless with subnormal numbers.
        tiny = np.finfo(want.dtype).tiny
        if ufunc in (scipy.special.erfc, scipy.special.ndtr) and want.dtype == np.float64:
            allowed += np.fmin(np.square(x, dtype=float), 1500)
        return np.where((abs(want) < tiny) | ((x != 0) & (abs(x * 1.0) < tiny)), np.inf, allowed)
    return allowed


def check(ufunc, operands, got):
    wanted = ufunc(*operands)
    for result, want in zip(got, wanted, strict=True) if ufunc.nout > 1 else [(got, wanted)]:
        assert (result.dtype, result.shape) == (want.dtype, want.shape), ufunc
        if want.dtype.kind in "fc":
            error = ulps_apart(result, want, floor=want.dtype.kind in OPERATIONS[ufunc].cancels)
        else:
            error = np.where(result == want, 0, np.inf)
        wrong = error > allowed_ulps(ufunc, operands, want)
        if want.dtype.kind == "f" and ufunc not in EITHER_ZERO:
            wrong |= (result == 0) & (want == 0) & (np.signbit(result) != np.signbit(want))
        examples = [np.broadcast_to(each, want.shape)[wrong][:5] for each in operands]
        assert not wrong.any(), f"{ufunc}{examples}: {result[wrong][:5]}, not {want[wrong][:5]}"


def is_fusable(ufunc, operands):
    """Whether NumPy has a loop for these operands, and the docs promise it."""
    types = [each.dtype if hasattr(each, "dtype") else type(each) for each in operands]
    try:
        loop = ufunc.resolve_dtypes((*types, *[None] * ufunc.nout))
    except TypeError:
        return False
    is_complex_special = ufunc.__name__ in SCIPY_UFUNCS and loop[0].kind == "c"
    return all(dtype in C_TYPES for dtype in loop) and not is_complex_special


def admissible(ufunc, *operands):
    """The operands, changed where NumPy would raise."""
    if ufunc is np.power and all(np.result_type(each).kind in "biu" for each in operands):
        return operands[0], operands[1] & 127
    if ufunc is np.ldexp and np.result_type(operands[1]).kind == "f":
        return operands[0], np.fmin(np.fmax(operands[1], -2000), 2000).astype(np.int64)
    return operands


@pytest.mark.parametrize("dtype", C_TYPES, ids=str)
@pytest.mark.parametrize("arity", [1, 2])
def test_every_ufunc(pool, dtype, arity):
    operands = operands_for([dtype] * arity)
    candidates = [ufunc for ufunc in OPERATIONS if ufunc.nin == arity]
    ufuncs = [each for each in candidates if is_fusable(each, admissible(each, *operands))]
    results = run(pool, lambda *xs: [ufunc(*admissible(ufunc, *xs)) for ufunc in ufuncs], *operands)
    assert len(results) > 10
    for ufunc, result in zip(ufuncs, results, strict=True):
        check(ufunc, admissible(ufunc, *operands), result)


STEP = st.tuples(
    st.sampled_from([ufunc for ufunc in OPERATIONS if ufunc.nout == 1]),
    st.integers(0, 100),
    st.integers(0, 100) | st.sampled_from([2.0, -0.5, np.inf, np.float32(3), np.int8(-3), 1j]),
)


def operands_of(step, values):
    ufunc, first, second = step
    other = values[-1 - second % len(values)] if type(second) is int else second
    operands = (values[-1 - first % len(values)], other)[: ufunc.nin]
    is_whole = all(np.result_type(each).kind in "biu" for each in operands)
    return (operands[0], 3) if ufunc is np.power and is_whole else operands


def evaluate(steps, *arrays):
    values = list(arrays)
    for step in steps:
        values.append(step[0](*operands_of(step, values)))
    return values


@settings(max_examples=12, deadline=None, derandomize=True, phases=[Phase.generate])
@given(st.tuples(*[st.sampled_from(list(C_TYPES))] * 2), st.lists(STEP, min_size=12, max_size=24))
def test_random_formulas(pool, dtypes, candidates):
    """Each step is checked on the device's own operands, so that errors do not compound."""
    arrays, steps = operands_for(dtypes, count=300), []
    for step in candidates:
        if is_fusable(step[0], operands_of(step, evaluate(steps, *arrays))):
            steps.append(step)

    values = run(pool, lambda x, y: evaluate(steps, x, y), *arrays)
    for position, step in enumerate(steps, start=len(arrays)):
        check(step[0], operands_of(step, values[:position]), values[position])


@pytest.mark.parametrize("source", C_TYPES, ids=str)
@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
def test_astype(pool, source):
    (x,) = operands_for([source])
    results = run(pool, lambda x: [x.astype(target) for target in C_TYPES], x)
    for target, result in zip(C_TYPES, results, strict=True):
        defined = slice(None)
        if source.kind in "fc" and target.kind in "iu":
            limits = np.iinfo(target)
            defined = (x.real > limits.min - 1.0) & (x.real < limits.max + 1.0)
        np.testing.assert_array_equal(result[defined], x.astype(target)[defined], strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floor_division_of_large_and_nearly_whole_quotients(pool, dtype):
    rng = np.random.default_rng(0)
    b = rng.normal(size=50_000).astype(dtype)
    a = b * np.rint(2 ** rng.uniform(0, np.finfo(dtype).nmant + 3, b.size)).astype(dtype)
    check(np.divmod, (a, b), run(pool, lambda a, b: divmod(a, b), a, b))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_products_are_rounded_before_they_are_added(pool, dtype):
    x = np.random.default_rng(0).random(1000).astype(dtype)
    assert not run(pool, lambda x, square: x * x - square, x, x * x).any()


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_functions_at_the_ends_of_the_range(pool, dtype):
    info = np.finfo(dtype)
    parts = np.array([1, 89, 1e10, info.max, info.tiny, info.smallest_subnormal], info.dtype)
    z = np.stack(np.meshgrid(*[np.r_[parts, -parts]] * 2), axis=-1).view(dtype).ravel()
    ufuncs = np.sqrt, np.log, np.exp, np.sinh, np.tanh, np.arcsin, np.arccos, np.arctanh
    results = run(pool, lambda z: [ufunc(z) for ufunc in ufuncs], z)
    for ufunc, result in zip(ufuncs, results, strict=True):
        assert ulps_apart(result, ufunc(z)).max() <= OPERATIONS[ufunc].complex_ulps, ufunc
