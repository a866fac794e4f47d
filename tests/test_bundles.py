"""Like rows of a `map` travel as one, and no row may be able to tell."""

import functools
import itertools
import math
import os
import signal
import time
import weakref

import numpy as np
import pytest
from conftest import eventually
from tblib import pickling_support

import gpupool
from gpupool.coordinator import staging
from gpupool.transport.copying import Threads

ROWS = 700


def describe(x):
    if not isinstance(x, np.ndarray):
        return repr(x)
    return repr((type(x), x.dtype, x.dtype.metadata, x.flags.fnc, x.tolist()))


@pytest.mark.parametrize(
    "odd",
    [
        np.ones((2, 3), np.float32),
        np.ones((2, 3), ">f8"),
        np.ones((2, 3), np.dtype(float, metadata={"unit": "m"})),
        np.arange(6.0).reshape(3, 2).T,
        np.arange(12.0).reshape(2, 6)[:, ::2],
        np.ones((0, 3)),
        np.ones(()),
        np.ma.masked_less(np.arange(6.0).reshape(2, 3), 2),
        [1.0],
        1.5,
    ],
    ids=describe,
)
@pytest.mark.parametrize("at", [0, 300])
def test_one_odd_argument_arrives_as_it_is(pool, odd, at):
    arrays = [np.full((2, 3), float(n)) for n in range(ROWS)]
    arrays[at] = odd
    assert pool.map(describe, arrays) == list(map(describe, arrays))


def test_one_shared_array_among_them_is_written_to(pool):
    arrays = [np.zeros(3) for _ in range(ROWS)]
    arrays[300] = pool.zeros(3)
    pool.map(lambda x: x.fill(1), arrays)
    assert [n for n, x in enumerate(arrays) if x.any()] == [300]


def test_scalars_keep_their_types_and_rows_their_lengths(pool):
    values = [1, 1.0, True, None, np.float32(1), "one", b"one", -0.0] * 100
    assert pool.map(repr, values) == list(map(repr, values))
    calls = [(n,) * (1 + (n == 300)) for n in range(ROWS)]
    assert pool.starmap(lambda *args: args, calls) == calls


@pytest.mark.parametrize("odd", ["the same", "another", "a number", "a shared array"])
@pytest.mark.parametrize("at", [0, 300])
def test_each_row_gets_its_own_broadcast(pool, odd, at):
    usual, tables = pool.broadcast(np.ones(3)), {}
    tables["the same"], tables["another"] = usual, pool.broadcast(np.full(3, 2.0))
    tables["a number"], tables["a shared array"] = 2.0, pool.asarray(np.full(3, 2.0))
    given, expected = [usual] * ROWS, np.arange(float(ROWS))
    given[at] = tables[odd]
    expected[at] *= 1 + (odd != "the same")
    arrays = [np.full(3, float(n)) for n in range(ROWS)]
    for task in (np.multiply, gpupool.fuse(lambda x, table: x * table)):
        assert np.array_equal(pool.map(task, arrays, given), expected.repeat(3).reshape(-1, 3))


def test_a_failed_row_with_a_broadcast_runs_again_and_then_frees_it(cpu, tmp_path):
    def crash_once(n, table):
        if n == 300 and not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return n + int(table[1])

    with gpupool.Pool([cpu]) as pool:
        table = pool.broadcast([0, 7])
        segment = weakref.ref(table.ref.segment)
        assert pool.map(crash_once, range(ROWS), table) == list(range(7, ROWS + 7))
        pool.release(table)
        assert eventually(lambda: segment() is None)


@pytest.mark.parametrize("bound", [False, True])
@pytest.mark.parametrize("kept", ["returned", "raised"])
def test_a_kept_error_does_not_keep_a_released_broadcast(pool, kept, bound):
    table = pool.broadcast(np.ones(3))
    segment = weakref.ref(table.ref.segment)
    task, keeps = lambda n, table: 1 / (n - 300), kept == "returned"
    task, tables = (functools.partial(task, table=table), []) if bound else (task, [table])
    try:
        # So many rows that the error comes before the last is read.
        error = pool.map(task, range(30 * ROWS), *tables, return_exceptions=keeps)[300]
    except ZeroDivisionError as raised:
        error = raised
    pool.release(table)
    assert eventually(lambda: segment() is None, 5)
    assert isinstance(error, ZeroDivisionError)


@pytest.mark.parametrize("kind", [float, np.float32])
def test_rows_that_differ_in_the_sign_of_a_nan_are_told_apart(pool, kind):
    source = """kernel void sign_of(global const float *x, float a, global float *y) {
        y[get_global_id(0)] = copysign(x[get_global_id(0)], a);
    }"""
    by_value = gpupool.fuse(lambda x, a: x * math.copysign(1, a))
    for task in (gpupool.Kernel(source), gpupool.fuse(np.copysign), by_value):
        for _ in range(2):
            results = pool.map(task, np.ones((100, 2), "f4"), [kind("nan"), -kind("nan")] * 50)
            assert [y[0] for y in results] == [1, -1] * 50


@pytest.mark.parametrize("length", [33, 20_001])
@pytest.mark.parametrize("step", [0, 1], ids=["uniform", "ragged"])
def test_a_formulas_rows_get_their_own_numbers_and_results(pool, length, step):
    formula = gpupool.fuse(lambda x, by: x * by)
    summary = gpupool.fuse(lambda x, by: {"scaled": x * by, "most": x.max() * by})
    arrays = [np.arange(length + step * n, dtype=np.float32) + n + 1 for n in range(60)]
    zeros = [0.0] * 30 + [-0.0] * 30
    for numbers in ([3.0] * 60, [float(n) for n in range(60)], zeros, [3.0] * 60):
        calls = list(zip(arrays, numbers, strict=True))
        for result, call in zip(pool.starmap(formula, calls), calls, strict=True):
            assert result.tobytes() == formula(*call).tobytes()
        for result, call in zip(pool.starmap(summary, calls), calls, strict=True):
            np.testing.assert_equal(result, summary(*call))


@pytest.mark.parametrize("shape", [(4, 4), (3, 5), (3, 7001)])
@pytest.mark.parametrize("route", ["keyword", "partial", "memmap"])
def test_a_formulas_rows_keep_their_layout_however_they_travel(pool, shape, route, tmp_path):
    formula = gpupool.fuse(lambda x, by=2: x * by)
    whole = np.memmap(tmp_path / "rows", np.float32, "w+", shape=(*shape, 60), order="F")
    whole[...] = np.arange(whole.size).reshape(whole.shape)
    arrays = [whole[..., n] if route == "memmap" else np.array(whole[..., n]) for n in range(60)]
    assert all(x.flags.fnc for x in arrays)
    for _ in range(3):
        if route == "keyword":
            results = [f.result() for f in [pool.submit(formula, x=x) for x in arrays]]
        elif route == "partial":
            task = functools.partial(formula, by=2)
            results = [f.result() for f in [pool.submit(task, x) for x in arrays]]
        else:
            results = pool.map(formula, arrays)
        assert np.array_equal(results, 2 * np.array(arrays))


def test_a_formula_is_traced_for_each_rows_own_types(pool):
    formula = gpupool.fuse(lambda x, a: x * a)
    arrays = [np.full(1 + n % 5, n, np.int8) for n in range(100)]
    factors = [np.float32(0.5) if n == 60 else 1 for n in range(100)]
    for y, x, a in zip(pool.map(formula, arrays, factors), arrays, factors, strict=True):
        np.testing.assert_array_equal(y, x * a, strict=True)


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


def test_each_failure_has_its_own_index(pool):
    def task(n):
        return Unloadable() if n == 600 else 1 / (n % 250)

    pool.map(task, range(1, 200))
    results = pool.map(task, range(ROWS), return_exceptions=True)
    errors = {n: type(e) for n, e in enumerate(results) if isinstance(e, Exception)}
    assert errors == dict.fromkeys([0, 250, 500], ZeroDivisionError) | {600: ValueError}
    assert all(f"item {n} on" in results[n].__notes__[-1] for n in errors)
    assert all(results[n] == task(n) for n in range(ROWS) if n not in errors)


def test_a_failure_cancels_the_rest(cpu, tmp_path):
    def task(n):
        (tmp_path / str(n)).touch()
        time.sleep(0.002)
        return 1 / (n - 40)

    with gpupool.Pool([cpu]) as pool, pytest.raises(ZeroDivisionError):
        pool.map(task, range(20_000))
    assert len(list(tmp_path.iterdir())) < 2000


def test_a_crash_among_them_is_charged_to_one_row(cpu):
    def task(n):
        return os.kill(os.getpid(), signal.SIGKILL) if n == 600 else n

    with gpupool.Pool([cpu], retries=0) as pool:
        pool.map(task, range(600))
        results = pool.map(task, range(ROWS), return_exceptions=True)
    assert results.pop(600).index == 600
    assert results == [n for n in range(ROWS) if n != 600]


def test_counts_and_limits_go_by_rows(cpu):
    with gpupool.Pool([cpu], max_tasks_per_worker=300) as pool:
        pids = pool.map(lambda _: os.getpid(), range(ROWS))
        assert [pids.count(pid) for pid in dict.fromkeys(pids)] == [300, 300, 100]
        assert pool.stats().tasks == ROWS


@pytest.mark.parametrize("refused", [False, True], ids=["in one call", "where that is refused"])
def test_many_threads_copy_any_mixture_of_arrays(monkeypatch, refused):
    if refused:  # as under a strict seccomp profile
        monkeypatch.setattr(gpupool.linux._libc(), "process_vm_readv", lambda *args: -1)
    random = functools.partial(np.random.default_rng(0).integers, 0, 1 << 30)
    threads = Threads("test-copy", 8)
    for sources in (
        [random(size) for size in (0, 1, 100_000, 3_000_000, 7) * 3],
        [random(10) for _ in range(3000)],
        [random(9), random(18)[::2], random(9).astype(">i8"), random((3, 3)).T],
    ):
        copies = [(np.zeros(source.shape, np.int64), source) for source in sources]
        threads.copy_all(copies)
        assert all(np.array_equal(*copy) for copy in copies)
    records = np.ones((3, 1000), "i4,i4")
    threads.copy_all([(row[["f0"]], np.zeros_like(row)[["f0"]]) for row in records])
    assert not records["f0"].any() and records["f1"].all()
    threads.close(10)


@pytest.mark.parametrize("refused", [False, True], ids=["in one call", "where that is refused"])
def test_with_many_cores_small_arrays_of_any_layout_come_back_whole(device, monkeypatch, refused):
    def copy(name, real, *args):
        calls.add(name)
        if refused:
            raise PermissionError
        return real(*args)

    calls = set()
    for name in ("preadv", "pwritev"):
        monkeypatch.setattr(os, name, functools.partial(copy, name, getattr(os, name)))
    monkeypatch.setattr(gpupool.linux, "cores", lambda: 16)
    values = np.random.default_rng(0).integers(0, 1 << 30, (600, 2002), np.int32)
    integers = [
        list(values[:, :1001]),
        [x[: 1 + x[0] % 3 * 777] for x in values] + [values[0, :0]] * 9,
        [x[::2] if x[0] % 99 == 0 else x[:1001] for x in values],
        list(values.astype(">i4")),
        [x.reshape(2, -1).T for x in values],
    ]
    others = [list(values.view("M8[s]")), list(values.view("i2,f4,S2"))]
    source = "kernel void k(global const int *x, global int *y) { y[I] = x[I]; }"
    on_device = [
        gpupool.Kernel(source.replace("I", "get_global_id(0)")),
        gpupool.fuse(lambda x: +x),
    ]
    with gpupool.Pool([device]) as pool:
        for task, arrays in [
            *itertools.product(on_device, integers),
            *itertools.product([np.copy], integers + others),
        ]:
            for x, y in zip(arrays, pool.map(task, arrays), strict=True):
                assert y.shape == x.shape and y.astype(x.dtype).tobytes() == x.tobytes()
                assert y.flags.writeable
    assert calls == {"preadv", "pwritev"}


class Refusal(Exception):
    def __init__(self, what, *, why):
        super().__init__(f"{what}: {why}")


@pytest.mark.parametrize("step", ["write", "deliver"])
@pytest.mark.parametrize("error", [MemoryError, lambda: Refusal("a copy", why="no room")])
def test_rows_that_fail_together_each_get_an_error_of_their_own(cpu, monkeypatch, step, error):
    def fail(*args):
        raise error()

    pickling_support.install(MemoryError)  # as importing Dask does
    with gpupool.Pool([cpu]) as pool:
        pool.map(abs, range(ROWS))
        monkeypatch.setattr(staging, step, fail)
        errors = pool.map(abs, range(ROWS), return_exceptions=True)
    assert {repr(e) for e in errors} == {repr(error())}
    assert [e.__notes__ for e in errors] == [[f"gpupool: raised by item {n}"] for n in range(ROWS)]


shape = iter(range(10**6)).__next__  # a global under an innocent name


def peak(x):
    try:
        return x.max()
    except:  # noqa: E722
        return 1


def counter():
    numbers = iter(range(10**6))
    return lambda: next(numbers)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: 2 * x.size + len(x) + x.shape[-1], lambda n: 4),
        (lambda y, a: y.size + a, lambda n: 1 + n % 3),
        (lambda x: x[0], lambda n: n),
        (lambda x: x.max(), lambda n: n),
        (peak, lambda n: n),
        (lambda x: max(x), lambda n: n),
        (lambda x: 1 if x else 0, lambda n: n > 0),
        (lambda x: 1 if x == 5 else 0, lambda n: n == 5),
        (lambda x: 1 if x != 5 else 0, lambda n: n != 5),
        (lambda x: len(f"{x}"), lambda n: len(str(n)) + 2),
        (lambda x: (lambda: x.sum())(), lambda n: n),
        (lambda: shape(), None),
        (counter(), None),
    ],
)
def test_a_function_for_a_scalar_sees_each_row(pool, function, expected):
    source = "kernel void k(global const int *x, int a, int n, global int *y) { *y = n; }"
    task = functools.partial(gpupool.Kernel(source), n=function)
    xs = list(np.arange(ROWS, dtype=np.int32)[:, None])
    for scalars in ([0] * ROWS, [n % 3 for n in range(ROWS)]):
        ys = np.concatenate(pool.map(task, xs, scalars)).tolist()
        if expected is None:
            assert len(set(ys)) > 3
        elif function.__code__.co_argcount == 1 or any(scalars):
            assert ys == [expected(n) for n in range(ROWS)]


def test_an_array_can_be_its_own_rows_grid(pool):
    source = "kernel void k(global const long *n, global int *y) { y[get_global_id(0)] = 1; }"
    kernel = gpupool.Kernel(source, shape=9, grid=lambda n: n)
    ys = pool.map(kernel, np.arange(ROWS)[:, None] % 9)
    assert [y.sum() for y in ys] == [n % 9 for n in range(ROWS)]


@pytest.mark.parametrize("dtype", ["f4", ">i8", "M8[s]", "U3", "i1,f8"])
@pytest.mark.parametrize("lengths", [[1024], [1001], [0, 3000, 777]], ids=str)
@pytest.mark.parametrize("odd", ["none", "strided", "read-only"])
def test_rows_of_a_few_kib_travel_whole_and_own_their_results(pool, dtype, lengths, odd):
    values = np.arange(8000).astype(dtype)
    xs = [values[n : n + lengths[n % len(lengths)]] for n in range(ROWS)]
    if odd == "strided":
        xs[400] = values[::2][: len(xs[400])]
    for x in xs:
        x.flags.writeable = odd != "read-only"
    for x, y in zip(xs, pool.map(np.copy, xs), strict=True):
        assert y.dtype == x.dtype and y.tobytes() == x.tobytes()
        assert y.flags.owndata and y.flags.writeable


@pytest.mark.parametrize("length", [100, 30_000])
def test_one_array_given_twice_is_changed_only_once(pool, length):
    source = """kernel void k(global int *x, global const int *same) {
        int i = get_global_id(0);
        x[i] += 1;
        x[i] += same[i];
    }"""
    task = gpupool.Kernel(source, inout="x")
    x = np.ones(length, np.int32)
    for _ in range(3):
        with pool.batch() as batch:  # keywords are pickled, which keeps the two as one
            for _ in range(60):
                batch.submit(task, x=x, same=x)
        assert (np.array(batch.results) == 3).all()
