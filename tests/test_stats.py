"""pool.stats and pool.stacks."""

import ctypes
import dataclasses
import os
import time
import types

import numpy as np
import pytest
from conftest import eventually
from hypothesis import given
from hypothesis import strategies as st

import gpupool
from gpupool.coordinator.record import Busy
from gpupool_worker import timing

HEAVY = gpupool.Kernel("""
kernel void heavy(global const float *x, global float *y) {
    float value = x[get_global_id(0)];
    for (int i = 0; i < 3000000; i++) value = sin(value) + 1;
    y[get_global_id(0)] = value;
}""")


def during(pool, *call, **options):
    pool.run_everywhere(int)  # a job's last copy is recorded just after the job returns
    before = pool.stats()
    pool.map(*call, **options)
    return pool.stats() - before


def test_counts(every):
    stats = during(every, lambda n: 1 / (n % 100), range(1000), return_exceptions=True)
    assert (stats.tasks, stats.errors, stats.crashes, stats.restarts) == (1000, 10, 0, 0)
    assert sum(worker.tasks for worker in stats.workers) == 1000
    assert [w.device for w in stats.workers] == [w.device for w in every.workers]


def test_a_heavy_kernel_is_bound_by_compute(pool):
    stats = during(pool, HEAVY, [np.ones(4, np.float32)] * 2)
    assert stats.bound == stats.workers[0].bound == "compute"
    assert 0 < stats.compute <= stats.elapsed
    assert "Bound by compute" in str(stats)


def test_a_large_input_that_is_hardly_used_is_bound_by_copying(pool):
    stats = during(pool, len, [np.ones(1 << 21)[::2]] * 64)
    assert stats.bound == "copying"
    assert 0 < stats.staging <= stats.elapsed  # however many threads copy at once


def test_transfers_are_timed_on_a_gpu(pool, device):
    stats = during(pool, gpupool.fuse(lambda x: x + 1), [np.ones(1 << 20, np.float32)] * 8)
    assert stats.compute > 0 and stats.staging > 0
    if device.kind == "gpu":
        assert stats.upload > 0 and stats.download > 0
    assert dataclasses.replace(stats, download=1e3).bound == "transfer"


def test_an_on_device_functions_transfers_are_not_its_compute(device):
    with gpupool.Pool([dataclasses.replace(device, kind="gpu")]) as pool:  # so that it copies
        stats = during(pool, gpupool.on_device(lambda x: x), [np.ones(1 << 18, np.float32)] * 100)
    assert stats.upload > 0 and stats.download > 0
    assert stats.upload + stats.compute + stats.download <= stats.elapsed


def test_the_transfers_that_were_not_timed_count_too(device):
    def never_again():
        timing._SECONDS_BETWEEN_SAMPLES = 1e9

    with gpupool.Pool([dataclasses.replace(device, kind="gpu")], initializer=never_again) as pool:
        same, x = gpupool.on_device(lambda x: x), np.ones(1 << 18, np.float32)
        pool.map(same, [x])
        stats = during(pool, same, [x] * 20)
    assert stats.upload > 0 and stats.download > 0
    assert stats.upload + stats.compute + stats.download <= stats.elapsed


def test_an_on_device_functions_kernels_are_its_compute(pool):
    @gpupool.on_device
    def heavy(x):
        program = gpupool.current().build(HEAVY.source)
        getattr(program, HEAVY.label)(x.queue, (4,), None, x.data, x.data)
        return x

    assert during(pool, heavy, [np.ones(1 << 18, np.float32)] * 4).bound == "compute"


def test_it_prints_as_a_table_and_a_name_stays_text(cpu):
    with gpupool.Pool([dataclasses.replace(cpu, name="<b>&")]) as pool:
        assert pool.stats().bound is None and "No task" in str(pool.stats())
        pool.map(abs, range(1234))
    heading, row, verdict = repr(pool.stats()).split("\n")
    assert heading.split()[:3] == ["worker", "device", "tasks"]
    assert row.split()[:3] == ["0", "<b>&", "1,234"] and verdict.startswith("Bound by")
    assert "<td>&lt;b&gt;&amp;</td><td>1,234</td>" in pool.stats()._repr_html_()
    assert pool.stats() == pool.stats()  # the clock stopped with the pool


def test_losses_are_counted(cpu):
    with gpupool.Pool([cpu], retries=0) as pool:
        pool.submit(os._exit, 1).exception()
        pool.options(task_timeout=0.2).submit(time.sleep, 600).exception()
        pool.submit(int).result()
        stats = pool.stats()
    assert (stats.tasks, stats.crashes, stats.hangs, stats.restarts) == (1, 1, 1, 2)


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 20)), max_size=40))
def test_overlapping_spans_count_once(spans):
    busy = Busy()
    for end, length in sorted(spans):
        busy.add(end - length, end)
    assert busy.seconds == len({t for end, length in spans for t in range(end - length, end)})


@pytest.mark.parametrize("holds_gil", [False, True], ids=["waiting", "frozen"])
def test_stacks_show_where_each_worker_is(cpu, holds_gil, tmp_path):
    def stuck_here():
        (tmp_path / "begun").touch()
        while True:
            (ctypes.PyDLL if holds_gil else ctypes.CDLL)(None).pause()

    with gpupool.Pool([cpu, cpu]) as pool:
        pool.options(device=pool.workers[1]).submit(stuck_here)
        assert eventually((tmp_path / "begun").exists)
        assert eventually(lambda: "stuck_here" in pool.stacks()[1])
        assert eventually(lambda: "serve" in pool.stacks()[0])
        assert "stuck_here" not in pool.stacks()[0] and pool.stats().restarts == 0
        pool.terminate()
    with pytest.raises(gpupool.PoolClosedError):
        pool.stacks()


class Event:
    """Of a timed queue, with its times in milliseconds."""

    def __init__(self, start, end):
        info = timing.cl.profiling_info
        self.get_profiling_info = {info.QUEUED: 0, info.START: start * 1e6, info.END: end * 1e6}.get


def milliseconds(monkeypatch, sampler, timed=(), untimed=(), answered_early=False):
    """By lane, of a flight that takes 100 ms."""
    sheet, clock = timing.Timesheet(sampler), types.SimpleNamespace(monotonic=lambda: 1.0)
    monkeypatch.setattr(timing, "time", clock)
    for lane, start, end, nbytes, alone in timed:
        assert not alone or sheet.samples(lane, nbytes)
        sheet.add(lane, Event(start, end), Event(start, end), nbytes, alone)
    assert not any(sheet.samples(*transfer) for transfer in untimed)
    spans = sheet.take_spans(1.0, 1.05) if answered_early else []
    clock.monotonic = lambda: 1.1
    sheet.read_events(1.0)
    spans += sheet.take_spans(1.05 if answered_early else 1.0, 1.1)
    return {lane: round(sum(1e3 * (b - a) for x, a, b in spans if x == lane)) for lane, *_ in spans}


def test_a_transfer_is_estimated_from_one_of_its_own_size(monkeypatch):
    timed = [("download", 0, 1, 1 << 16, True), ("download", 1, 11, 1 << 24, True)]
    times = milliseconds(monkeypatch, timing.Sampler(False), timed, [("download", 1 << 24)] * 2)
    assert times == {"download": 31, "compute": 69}


@pytest.mark.parametrize("answered_early", [False, True])
@pytest.mark.parametrize("traced", [False, True])
def test_only_transfers_in_turn_are_taken_from_compute(monkeypatch, traced, answered_early):
    timed = [("upload", 0, 10, 1 << 24, True), ("upload", 10, 60, 1 << 24, False)]
    times = milliseconds(monkeypatch, timing.Sampler(traced), timed, (), answered_early)
    assert times == {"upload": 60, "compute": 90}
