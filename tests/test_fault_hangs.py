"""A hang can always be ended, and work is never taken for one."""

import ctypes
import os
import signal
import time
from concurrent.futures import CancelledError

import numpy as np
import psutil
import pytest
from conftest import eventually
from faulty_driver import TRICKY, Tally, alive, freeze, reports, wait_for

import gpupool

ENDLESS = np.full(1, -2, np.int32)


@pytest.fixture(scope="module")
def pool(cpu):
    with gpupool.Pool([cpu], stall_timeout=1, retries=0) as pool:
        yield pool


def spin_with_the_gil(seconds):
    """A task that the worker's second thread cannot interrupt."""

    def spin():
        import sys

        sys.setswitchinterval(1000)
        time.sleep(0.05)
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            pass
        sys.setswitchinterval(0.005)

    return spin


def test_a_timeout_counts_each_rows_own_time(pool):
    pool.map(time.sleep, [0] * 50)  # now they look quick, and share a chunk
    assert pool.options(task_timeout=1.5).map(time.sleep, [0.4] * 6) == [None] * 6


def test_a_timeout_does_not_count_the_wait_behind_another_task(pool):
    slow = pool.submit(time.sleep, 1.2)
    assert pool.options(task_timeout=0.8).submit(abs, -1).result() == 1
    assert slow.result() is None


def test_a_timeout_ends_a_task_that_is_busy_with_the_gil(pool):
    with pytest.raises(gpupool.HangError, match=r"task_timeout=0\.5") as caught:
        pool.options(task_timeout=0.5).submit(spin_with_the_gil(1000)).result()
    assert "in spin" in caught.value.stack


def test_using_the_cpu_is_not_a_stall(pool):
    assert pool.submit(spin_with_the_gil(2)).result() is None


def test_a_task_timeout_overrides_the_stall_timeout(pool):
    def sleep_with_the_gil():
        return ctypes.PyDLL(None).usleep(1_600_000)

    assert pool.options(task_timeout=60).submit(sleep_with_the_gil).result() == 0


def test_a_long_sleep_gets_one_warning_and_ends_well(pool, caplog, tmp_path):
    future = pool.submit(wait_for, tmp_path / "go")
    assert eventually(lambda: reports(caplog, slow=True), 60)
    time.sleep(0.3)
    (tmp_path / "go").touch()
    assert future.result() is None
    (report,) = reports(caplog, slow=True)
    assert "in wait_for" in report


def test_an_endless_kernel_gets_a_warning_and_can_be_aborted(pool, caplog):
    pid = pool.submit(os.getpid).result()
    future = pool.submit(TRICKY, ENDLESS)
    assert eventually(lambda: reports(caplog, slow=True), 60)
    assert future.abort()
    with pytest.raises(CancelledError):
        future.result()
    assert pool.submit(TRICKY, -ENDLESS).result().tolist() == [4]
    assert not psutil.pid_exists(pid)
    (report,) = reports(caplog, slow=True)
    assert "has been running" in report


def test_an_abort_spares_the_tasks_behind_it(pool, tmp_path):
    tally = Tally(tmp_path)
    pool.submit(int).result()
    stuck = pool.submit(lambda: (tally.add("stuck"), time.sleep(1000)))
    others = [pool.submit(tally.add, n) for n in range(20)]
    assert eventually(lambda: tally["stuck"])
    assert others[3].abort()
    assert stuck.abort()
    assert [future.result() for future in others if future is not others[3]] == [1] * 19
    assert (tally["stuck"], tally[3]) == (1, 0)
    assert not others[0].abort()


def test_an_abort_ends_what_the_task_started(pool, tmp_path):
    def start_a_program():
        import subprocess

        program = subprocess.Popen(["sleep", "1000"])
        (tmp_path / "started").touch()
        program.wait()

    future = pool.submit(start_a_program)
    assert eventually((tmp_path / "started").exists, 60)
    (program,) = psutil.Process(pool.workers[0].pid).children()
    future.abort()
    assert eventually(lambda: not alive(program))
    assert pool.submit(abs, -1).result() == 1


def test_a_stopped_worker_is_replaced(pool, tmp_path):
    tally = Tally(tmp_path)
    future = pool.options(retries=1).submit(lambda: tally.add("task") > 1 or time.sleep(1000))
    assert eventually(lambda: tally["task"], 60)
    os.kill(pool.workers[0].pid, signal.SIGSTOP)
    assert future.result() is True


def test_asking_for_stacks_never_harms_a_busy_worker(pool, tmp_path):
    def churn():
        def descend(depth):
            return depth and sum(descend(depth - 1) for _ in range(1))

        while not (tmp_path / "go").exists():
            descend(100)

    pool.submit(int).result()
    future = pool.submit(churn)
    assert all("File" in pool.stacks()[0] for _ in range(40))
    (tmp_path / "go").touch()
    assert future.result() is None


def test_a_long_task_does_not_hold_up_short_ones(cpu, tmp_path):
    def task(long):
        return wait_for(tmp_path / "go") if long else os.getpid()

    with gpupool.Pool([cpu, cpu]) as pool:
        pool.map(task, [False] * 100)  # now they look quick, and some queue behind the long one
        long = pool.submit(task, True)
        short = [pool.submit(task, False) for _ in range(200)]
        try:
            assert all(future.result(60) for future in short)
            assert not long.done()
        finally:
            (tmp_path / "go").touch()


def test_other_workers_go_on_while_one_is_replaced(cpu, tmp_path):
    gate = tmp_path / "go"
    gate.touch()
    with gpupool.Pool([cpu, cpu], initializer=wait_for, initargs=[gate]) as pool:
        gate.unlink()
        first, second = pool.workers
        os.kill(first.pid, signal.SIGKILL)
        assert set(pool.map(lambda _: os.getpid(), range(100))) == {second.pid}
        assert eventually(lambda: not pool.workers[0].ready)
        gate.touch()
        assert pool.run_everywhere(lambda: gpupool.current().index) == [0, 1]
        assert [worker.restarts for worker in pool.workers] == [1, 0]


def test_debug_leaves_a_frozen_worker_for_the_debugger(cpu):
    with gpupool.Pool([cpu], stall_timeout=0.2, debug=True) as pool:
        future = pool.submit(freeze)
        assert eventually(lambda: "in freeze" in pool.stacks()[0])
        time.sleep(1)
        assert not future.done()
        assert pool.workers[0].restarts == 0
        pool.terminate()
    assert isinstance(future.exception(), gpupool.PoolClosedError)
