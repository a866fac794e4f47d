"""Places where a cache, a shared buffer or a race could change an answer or hang a call."""

import contextlib
import dataclasses
import enum
import functools
import gc
import itertools
import logging
import threading
import time
import types
import weakref

import numpy as np
import psutil
import pytest
from conftest import eventually

import gpupool
from gpupool import Kernel
from gpupool.coordinator.pace import Pace
from gpupool.tasks import grid

REVERSE = Kernel(
    """kernel void reverse(global const float *x, global float *y) {
        y[get_global_id(0)] = x[get_global_size(0) - 1 - get_global_id(0)];
    }""",
    inout="y",
)


def test_a_vector_passed_as_an_array_is_read_at_each_call(pool):
    first = Kernel("kernel void k(global const float *x, float4 c, global float *y) { *y = c.x; }")
    vectors = [np.float32([n, 0, 0, 0]) for n in range(40)]
    results = pool.map(first, [np.ones(1, np.float32)] * 40, vectors)
    assert np.concatenate(results).tolist() == list(range(40))


def test_a_kernel_with_forty_arrays(pool):
    names = [f"x{n}" for n in range(40)]
    total = Kernel(f"""
    kernel void total(global int *y, {", ".join(f"global const int *{x}" for x in names)}) {{
        *y = {" + ".join(f"*{x}" for x in names)};
    }}""")
    rows = [[np.int32([row]) for _ in names] for row in range(100)]
    assert np.concatenate(pool.starmap(total, rows)).tolist() == list(range(0, 4000, 40))


@pytest.mark.parametrize("size", [1000, 100_000])
def test_one_array_given_twice_is_two_arguments(pool, size):
    @gpupool.on_device
    def change_one(u, v):
        u += 1
        return v

    x = np.arange(size, dtype=np.float32)
    np.testing.assert_array_equal(pool.submit(REVERSE, x=x, y=x).result(), x[::-1])
    np.testing.assert_array_equal(pool.submit(change_one, x, v=x).result(), x)


@pytest.mark.parametrize("size", [16_384, 16_411, 1_000_003])
def test_a_grid_of_prime_length_is_covered_once_and_seen_whole(pool, size):
    count = Kernel("kernel void k(global int *x) { x[get_global_id(0)] += 1; }", inout="x")
    assert (pool.submit(count, np.zeros(size, np.int32)).result() == 1).all()
    x = np.arange(size, dtype=np.float32)
    np.testing.assert_array_equal(pool.submit(REVERSE, x, x).result(), x[::-1])


PLAIN = "kernel void k(global int *y) { y[get_global_id(0)] = 1; }"
OTHER = "kernel void other(global int *y) { if (*y) { *y = get_global_size(0); } }"
HELPER = "int size(void) { return get_global_size(0); }"


@pytest.mark.parametrize(
    ("source", "divisible"),
    [
        (f"{OTHER}\n{PLAIN}", True),
        (f"// no local memory\n{PLAIN} /* }} */ {OTHER}", True),
        (f"{OTHER}\n{HELPER}\n{PLAIN}", False),
        (f"kernel void other(global int *y);\n{HELPER}\n{PLAIN}", False),
        (f"{OTHER}\nkernel void k(global int *y) {{ other(y); }}", False),
        (f"#define END }}\nkernel void other() {{ END\n{HELPER}\n{PLAIN}", False),
        (f"#define HEAD kernel void other()\n{HELPER}\n{PLAIN}", False),
        (f"kernel void other() {{\n#define N get_global_size(0)\n}}\n{PLAIN}", False),
        (f'kernel void other() {{ printf("{{"); }}\n{HELPER}\n{PLAIN}', False),
        (f"// comment\r{HELPER}\r{PLAIN}", False),
        (f"#define other k\n{OTHER}", False),
    ],
)
def test_only_code_that_a_kernel_can_reach_keeps_its_grid_whole(source, divisible):
    assert grid.can_be_split(grid.reachable_code(source, "k", ())) == divisible


@pytest.mark.parametrize("call", ["map", "imap"])
@pytest.mark.parametrize("divisor", [1, 0])
def test_a_finished_call_keeps_nothing_of_its_caller_alive(pool, call, divisor):
    def caller():
        local = np.ones(1)
        with contextlib.suppress(ZeroDivisionError):
            list(getattr(pool, call)(lambda n: 1 / n, [divisor]))
        return weakref.ref(local)

    gc.disable()
    try:
        local = caller()
        assert eventually(lambda: local() is None, 5)
    finally:
        gc.enable()


def test_a_bound_array_that_stays_on_the_host_cannot_carry_a_write_over(pool):
    @gpupool.on_device
    def bump(settings, _):
        settings.table += 1

    task = functools.partial(bump, types.SimpleNamespace(table=np.zeros(3)))
    with pytest.raises(ValueError, match="read-only"):
        pool.map(task, range(4))


def test_a_big_endian_broadcast_is_still_a_table(pool):
    look_up = Kernel("""
    kernel void look_up(global const int *at, global const float *table, global float *y) {
        y[get_global_id(0)] = table[at[get_global_id(0)]];
    }""")
    table = pool.broadcast(np.arange(10, dtype=">f4"))
    assert pool.submit(look_up, np.int32([7, 2]), table).result().tolist() == [7, 2]


def test_a_large_result_of_a_small_argument_says_nothing_of_the_next(pool):
    def grow(x):
        return np.zeros(1 << 22) if np.ndim(x) == 0 else x.sum()

    assert pool.submit(grow, 1).result().shape == (1 << 22,)
    assert pool.submit(grow, np.ones(1 << 23)).result() == 1 << 23


def test_a_slow_row_between_host_and_device_results(cpu):
    @gpupool.on_device
    def task(n, rounds):
        import pyopencl.array

        worker = gpupool.current()
        y = pyopencl.array.zeros(worker.queue, 1, np.int32)
        source = "kernel void spin(volatile global int *y, int n) { while (*y < n) ++*y; }"
        worker.build(source).spin(worker.queue, (1,), None, y.data, np.int32(rounds))
        return y if n % 5 == 4 else n

    with gpupool.Pool([cpu]) as pool:
        pool.map(task, range(200), [1] * 200)
        results = pool.map(task, range(6), [1, 1, 1, 500_000_000, 1, 1])
        assert [np.sum(result) for result in results] == [0, 1, 2, 3, 1, 5]


def test_closing_after_a_stream_of_rejected_items_is_left_unread(cpu):
    with gpupool.Pool([cpu]) as pool:
        results = pool.imap(repr, [threading.Lock()] * 500, return_exceptions=True)
        assert isinstance(next(results), TypeError)
    results.close()


def test_a_callback_may_wait_for_another_callback(pool):
    inner, outer = threading.Event(), threading.Event()

    def chain(_):
        pool.submit(time.sleep, 0.05).add_done_callback(lambda _: inner.set())
        if inner.wait(20):
            outer.set()

    pool.submit(time.sleep, 0.05).add_done_callback(chain)
    assert outer.wait(30)


def test_an_exception_that_cannot_be_changed(pool):
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    def fail():
        raise Frozen(7)

    error = pool.submit(fail).exception()
    assert isinstance(error, Frozen | gpupool.RemoteError) and "7" in str(error)
    assert pool.workers[0].restarts == 0


def test_an_import_is_not_running_time(cpu, tmp_path, monkeypatch):
    source = "import time\ntime.sleep(1.5)\ndef answer():\n    return 42\n"
    (tmp_path / "slow_to_import.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    from slow_to_import import answer

    with gpupool.Pool([cpu], task_timeout=0.7, retries=0) as pool:
        assert pool.submit(answer).result() == 42


def test_results_that_are_not_arrays_count_against_the_limit(cpu):
    read = itertools.count()
    with gpupool.Pool([cpu], memory_limit=16 << 20) as pool:
        results = pool.imap(lambda _: b"x" * (8 << 20), read)
        assert len(next(results)) == 8 << 20
        time.sleep(1)
        results.close()
    assert next(read) < 8


def test_a_row_that_kills_the_worker_on_arrival_is_given_up(cpu):
    class Fatal:
        def __reduce__(self):
            return enum.Enum, ()  # raises when it is loaded

    x = np.zeros(3, np.dtype("i4", metadata={"label": Fatal()}))
    with gpupool.Pool([cpu]) as pool:
        assert isinstance(pool.submit(len, x).exception(), gpupool.CrashError)
        assert pool.submit(len, "abc").result() == 3


def test_a_closure_over_many_large_arrays_takes_one_descriptor(cpu):
    images = [np.full(1 << 16, n, np.int32) for n in range(100)]
    with gpupool.Pool([cpu]) as pool:
        before = psutil.Process().num_fds()
        assert pool.map(lambda n: images[n].max(), range(100)) == list(range(100))
        assert psutil.Process().num_fds() <= before + 1


def test_a_worker_of_another_pool_is_refused(pool):
    foreign = dataclasses.replace(pool.workers[0], index=5)
    with pytest.raises(gpupool.NoDeviceError, match="another pool"):
        pool.options(device=foreign).map(abs, [1])


def test_nothing_writes_to_a_shared_array_after_a_failed_call(cpu):
    def task(x, fails):
        time.sleep(0.3 if fails else 1)
        x += 1 / (not fails)

    with gpupool.Pool([cpu], workers_per_device=2) as pool:
        x = pool.zeros(1)
        with pytest.raises(ZeroDivisionError):
            pool.options(retries=1).starmap(task, [(x, False), (x, True)])
        assert x[0] == 1


def test_batches_that_fail_while_they_are_filled_leave_the_counts_right(cpu):
    with gpupool.Pool([cpu]) as pool:
        for _ in range(60):
            with pytest.raises(gpupool.BatchError), pool.batch() as batch:
                batch.map(lambda n: 1 / n, range(3000))
        coordinator = pool._started.coordinator
        assert eventually(
            lambda: (coordinator.scheduler.unfinished, coordinator.budget.unfinished) == (0, 0)
        )


def test_a_task_that_logs_waits_for_a_slow_handler(cpu):
    def chatter(count):
        while True:
            logging.getLogger("chatter").warning("again")
            count += 1

    handler, release = logging.Handler(), threading.Event()
    handler.emit = lambda record: release.wait(30)
    logger = logging.getLogger("chatter")
    logger.addHandler(handler)
    with gpupool.Pool([cpu]) as pool:
        count = pool.zeros(1)
        future = pool.submit(chatter, count)
        assert eventually(lambda: count[0] > 10)
        time.sleep(1)
        logged = count[0]
        release.set()
        future.abort()
    logger.removeHandler(handler)
    assert logged < 5000


def test_a_small_first_call_leaves_a_large_one_room_for_its_result():
    pace = Pace.after(None, rows=1, nbytes=768, seconds=1e-4, result_bytes=512)
    assert 16 << 20 <= pace.room(1, 16 << 20) < 17 << 20


def test_a_pools_own_options_can_show_a_kernel_its_grid(cpu):
    kernel = Kernel("kernel void k(global int *y) { y[get_global_id(0)] = N; }", inout="y")
    with gpupool.Pool([cpu], build_options=["-DN=get_global_size(0)"]) as pool:
        assert (pool.submit(kernel, np.zeros(16_411, np.int32)).result() == 16_411).all()


def test_a_pools_own_options_do_not_reach_the_zeroing(cpu):
    kernel = Kernel("kernel void k(global const int *a, global int *b) { *b = count; }", grid=1)
    with gpupool.Pool([cpu], build_options=["-Dcount=7"]) as pool:
        assert pool.submit(kernel, np.ones(2 << 20, np.int32)).result().sum() == 7
