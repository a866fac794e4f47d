"""Every stage of a worker's life, by every kind of fault."""

import os
import signal
import uuid

import numpy as np
import psutil
import pytest
from conftest import eventually
from faulty_driver import TRICKY, FaultyDriver, reports

import gpupool

KINDS = ["error", "exit", "segfault", "sigkill", "hang", "freeze"]
PYTHON_STAGES = ["unpickle", "run", "pickle"]
DRIVER_STAGES = ["build", "upload", "launch", "download", "release"]
DEATHS = {"exit": "exited with status 3", "segfault": "SIGSEGV", "sigkill": "SIGKILL"}
X = np.arange(100, dtype=np.int32)


@pytest.fixture(scope="module")
def driver(tmp_path_factory, cpu):
    return FaultyDriver(tmp_path_factory.mktemp("driver"), cpu)


@pytest.fixture(scope="module")
def pool(driver):
    """One pool suffers the whole grid, which also shows that faults do not wear it out."""
    with gpupool.Pool([driver.device], stall_timeout=1) as pool:
        yield pool


def python_task(driver):
    class Result:
        def __reduce__(self):
            driver.strike("pickle")
            return np.multiply, (X, 2)

    class Argument:
        def __reduce__(self):
            return driver.strike, ("unpickle",)

    def task(_):
        driver.strike("run")
        return Result()

    return task, Argument()


def kernel_task(name):
    source = "kernel void %s(global const int *x, global int *y) { %s }"
    return gpupool.Kernel(source % (name, "y[get_global_id(0)] = 2 * x[get_global_id(0)];")), X


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stage", PYTHON_STAGES + DRIVER_STAGES)
def test_a_fault_in_a_task(pool, driver, caplog, stage, kind):
    if stage in PYTHON_STAGES:
        task, argument = python_task(driver)
    else:
        # A name that no compiler cache has seen, so that there is a build to go wrong.
        task, argument = kernel_task(f"new_{uuid.uuid4().hex}" if stage == "build" else "twice")
    # Waiting without the GIL, in a task or for a kernel, looks like work.
    looks_like_work = kind == "hang" and stage in (*PYTHON_STAGES, "launch")
    view = pool.options(task_timeout=3 if looks_like_work else None)
    before = pool.submit(os.getpid).result()
    driver.arm(stage, kind)

    future = view.submit(task, argument)

    if kind == "error" and stage != "release":
        expected = ValueError if stage in PYTHON_STAGES else gpupool.DeviceError
        assert isinstance(future.exception(), expected)
        future = view.submit(task, argument)
    np.testing.assert_array_equal(future.result(), 2 * X)
    assert driver.faults_left(stage) == 0
    if kind == "error":
        assert pool.workers[0].pid == before
        assert reports(caplog) == []
    else:
        assert not psutil.pid_exists(before)
        (report,) = reports(caplog)
        assert str(driver.device) in report
        assert DEATHS.get(kind, "task_timeout" if looks_like_work else "for 1 s") in report
        assert ('File "' in report) == (kind not in ("exit", "sigkill"))


@pytest.mark.parametrize(
    ("kind", "error", "number"),
    [("segfault", gpupool.CrashError, signal.SIGSEGV), ("freeze", gpupool.HangError, None)],
)
def test_the_error_after_the_last_attempt(pool, driver, kind, error, number):
    task, argument = python_task(driver)
    driver.arm("run", kind, times=3)
    with pytest.raises(error, match="attempt 2 of 2") as caught:
        pool.options(retries=1).map(task, [argument])
    assert driver.faults_left("run") == 1
    driver.arm("run", kind, times=0)
    lost = caught.value
    assert (lost.device, lost.signal, lost.attempts, lost.index) == (driver.device, number, 2, 0)
    assert "in task" in lost.stack
    assert lost.stack in str(lost)


@pytest.mark.parametrize("stage", ["upload", "launch", "download"])
def test_a_broken_context_gets_a_new_process(pool, driver, caplog, stage):
    np.testing.assert_array_equal(pool.submit(TRICKY, X).result(), 2 * X)
    driver.arm(stage, "break")
    with pytest.raises(gpupool.CrashError, match="lost its context"):
        pool.options(retries=0).submit(TRICKY, X).result()
    np.testing.assert_array_equal(pool.submit(TRICKY, X).result(), 2 * X)
    assert len(reports(caplog)) == 1


def test_a_deadlock_while_a_buffer_is_freed(pool, driver, caplog):
    arrays = [np.full(1 << 18, n, np.int32) for n in range(8)]
    pool.map(TRICKY, arrays)
    driver.arm("free", "freeze")
    np.testing.assert_array_equal(pool.map(TRICKY, arrays), 2 * np.array(arrays))
    (report,) = reports(caplog)
    assert "gpupool_worker" in report


@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_at_the_start_retires_only_that_device(tmp_path, cpu, caplog, kind):
    driver = FaultyDriver(tmp_path, cpu, index=99)
    driver.arm("start", kind, times=5)
    if kind in ("hang", "freeze"):
        with pytest.raises(gpupool.NoDeviceError, match="start_timeout=2"):
            gpupool.Pool([driver.device], start_timeout=2).start()
        return
    with gpupool.Pool([driver.device, cpu]) as pool:
        assert pool.map(abs, [-1, -2]) == [1, 2]
        if kind == "sigkill":  # it came from outside, and says little about the device
            assert pool.workers[0].ready
        else:
            assert pool.workers[0].pid is None
            assert driver.faults_left("start") == 4
    assert any(str(driver.device) in report for report in reports(caplog))


@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_at_shutdown_does_not_hold_up_close(tmp_path, cpu, kind):
    driver = FaultyDriver(tmp_path, cpu)

    class Kept:
        def __del__(self):
            driver.strike("shutdown")

    driver.arm("shutdown", kind)
    with gpupool.Pool([cpu]) as pool:
        pool.submit(lambda: gpupool.current().state.update(kept=Kept())).result()
        pid = pool.workers[0].pid
    assert driver.faults_left("shutdown") == 0
    assert eventually(lambda: not psutil.pid_exists(pid))
