"""Size and layout never change the answer, and a result is an ordinary array."""

import collections
import dataclasses
import functools
import itertools
import mmap
import pickle
import sys

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.lib import recfunctions

import gpupool
from gpupool import pool as pool_module
from gpupool.coordinator import area, heap, sizing, staging
from gpupool.tasks import task
from gpupool.transport import copying, messages, parcels, tables
from gpupool_worker import device_arrays, slabs, transfers

C_TYPES = {
    "i1": "char",
    "u2": "ushort",
    "i4": "int",
    "u8": "ulong",
    "f4": "float",
    "f8": "double",
    "c8": "float2",
}
COPY = "kernel void copy(global const T *x, global T *y) {y[get_global_id(0)]=x[get_global_id(0)];}"

LAYOUTS = {
    "C": lambda x: x,
    "Fortran": lambda x: x.copy("F"),
    "strided": lambda x: np.repeat(x, 2, -1)[..., ::2] if x.ndim else x,
    "reversed": lambda x: np.flip(x) if x.ndim else x,
    "axes moved": lambda x: np.moveaxis(x, 0, -1) if x.ndim else x,
    "repeated": lambda x: np.broadcast_to(x, (3, *x.shape)),
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "misaligned": lambda x: np.ndarray(x.shape, x.dtype, b"\0" + x.tobytes(), 1),
    "other byte order": lambda x: x.astype(x.dtype.newbyteorder()),
}

SIMPLE_DTYPES = st.one_of(
    hnp.scalar_dtypes(),
    hnp.byte_string_dtypes(),
    hnp.unicode_string_dtypes(endianness="=", max_len=4),
    st.sampled_from([np.longdouble, np.clongdouble, "V5"]).map(np.dtype),
)
DTYPES = st.one_of(
    SIMPLE_DTYPES,
    hnp.array_dtypes(hnp.scalar_dtypes(), allow_subarrays=True),
    hnp.nested_dtypes(max_leaves=4, max_itemsize=200),
    st.just(np.dtype([("flag", "u1"), ("value", "f8")], align=True)),
)
SHAPES = hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5)

THRESHOLDS = sorted(
    {
        parcels.ALIGN,
        area.PAGE,
        tables.SMALL,
        messages.CONTROL_BYTES,
        messages.EXPRESS_BYTES,
        staging.QUICK_BYTES,
        task._INLINE_BYTES,
        transfers._PINNED_BYTES,
        tables.LARGE,
        heap._BRIEF_COPY,
        heap._SMALLEST_SNAPSHOT,
        heap.HUGE_PAGE,
        copying._PIECE,
        2 * copying._PIECE,
    }
)
LARGE_THRESHOLDS = [  # each with a kind of task that it bears on
    ("callable", sizing.FIRST_ROOM),
    ("Kernel", sizing.FIRST_ROOM),
    ("on_device", device_arrays._OVERLAPPED_BYTES),
    ("Kernel", pool_module._STAGING_BYTES // 2),  # with its result
    ("callable", pool_module._STAGING_BYTES),
    ("Kernel", transfers._POOLED_BYTES),
]


def noise(shape, dtype, seed=0):
    """An array of random bits, so that no misplaced byte goes unseen."""
    rng, array = np.random.default_rng(seed), np.zeros(shape, dtype)
    if array.dtype.names:
        for offset, name in enumerate(array.dtype.names):
            array[name] = noise(array[name].shape, array[name].dtype, seed + offset)
    elif array.dtype.kind in "bU" or array.dtype.char in "gG":  # not every bit pattern is valid
        array[...] = rng.integers(0, 2 if array.dtype.kind == "b" else 1000, shape)
    else:
        array.reshape(-1).view(np.uint8)[:] = np.frombuffer(rng.bytes(array.nbytes), np.uint8)
    return array


@st.composite
def rows(draw, dtypes):
    """Runs of like arrays, which the pool stacks, between unlike ones."""
    arrays = []
    for _ in range(draw(st.integers(1, 3))):
        dtype, shape, layout = draw(dtypes), draw(SHAPES), draw(st.sampled_from(sorted(LAYOUTS)))
        for _ in range(draw(st.sampled_from([1, 3, 4, 9]))):
            arrays.append(LAYOUTS[layout](noise(shape, dtype, len(arrays))))
    return arrays


def bits(array):
    if array.dtype.names:
        return [bits(array[name]) for name in array.dtype.names]
    return array.tolist() if array.dtype.char in "gG" else array.tobytes()


def assert_same(result, sent, native=False):
    expected = sent.astype(sent.dtype.newbyteorder("=")) if native else sent
    assert type(result) is np.ndarray
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    same = bits(result) == bits(expected)  # apart, or pytest would diff megabytes
    assert same
    assert result.flags.writeable
    assert not np.may_share_memory(result, sent)


def assert_all_same(results, sent, native=False):
    for pair in zip(results, sent, strict=True):
        assert_same(*pair, native)


def identity(kind, code="u1"):
    if kind == "Kernel":
        return gpupool.Kernel(COPY, options=f"-DT={C_TYPES.get(code, 'uchar')}")
    if kind == "fuse":
        return gpupool.fuse(lambda x: x + 0)
    return gpupool.on_device(lambda x: x) if kind == "on_device" else lambda x: x


KINDS = ["callable", "on_device", "Kernel", "fuse"]
CALLS = {
    "map": lambda pool, fn, xs: pool.map(fn, xs),
    "imap": lambda pool, fn, xs: list(pool.imap(fn, xs)),
    "submit": lambda pool, fn, xs: [f.result() for f in [pool.submit(fn, x) for x in xs]],
    "keyword": lambda pool, fn, xs: [f.result() for f in [pool.submit(fn, x=x) for x in xs]],
    "partial": lambda pool, fn, xs: [pool.submit(functools.partial(fn, x)).result() for x in xs],
}
calls = st.sampled_from(sorted(CALLS))


@settings(max_examples=100)
@given(arrays=rows(DTYPES), call=calls)
def test_any_array_comes_back_from_a_callable(pool, arrays, call):
    assert_all_same(CALLS[call](pool, identity("callable"), arrays), arrays)


@settings(max_examples=100)
@given(arrays=rows(DTYPES), call=calls)
def test_any_array_comes_back_from_the_device(pool, arrays, call):
    assert_all_same(CALLS[call](pool, identity("on_device"), arrays), arrays, native=True)


@pytest.mark.parametrize("code", C_TYPES)
@settings(max_examples=12)
@given(data=st.data(), call=st.sampled_from(["map", "imap", "submit", "keyword"]))
def test_any_array_comes_back_from_a_kernel(pool, code, data, call):
    arrays = data.draw(rows(st.just(np.dtype(code))))
    assert_all_same(CALLS[call](pool, identity("Kernel", code), arrays), arrays, native=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_can_be_bound_to_a_kernel(pool, layout):
    array = LAYOUTS[layout](noise((4, 3, 2), "i4"))
    assert_all_same(CALLS["partial"](pool, identity("Kernel", "i4"), [array]), [array], True)


@settings(max_examples=40)
@given(arrays=rows(st.sampled_from(["u1", "i4"]).map(np.dtype)), call=calls)
def test_any_layout_comes_back_from_a_formula(pool, arrays, call):
    results = CALLS[call](pool, identity("fuse"), arrays)
    assert_all_same(map(np.array, results), arrays, native=True)  # x + 0 of a 0-d x is a scalar


@settings(max_examples=60)
@given(arrays=rows(DTYPES))
def test_any_array_can_be_captured_nested_or_made_in_the_task(pool, arrays):
    assert_all_same(pool.submit(lambda: arrays).result(), arrays)
    assert_all_same(pool.submit(lambda tree: tree["a"][0], {"a": (arrays,)}).result(), arrays)
    for layout in LAYOUTS.values():
        assert_same(pool.submit(layout, arrays[0]).result(), layout(arrays[0]))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("threshold", THRESHOLDS)
def test_both_sides_of_every_size_threshold(pool, kind, threshold):
    # Some thresholds count the alignment that an array is allowed.
    sizes = {threshold + step for step in (-parcels.ALIGN, 1 - parcels.ALIGN, -1, 0, 1)}
    source = noise(threshold + 16, "u1")
    arrays = [source[start : start + size] for start, size in enumerate(sorted(sizes))]
    for call in ("map", "submit", "partial"):
        assert_all_same(CALLS[call](pool, identity(kind), arrays), arrays)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [1, tables.SMALL - 1, tables.SMALL, tables.SMALL + 1])
def test_both_sides_of_every_row_count(pool, kind, size):
    counts = {slabs.FEWEST_ROWS, slabs.SLAB_ROWS, *[sizing.CHUNK_ROWS] * (size == 1)}
    arrays = list(noise((max(counts) + 1, size), "u1"))
    for count in sorted(count + step for count in counts for step in (-1, 0, 1)):
        assert_all_same(pool.map(identity(kind), arrays[:count]), arrays[:count])


@pytest.mark.parametrize("dtype", ["?", ">i2", "f4", "c8", "M8[s]", "u1,S3", "c16"])
@pytest.mark.parametrize("shape", [(1024, 2100), (5003, 429), (17, 130, 1000), (1, 2, 1 << 20)])
def test_a_large_array_changes_order_bit_for_bit(dtype, shape):
    size = np.dtype(dtype).itemsize
    array = noise((*shape[:-1], shape[-1] * size), "u1").view(dtype)
    sources = [array, array.copy("F"), array.copy("F")[::-1, ::-1], np.moveaxis(array, 0, -1)]
    for source, order in itertools.product(sources, "CF"):
        destination = np.zeros(source.shape, dtype, order)
        copying.copy_all([(destination, source)])
        assert destination.tobytes() == source.tobytes()


@pytest.mark.parametrize("code", ["u1", "M8[s]", "u1,f4"])
def test_a_snapshot_of_middling_size(pool, code):
    for nbytes in (100 << 10, 200 << 10, 300 << 10):
        x = noise(nbytes // 40 * 40, "u1").view(code).reshape(5, -1)
        expected, future = x.tobytes(), pool.submit(np.copy, x)
        x[...] = np.zeros((), code)
        assert future.result().tobytes() == expected


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_large_array_in_any_layout(pool, kind, layout):
    length = 2 * copying._PIECE // (3 * 503 * 4) + 1  # enough to be copied by several threads
    array = LAYOUTS[layout](noise((3, length, 503), "i4"))
    for call in ("map", "submit"):
        assert_all_same(
            CALLS[call](pool, identity(kind, "i4"), [array]), [array], kind != "callable"
        )


@pytest.mark.parametrize(("kind", "threshold"), LARGE_THRESHOLDS)
def test_both_sides_of_the_largest_thresholds(kind, threshold):
    source = np.arange(threshold // 8 + 1, dtype=np.uint64)
    with gpupool.Pool() as pool:
        for array in (source[: -parcels.ALIGN], source):
            assert np.array_equal(pool.map(identity(kind, "u8"), [array])[0], array)


@pytest.mark.timeout(600)
def test_an_array_of_over_4_gib(cpu):
    size = (4 << 30) + 4099
    if psutil.virtual_memory().available < 3.5 * size:
        pytest.skip("not enough free memory")
    marks = np.array([0, 2**31 - 1, 2**31, 2**32 - 1, 2**32, size - 1])
    array = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)  # untouched, so free
    array[marks] = [1, 2, 3, 4, 5, 6]
    with gpupool.Pool([cpu]) as pool:
        (result,) = pool.map(lambda x: x, [array])
    assert result.shape == (size,)
    assert result[marks].tolist() == [1, 2, 3, 4, 5, 6]
    assert np.count_nonzero(result) == len(marks)


@pytest.mark.parametrize("kind", KINDS)
def test_arrays_on_both_sides_of_a_small_memory_limit(cpu, kind):
    limit = 1 << 20
    sizes = [10, limit // 4, limit // 2 - 1, limit // 2 + 1, limit + 1, 5 * limit, 10] * 2
    arrays = [noise(size, "u1", seed) for seed, size in enumerate(sizes)]
    with gpupool.Pool([cpu], memory_limit=limit) as pool:
        for call in CALLS.values():
            assert_all_same(call(pool, identity(kind), arrays), arrays)


def test_results_much_larger_and_smaller_than_those_before(pool):
    sizes = [1] * 20 + [3 << 20, 0, 1, sizing.FIRST_ROOM + 1, 5] * 2
    fill = gpupool.Kernel(
        "kernel void fill(long n, global uchar *y) { y[get_global_id(0)] = n; }",
        shape=lambda n: n,
        grid=lambda n: n,
    )
    expected = [np.full(n, n % 256, np.uint8) for n in sizes]
    assert_all_same(pool.map(lambda n: np.full(n, n % 256, np.uint8), sizes), expected)
    assert_all_same(pool.map(fill, sizes), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_a_memory_mapped_file(pool, kind, mode, tmp_path):
    array = noise((6, 20_000), "i4")
    np.save(tmp_path / "array.npy", array)
    mapped = np.load(tmp_path / "array.npy", mmap_mode=mode)
    assert_all_same(pool.map(identity(kind, "i4"), mapped), array)
    assert_same(pool.submit(identity(kind, "i4"), mapped[1:, ::3]).result(), array[1:, ::3])


def test_a_memory_mapped_file_is_neither_written_nor_aliased(pool, tmp_path):
    np.save(path := tmp_path / "array.npy", np.arange(5))
    pool.map(lambda x: x.fill(0), [np.load(path, mmap_mode="r+")])
    assert_same(pool.submit(np.load, path, mmap_mode="r").result(), np.arange(5))


@settings(max_examples=60)
@given(
    dtype=st.sampled_from(["f4", ">i8", "c16", "M8[s]", "U3", "i2,f8"]),
    shape=SHAPES,
    order=st.sampled_from("CF"),
    hard=st.booleans(),
    has_mask=st.booleans(),
    call=calls,
)
def test_a_masked_array_keeps_its_mask_and_fill(pool, dtype, shape, order, hard, has_mask, call):
    mask = noise(shape, np.ma.make_mask_descr(np.dtype(dtype))) if has_mask else np.ma.nomask
    sent = np.ma.array(noise(shape, dtype).copy(order), mask=mask, hard_mask=hard)
    sent.fill_value = np.zeros((), dtype)
    (result,) = CALLS[call](pool, identity("callable"), [sent])
    assert type(result) is np.ma.MaskedArray
    assert_same(result.data, sent.data)
    assert_same(np.ma.getmaskarray(result), np.ma.getmaskarray(sent))
    assert (result.fill_value, result.hardmask) == (sent.fill_value, hard)


def test_the_masked_constant_stays_itself(pool):
    sent = np.ma.array([1.0, 2.0], mask=[True, False])
    assert pool.submit(lambda x: x[0], sent).result() is np.ma.masked


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_device_refuses_a_mask_instead_of_dropping_it(pool, kind):
    with pytest.raises(TypeError, match=r"(?i)mask"):
        pool.map(identity(kind), [np.ma.array(np.ones(3, np.uint8), mask=[0, 1, 0])])


@pytest.mark.parametrize("call", CALLS)
def test_arrays_of_objects_and_of_variable_strings(pool, call):
    objects = np.array([{"a": 1}, None, "text"], object)
    strings = np.array(["é", "long " * 50], np.dtypes.StringDType())
    mixed = np.array([(1, [2])], [("n", "i4"), ("thing", object)])
    for sent in (objects, strings, mixed):
        sent.flags.writeable = False
        (result,) = CALLS[call](pool, identity("callable"), [sent])
        assert (result.dtype, result.tolist()) == (sent.dtype, sent.tolist())
        assert result.flags.writeable


def test_unusual_dtypes(pool):
    dtypes = [
        np.dtype("V0"),
        np.dtype([]),
        np.dtype("f4", metadata={"unit": "m"}),
        np.dtype("f4", metadata={"unit": "s"}),
        np.dtype("f4"),
        np.dtype({"names": ["a"], "formats": ["i4"], "titles": ["A"], "offsets": [4]}),
    ]
    arrays = [np.zeros(3, dtype) for dtype in dtypes for _ in range(5)]
    for _ in range(2):  # the second time, they share chunks
        results = pool.map(lambda x: x, arrays)
        assert_all_same(results, arrays)
        assert [x.dtype.metadata for x in results] == [x.dtype.metadata for x in arrays]


@pytest.mark.parametrize("call", CALLS)
def test_big_endian_vectors_inside_a_struct(pool, call):
    """NumPy says that this dtype `isnative`."""
    stars = [np.array([([1, 2, 3],)] * 2, [("position", ">f4", 3)])]
    struct = "typedef struct { float position[3]; } T;"
    for fn in (identity("on_device"), gpupool.Kernel(struct + COPY)):
        assert_all_same(CALLS[call](pool, fn, stars), stars, native=True)


def test_some_fields_of_a_structured_array(pool):
    table = noise(7, [("a", "i1"), ("b", ">f8"), ("c", "i4")])
    assert_same(pool.submit(lambda x: x, table[["c", "a"]]).result(), table[["c", "a"]])
    packed = pool.submit(recfunctions.repack_fields, table[["c", "a"]]).result()
    assert packed.tolist() == table[["c", "a"]].tolist()


def test_a_callable_sees_fortran_order_and_a_writable_array(pool):
    sent = np.asfortranarray(noise((3, 4), "f4"))
    sent.flags.writeable = False
    seen = pool.submit(lambda x: (x.flags.f_contiguous, x.flags.writeable, x), sent).result()
    assert seen[:2] == (True, True)
    assert seen[2].flags.f_contiguous


def test_subclasses_keep_their_type_and_attributes(pool):
    class Measured(np.ndarray):
        def __array_finalize__(self, source):
            self.unit = getattr(source, "unit", None)

    measured = np.arange(6.0).view(Measured)
    measured.unit = "m"
    records = np.rec.fromarrays([np.arange(3), np.ones(3)], names="n,weight")
    doubled, back = pool.submit(lambda x, r: (2 * x, r), measured, records).result()
    assert (type(doubled), doubled.unit, doubled.tolist()) == (Measured, "m", [0, 2, 4, 6, 8, 10])
    assert (type(back), back.n.tolist(), back[1].weight) == (np.recarray, [0, 1, 2], 1)


def test_arrays_nested_in_containers(pool):
    @dataclasses.dataclass
    class Frame:
        pixels: np.ndarray

    Pair = collections.namedtuple("Pair", "left right")
    small, large = noise((2, 3), ">i2").T, noise(300_000, "f4")[::2]
    cycle = [large]
    cycle.append(cycle)
    tree = {"pair": Pair(small, Frame(large)), "queue": collections.deque([small]), "cycle": cycle}
    result = pool.submit(lambda tree: tree, tree).result()
    assert_same(result["pair"].left, small)
    assert_same(result["pair"].right.pixels, large)
    assert (type(result["pair"]), type(result["pair"].right)) == (Pair, Frame)
    assert result["queue"][0] is result["pair"].left
    assert result["cycle"][1] is result["cycle"]


def test_scalars_keep_their_type_and_bits(pool):
    values = [1, 1.0, True, -0.0, 2**100, 1j, None, ..., "é\ud800", b"\0", (), (1,), bytearray(2)]
    values += [np.float32(0.1), np.uint64(2**64 - 1), np.True_, np.str_("a"), np.longlong(3)]
    values += [np.datetime64("2020-01-01"), np.longdouble(1) / 3, np.zeros(1, "i2,f4")[0]]
    sent = [value for value in values for _ in range(6)]
    for _ in range(2):
        results = pool.map(lambda x: x, sent)
        assert list(map(repr, results)) == list(map(repr, sent))


@pytest.mark.parametrize("size", [messages.CONTROL_BYTES + 1, 20 << 20])
def test_long_bytes_and_text(pool, size):
    data = noise(size, "u1").tobytes()
    sent = [data, bytearray(data), data.decode("latin-1"), [data]]
    same = pool.map(lambda x: x, sent) == sent
    assert same


@pytest.mark.parametrize("kind", KINDS)
def test_results_are_ordinary_arrays_that_outlive_the_pool(cpu, kind):
    arrays = [noise(size, "u1", seed) for seed, size in enumerate([100] * 50 + [1 << 20] * 5)]
    with gpupool.Pool([cpu], memory_limit=8 << 20) as pool:
        results = pool.map(identity(kind), arrays)
        tail = pool.submit(identity(kind), arrays[-1]).result()[5:]
        pool.map(identity(kind), [np.zeros_like(x) for x in arrays * 5])
    assert_all_same(results, arrays)
    assert_same(tail, arrays[-1][5:])
    assert_all_same(pickle.loads(pickle.dumps(results)), arrays)
    # None keeps a whole chunk alive. test_heap.py shows that of the large ones.
    assert all(sys.getsizeof(x) >= x.nbytes for x in results[:50])
    results[0][:] = 0
    assert_all_same(results[1:], arrays[1:])


def scribbler(kind):
    """A task that gives x + 1, having written it into x."""
    if kind == "Kernel":
        return gpupool.Kernel(
            "kernel void bump(global int *x, int unused) { x[get_global_id(0)] += 1; }", inout="x"
        )
    bump = lambda x, unused: x.__iadd__(1)  # noqa: E731
    return gpupool.on_device(bump) if kind == "on_device" else bump


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize("size", [10, tables.SMALL // 4, task._INLINE_BYTES])
def test_a_task_that_writes_to_its_input_changes_nothing_else(pool, kind, size):
    array, expected = np.arange(size, dtype=np.int32), [np.arange(1, size + 1, dtype=np.int32)] * 20
    assert_all_same(pool.map(scribbler(kind), [array] * 20, range(20)), expected)
    assert_all_same(pool.map(functools.partial(scribbler(kind), array), range(20)), expected)
    assert_all_same(pool.map(functools.partial(scribbler(kind), array), [0] * 20), expected)
    assert np.array_equal(array, np.arange(size))


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("size", [10, 1 << 20])
def test_a_task_may_keep_its_inputs(cpu, kind, size):
    keep = lambda x: gpupool.current().state.setdefault("kept", []).append(x)  # noqa: E731
    arrays = [noise(size, "u1", seed) for seed in range(20)]
    with gpupool.Pool([cpu], memory_limit=8 << 20) as pool:  # less than is kept
        pool.map(gpupool.on_device(keep) if kind == "on_device" else keep, arrays)
        assert_all_same(pool.submit(lambda: gpupool.current().state["kept"]).result(), arrays)


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("size", [10, 1 << 18])
def test_a_task_may_return_the_same_buffer_each_time(pool, kind, size):
    def refill(x):
        buffer = gpupool.current().state.setdefault((kind, size), x.copy())
        buffer[:] = x
        return buffer

    arrays = [noise(size, "i4", seed) for seed in range(30)]
    fn = gpupool.on_device(refill) if kind == "on_device" else refill
    assert_all_same(pool.map(fn, arrays), arrays)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [10, 5 << 20])
def test_a_camera_loop_may_reuse_one_buffer(pool, kind, size):
    fn = identity(kind)

    def camera():
        frame = np.empty(size, np.uint8)
        for number in range(8):
            frame[:] = number
            yield frame

    with pool.batch() as batch:
        batch.map(fn, camera())
    futures = [pool.submit(fn, frame) for frame in camera()]
    futures += [pool.submit(functools.partial(fn, frame)) for frame in camera()]
    frames = [*batch.results, *(future.result() for future in futures)]
    frames += [*pool.imap(fn, camera()), *pool.map(fn, camera()), *pool.starmap(fn, zip(camera()))]
    assert [(x.min(), x.max()) for x in frames] == [(n, n) for n in range(8)] * 6
