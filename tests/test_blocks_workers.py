"""Blocks on workers that are lost, and on devices that are unequal."""

import os
import signal
import threading
import time

import numpy as np
import pytest
from conftest import all_devices, eventually

import gpupool


@pytest.fixture
def pair(cpu):
    with gpupool.Pool([cpu], workers_per_device=2) as pool:
        yield pool


@pytest.fixture
def other(cpu):
    """A device of another model than the CPU fixture."""
    others = [d for d in all_devices() if (d.name, d.platform) != (cpu.name, cpu.platform)]
    return others[0] if others else pytest.skip("needs two unlike devices")


def test_a_lost_worker_changes_nothing(pair, tmp_path):
    def deadly(function, name):
        def task(x):
            if gpupool.current().block.start >= 500 and not (tmp_path / name).exists():
                (tmp_path / name).touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return function(x)

        return task

    x = np.random.default_rng(0).normal(size=1000)
    roll = deadly(lambda x: np.roll(x, 1), "stencil")
    rolled = pair.map_blocks(roll, pair.asarray(x), halo=1, boundary="wrap", block=10)
    np.testing.assert_array_equal(rolled, np.roll(x, 1))

    total = pair.map_reduce(deadly(np.sum, "sum"), x, combine=np.add, block=10)
    assert total == pair.map_reduce(np.sum, x, combine=np.add, block=10)

    y = x.copy()
    pair.map_blocks(deadly(lambda x: x + 1, "in place"), y, block=10, out=y)
    np.testing.assert_array_equal(y, x + 1)
    assert sum(worker.restarts for worker in pair.workers) >= 3


@pytest.mark.parametrize("in_place", [False, True])
def test_a_worker_killed_while_kernels_write_to_a_shared_out(pair, in_place):
    slow_increment = gpupool.Kernel("""
    kernel void increment(global const int *x, global int *y) {
        volatile int spins = 0;
        while (spins < 100) spins++;
        y[get_global_id(0)] = x[get_global_id(0)] + spins / 100;
    }""")
    x = pair.zeros(1 << 22, np.int32)
    out = x if in_place else pair.zeros(x.shape, x.dtype)
    victim = pair.workers[0].pid

    def kill_midway():
        eventually(lambda: out[len(out) // 4], 120)
        os.kill(victim, signal.SIGKILL)

    killer = threading.Thread(target=kill_midway)
    killer.start()
    pair.map_blocks(slow_increment, x, block=1 << 15, out=out)
    killer.join()
    assert (out == 1).all()
    assert eventually(lambda: pair.workers[0].restarts) == 1


def test_a_slow_device_takes_few_blocks_and_none_of_the_last(cpu, other):
    def who(x):
        index = gpupool.current().index
        time.sleep(0.2 if index == 0 else 0.004)
        return np.full(len(x), index)

    with gpupool.Pool([cpu, other]) as pool:
        slow = np.flatnonzero(pool.map_blocks(who, np.zeros(300), block=1) == 0)
    assert 1 <= len(slow) < 60
    assert slow.max() < 295


def test_a_slow_start_does_not_shut_a_device_out(cpu, other):
    def who(x):
        worker = gpupool.current()
        time.sleep(2 if worker.index == 0 and not worker.state else 0.01)
        worker.state["compiled"] = True
        return np.full(len(x), worker.index)

    with gpupool.Pool([cpu, other]) as pool:
        pool.run_everywhere(who, np.zeros(1))
        assert np.sum(pool.map_blocks(who, np.zeros(100), block=1) == 0) > 10


@pytest.mark.parametrize("memory", ["ordinary", "shared"])
def test_a_job_does_not_wait_for_a_stragglers_kernel(cpu, other, memory):
    increment = gpupool.Kernel("""
    kernel void increment(global const int *x, global int *y) {
        volatile int stuck = STUCK;
        while (stuck && get_global_id(0) == 0);
        y[get_global_id(0)] = x[get_global_id(0)] + 1;
    }""")
    pool = gpupool.Pool([cpu, other], build_options=lambda d: f"-DSTUCK={int(d == cpu)}")
    try:
        x = np.arange(1 << 20, dtype=np.int32)
        out = (pool if memory == "shared" else np).zeros(x.shape, x.dtype)
        pool.options(task_timeout=60).map_blocks(increment, x, block=1 << 15, out=out)
        np.testing.assert_array_equal(out, x + 1)
        assert [worker.restarts for worker in pool.workers] == [0, 0]
    finally:
        pool.terminate()


def test_an_array_larger_than_the_largest_allocation():
    small = [d for d in gpupool.devices() if d.max_allocation <= 256 << 20]
    if not small:
        pytest.skip("needs a device with little memory")
    x = np.resize(np.arange(251, dtype=np.uint8), small[0].max_allocation + 1)
    through_device = gpupool.on_device(lambda x: x)
    with gpupool.Pool(small[:1]) as pool:
        with pytest.raises(gpupool.DeviceError, match="map_blocks"):
            pool.submit(through_device, x).result()
        assert np.array_equal(pool.map_blocks(through_device, x), x)
