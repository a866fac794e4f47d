"""Large results share and reuse memory, and no result may be able to tell."""

import os
import time

import numpy as np
import psutil
import pytest
from conftest import eventually

import gpupool

MIB = 1 << 20


def filled(value):
    return np.full(MIB // 4 + 3, value, np.int32)


def resident():
    return psutil.Process().memory_info().rss


def test_a_view_keeps_its_result_while_the_others_are_reused(pool):
    kept = {}
    for turn in range(6):
        values = range(100 * turn, 100 * turn + 48)
        results = pool.map(filled, values)
        assert all((result == value).all() for result, value in zip(results, values, strict=True))
        kept |= {values[at]: results[at].view(np.uint32)[::-1] for at in (turn, 40)}
        del results
    heap = pool._started.coordinator.heap
    assert eventually(lambda: not heap.needs_sweep)
    assert all((view == value).all() for value, view in kept.items())


def test_dropped_results_go_back_to_the_system_even_beside_kept_ones(cpu):
    with gpupool.Pool([cpu]) as pool:
        results = pool.map(filled, range(400))
        full = resident()
        kept = results[::20]
        del results
        assert eventually(lambda: resident() < full - 350 * MIB)
        results = pool.map(filled, range(400))
    full = resident()
    kept += results[::20]
    del results
    assert resident() < full - 350 * MIB
    assert [set(result.tolist()) for result in kept] == [{n} for n in range(0, 400, 20)] * 2


def test_results_of_another_size_do_not_raise_the_peak(cpu):
    with gpupool.Pool([cpu]) as pool:
        results = pool.map(np.ones, [MIB] * 50)
        full = resident()
        del results
        results = pool.map(np.ones, [MIB // 2] * 100)
        assert resident() < full + 150 * MIB
        assert all(result.all() for result in results)


def test_dropped_results_serve_later_ones_of_any_size(cpu):
    def span(results):
        starts = [result.ctypes.data for result in results]
        return min(starts), max(starts)

    with gpupool.Pool([cpu]) as pool:
        pool._started.coordinator.heap.sweep = lambda everything=False: None
        first, *results = pool.map(np.ones, [MIB // 8] * 101)
        low, high = span([first, *results])
        del results
        results = pool.map(np.ones, [MIB + 1] * 3)
        assert low <= span(results)[0] <= span(results)[1] <= high
        assert first.all() and all(result.all() and result.flags.aligned for result in results)


def test_a_trickle_of_results_does_not_keep_a_large_dropped_one(cpu):
    with gpupool.Pool([cpu]) as pool:
        large = pool.map_blocks(np.negative, np.ones(50 * MIB))
        full = resident()
        del large
        assert eventually(lambda: pool.map(filled, [1]) and resident() < full - 350 * MIB)


def test_results_dropped_one_by_one_go_back_one_by_one(cpu):
    with gpupool.Pool([cpu]) as pool:
        results = pool.map(np.ones, [MIB] * 24)
        full, lowest = resident(), []
        while len(results) > 1:
            del results[0]
            time.sleep(0.15)
            lowest.append(resident())
        assert min(lowest) < full - 40 * MIB


def test_the_room_for_a_result_takes_no_memory_until_it_is_used(cpu):
    def shared():
        files = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
        return 512 * sum(os.stat(f).st_blocks for f in files if "memfd:" in os.path.realpath(f))

    before = shared()
    with gpupool.Pool([cpu], memory_limit=8192 * MIB) as pool:
        # The first result is many times its input, so the second is given a great deal of room.
        for length in (9, 12 * MIB):
            counts = pool.submit(np.bincount, np.ones(length, int), minlength=9999).result()
            assert counts[1] == length
        assert shared() - before < 128 * MIB


@pytest.mark.parametrize("task", [np.copy, gpupool.on_device(lambda x: x)], ids=["plain", "device"])
def test_a_functions_smaller_results_own_their_memory_however_many_travel_together(pool, task):
    arrays = [np.ones(length, np.float32) for length in (50_000, 50_000, MIB // 4, MIB // 4) * 16]
    for _ in range(2):
        owned = [result.flags.owndata for result in pool.map(task, arrays)]
        assert owned == [array.nbytes < MIB for array in arrays]
