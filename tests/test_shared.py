"""Shared arrays and broadcasts."""

import gc
import os
import signal
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from conftest import eventually

import gpupool

ADD = gpupool.Kernel("""
kernel void add(global const float *x, global const float *y, global float *sum) {
    size_t i = get_global_id(0);
    sum[i] = x[i] + y[i];
}""")
ADDERS = {
    "callable": lambda x, y: x + y,
    "on_device": gpupool.on_device(lambda x, y: x + y),
    "kernel": ADD,
    "fuse": gpupool.fuse(lambda x, y: x + y),
}
kinds = pytest.mark.parametrize("add", ADDERS.values(), ids=ADDERS)
sizes = pytest.mark.parametrize("size", [10, 300_000])
same = partial(np.testing.assert_array_equal, strict=True)


def segment_inode(array):
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, _, _, inode = line.split()[:5]
        start, stop = (int(address, 16) for address in span.split("-"))
        if start <= array.ctypes.data < stop:
            return inode


def holders(inode, pool):
    """The processes that map a segment."""
    pids = [os.getpid(), *(worker.pid for worker in pool.workers)]
    maps = {pid: Path(f"/proc/{pid}/maps").read_text().splitlines() for pid in pids}
    return [p for p in pids if any(x.split()[4] == inode and "memfd" in x for x in maps[p])]


def test_making_shared_arrays(every):
    same(every.zeros((2, 3), np.int16), np.zeros((2, 3), np.int16))
    same(every.zeros(()), np.zeros(()))
    same(every.empty((0, 3), "i2,f8"), np.empty((0, 3), "i2,f8"))
    original = np.arange(6).reshape(2, 3).T
    shared = every.asarray(original)
    same(shared, original)
    assert type(shared) is np.ndarray and not np.shares_memory(shared, original)
    assert every.asarray(shared) is shared
    assert np.shares_memory(every.asarray(shared[1:]), shared)
    same(every.asarray(shared, np.float32), original.astype(np.float32))
    same(every.asarray([1.5]), np.array([1.5]))


def test_what_cannot_be_shared(every):
    with pytest.raises(TypeError, match="Python objects"):
        every.zeros(3, object)
    with pytest.raises(TypeError, match="mask"):
        every.asarray(np.ma.masked_all(3))
    with pytest.raises(ValueError, match="negative"):
        every.zeros((-1, -1))
    with pytest.raises(MemoryError):
        every.empty(1 << 50)


@pytest.mark.parametrize(
    "view",
    [lambda x: x, lambda x: x[2:4], lambda x: x[::-2, 1::2], lambda x: x.T, lambda x: x[1, 1, ...]],
)
def test_a_callable_writes_to_any_view_however_it_is_passed(pool, view):
    def increment(x):
        x += 1

    shared, expected = pool.zeros((6, 5)), np.zeros((6, 5))
    x = view(shared)
    pool.submit(increment, x).result()
    pool.submit(partial(increment, x=x)).result()
    pool.submit(lambda nested: increment(nested["x"][0]), {"x": [x]}).result()
    pool.submit(lambda: increment(x)).result()
    view(expected)[...] = 4
    same(shared, expected)


def test_a_read_only_view_stays_so(pool):
    with pytest.raises(ValueError, match="read-only"):
        pool.submit(lambda x: x.fill(1), np.broadcast_to(pool.zeros(5), 5)).result()


@kinds
@sizes
def test_each_call_sees_the_present_content(pool, add, size):
    x, ones = pool.zeros(2 * size + 1, np.float32), np.ones(size, np.float32)
    for step in range(2):
        x[:] = np.arange(len(x)) + step
        for view in x[:size], x[1 : size + 1], x[:0:-2]:
            same(pool.submit(add, view, ones).result(), view + 1)
            same(pool.submit(partial(add, view), ones).result(), view + 1)


@sizes
def test_device_tasks_write_to_a_copy(pool, size):
    source = "kernel void bump(global float *x) { x[get_global_id(0)] += 1; }"
    shared = pool.zeros(size, np.float32)
    for bump in gpupool.Kernel(source, inout="x"), gpupool.on_device(lambda x: x.fill(1)):
        same(pool.submit(bump, shared).result(), np.ones(size, np.float32))
        same(pool.map_blocks(bump, shared), np.ones(size, np.float32))
    assert not shared.any()


def test_a_returned_shared_array_is_an_ordinary_one(pool):
    shared = pool.zeros(100_000)
    result = pool.submit(lambda x: x, shared).result()
    shared[:] = 1
    assert not result.any()


def test_a_cpu_kernel_computes_on_shared_arrays_in_place(cpu):
    gap = gpupool.Kernel("""
    kernel void gap(global const long *x, global long *y) {
        y[get_global_id(0)] = (long)y - (long)x;
    }""")
    with gpupool.Pool([cpu]) as pool:
        x, y = pool.zeros((2, 1 << 18), np.int64)
        assert (pool.map_blocks(gap, x, out=y) == x.nbytes).all()


def test_shared_arrays_outlive_the_pool_and_suit_another(cpu):
    with gpupool.Pool([cpu]) as pool:
        view = pool.zeros(1_000_000)[5:10]
        pool.submit(lambda x: x.fill(1), view).result()
    del pool
    gc.collect()
    view += 1
    with gpupool.Pool([cpu]) as pool:
        assert pool.submit(np.sum, view).result() == 10


@kinds
@pytest.mark.parametrize("passed", ["as argument", "by partial", "as out"])
def test_the_last_view_frees_it_everywhere(pool, add, passed):
    shared, ones = pool.zeros(1 << 19, np.float32), np.ones(1 << 19, np.float32)
    inode = segment_inode(shared)
    if passed == "as out":
        pool.map_blocks(add, ones, ones, out=shared)
    elif passed == "by partial":
        pool.submit(partial(add, shared), ones).result()
    else:
        pool.submit(add, shared, ones).result()
    view = shared[:1]
    del shared
    assert len(holders(inode, pool)) == 2
    del view
    assert eventually(lambda: not holders(inode, pool), 5)


def test_a_lost_callable_that_could_write_is_not_run_again(cpu, tmp_path):
    def increment_and_die_once(x, marker):
        if x.flags.writeable:
            x += 1
        if not (tmp_path / marker).exists():
            (tmp_path / marker).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return x

    with gpupool.Pool([cpu]) as pool:
        x = pool.zeros(1)
        calls = [
            lambda: pool.submit(increment_and_die_once, x, "argument").result(),
            lambda: pool.map(partial(increment_and_die_once, x), ["bound"]),
            lambda: pool.map_blocks(increment_and_die_once, x, "blocks"),
        ]
        for count, call in enumerate(calls, 1):
            with pytest.raises(gpupool.CrashError, match="not run again"):
                call()
            assert x[0] == count

        x[0] = 0
        read_only = np.broadcast_to(x, 1)
        assert pool.submit(increment_and_die_once, read_only, "read-only").result() == 0
        vouched = pool.options(retries=1)
        assert vouched.submit(increment_and_die_once, x, "vouched").result() == 2


def test_writers_that_only_shared_the_lost_worker_run_once(cpu):
    def increment(x, fatal):
        x += 1
        if fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    with gpupool.Pool([cpu]) as pool:
        counts = pool.zeros((100, 1))
        results = pool.map(increment, counts, np.arange(100) == 60, return_exceptions=True)
    assert [index for index, error in enumerate(results) if error] == [60]
    assert (counts == 1).all()


@kinds
@sizes
def test_a_broadcast_is_a_snapshot_that_any_argument_can_be(pool, add, size):
    original = np.arange(size, dtype=np.float32)
    table, ones = pool.broadcast(original), np.ones(size, np.float32)
    expected = original + 1
    original[:] = 0
    results = [
        pool.submit(add, ones, y=table).result(),
        *pool.map(add, [ones] * 5, table),
        *pool.imap(partial(add, table), [ones] * 5),
        *pool.starmap(add, [(table, ones)]),
    ]
    same(np.stack(results), np.tile(expected, (12, 1)))


def test_a_broadcast_of_a_shared_array_is_a_snapshot_too(pool):
    shared = pool.zeros(4)
    table = pool.broadcast(shared)
    shared[:] = 1
    assert pool.submit(lambda nested: nested["table"].sum(), {"table": table}).result() == 0
    assert pool.submit(lambda: table.sum()).result() == 0


@sizes
def test_a_broadcast_is_read_only_and_uploaded_once(pool, size):
    table = pool.broadcast(np.zeros(size, np.float32))
    for write in lambda x: x.fill(1), gpupool.on_device(lambda x: x.fill(1)):
        with pytest.raises(ValueError, match="read-only"):
            pool.submit(write, table).result()

    @gpupool.on_device
    def buffer_address(x):
        # Kept, so that no later buffer can take its address.
        gpupool.current().state.setdefault("buffers", []).append(x.base_data)
        return x.base_data.int_ptr

    assert len({pool.submit(buffer_address, table).result() for _ in range(3)}) == 1
    pool.submit(lambda: gpupool.current().state.pop("buffers").clear()).result()


def test_release_waits_for_submitted_work_and_frees_everywhere(pool):
    table = pool.broadcast(np.ones(1 << 19, np.float32))
    inode = segment_inode(table.array)
    pool.submit(time.sleep, 0.1)
    ones = np.ones(table.shape, table.dtype)
    futures = [pool.submit(partial(add, table), ones) for add in ADDERS.values()]
    pool.release(table)
    pool.release(table)
    assert all((future.result() == 2).all() for future in futures)
    assert eventually(lambda: not holders(inode, pool), 5)
    with pytest.raises(ValueError, match="released"):
        pool.submit(np.sum, table).result()
    with pytest.raises(TypeError, match="actor or a broadcast"):
        pool.release(np.ones(3))


def test_a_new_worker_gets_the_broadcast_again(cpu):
    with gpupool.Pool([cpu], max_tasks_per_worker=1) as pool:
        table = pool.broadcast(np.ones(10, np.float32))
        results = pool.map(ADD, np.ones((2, 10), np.float32), table)
        same(np.stack(results), np.full((2, 10), 2, np.float32))
        assert pool.workers[0].restarts
