"""The pool's life and its calls: order, laziness, memory, futures and errors."""

import concurrent.futures as futures
import itertools
import operator
import os
import sys
import threading
import time
import traceback
from functools import partial

import numpy as np
import psutil
import pytest
from conftest import eventually

import gpupool
from gpupool import GpuPoolError, NoDeviceError, Pool, PoolClosedError, RemoteError

SCALE = """kernel void scale(global const float *x, float by, global float *y) {
    y[get_global_id(0)] = by * x[get_global_id(0)];
}"""
TASKS = {
    "callable": lambda x, by: by * x,
    "on_device": gpupool.on_device(lambda x, by: np.float32(by) * x),
    "Kernel": gpupool.Kernel(SCALE),
    "fuse": gpupool.fuse(lambda x, by: by * x),
}
MAPS = ["map", "imap", "imap_unordered"]
TIMEOUT = 60


def invert(x):
    return 1 / x


@pytest.mark.parametrize("kind", TASKS)
def test_every_call_takes_every_kind_of_task(every, kind):
    xs = [np.full(n, n, np.float32) for n in range(1, 40)]
    task, triple = TASKS[kind], partial(TASKS[kind], by=3)
    with every.batch() as batch:
        batch.map(triple, xs)
    for results in (
        every.map(task, xs, [3] * len(xs)),
        every.map(triple, iter(xs), chunksize=2),
        every.starmap(task, [(x, 3) for x in xs]),
        every.starmap(triple, ([x] for x in xs)),
        list(every.imap(task, xs, itertools.repeat(3))),
        sorted(every.imap_unordered(triple, xs), key=len),
        [every.submit(task, x, by=3).result() for x in xs],
        every.options(retries=0, task_timeout=TIMEOUT).map(triple, xs),
        batch.results,
    ):
        assert [y.tolist() for y in results] == [(3 * x).tolist() for x in xs]
    everywhere = every.run_everywhere(task, xs[1], 3)
    assert [y.tolist() for y in everywhere] == [[6, 6]] * len(every.workers)


@pytest.mark.parametrize("call", MAPS)
@pytest.mark.parametrize("count", [0, 1, 257, 40_000])
def test_any_number_of_items(every, call, count):
    results = list(getattr(every, call)(operator.neg, range(count)))
    if call == "imap_unordered":
        results.sort(reverse=True)
    assert results == [-n for n in range(count)]


def test_any_iterable(pool):
    for iterable in ("ab", {"a": 1}, {1}, np.arange(3), b"ab", range(2)):
        assert pool.map(lambda x: x, iterable) == list(iterable)
    assert pool.starmap(lambda: 7, [()] * 3) == [7] * 3
    assert pool.starmap(operator.add, np.arange(4).reshape(2, 2)) == [1, 5]
    assert pool.submit(dict, fn=1, self=2).result() == {"fn": 1, "self": 2}


def test_results_stay_in_order_when_tasks_end_out_of_order(every):
    slow_first = lambda n: time.sleep(0.3 if n == 0 else 0.002) or n  # noqa: E731
    assert every.map(slow_first, range(50)) == list(range(50))
    assert list(every.imap(slow_first, range(50))) == list(range(50))


@pytest.mark.parametrize("call", MAPS)
def test_wrong_arguments_are_refused_at_the_call(pool, call):
    call = getattr(pool, call)
    with pytest.raises(ValueError, match="different lengths: 2, 3"):
        call(operator.add, [1, 2], [1, 2, 3])
    with pytest.raises(TypeError, match="nothing to map over"):
        call(abs)
    with pytest.raises(TypeError, match="must be callable"):
        call([1], abs)
    with pytest.raises(TypeError, match=r"chunksize=4"):  # multiprocessing's third argument
        call(abs, [1], 4)
    with pytest.raises(ValueError, match="chunksize"):
        call(abs, [1], chunksize=0)


def test_map_over_the_numbers_of_one_array_points_to_map_blocks(pool):
    for kind in ("Kernel", "fuse"):
        with pytest.raises(TypeError, match="map_blocks"):
            pool.map(partial(TASKS[kind], by=2), np.ones(100, np.float32))
        sweep = pool.map(partial(TASKS[kind], np.ones(1, np.float32)), np.float32([2, 3]))
        assert np.concatenate(sweep).tolist() == [2, 3]


def waits_for(path):
    """A task that ends when the test lets it, and makes path.started when it begins."""

    def wait(*args):
        path.with_suffix(".started").touch()
        deadline = time.monotonic() + TIMEOUT
        while not path.exists() and time.monotonic() < deadline:
            time.sleep(0.005)
        return path.exists()

    return wait


@pytest.fixture
def gate(tmp_path):
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()


def test_a_long_task_holds_up_nothing_on_another_device(every, gate):
    long = every.submit(waits_for(gate))
    assert eventually(gate.with_suffix(".started").exists)
    assert [every.submit(abs, -n).result(TIMEOUT / 2) for n in range(20)] == list(range(20))
    assert every.map(abs, range(500)) == list(range(500))
    assert long.running()
    gate.touch()
    assert long.result()


def test_slow_items_among_quick_ones_are_shared_out(every, gate):
    wait = waits_for(gate)  # item 3000 ends only if another worker runs item 3001
    task = lambda n: wait() if n == 3000 else n != 3001 or not gate.touch()  # noqa: E731
    assert all(every.map(task, range(4000)))


def test_imap_unordered_gives_each_result_when_it_is_ready(every, gate):
    wait = waits_for(gate)
    results = every.imap_unordered(lambda n: n or wait(), range(200))
    assert sorted(itertools.islice(results, 199)) == list(range(1, 200))
    gate.touch()
    assert list(results) == [True]


def test_imap_gives_a_result_while_its_input_waits(pool):
    seen = threading.Semaphore(0)

    def conversation():
        for n in range(10):
            yield n
            assert seen.acquire(timeout=TIMEOUT)

    assert [seen.release() or n for n in pool.imap(abs, conversation())] == list(range(10))


def settled(count):
    """The value of a counter once it has stopped growing."""
    before = None
    while before != (before := count()):
        time.sleep(0.4)
    return before


@pytest.mark.parametrize("call", MAPS[1:])
@pytest.mark.parametrize("large", ["input", "result"])
def test_an_endless_input_is_read_within_the_memory_limit(cpu, call, large):
    read = []
    items = (read.append(n) or np.ones(1 << 20, "u1") for n in itertools.count())
    task = len
    if large == "result":
        items = (read.append(n) or 1 << 20 for n in itertools.count())
        task = partial(np.ones, dtype="u1")
    with Pool([cpu], memory_limit=16 << 20) as pool:
        results = getattr(pool, call)(task, items)
        for taken in (50, 100):
            assert len(list(itertools.islice(results, 50))) == 50
            assert settled(read.__len__) - taken <= (20 if large == "result" else 2100)


def test_imap_reads_further_ahead_while_its_reader_keeps_up(pool):
    read = []
    results = pool.imap(abs, (read.append(n) or n for n in range(50_000)))
    assert 256 < max(len(read) - n for n in results) <= 2100


def test_map_reads_a_generator_within_the_memory_limit(cpu, gate):
    read = []
    frames = (read.append(n) or np.ones(1 << 20, "u1") for n in range(100))
    with Pool([cpu], memory_limit=8 << 20) as pool, futures.ThreadPoolExecutor() as thread:
        results = thread.submit(pool.map, waits_for(gate), frames)
        assert eventually(gate.with_suffix(".started").exists)
        ahead = settled(read.__len__)
        gate.touch()
        assert ahead <= 9
        assert results.result() == [True] * 100


def test_submit_waits_at_the_memory_limit(cpu, gate):
    submitted, frame = [], np.ones(1 << 20, "u1")
    with Pool([cpu], memory_limit=8 << 20) as pool, futures.ThreadPoolExecutor() as thread:
        loop = thread.submit(
            lambda: [submitted.append(pool.submit(waits_for(gate), frame)) for _ in range(30)]
        )
        assert eventually(gate.with_suffix(".started").exists)
        ahead = settled(submitted.__len__)
        gate.touch()
        loop.result()
    assert 2 <= ahead <= 8
    assert [future.result() for future in submitted] == [True] * 30


def test_an_item_larger_than_the_limit_runs_alone(cpu):
    def span(x):
        began = time.monotonic()
        time.sleep(0.1)
        return began, time.monotonic()

    items = [np.ones(3 << 20, "u1")] * 4
    with Pool([cpu, cpu], memory_limit=1 << 20) as pool:
        for spans in (pool.map(span, items), list(pool.imap(span, items))):
            assert all(a[1] <= b[0] for a, b in itertools.pairwise(sorted(spans)))


def test_memory_does_not_grow_with_the_work_done(cpu):
    def used():
        processes = (psutil.Process(), psutil.Process(pool.workers[0].pid))
        return sum(process.memory_info().rss for process in processes)

    frame = np.ones(1 << 16, np.float32)
    with Pool([cpu], memory_limit=8 << 20) as pool:
        sizes = []
        for count in (100, 400):
            for task in TASKS.values():
                assert sum(1 for _ in pool.imap(task, [frame] * count, range(count))) == count
            for n in range(count // 2):
                pool.submit(partial(len, frame + n)).result()
            sizes.append(used())
    assert sizes[1] - sizes[0] < 40 << 20


def test_leaving_an_imap_stops_reading_its_input(pool):
    read = []
    for n in pool.imap(abs, (read.append(n) or n for n in itertools.count())):
        if n == 5:
            break
    assert settled(read.__len__) < 5000
    results = pool.imap(abs, itertools.count())
    results.close()
    assert list(results) == []


@pytest.mark.parametrize("limit", [None, 1 << 20])
def test_one_imap_may_feed_another(cpu, limit):
    with Pool([cpu], memory_limit=limit) as pool:
        frames = pool.imap(lambda n: np.full(100_000, n), range(60))
        assert list(pool.imap(np.max, pool.imap(np.negative, frames))) == list(range(0, -60, -1))
        frames = pool.imap(lambda n: np.full(100_000, n), range(60))
        assert [pool.submit(np.max, x).result() for x in frames] == list(range(60))
        assert pool.map(np.max, pool.imap(np.ones, [100_000] * 20)) == [1] * 20


def test_a_callback_may_submit_and_wait(pool):
    results = []

    def chain(future):
        results.append(pool.submit(operator.neg, future.result()).result(TIMEOUT))

    for n in range(40):
        pool.submit(lambda n: time.sleep(0.002) or n, n).add_done_callback(chain)
    assert eventually(lambda: len(results) == 40)
    assert sorted(results) == list(range(-39, 1))


def test_futures_work_with_the_standard_library(every):
    pending = [every.submit(invert, n) for n in range(20)]
    assert all(isinstance(future, futures.Future) for future in pending)
    assert set(futures.as_completed(pending, TIMEOUT)) == set(pending)
    assert type(pending[0].exception()) is ZeroDivisionError
    assert not pending[1].cancel()
    assert not pending[1].abort()
    assert pending[1].result() == 1


def test_a_cancelled_task_never_runs(pool, gate, tmp_path):
    running = pool.submit(waits_for(gate))
    assert eventually(gate.with_suffix(".started").exists)
    queued = pool.submit((tmp_path / "ran").touch)
    with pytest.raises(TimeoutError):
        running.result(0.01)
    assert not running.cancel()
    assert queued.cancel()
    assert futures.wait([queued], TIMEOUT).done
    gate.touch()
    assert running.result()
    assert not pool.submit((tmp_path / "ran").exists).result()


@pytest.mark.parametrize("call", MAPS)
def test_an_exception_keeps_its_type_and_says_where(pool, device, call):
    with pytest.raises(ZeroDivisionError) as caught:
        list(getattr(pool, call)(invert, [2, 1, 0, 1]))
    text = "".join(traceback.format_exception(caught.value))
    assert "return 1 / x" in text
    assert f"item 2 on {device}" in text


def test_map_raises_one_items_own_error_when_many_fail(pool):
    with pytest.raises(ValueError) as caught:
        pool.map(int, [f"x{n}" if n % 4 else "1" for n in range(400)])
    item = int(str(caught.value).split("'")[1][1:])
    assert item % 4 and f"item {item} on" in caught.value.__notes__[-1]


def test_imap_gives_the_results_before_an_error(every):
    results = every.imap(invert, [1] * 99 + [0, 1])
    assert list(itertools.islice(results, 99)) == [1] * 99
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_an_exception_is_not_retried_and_stops_the_map(pool, tmp_path):
    def task(n):
        with open(tmp_path / "log", "a") as log:
            print(n, file=log)
        time.sleep(0.01)
        return 1 / n

    with pytest.raises(ZeroDivisionError):
        pool.map(task, range(2000))
    ran = pool.submit((tmp_path / "log").read_text).result().split()
    assert ran.count("0") == 1
    assert len(ran) < 1000


@pytest.mark.parametrize("call", MAPS[:2])
def test_return_exceptions_puts_each_error_in_its_place(every, call):
    items = [1, 0, threading.Lock(), 2] * 100
    results = getattr(every, call)(invert, items, return_exceptions=True)
    assert list(map(type, results)) == [float, ZeroDivisionError, TypeError, float] * 100


@pytest.mark.parametrize("call", MAPS)
def test_an_error_from_the_input_reaches_the_caller(pool, call):
    with pytest.raises(ZeroDivisionError):
        list(getattr(pool, call)(abs, (1 / n for n in (2, 1, 0)), return_exceptions=True))


def test_stop_iteration_in_a_task_is_not_the_end_of_an_imap(pool):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(pool.imap(lambda n: next(iter(())), range(3)))


def test_an_exception_keeps_its_class_attributes_and_cause(pool):
    class Refused(Exception):
        def __init__(self, code, *, frame):
            super().__init__(f"code {code}")
            self.code, self.frame = code, frame

    def refuse():
        raise Refused(7, frame=np.arange(3)) from KeyError("why")

    error = pool.submit(refuse).exception()
    assert (type(error), str(error), error.code) == (Refused, "code 7", 7)
    assert (error.frame.tolist(), type(error.__cause__)) == ([0, 1, 2], KeyError)
    missing = pool.submit(open, "/no/such/file").exception()
    assert (type(missing), missing.filename) == (FileNotFoundError, "/no/such/file")


def test_what_cannot_travel_fails_one_task_and_the_pool_goes_on(pool):
    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    def raise_a_lock():
        raise ValueError("see", threading.Lock())

    def error_of(*call):
        error = pool.submit(*call).exception(TIMEOUT)
        return "".join(traceback.format_exception_only(error))

    lock, unloadable, pid = threading.Lock(), Unloadable(), pool.workers[0].pid
    assert "lambda> cannot be pickled" in error_of(lambda: lock)
    assert "an argument cannot be pickled" in error_of(id, [lock])
    assert "result cannot be pickled" in error_of(threading.Lock)
    assert "result cannot be pickled" in error_of(lambda: gpupool.current().context)
    assert "unpickle the function" in error_of(lambda: unloadable)
    assert "not a number" in error_of(id, unloadable)
    assert "could not be unpickled" in error_of(Unloadable)
    assert "task cannot use one" in error_of(lambda: pool.map(abs, [1]))
    assert "task cannot use a pool" in error_of(lambda: gpupool.Pool().start())
    assert "SystemExit: 3" in error_of(sys.exit, 3)
    with pytest.raises(RemoteError, match=r"(?s)raise_a_lock.*ValueError.*see"):
        pool.submit(raise_a_lock).result()
    assert pool.submit(os.getpid).result() == pid


def test_run_everywhere_and_options_choose_workers(every):
    where = lambda *_: (gpupool.current().index, gpupool.current().device, os.getpid())  # noqa: E731
    workers = [(worker.index, worker.device, worker.pid) for worker in every.workers]
    assert every.run_everywhere(where) == workers
    for worker, expected in zip(every.workers, workers, strict=True):
        assert set(every.options(device=worker).map(where, range(50))) == {expected}
        for selection in (worker.device, [worker.device.index], worker.device.__eq__):
            view = every.options(device=selection).options(retries=1)
            assert {device for _, device, _ in view.map(where, range(50))} == {worker.device}
            assert view.run_everywhere(where) == [w for w in workers if w[1] == worker.device]
    with pytest.raises(NoDeviceError, match=r"(?s)'abacus'.*device \d"):
        every.options(device="abacus").map(abs, [1])
    with pytest.raises(ZeroDivisionError):
        every.run_everywhere(invert, 0)


def test_many_threads_may_share_a_pool_that_has_not_started(cpu):
    def use(n):
        x = np.full(n * 5000 + 1, n, np.float32)
        task = partial(TASKS[sorted(TASKS)[n % 4]], by=n)
        ys = [*pool.map(task, [x] * 20), *pool.imap(task, [x] * 20), pool.submit(task, x).result()]
        return all(np.array_equal(y, n * x) for y in ys), pool.workers[0].pid

    pool = Pool([cpu], workers_per_device=2)
    with futures.ThreadPoolExecutor(8) as threads:
        results = set(threads.map(use, range(24)))
    assert results == {(True, pool.workers[0].pid)}
    pool.close()


def test_the_constructor_starts_nothing_and_a_closed_pool_refuses_calls(cpu):
    before = psutil.Process().children()
    pool = Pool([cpu])
    view = pool.options(retries=0)
    assert psutil.Process().children() == before
    assert view.map(abs, [-1]) == [1]
    assert pool.start() is pool
    pool.close()
    pool.close()
    pool.terminate()
    assert psutil.Process().children() == before
    for call in (pool.submit, pool.map, pool.imap, pool.starmap, pool.run_everywhere, view.map):
        with pytest.raises(PoolClosedError):
            call(abs, [1])
    with pytest.raises(PoolClosedError), pool:
        pass


def test_a_clean_exit_waits_for_submitted_work(cpu):
    late = []
    with Pool([cpu]) as pool:
        pending = [pool.submit(lambda n: time.sleep(0.02) or n, n) for n in range(10)]
        pending[-1].add_done_callback(lambda _: late.append(pool.submit(abs, -1).result()))
        stream = pool.imap(abs, range(2))
    assert [future.result(0) for future in pending] == list(range(10))
    assert (late, list(stream)) == ([1], [0, 1])


def test_an_imap_read_after_the_pool_closed_never_ends_short_in_silence(cpu):
    with Pool([cpu]) as pool:
        stream = pool.imap(abs, range(100_000))
    with pytest.raises(PoolClosedError):
        list(stream)


def test_an_exit_by_exception_stops_the_work(cpu, gate):
    with pytest.raises(KeyError), Pool([cpu]) as pool:
        done = pool.submit(abs, -1)
        done.result()
        pending = [pool.submit(waits_for(gate)) for _ in range(3)]
        raise KeyError
    assert done.result() == 1
    assert [type(future.exception(0)) for future in pending] == [PoolClosedError] * 3


def test_terminate_wakes_calls_that_wait(cpu, gate):
    frames = [np.ones(1 << 20)] * 5
    with Pool([cpu], memory_limit=1 << 20) as pool, futures.ThreadPoolExecutor() as threads:
        calls = [
            threads.submit(pool.map, waits_for(gate), frames),
            threads.submit(lambda: list(pool.imap(waits_for(gate), frames))),
            threads.submit(lambda: [pool.submit(waits_for(gate), x) for x in frames][-1].result()),
        ]
        assert eventually(gate.with_suffix(".started").exists)
        pool.terminate()
        assert [type(call.exception(TIMEOUT)) for call in calls] == [PoolClosedError] * 3


def test_a_pool_that_is_dropped_finishes_its_work(cpu):
    assert Pool([cpu]).submit(lambda: time.sleep(0.2) or 1).result() == 1
    assert list(Pool([cpu]).imap(abs, range(300))) == list(range(300))


def test_the_initializer_runs_once_in_each_worker(cpu):
    def initialize(name, table):
        gpupool.current().state.setdefault("calls", []).append((name, table.sum()))

    with Pool([cpu], workers_per_device=2, initializer=initialize, initargs=("a", np.ones(3))) as p:
        p.map(abs, range(100))
        assert p.run_everywhere(lambda: gpupool.current().state["calls"]) == [[("a", 3)]] * 2
        assert len({worker.pid for worker in p.workers}) == 2


def test_an_initializer_that_raises_gives_one_error(cpu, tmp_path):
    def initialize():
        (tmp_path / str(os.getpid())).touch()
        raise KeyError("no licence")

    with pytest.raises(KeyError, match=r"(?s)no licence.*initializer"):
        Pool([cpu], initializer=initialize).map(abs, [1])
    assert len(list(tmp_path.iterdir())) == 1


def test_max_tasks_per_worker_gives_fresh_processes(cpu):
    with Pool([cpu], max_tasks_per_worker=4) as pool:
        pids = pool.map(lambda _: os.getpid(), range(10))
    assert [len(list(group)) for _, group in itertools.groupby(pids)] == [4, 4, 2]


@pytest.mark.parametrize(
    "setting",
    [
        {"workers_per_device": 0},
        {"workers_per_device": 1.5},
        {"workers_per_device": None},
        {"retries": -1},
        {"task_timeout": 0},
        {"task_timeout": "5"},
        {"stall_timeout": float("nan")},
        {"start_timeout": None},
        {"memory_limit": "4GB"},
        {"memory_limit": float("inf")},
        {"max_tasks_per_worker": 0},
        {"initializer": "setup"},
    ],
    ids=str,
)
def test_a_wrong_setting_is_refused_by_name(setting):
    with pytest.raises((TypeError, ValueError), match=next(iter(setting))):
        Pool(**setting)


def test_every_error_of_the_pool_has_one_base():
    errors = [getattr(gpupool, name) for name in gpupool.__all__ if name.endswith("Error")]
    assert len(errors) >= 10
    assert all(issubclass(error, GpuPoolError) for error in errors)
