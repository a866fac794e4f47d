"""Small calls made one after another skip the coordinator, and keep every promise."""

import concurrent.futures
import dataclasses
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from conftest import eventually

import gpupool

SCALE = gpupool.Kernel("""
kernel void scale(global const int *x, int by, global int *y) {
    int i = get_global_id(0);
    if (x[i]) y[i] = by * x[i];
}""")


def obey(order=None, *args):
    if order == "print":
        print("printed")
    elif order == "sleep":
        time.sleep(*args)
    elif order == "raise":
        raise KeyError("asked for")
    elif order == "die" and not os.path.exists(*args):
        open(*args, "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    elif order == "ones":
        return np.ones(*args)
    elif order == "dict":
        return {"x": np.arange(3)}
    return order


def express(pool, *args, task=obey, **options):
    """The future of a call made just after one that never reached the scheduler."""
    coordinator, view = pool.start()._started.coordinator, pool.options(**options)

    def skips():
        future = view.submit(task, *args) if task is not obey else view.submit(obey)
        row = future._row
        future.result()
        return row and not row.added and coordinator._lease

    assert eventually(lambda: any(skips() for _ in range(20)), 60)
    return view.submit(task, *args)


@pytest.fixture
def own(cpu):
    with gpupool.Pool([cpu]) as pool:
        yield pool
        coordinator = pool._started.coordinator
    assert (coordinator.scheduler.unfinished, coordinator.budget.unfinished) == (0, 0)


@pytest.mark.parametrize(
    "task",
    [
        SCALE,
        gpupool.fuse(lambda x, by: x * by),
        gpupool.on_device(lambda x, by: x * by),
        np.multiply,
    ],
    ids=["Kernel", "fuse", "on_device", "callable"],
)
def test_each_call_gets_its_own_result_and_is_counted(pool, task):
    express(pool, np.ones(8, np.int32), 1, task=task).result()
    before, random = pool.stats(), np.random.default_rng(0)
    sizes = [1, 7, 1024, 20_000, 65_000, 70_000] * 20
    inputs = [random.integers(0, 3, size, np.int32) for size in sizes]
    results = [pool.submit(task, x, by).result() for by, x in enumerate(inputs)]
    for by, (x, y) in enumerate(zip(inputs, results, strict=True)):
        np.testing.assert_array_equal(y, by * x, strict=True)
    assert (pool.stats() - before).tasks == len(sizes)


ADD = gpupool.Kernel(
    """kernel void add(global const int *x, global int *y, int n) {
        int i = get_global_id(0), sum = y[i] + n;
        y[i] = 0;
        y[i] = sum + x[i];
    }""",
    inout="y",
)


@pytest.mark.parametrize("size", [1, 1000, 20_000])
def test_a_repeated_call_sees_its_own_arrays(pool, size):
    random = np.random.default_rng(0)
    table, shared = pool.broadcast(np.arange(size, dtype=np.int32)), pool.zeros(size, np.int32)

    def refilled(x):
        shared[:] = x
        return shared

    formula, total = gpupool.fuse(lambda x, by: x * by), gpupool.fuse(lambda x: x.max())
    for call, expected in [
        (lambda x: pool.submit(SCALE, x, 3), lambda x: 3 * x),
        (lambda x: pool.submit(SCALE, by=3, x=x), lambda x: 3 * x),
        (lambda x: pool.submit(SCALE, x[::-1], 3), lambda x: 3 * x[::-1]),
        (lambda x: pool.submit(SCALE, x.astype(">i4"), 3), lambda x: 3 * x),
        (lambda x: pool.submit(SCALE, refilled(x), 3), lambda x: 3 * x),
        (lambda x: pool.submit(SCALE, np.stack([x, x]).T, by=3), lambda x: 3 * np.c_[x, x]),
        (lambda x: pool.submit(SCALE, x, lambda x: x[0]), lambda x: x[0] * x),
        (lambda x: pool.submit(ADD, table, x, 1), lambda x: table.array + x + 1),
        (lambda x: pool.submit(ADD, x, table, 1), lambda x: table.array + x + 1),
        (lambda x: pool.submit(ADD, x=x, y=x, n=1), lambda x: 2 * x + 1),
        (lambda x: pool.submit(formula, x, 3), lambda x: 3 * x),
        (lambda x: pool.submit(total, x), np.max),
        (lambda x: pool.submit(np.negative, x), np.negative),
    ]:
        inputs = random.integers(0, 3, (30, size), np.int32)
        results = [call(x).result() for x in inputs]
        for x, y in zip(inputs, results, strict=True):
            np.testing.assert_array_equal(y, expected(x), strict=True)


def test_scalars_that_only_compare_equal_make_another_call(own):
    values = [1, 1.0, True, np.float32(1), 0.0, -0.0, "a", b"a"] * 20
    assert [own.submit(repr, x).result() for x in values] == list(map(repr, values))


def test_fields_that_are_renamed_in_place_on_either_side(own):
    def rename(x):
        names, x.dtype.names = x.dtype.names, ("spoilt",)
        return names[0]

    x, names = np.zeros(4, [("a", "f4")]), []
    for turn in range(200):
        x.dtype.names = (f"f{turn // 2}",)
        names.append(own.submit(rename, x).result())
    assert names == [f"f{turn // 2}" for turn in range(200)]


def test_a_repeated_call_is_not_worked_out_again(own):
    def count_bindings():
        from gpupool.tasks.binding import Binding

        bound, bind = gpupool.current().state.setdefault("bound", []), Binding.bind
        Binding.bind = lambda *args: bound.append(1) or bind(*args)

    def skipped():
        before = own.submit(lambda: len(gpupool.current().state["bound"])).result()
        for _ in range(20):
            own.submit(SCALE, np.ones(8, np.int32), 1).result()
        return own.submit(lambda: len(gpupool.current().state["bound"])).result() - before < 20

    own.submit(count_bindings).result()
    assert eventually(skipped, 60)


def test_a_repeated_kernel_can_crash_and_hang(own):
    kernel = gpupool.Kernel("""kernel void k(volatile global const long *x, global long *y) {
        while (x[0] < 0);
        y[x[0]] = 1;
    }""")
    view = own.options(retries=0, task_timeout=1)
    for value, error in [(1 << 58, gpupool.CrashError), (-1, gpupool.HangError)]:
        assert express(own, np.zeros(1, np.int64), task=kernel).result(60) == 1
        with pytest.raises(error):
            view.submit(kernel, np.array([value])).result(60)


def test_a_repeated_call_does_not_keep_its_broadcast(own):
    def mappings():
        return Path(f"/proc/{own.workers[0].pid}/maps").read_text().count("memfd:")

    express(own, np.ones(8, np.int32), np.ones(8, np.int32), 1, task=ADD).result()
    before, table = mappings(), own.broadcast(np.ones(8, np.int32))
    express(own, table, np.ones(8, np.int32), 1, task=ADD).result()
    assert mappings() > before
    own.release(table)
    assert eventually(lambda: mappings() == before)


def test_any_ending_reaches_the_caller(own):
    with pytest.raises(KeyError, match="asked for"):
        express(own, "raise").result()
    assert express(own, "dict").result()["x"].tolist() == [0, 1, 2]
    assert express(own, "ones", 1 << 20).result().sum() == 1 << 20
    assert express(own, "sleep", 0.1).result() == "sleep"
    assert express(own, "x" * 100_000).result() == "x" * 100_000


def test_a_future_ends_though_no_one_asks_for_its_result(own):
    assert concurrent.futures.wait([express(own, 1)], 20).done
    called = threading.Event()
    express(own, 2).add_done_callback(lambda _: called.set())
    assert called.wait(20)
    future = express(own, "sleep", 0.2)
    own.close()
    assert future.result(0) == "sleep"


def test_what_a_task_prints_comes_before_its_result(own, capsys):
    for _ in range(500):  # the coordinator must sometimes wake between two calls
        express(own, "print").result()
        assert capsys.readouterr().out == "printed\n"


def test_later_calls_do_not_overtake_it(own):
    for _ in range(20):
        first = express(own, task=time.monotonic)
        times = [f.result() for f in [first, *(own.submit(time.monotonic) for _ in range(5))]]
        assert times == sorted(times)


def test_a_crash_costs_a_retry(own, tmp_path):
    assert express(own, "die", str(tmp_path / "once")).result(60) == "die"
    with pytest.raises(gpupool.CrashError) as caught:
        express(own, "die", str(tmp_path / "again"), retries=0).result(60)
    assert caught.value.attempts == 1 and own.workers[0].restarts == 2


def test_it_can_be_timed_out_and_aborted(own):
    with pytest.raises(gpupool.HangError):
        express(own, "sleep", 600, task_timeout=1, retries=0).result(60)
    assert express(own, "sleep", 600).abort()
    assert own.submit(obey, 3).result(60) == 3


def test_threads_share_it(own):
    def calls(first):
        return [own.submit(obey, n).result() for n in range(first, first + 500)]

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        parts = list(threads.map(calls, [0, 500, 1000]))
    assert [n for part in parts for n in part] == list(range(1500))


AT_EVERY_STEP = """
    import sys, numpy as np, gpupool
    from gpupool.coordinator import lease

    handled = []

    def negated(n):
        return pool.submit(np.negative, np.full(4, n)).result(30)[0] == -n

    def handle_at(count):
        def on_event(frame, event, arg):
            nonlocal count
            # Where Python looks for signals: on entering a function, and after one in C.
            outer = frame
            while outer and outer.f_code.co_filename != lease.__file__:
                if outer.f_code.co_name in ("_claim", "set_result") and {waits}:
                    return  # as with any future, its own lock is held there
                outer = outer.f_back
            if outer and event in ("call", "c_return") and (count := count - 1) == 0:
                handled.append(count)
                {handler}
        sys.setprofile(on_event)

    with gpupool.Pool([{index}]) as pool:
        for count in range(1, 300):
            assert all(map(negated, range(4)))
            try:
                handle_at(count)
                assert negated(9)
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
        coordinator = pool._started.coordinator
    print(len(handled), coordinator.scheduler.held, coordinator.budget.unfinished)
"""


@pytest.mark.parametrize("handler", ["raise KeyboardInterrupt", "assert negated(7)"])
def test_a_signal_handler_at_any_step_leaves_the_pool_whole(script, cpu, handler):
    waits = "negated" in handler
    done = script(AT_EVERY_STEP.format(index=cpu.index, handler=handler, waits=waits))
    handled, held, unfinished = map(int, done.stdout.split())
    assert handled > 0 == held == unfinished


def test_a_refused_launch_waits_for_the_zeroing_before_it(cpu):
    def delay_fills():
        import pyopencl as cl

        from gpupool_worker import transfers

        worker, fill = gpupool.current(), transfers._fill

        def delayed(*args):
            gate = cl.UserEvent(worker.context)
            threading.Timer(0.3, gate.set_status, [0]).start()
            worker.state["fill"] = fill(*args, [gate])
            return worker.state["fill"]

        transfers._fill = delayed

    source = "kernel void k(int group, global float *y) { y[get_global_id(0)] = 1; }"
    kernel = gpupool.Kernel(source, shape=16384, grid=64, local=lambda group: group)
    with gpupool.Pool([dataclasses.replace(cpu, kind="gpu")]) as pool:
        for _ in range(100):  # until it is known to be brief
            pool.submit(kernel, 8).result()
        pool.submit(delay_fills).result()
        time.sleep(0.02)
        assert isinstance(pool.submit(kernel, 7).exception(), gpupool.DeviceError)
        status = pool.submit(lambda: gpupool.current().state["fill"].command_execution_status)
        assert status.result() == 0
