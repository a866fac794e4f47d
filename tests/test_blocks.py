"""`map_blocks` and `map_reduce` against NumPy and SciPy, comparing whole arrays."""

import contextlib
import operator
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import gpupool

ndimage = pytest.importorskip("scipy.ndimage")

SCIPY_MODES = {
    "constant": "constant",
    "edge": "nearest",
    "reflect": "mirror",
    "symmetric": "reflect",
    "wrap": "wrap",
}
PAD_MODES = [*SCIPY_MODES, "linear_ramp", "maximum", "mean", "median", "minimum"]

AFFINE = gpupool.Kernel("""
kernel void affine(global const float *x, global float *y) {
    size_t i = get_global_id(0);
    y[i] = 2 * x[i] + 1;
}""")
SUM3 = partial(
    gpupool.Kernel("""
kernel void sum3(global const float *x, global float *y, int n) {
    int i = get_global_id(0);
    y[i] = (i ? x[i - 1] : 0) + x[i] + (i + 1 < n ? x[i + 1] : 0);
}"""),
    n=lambda x: x.size,
)
KINDS = {
    "callable": lambda x: 2 * x + 1,
    "on_device": gpupool.on_device(lambda x: 2 * x + 1),
    "kernel": AFFINE,
    "fuse": gpupool.fuse(lambda x: 2 * x + 1),
}
kinds = pytest.mark.parametrize("affine", KINDS.values(), ids=KINDS)


def whole_numbers(shape, dtype=np.float32):
    """Sums of these are exact, in any order and on any device."""
    return np.random.default_rng(0).integers(-99, 100, shape).astype(dtype)


def same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@st.composite
def splits(draw):
    shape = draw(array_shapes(max_dims=3, max_side=12))
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    return shape, axis, draw(st.none() | st.integers(1, 14))


@contextlib.contextmanager
def worker_counts(cpu):
    """Pools of one to three like workers. A hypothesis test starts them once for all examples."""
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(gpupool.Pool([cpu], workers_per_device=n)) for n in (1, 2, 3)]


def test_stencils_equal_scipy_and_reductions_have_the_same_bits_for_any_worker_count(cpu):
    @settings(max_examples=200)
    @given(splits(), st.integers(0, 15), st.sampled_from([None, *SCIPY_MODES]), st.integers(0, 2))
    def stencil(split, halo, boundary, which):
        shape, axis, block = split
        x, weights = whole_numbers(shape, float), np.arange(1.0, 2 * halo + 2)
        correlate = partial(ndimage.correlate1d, weights=weights, axis=axis)
        result = pools[which].map_blocks(
            partial(correlate, mode="constant", cval=7),
            x,
            axis=axis,
            halo=halo,
            boundary=boundary,
            block=block,
        )
        edges = {"mode": SCIPY_MODES[boundary]} if boundary else {"mode": "constant", "cval": 7}
        same(result, correlate(x, **edges))

    @settings(max_examples=30)
    @given(splits())
    def reduction(split):
        shape, axis, block = split
        x = np.random.default_rng(0).lognormal(0, 5, shape).astype(np.float32)
        total = partial(np.sum, axis=axis)
        sums = [p.map_reduce(total, x, combine=np.add, axis=axis, block=block) for p in pools]
        assert len({each.tobytes() for each in sums}) == 1
        np.testing.assert_allclose(sums[0], total(x), rtol=1e-5)

    with worker_counts(cpu) as pools:
        stencil()
        reduction()
        x = np.random.default_rng(0).normal(size=3_000_000).astype(np.float32)
        squares = gpupool.fuse(lambda x: np.sum(x * x))
        assert len({p.map_reduce(squares, x, combine=np.add).tobytes() for p in pools}) == 1


@settings(max_examples=200)
@given(splits(), st.integers(1, 15), st.sampled_from(PAD_MODES), st.sampled_from(["i2", "f8"]))
def test_every_halo_row_is_numpy_pads(every, split, halo, boundary, dtype):
    shape, axis, block = split
    x = whole_numbers(shape, dtype)

    def reaches(x):
        return np.roll(x, halo, axis), np.roll(x, -halo, axis)

    widths = np.zeros((x.ndim, 2), int)
    widths[axis] = halo
    results = every.map_blocks(reaches, x, axis=axis, halo=halo, boundary=boundary, block=block)
    for result, padded in zip(results, reaches(np.pad(x, widths, boundary)), strict=True):
        same(result, padded.take(range(halo, halo + shape[axis]), axis))


@kinds
@settings(max_examples=40)
@given(splits(), st.integers(0, 3), st.booleans(), st.sampled_from(["new", "given", "shared"]))
def test_every_kind_of_task(every, affine, split, halo, shared, where):
    shape, axis, block = split
    x = every.asarray(whole_numbers(shape)) if shared else whole_numbers(shape)
    out = None if where == "new" else (np if where == "given" else every).zeros(shape, np.float32)
    result = every.map_blocks(affine, x, axis=axis, halo=halo, block=block, out=out)
    assert out is None or result is out
    same(result, 2 * whole_numbers(shape) + 1)
    same(x, whole_numbers(shape))


@kinds
@pytest.mark.parametrize("memory", ["ordinary", "shared"])
def test_large_blocks_also_in_place(pool, affine, memory):
    original = whole_numbers(3_000_001)
    home = pool if memory == "shared" else np
    x, out = home.asarray(original.copy()), home.empty(original.shape, np.float32)
    for block in None, 100_003:
        out[:] = 0
        same(pool.map_blocks(affine, x, out=out, block=block), 2 * original + 1)
    same(x, original)
    same(pool.map_blocks(affine, x, out=x), 2 * original + 1)


@pytest.mark.parametrize("block", [1, 7, 50_000, None])
@pytest.mark.parametrize("boundary", [None, "wrap"])
def test_a_kernels_seams_in_a_shared_out(pool, block, boundary):
    x = pool.asarray(whole_numbers(100 if block in (1, 7) else 1_000_003))
    out = pool.empty(x.shape, x.dtype)
    pool.map_blocks(SUM3, x, halo=1, boundary=boundary, block=block, out=out)
    same(out, ndimage.correlate1d(x, [1, 1, 1], mode=boundary or "constant"))


LAYOUTS = {
    "strided": lambda x: x[::-2, 1::3],
    "fortran": np.asfortranarray,
    "big-endian": lambda x: x.astype(">f4"),
    "read-only": lambda x: np.broadcast_to(x[0], x.shape),
    "no rows": lambda x: x[:0],
    "no columns": lambda x: x[:, :0],
}


@kinds
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layout_does_not_change_the_answer(every, affine, layout):
    x = layout(whole_numbers((40, 30)))
    same(every.map_blocks(affine, x, block=7, halo=2, boundary="edge"), 2 * x + 1)


@pytest.mark.parametrize("dtype", ["?", "c16", "M8[s]", "U3", "i2,f8", "O"])
def test_any_dtype(every, dtype):
    x = whole_numbers(50, int).astype(dtype)
    rolled = every.map_blocks(partial(np.roll, shift=1), x, halo=1, boundary="wrap", block=8)
    same(rolled, np.roll(x, 1))


def test_masks_cross_the_seams(every):
    x = np.ma.masked_less(whole_numbers(50), 0)
    x.fill_value = -1
    rolled = every.map_blocks(partial(np.roll, shift=1), x, halo=1, boundary="wrap", block=8)
    same(rolled.filled(), np.roll(x, 1).filled())
    with pytest.raises(TypeError, match="masked"):
        every.map_blocks(np.negative, x, out=np.empty(50, np.float32))


def test_arrays_inside_a_result_outlast_the_staging_area(every):
    def ragged(x):
        return np.fromiter((np.full(n + 1, n) for n in x), object)

    for n, row in enumerate(every.map_blocks(ragged, np.arange(200), block=2)):
        same(row, np.full(n + 1, n))


def test_several_arrays_whole_arguments_and_tuple_results(every):
    def both(rows, weights, matrix, scale):
        return scale * rows @ matrix, (rows.sum(1) * weights).astype(int)

    rows, weights, matrix = whole_numbers((50, 4)), whole_numbers(50), whole_numbers((4, 3))
    expected = both(rows, weights, matrix, 2)
    shared = every.empty((50, 3), np.float32), every.empty(50, int)
    for out in None, shared, (np.empty((50, 3), np.float32), shared[1]):
        results = every.map_blocks(
            both, rows, weights, every.broadcast(matrix), 2, block=9, out=out
        )
        assert type(results) is tuple
        for result, wanted in zip(results, expected, strict=True):
            same(result, wanted)


@pytest.mark.parametrize(
    ("boundary", "spans"),
    [(None, [(0, 6), (2, 10), (6, 10)]), ("edge", [(-2, 6), (2, 10), (6, 12)])],
)
def test_current_block_includes_the_halo(every, boundary, spans):
    def span(x):
        block = gpupool.current().block
        return np.tile([block.start, block.stop], (len(x), 1))

    result = every.map_blocks(span, np.zeros(10), halo=2, boundary=boundary, block=4)
    assert list(map(tuple, result[::4])) == spans
    assert every.run_everywhere(lambda: gpupool.current().block) == [None] * len(every.workers)


def test_map_reduce_combines_from_first_to_last(every):
    def start(x):
        return [gpupool.current().block.start]

    starts = every.map_reduce(start, np.zeros((2, 900)), combine=operator.add, axis=1, block=3)
    assert starts == list(range(0, 900, 3))


@kinds
def test_map_reduce_takes_every_kind_of_task(every, affine):
    x = whole_numbers(1000)
    same(every.map_reduce(affine, x, combine=np.append, block=99), 2 * x + 1)
    same(every.map_reduce(affine, x[:0], combine=np.append), x[:0])


def test_errors_from_the_task_and_from_combine_end_only_the_job(every):
    def picky(x):
        if 13 in x:
            raise KeyError("unlucky")
        return x

    x = np.arange(100)
    for call in every.map_blocks, partial(every.map_reduce, combine=np.append):
        with pytest.raises(KeyError, match="item 2"):
            call(picky, x, block=5)
    with pytest.raises(ZeroDivisionError):
        every.map_reduce(len, x, combine=lambda a, b: a // 0, block=5)
    same(every.map_blocks(picky, x[20:], block=5), x[20:])


@pytest.mark.parametrize(
    ("arrays", "options", "error", "words"),
    [
        ([np.ones(10), np.ones(9)], {}, ValueError, "different lengths"),
        ([3.0], {}, TypeError, "no array to split"),
        ([np.ones(10)], {"axis": 1}, np.exceptions.AxisError, "out of bounds"),
        ([np.ones(10)], {"halo": -1}, ValueError, "halo"),
        ([np.ones(10)], {"block": 0}, ValueError, "block"),
        ([np.ones(10)], {"halo": 1, "boundary": "nearest"}, ValueError, "'nearest' is 'edge'"),
        ([np.ones(11)], {}, ValueError, "needs length 11"),
        ([np.ones((10, 2))], {}, ValueError, "does not fit"),
        ([np.ones(10, complex)], {}, TypeError, "complex128, but out is float64"),
    ],
)
def test_mistakes_are_refused_before_any_write(every, arrays, options, error, words):
    for out in np.zeros(10), every.zeros(10):
        with pytest.raises(error, match=words):
            every.map_blocks(lambda x, *others: x, *arrays, out=out, **{"block": 3} | options)
        assert not out.any()


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: x[1:],
        lambda x: x[:1],  # it would broadcast
        lambda x: x.sum(),
        lambda x: None,
        gpupool.on_device(lambda x: x[1:]),
        gpupool.fuse(lambda x: np.sum(x)),
    ],
)
def test_a_result_of_the_wrong_length(every, wrong):
    for out in None, np.zeros(12, np.float32), every.zeros(12, np.float32):
        with pytest.raises(ValueError, match="block of 4 rows"):
            every.map_blocks(wrong, np.ones(12, np.float32), block=4, out=out)
        assert out is None or not out.any()


def test_an_out_that_other_blocks_read_is_refused(every):
    x = every.asarray(whole_numbers((9, 9)))
    refused = [
        partial(every.map_blocks, np.negative, x, halo=1, out=x),
        partial(every.map_blocks, np.negative, x[1:], out=x[:-1]),
        partial(every.map_blocks, np.negative, x, out=x[::-1]),
        partial(every.map_blocks, np.negative, x, out=x.T),
        partial(every.map_blocks, np.modf, x + 0, out=(x, x)),
        partial(every.map_blocks, np.subtract, x, x[0, 0, ...], out=x),
        partial(every.map_blocks, partial(np.subtract, x[0]), x, out=x),
        partial(every.map_blocks, lambda rows: rows - x[0], x + 0, out=x),
    ]
    for call in refused:
        with pytest.raises(ValueError, match="overlap"):
            call(block=2)
    same(x, whole_numbers((9, 9)))


def test_an_out_that_only_its_own_block_reads_is_allowed(every):
    x = whole_numbers((9, 4))
    expected = x.sum(1)
    same(every.map_blocks(partial(np.sum, axis=1), x, block=2, out=x[:, 0]), expected)
    same(every.map_blocks(np.negative, x[:, 0], halo=1, block=2, out=x[:, 1]), -expected)


def test_a_task_cannot_spoil_its_neighbours_halo(every):
    def increment(x):
        x += 1
        return x

    same(every.map_blocks(increment, np.zeros(50), halo=2, block=5), np.ones(50))
    shared = every.zeros(50)
    with pytest.raises(ValueError, match="read-only"):
        every.map_blocks(increment, shared, halo=2, block=5)
    assert not shared.any()


@pytest.mark.parametrize("block", [10, 20_001])
@pytest.mark.parametrize("shared", [False, True])
def test_a_kernels_functions_see_their_own_block(pool, block, shared):
    kernel = gpupool.Kernel("""kernel void place(global const int *x, int start, global int *y) {
        y[get_global_id(0)] = x[get_global_id(0)] + start + get_global_id(0);
    }""")
    task = partial(kernel, start=lambda: getattr(gpupool.current().block, "start", -7))
    x = np.zeros(block * (300 if block == 10 else 40) + 3, np.int32)
    for _ in range(2):
        out = pool.empty(len(x), np.int32) if shared else None
        assert np.array_equal(pool.map_blocks(task, x, block=block, out=out), np.arange(len(x)))
        pool.map_blocks(abs, x, block=block)
        assert pool.submit(task, x[:1]).result() == [-7]
    firsts = pool.map_reduce(task, x, block=block, combine=lambda a, b: np.append(a, b))
    assert np.array_equal(firsts, np.arange(len(x)))


@pytest.mark.filterwarnings("error")
def test_a_failed_copy_names_its_own_block(pool):
    x = np.ones(400)
    x[281] = 1e300
    with pytest.raises(RuntimeWarning, match="raised by item 70"):
        pool.map_blocks(np.negative, x, block=4, out=np.empty(400, np.float32))
