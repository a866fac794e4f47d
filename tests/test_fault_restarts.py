"""Replacing workers, on purpose or not, and giving up on a device."""

import functools
import os
import resource
import signal
from collections import Counter

import numpy as np
import pytest
from conftest import eventually
from faulty_driver import TRICKY, FaultyDriver, Tally, reports, segfault

import gpupool


def test_recycling_gives_each_process_its_share_and_says_nothing(cpu, tmp_path, caplog):
    tally = Tally(tmp_path)
    settings = {"max_tasks_per_worker": 4, "initializer": tally.add, "initargs": ["start"]}
    with gpupool.Pool([cpu], **settings) as pool:
        pids = pool.map(lambda _: os.getpid(), range(10))
    assert list(Counter(pids).values()) == [4, 4, 2]
    assert tally["start"] == 3
    assert reports(caplog) == []


def test_recycling_does_not_wait_for_a_worker_that_will_not_leave(cpu, tmp_path):
    driver = FaultyDriver(tmp_path, cpu)
    driver.arm("shutdown", "freeze")

    class Kept:
        def __del__(self):
            driver.strike("shutdown")

    with gpupool.Pool([cpu], max_tasks_per_worker=1) as pool:
        pool.submit(lambda: gpupool.current().state.update(kept=Kept())).result()
        assert pool.submit(abs, -1).result() == 1
    assert driver.faults_left("shutdown") == 0


def test_debug_blames_a_kernel_at_its_first_crash(cpu):
    arrays = [np.full(16, n, np.int32) for n in range(40)]
    no_core_dumps = functools.partial(resource.setrlimit, resource.RLIMIT_CORE, (0, 0))
    with gpupool.Pool([cpu], debug=True, retries=0, initializer=no_core_dumps) as pool:
        pool.map(TRICKY, arrays)
        arrays[20][0] = -1
        results = pool.map(TRICKY, arrays, return_exceptions=True)
        assert eventually(lambda: pool.workers[0].ready, 60)
        assert pool.workers[0].restarts == 1
    assert [n for n, result in enumerate(results) if isinstance(result, Exception)] == [20]


def test_a_replacement_has_the_broadcasts_and_the_environment_of_the_first(cpu, monkeypatch):
    with gpupool.Pool([cpu]) as pool:
        table = pool.broadcast(np.arange(1 << 17))
        assert pool.submit(np.max, table).result() == (1 << 17) - 1
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "changed")
        os.kill(pool.workers[0].pid, signal.SIGKILL)
        assert pool.submit(np.max, table).result() == (1 << 17) - 1
        assert pool.submit(os.getenv, "CUDA_VISIBLE_DEVICES").result() != "changed"
        assert pool.workers[0].restarts == 1


def test_a_crash_is_seen_though_the_task_left_a_forked_copy_behind(cpu):
    def task():
        if os.fork() == 0:
            signal.pause()
        segfault()

    with gpupool.Pool([cpu], retries=0) as pool, pytest.raises(gpupool.CrashError, match="SIGSEGV"):
        pool.submit(task).result(60)


def test_a_device_that_stops_starting_is_retired_and_its_work_moves(cpu, tmp_path, caplog):
    driver = FaultyDriver(tmp_path, cpu, index=99)
    with gpupool.Pool([driver.device, cpu]) as pool:
        driver.arm("start", "segfault", times=10)
        pinned = pool.options(device=pool.workers[0]).submit(segfault)
        with pytest.raises(gpupool.NoDeviceError, match=r"device 99.*retired"):
            pinned.result()
        assert pool.map(abs, range(-20, 0)) == list(range(20, 0, -1))
        assert pool.workers[0].pid is None
        assert pool.run_everywhere(lambda: gpupool.current().index) == [1]
    assert driver.faults_left("start") == 7
    assert sum("is retired" in report for report in reports(caplog)) == 1


def test_with_no_device_left_every_call_fails(cpu, tmp_path):
    driver = FaultyDriver(tmp_path, cpu)
    with gpupool.Pool([driver.device]) as pool:
        driver.arm("launch", "break", times=10)
        with pytest.raises(gpupool.NoDeviceError, match="test launch"):
            pool.map(TRICKY, [np.ones(4, np.int32)] * 5)
        for call in (pool.map, pool.imap, pool.imap_unordered):
            with pytest.raises(gpupool.NoDeviceError):
                list(call(abs, [1]))
        assert isinstance(pool.submit(abs, 1).exception(), gpupool.NoDeviceError)


@pytest.mark.parametrize(
    ("fault", "error"), [(lambda: 1 / 0, ZeroDivisionError), (segfault, gpupool.NoDeviceError)]
)
def test_a_failing_initializer_is_one_error(cpu, tmp_path, fault, error):
    tally = Tally(tmp_path)
    with pytest.raises(error):
        gpupool.Pool([cpu], initializer=lambda: (tally.add("start"), fault())).start()
    assert tally["start"] == 1
