"""A loss is charged to the row that caused it, and to no other."""

import dataclasses
import os
import signal
import time

import numpy as np
import pytest
from conftest import eventually
from faulty_driver import (
    TRICKY,
    FaultyDriver,
    Tally,
    launch_and_leave,
    launch_tricky,
    reports,
    segfault,
    wait_for,
)

import gpupool


@pytest.fixture(scope="module", params=["in place", "pipelined"])
def pool(request, cpu):
    """A device that says it is a GPU gets a GPU's path: copies, three queues, chunks overlapped."""
    device = cpu if request.param == "in place" else dataclasses.replace(cpu, kind="gpu")
    with gpupool.Pool([device], retries=0) as pool:
        yield pool


@pytest.mark.parametrize(
    ("task", "rows", "size"),
    [(TRICKY, 200, 16), (TRICKY, 24, 1 << 19), (launch_tricky, 60, 16), (launch_and_leave, 60, 16)],
    ids=["batched kernels", "large kernels", "on_device", "plain"],
)
def test_a_wild_write_fails_only_its_own_row(pool, task, rows, size):
    arrays = [np.full(size, n, np.int32) for n in range(rows)]
    pool.map(task, arrays)  # once timed, rows travel together
    culprit = rows // 2
    arrays[culprit][-1] = -1

    results = pool.map(task, arrays, return_exceptions=True)

    error = results.pop(culprit)
    assert isinstance(error, gpupool.CrashError)
    assert (error.index, error.attempts, error.signal) == (culprit, 1, signal.SIGSEGV)
    np.testing.assert_array_equal(results, 2 * np.delete(arrays, culprit, axis=0))


def test_an_endless_kernel_times_out_only_its_own_row(pool):
    arrays = [np.full(16, n, np.int32) for n in range(50)]
    pool.map(TRICKY, arrays)
    arrays[30][0] = -2
    results = pool.options(task_timeout=2).map(TRICKY, arrays, return_exceptions=True)
    assert isinstance(results.pop(30), gpupool.HangError)
    np.testing.assert_array_equal(results, 2 * np.delete(arrays, 30, axis=0))


def test_one_item_always_crashes_its_worker(cpu, tmp_path, caplog):
    tally = Tally(tmp_path)

    def task(n):
        if n == 300:
            tally.add(n)
            segfault()
        return n

    with gpupool.Pool([cpu]) as pool:
        results = pool.map(task, range(600), return_exceptions=True)
        assert pool.submit(task, 7).result() == 7
        assert pool.workers[0].restarts == tally[300] == results[300].attempts == 3
    assert results[:300] + results[301:] == [n for n in range(600) if n != 300]
    assert len(reports(caplog)) == 3


def test_a_crash_in_one_compiler_is_retried_on_the_other_device(cpu, tmp_path, caplog):
    drivers = [FaultyDriver(tmp_path / str(n), cpu, index=n) for n in range(2)]
    with gpupool.Pool([driver.device for driver in drivers], retries=1) as pool:
        drivers[0].arm("build", "segfault")
        busy = pool.options(device=[1]).submit(wait_for, tmp_path / "go")
        future = pool.submit(TRICKY, np.ones(4, np.int32))
        assert eventually(lambda: pool.workers[0].restarts and pool.workers[0].ready, 60)
        drivers[0].arm("build", "segfault")
        (tmp_path / "go").touch()
        assert future.result().tolist() == [2] * 4
        busy.result()
    assert drivers[0].faults_left("build") == 1
    (report,) = reports(caplog)
    assert "device 0" in report
    assert "SIGSEGV" in report


def test_an_ordinary_exception_is_not_retried(pool, tmp_path):
    tally, before = Tally(tmp_path), pool.submit(os.getpid).result()
    with pytest.raises(ZeroDivisionError):
        pool.options(retries=2).submit(lambda: tally.add("task") / 0).result()
    assert (tally["task"], pool.workers[0].pid) == (1, before)


def test_a_worker_killed_while_idle_costs_no_attempt(pool):
    pid = pool.submit(os.getpid).result()
    time.sleep(0.2)
    os.kill(pid, signal.SIGKILL)
    assert pool.submit(os.getpid).result() != pid


def test_a_retry_sees_the_inputs_as_they_were_handed_over(pool, tmp_path):
    tally, x = Tally(tmp_path), np.ones(1 << 18)

    def spoil(x):
        x += 1
        if tally.add("task") == 1:
            segfault()
        return x

    assert (pool.options(retries=1).map(spoil, [x])[0] == 2).all()
    assert (x == 1).all()


def test_a_task_that_writes_to_a_shared_array_is_not_run_twice(cpu, tmp_path):
    tally = Tally(tmp_path)

    def add_one(x):
        x += 1
        if tally.add("task") <= 2:
            segfault()

    with gpupool.Pool([cpu]) as pool:
        x = pool.zeros(4)
        with pytest.raises(gpupool.CrashError, match=r"options\(retries"):
            pool.submit(add_one, x).result()
        assert x.tolist() == [1] * 4
        pool.options(retries=1).submit(add_one, x).result()
        assert x.tolist() == [3] * 4


def test_a_stopped_worker_that_is_woken_for_its_stack_does_not_write_twice(cpu):
    def add_one(x):
        x += 1

    with gpupool.Pool([cpu], stall_timeout=0.5) as pool:
        x = pool.zeros(1)
        pool.submit(add_one, x).result()
        time.sleep(0.2)
        os.kill(pool.workers[0].pid, signal.SIGSTOP)
        error = pool.submit(add_one, x).exception()
        assert x[0] <= 2 if error else x[0] == 2


def test_map_blocks_is_exact_after_a_crash(cpu, tmp_path):
    driver, x = FaultyDriver(tmp_path, cpu), np.arange(1 << 20, dtype=np.int32)
    with gpupool.Pool([driver.device]) as pool:
        out = pool.zeros(x.shape, x.dtype)
        driver.arm("launch", "segfault")
        pool.map_blocks(TRICKY, x, block=1 << 16, out=out)
        assert pool.workers[0].restarts == 1
    np.testing.assert_array_equal(out, 2 * x)


def test_a_stream_keeps_its_order_through_a_crash(pool, tmp_path):
    tally = Tally(tmp_path)

    def task(n):
        return segfault() if n == 500 and tally.add(n) == 1 else n

    assert list(pool.options(retries=1).imap(task, range(1000))) == list(range(1000))
    assert tally[500] == 2
