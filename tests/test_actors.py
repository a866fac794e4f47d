"""Actors: order, placement, loss, and checkpoints."""

import ctypes
import gc
import os
import signal
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from conftest import all_devices, eventually

import gpupool
from gpupool import CrashError, HangError, StateLostError

SOURCE = """
kernel void advance(global uint *x, uint n) {
    size_t i = get_global_id(0);
    x[i] = 3 * x[i] + n;
}"""


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def first_time(marker):
    seen = marker.exists()
    marker.touch()
    return not seen


def kill_worker(pool, index=0):
    before = pool.workers[index]
    os.kill(before.pid, signal.SIGKILL)
    assert eventually(lambda: pool.workers[index].restarts > before.restarts)


def classes():
    """Made in a function, so that they travel by value as a script's do."""

    class Log:
        def __init__(self, *items, setup=None):
            self.items = list(items)
            if setup:
                setup(self)

        def add(self, item):
            self.items.append(item)
            return len(self.items)

        def read(self):
            return self.items

        def run(self, function, *args):
            return function(self, *args)

        def where(self):
            return gpupool.current().index

    class Field:
        @gpupool.on_device
        def __init__(self, x):
            self.x, self.program = x, gpupool.current().build(SOURCE)

        def step(self, n):
            self.program.advance(self.x.queue, self.x.shape, None, self.x.data, np.uint32(n))

        @gpupool.on_device
        def add(self, y):
            self.x += y
            return self.x

        def read(self):
            return self.x

    return Log, Field


Log, Field = classes()


@pytest.fixture
def single(cpu):
    with gpupool.Pool([cpu]) as pool:
        yield pool


@pytest.fixture
def pair(cpu):
    """Two workers, on different devices if there are two CPU drivers."""
    others = [d for d in all_devices() if d.kind == "cpu" and d.platform != cpu.platform]
    with gpupool.Pool([cpu, (others or [cpu])[0]]) as pool:
        yield pool


def test_queued_calls_run_in_order(pool):
    log = pool.actor(partial(Log, "a"), "b")
    futures = [log.add(item=n) for n in range(3000)]
    assert [future.result() for future in futures] == list(range(3, 3003))
    assert log.read().result() == ["a", "b", *range(3000)]


def test_a_finished_call_means_that_those_before_it_are_finished(pool):
    log = pool.actor(Log)
    for _ in range(5):
        large = log.run(lambda self: np.ones(4 << 20))
        log.add(0).result()
        assert large.done()


def test_calls_from_many_threads_keep_each_threads_order(pool):
    log = pool.options(checkpoint_every=100).actor(Log)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: [log.add((name, n)) for n in range(300)], "abcd"))
    items = log.read().result()
    assert all([n for who, n in items if who == name] == list(range(300)) for name in "abcd")


@pytest.mark.parametrize("size", [5, 300_000])
def test_state_stays_on_the_device_and_results_are_snapshots(pool, size):
    buffer = np.zeros(size, np.uint32)
    field, futures = pool.actor(Field, buffer), []
    for n in range(1, 20):
        buffer[:] = n
        field.step(1)
        futures.append(field.add(buffer))
    expected = np.zeros(size, np.uint32)
    for n, future in enumerate(futures, 1):
        expected = 3 * expected + 1 + n
        np.testing.assert_array_equal(future.result(), expected, strict=True)


def test_an_exception_leaves_the_actor_alive(pool):
    log = pool.actor(Log)
    log.add(1)
    failures = {
        ZeroDivisionError: log.run(lambda self: 1 / 0),
        TypeError: log.add(threading.Lock()),
        gpupool.BuildError: log.run(lambda self: gpupool.current().build("not C")),
    }
    log.add(2)
    for kind, future in failures.items():
        assert isinstance(future.exception(), kind)
    assert log.read().result() == [1, 2]


def test_a_failure_that_nobody_reads_is_logged_once(pool, caplog):
    log = pool.actor(Log)
    log.run(lambda self: [][0]).exception()
    with pytest.raises(IndexError):
        log.run(lambda self: [][0]).result()
    for _ in range(3):
        log.run(lambda self: 1 / 0)
    log.read().result()
    assert eventually(lambda: gc.collect() >= 0 and caplog.messages)
    [message] = caplog.messages
    assert "dropped unread: ZeroDivisionError" in message


def test_mistakes(pool):
    with pytest.raises(ZeroDivisionError):
        pool.actor(Log, setup=lambda self: 1 / 0)
    with pytest.raises(TypeError, match="takes a class"):
        pool.actor(lambda: Log())
    log = pool.actor(Log)
    with pytest.raises(AttributeError, match="no method 'items'"):
        log.items  # noqa: B018
    with pytest.raises(TypeError, match="only in the process that made it"):
        pool.submit(print, log).result()


def test_a_waiting_call_can_be_cancelled(pool, tmp_path):
    log = pool.actor(Log)
    log.run(lambda self: eventually((tmp_path / "go").exists))
    futures = [log.add(n) for n in range(3000)]
    assert futures[-2].cancel()
    (tmp_path / "go").touch()
    assert log.read().result() == [*range(2998), 2999]


def test_ctrl_c_drops_the_waiting_calls_and_keeps_the_state(pool, tmp_path):
    log = pool.actor(Log)
    log.run(lambda self: eventually((tmp_path / "go").exists))
    futures = [log.add(n) for n in range(3000)]
    main = threading.main_thread().ident
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(1, signal.pthread_kill, (main, signal.SIGINT)).start()
        futures[-1].result()
    (tmp_path / "go").touch()
    kept = log.read().result()
    assert len(kept) < 3000 and kept == list(range(len(kept)))
    assert all(future.cancelled() for future in futures[len(kept) :])


@pytest.mark.parametrize("how", ["release", "drop"])
def test_freeing_follows_the_queued_calls(pool, tmp_path, how):
    def watch(self):
        import weakref

        self.cycle = self
        weakref.finalize(self, (tmp_path / "freed").touch)

    log = pool.actor(Log, setup=watch)
    log.run(lambda self: time.sleep(0.1))
    last = log.add(1)
    if how == "release":
        pool.release(log)
        assert (tmp_path / "freed").exists()
        pool.release(log)
        with pytest.raises(StateLostError, match="released"):
            log.add(2)
    del log
    gc.collect()
    assert last.result() == 1
    assert eventually((tmp_path / "freed").exists)


def test_actors_spread_outnumber_the_workers_and_can_be_placed(pair):
    logs = [pair.actor(Log, n) for n in range(6)]
    assert sorted(log.where().result() for log in logs) == [0, 0, 0, 1, 1, 1]
    assert [log.read().result() for log in logs] == [[n] for n in range(6)]
    for worker in pair.workers:
        assert pair.options(device=worker).actor(Log).where().result() == worker.index
        placed = pair.options(device=[worker.device]).actor(Log)
        assert pair.workers[placed.where().result()].device == worker.device


def test_a_host_takes_ordinary_tasks_only_when_no_other_worker_could(pair, tmp_path):
    def where(_):
        time.sleep(0.01)
        return gpupool.current().index

    log = pair.actor(Log)
    host = log.where().result()
    assert set(pair.map(where, range(20))) == {1 - host}
    assert pair.run_everywhere(where, 0) == [0, 1]
    pair.submit(lambda: first_time(tmp_path / "a") and die()).result()
    assert pair.submit(lambda: (first_time(tmp_path / "b") and die()) or where(0)).result() != host
    second = pair.actor(Log)
    assert set(pair.map(where, range(50))) == {0, 1}
    pair.release(log)
    assert set(pair.map(where, range(20))) == {host}
    assert second.add(0).result() == 1


def test_a_host_is_not_recycled(cpu):
    with gpupool.Pool([cpu], max_tasks_per_worker=2) as pool:
        log = pool.actor(Log)
        assert [log.add(n).result() for n in range(5)] == [1, 2, 3, 4, 5]
        assert pool.map(abs, range(5)) == list(range(5))
        assert pool.workers[0].restarts == 0
        pool.release(log)
        assert eventually(lambda: pool.workers[0].restarts)


def test_close_waits_for_calls_and_terminate_fails_them(cpu, tmp_path):
    with gpupool.Pool([cpu]) as pool:
        log = pool.options(checkpoint_every=3).actor(Log)
        log.run(lambda self: first_time(tmp_path / "died") and die())
        futures = [log.add(n) for n in range(10)]
    assert [future.result(0) for future in futures] == list(range(1, 11))
    with pytest.raises(gpupool.PoolClosedError):
        log.read()
    pool.release(log)

    with gpupool.Pool([cpu]) as pool:
        log = pool.actor(Log)
        futures = [log.run(lambda self: time.sleep(100)) for _ in range(3)]
        pool.terminate()
    assert all(isinstance(future.exception(0), gpupool.PoolClosedError) for future in futures)


def test_by_default_a_loss_fails_pending_and_later_calls(single):
    log, idle = single.actor(Log), single.actor(Log)
    assert log.add(0).result() == 1
    pending = [log.run(lambda self: die()), *(log.add(n) for n in range(100))]
    for future in [*pending, idle.read()]:
        with pytest.raises(StateLostError, match="checkpoint_every") as caught:
            future.result()
        assert isinstance(caught.value.__cause__, CrashError)
    assert isinstance(log.read().exception(), StateLostError)
    single.release(log)
    assert single.actor(Log).add(0).result() == 1


def test_a_lost_constructor_is_retried_unless_it_could_write(single, tmp_path):
    log = single.actor(Log, 1, setup=lambda self: first_time(tmp_path / "died") and die())
    assert log.read().result() == [1]

    def increment_and_die(self):
        self.items[0] += 1
        die()

    shared = single.zeros(1)
    with pytest.raises(CrashError):
        single.actor(Log, shared, setup=increment_and_die)
    assert shared[0] == 1


@pytest.mark.parametrize("every_n", [1, 7, 1000])
def test_kills_at_any_time_change_nothing(single, every_n):
    start = np.arange(50_000, dtype=np.uint32)
    fields = [single.options(checkpoint_every=every_n, retries=9).actor(Field, start) for _ in "ab"]
    expected, futures = start, []
    for n in range(90):
        expected = 3 * expected + n + start
        for field in fields:
            field.step(n)
            futures.append((field.add(start), expected))
        if n == 60:
            futures[-1][0].result()
        if n in (30, 60, 80):
            futures[2 * n - 20][0].result()
            kill_worker(single)
    for future, expected in futures:
        np.testing.assert_array_equal(future.result(), expected)


def test_only_the_calls_since_the_checkpoint_are_replayed(single, tmp_path):
    def note(self, n):
        with open(tmp_path / "runs", "a") as file:
            print(n, file=file)
        self.items.append(n)
        if n == 5:
            raise KeyError(n)

    log = single.options(checkpoint_every=4).actor(Log)
    futures = [log.run(note, n) for n in range(7)]
    assert [n for n, future in enumerate(futures) if future.exception()] == [5]
    kill_worker(single)
    assert log.read().result() == list(range(7))
    assert (tmp_path / "runs").read_text().split() == list("0123456456")


def test_a_deadlock_and_an_endless_call_are_replayed_past(cpu, tmp_path):
    def deadlock_once(self):
        self.items.append("deadlock")
        if first_time(tmp_path / "deadlock"):
            mutex = ctypes.create_string_buffer(64)
            for _ in range(2):
                ctypes.PyDLL(None).pthread_mutex_lock(mutex)

    with gpupool.Pool([cpu], stall_timeout=2) as pool:
        log = pool.options(checkpoint_every=10).actor(Log, 0)
        log.run(deadlock_once)
        assert log.read().result() == [0, "deadlock"]

        log = pool.options(checkpoint_every=10, task_timeout=2, retries=0).actor(Log, 0)
        endless = log.run(lambda self: self.items.append("half done") or time.sleep(100))
        log.add(1)
        assert isinstance(endless.exception(), HangError)
        assert log.read().result() == [0, 1]


def test_a_call_that_always_crashes_fails_alone_and_leaves_no_trace(single):
    log = single.options(checkpoint_every=5, retries=1).actor(Log)
    futures = [
        log.add(0),
        log.run(lambda self: self.items.append("half done") or die()),
        log.add(1),
    ]
    assert isinstance(futures[1].exception(), CrashError)
    assert futures[1].exception().attempts == 2
    assert log.read().result() == [0, 1]


def test_an_aborted_call_leaves_no_trace(single, tmp_path):
    def endless(self):
        self.items.append("half done")
        (tmp_path / "begun").touch()
        time.sleep(100)

    log = single.options(checkpoint_every=5).actor(Log, 0)
    future = log.run(endless)
    log.add(1)
    assert eventually((tmp_path / "begun").exists) and future.abort()
    with pytest.raises(CancelledError):
        future.result()
    assert log.read().result() == [0, 1]


def test_an_actor_changes_device_only_if_need_be(pair):
    first, second = pair.workers
    logs = [pair.options(checkpoint_every=2).actor(Log) for _ in range(4)]
    homes = [log.where().result() for log in logs]
    kill_worker(pair, homes[0])
    assert [log.where().result() for log in logs] == homes

    log = logs[homes.index(first.index)]
    log.add(0)
    log.run(lambda self: self.where() == first.index and die()).result()
    assert (log.where().result(), log.read().result()) == (second.index, [0])


def test_an_actor_leaves_a_retired_device(cpu, tmp_path):
    def start():
        if (tmp_path / "broken").exists() and gpupool.current().index == 0:
            raise OSError("the device is gone")

    with gpupool.Pool([cpu], workers_per_device=2, initializer=start) as pool:
        safe = pool.options(checkpoint_every=2)
        field = safe.actor(Field, np.ones(4, np.uint32))
        pinned = safe.options(device=pool.workers[0]).actor(Log)
        for n in range(3):
            field.step(n).result()
        (tmp_path / "broken").touch()
        kill_worker(pool, 0)
        assert field.read().result().tolist() == [32] * 4
        assert isinstance(pinned.read().exception(), StateLostError)


@pytest.mark.parametrize("raises", ["at first", "in the replay"])
def test_a_replay_that_goes_differently_is_not_silent(single, tmp_path, raises):
    def fickle(self):
        if first_time(tmp_path / "ran") == (raises == "at first"):
            raise OSError("no such file")
        self.items.append(0)

    log = single.options(checkpoint_every=10).actor(Log)
    log.run(fickle).exception()
    kill_worker(single)
    for future in [log.read() for _ in range(20)]:
        with pytest.raises(StateLostError, match="replay"):
            future.result()


def test_a_checkpoint_keeps_views_and_attaches_the_worker_anew(single):
    def setup(self):
        import pyopencl as cl
        import pyopencl.array
        from pyopencl.elementwise import ElementwiseKernel

        here = self.here = gpupool.current()
        self.parts = [here.queue, here.context, here.allocator, here.device, here.state]
        self.own_queue = cl.CommandQueue(here.context)
        self.x = cl.array.zeros(here.queue, 8, np.uint32, allocator=here.allocator)
        self.tail, self.none = self.x[4:], cl.array.zeros(self.own_queue, 0, np.uint32)
        self.raw = cl.Buffer(here.context, cl.mem_flags.READ_WRITE, 32)
        self.kernel = here.build(SOURCE).advance
        self.kernel.set_scalar_arg_dtypes([None, np.uint32])
        self.double = ElementwiseKernel(here.context, "unsigned *x", "x[i] *= 2")
        self.event = cl.enqueue_fill_buffer(self.own_queue, self.raw, np.uint32(1), 0, 32)
        self.hosts = [np.zeros((2, 2), "M8[s]"), np.zeros((2, 2), order="F")]
        self.rows = [host[1] for host in self.hosts]
        self.random = np.random.default_rng(0)

    def advance(self):
        import pyopencl as cl

        here = gpupool.current()
        parts = [here, here.queue, here.context, here.allocator, here.device, here.state]
        assert list(map(id, [self.here, *self.parts])) == list(map(id, parts))
        assert self.none.queue is self.own_queue
        self.event.wait()
        self.kernel(here.queue, (8,), None, self.raw, 5)
        self.tail += 1
        self.double(self.x)
        for row in self.rows:
            row += 1
        raw = np.empty(8, np.uint32)
        cl.enqueue_copy(here.queue, raw, self.raw)
        return self.x, raw, *self.hosts, self.random.random()

    log, undisturbed = (single.options(checkpoint_every=1).actor(Log, setup=setup) for _ in "ab")
    expected = [undisturbed.run(advance).result() for _ in range(3)]
    for step in expected:
        np.testing.assert_equal(log.run(advance).result(), step)
        if step is not expected[-1]:
            kill_worker(single)


def test_a_checkpoint_restores_device_arrays_on_every_device(device):
    with gpupool.Pool([device]) as pool:
        table = pool.broadcast(np.ones(1 << 20, np.uint32))
        field = pool.options(checkpoint_every=2).actor(Field, np.ones(1 << 20, np.uint32))
        field.step(1), field.step(2), field.add(table).result()
        pool.release(table)
        kill_worker(pool)
        assert (field.read().result() == 15).all()


def test_state_that_cannot_be_copied_is_an_error_at_once(pool):
    def own_program(self):
        import pyopencl as cl

        self.program = cl.Program(gpupool.current().context, SOURCE).build()

    def lock(self):
        self.lock = threading.Lock()

    def unloadable(self):
        self.bomb = type("Bomb", (), {"__reduce__": lambda self: (int, ("no number",))})()

    safe = pool.options(checkpoint_every=1)
    for setup in own_program, lock, unloadable:
        assert pool.actor(Log, setup=setup).add(0).result() == 1
        with pytest.raises(TypeError, match="cannot be checkpointed"):
            safe.actor(Log, setup=setup)

    log = safe.actor(Log)
    log.run(lock)
    with pytest.raises(TypeError, match="cannot be checkpointed"):
        for _ in range(2):
            log.read().result()


def test_checkpoints_refuse_shared_arrays(pool):
    shared = pool.zeros(3)

    class Closure:
        def increment(self):
            shared[:] += 1

    pool.actor(Closure).increment().result()
    assert (shared == 1).all()
    safe = pool.options(checkpoint_every=1)
    for cls in Closure, partial(Log, shared):
        with pytest.raises(TypeError, match="shared array"):
            safe.actor(cls)


def test_a_scripts_actor_keeps_the_initializers_globals(script, cpu):
    script(f"""
        import os, signal, threading, gpupool

        LOCK = None

        def start():
            global LOCK
            LOCK = threading.Lock()

        class Counter:
            count = 0

            def increment(self):
                with LOCK:
                    self.count += 1
                return self.count, isinstance(self, Counter)

        with gpupool.Pool([{cpu.index}], initializer=start) as pool:
            counter = pool.options(checkpoint_every=2).actor(Counter)
            for _ in range(3):
                counter.increment().result()
            os.kill(pool.workers[0].pid, signal.SIGKILL)
            assert counter.increment().result() == (4, True)
    """)


def test_the_log_holds_only_the_calls_since_the_checkpoint(pool):
    def resident_bytes():
        return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) << 10

    log, frame = pool.options(checkpoint_every=4).actor(Log), np.ones(1 << 19)
    before = resident_bytes()
    for _ in range(100):
        log.run(lambda self, x: None, frame).result()
    assert resident_bytes() - before < 40 * frame.nbytes
