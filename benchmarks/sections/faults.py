"""What the loss of a worker costs."""

import contextlib
import itertools
import os
import signal
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import gpupool
from benchmarks import kernels, names, tasks
from benchmarks.bench import warm_up
from benchmarks.jobs import require
from benchmarks.soak import soak


def recovery(bench):
    """Kill one of two workers between short kernels, while the other goes on."""
    (x,) = bench.jobs.of("short kernels", [1024]).inputs()
    cold, noticed, recovered, waits, usual_waits = [], [], [], [], []
    with gpupool.Pool([bench.device], workers_per_device=2) as pool:
        warm_up(pool)
        victim, bystander = (pool.options(device=worker) for worker in pool.workers)
        for _ in range(bench.jobs.count(3, least=1)):
            # The other worker is just as busy during the cold start.
            with _kept_busy(bystander, x, usual_waits):
                cold.append(_cold_start(bench.device, x))
            with _kept_busy(bystander, x, waits):
                _call(victim, x)
                pid, killed = pool.workers[0].pid, time.perf_counter()
                os.kill(pid, signal.SIGKILL)
                while (worker := pool.workers[0]).pid == pid and worker.ready:
                    time.sleep(0.0005)
                noticed.append(time.perf_counter() - killed)
                _call(victim, x)
                recovered.append(time.perf_counter() - killed)
        require([w.restarts for w in pool.workers] == [len(cold), 0], "other workers were lost")
    cold, noticed, recovered = map(statistics.median, (cold, noticed, recovered))
    bench.figure(names.NOTICED, noticed * 1e3, "ms")
    bench.figure("a cold worker's first result comes after", cold * 1e3, "ms")
    bench.figure("a replacement's first result comes after", recovered * 1e3, "ms")
    bench.figure(names.RECOVERY, recovered / cold, "x")
    bench.figure(names.PAUSE, max(waits) * 1e3, "ms")
    bench.figure(
        "its longest wait while another pool starts and stops", max(usual_waits) * 1e3, "ms"
    )


def endurance(bench):
    """100,000 tasks on the CPU device, while workers are killed or stopped at random."""
    counted = soak(bench.jobs.count(100_000), bench.seed, bench.cpu)
    require(counted["exact"] == counted["tasks"], "some results differ from NumPy's")
    require(not counted["retired"], "a device was retired")
    bench.figure("soak: exact results", counted["exact"], "tasks")
    bench.figure("soak: time", counted["seconds"], "s")
    for fate in ("killed", "stopped"):
        bench.figure(f"soak: {fate}", counted[fate], "workers")
    memory = counted["memory_mib"]
    bench.figure(names.SOAK_GROWTH, max(memory) - max(memory[: len(memory) // 3 + 1]), "MiB")


def _call(pool, x):
    y = pool.submit(tasks.KERNEL, x).result()
    require(np.array_equal(y, kernels.affine(x)), "a result differs from NumPy's")


def _cold_start(device, x):
    start = time.perf_counter()
    with gpupool.Pool([device]) as pool:  # given a record, it lists no devices
        _call(pool, x)
        return time.perf_counter() - start


@contextlib.contextmanager
def _kept_busy(pool, x, waits):
    """Call a worker every millisecond, and add the times between its answers to `waits`."""
    ended, answers = threading.Event(), [time.perf_counter()]

    def keep_calling():
        while not ended.wait(0.001):
            _call(pool, x)
            answers.append(time.perf_counter())

    with ThreadPoolExecutor(1) as threads:
        caller = threads.submit(keep_calling)
        try:
            yield
        finally:
            ended.set()
        caller.result()
    waits += [later - earlier for earlier, later in itertools.pairwise(answers)]
