"""What a pool costs besides its work, and how that grows."""

import functools
import json
import tempfile
import threading
import time
from pathlib import Path

import psutil

import gpupool
from benchmarks import kernels, names, tasks
from benchmarks.bench import time_pass, warm_up
from benchmarks.footprint import Footprint
from benchmarks.jobs import GIB, KIB, MIB, require
from benchmarks.sections.blocks import in_blocks
from benchmarks.sections.mapping import kernel_jobs


def idle(bench):
    """The processor time of the caller and its worker while there is nothing to do."""
    workers = [psutil.Process(worker.pid) for worker in bench.pool.workers]

    def used():
        return time.process_time() + sum(sum(worker.cpu_times()[:2]) for worker in workers)

    seconds = max(0.3, 3 * bench.scale)
    time.sleep(seconds / 6)
    before = used()
    time.sleep(seconds)
    bench.figure(names.IDLE, 100 * (used() - before) / seconds, "%")


def tracing(bench):
    """The same jobs with `trace=` and without."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        with gpupool.Pool([bench.device], trace=path) as traced:
            warm_up(traced)
            pools = {"untraced": bench.pool, "traced": traced}
            runs = {who: functools.partial(pool.map, tasks.KERNEL) for who, pool in pools.items()}
            for job in kernel_jobs(bench):
                if job.name in names.TRACED:
                    bench.race(job.but(name=names.TRACED[job.name]), runs, passes=11, budget=1.2)
        require(json.loads(path.read_text()), "the trace is empty")


def scaling(bench):
    """Ten times the tasks, and ten times the bytes."""
    pool, arrays = bench.pool, bench.jobs.arrays
    for job, task in [
        (arrays(names.MANY_KERNELS, 4 * KIB, 20_000 * 4 * KIB), tasks.KERNEL),
        (arrays(names.MANY_CALLABLES, 256, 100_000 * 256), kernels.affine),
        (arrays(names.MANY_BYTES, 16 * MIB, 60 * 16 * MIB), tasks.KERNEL),
    ]:
        tenth = job.first(max(1, len(job.lengths) // 10))
        _time_both(bench, tenth, job, functools.partial(pool.map, task))
    job = bench.jobs.array(names.MANY_BLOCKS, GIB)
    _time_both(bench, job.but(lengths=[job.lengths[0] // 10]), job, in_blocks(pool))


def _time_both(bench, tenth, job, run):
    for work in (tenth.but(name=names.tenth_of(job.name), part_of=job.nbytes), job):
        bench.time(work, "gpupool", run, passes=5, budget=0.8)


def memory(bench):
    """The most that `map` holds beyond its inputs and results, with one worker."""
    bench.drop_pool()
    job = kernel_jobs(bench)[0]
    footprint = Footprint(bench.pool)
    time_pass(job, footprint.watching(functools.partial(bench.pool.map, tasks.KERNEL)))
    bench.figure(names.HELD, (footprint.peak - job.nbytes) / MIB, "MiB")


def coordinator(bench):
    """The coordinator thread's time for each task, with 1 to 16 workers on the CPU device."""
    job = bench.jobs.arrays("tasks sent singly", 256, 4000 * 256)
    counts = (1, 4, 16) if bench.scale >= 0.1 else (1, 2)
    costs = [_coordinator_cost(bench, job, count) for count in counts]
    bench.figure(names.FLATNESS, max(costs[1:]) / costs[0], "x")


def _coordinator_cost(bench, job, count):
    others = set(threading.enumerate())
    with gpupool.Pool([bench.cpu], workers_per_device=count) as pool:
        warm_up(pool, kernels.affine)
        (thread,) = (t for t in set(threading.enumerate()) - others if "coordinator" in t.name)
        clock, costs = time.pthread_getcpuclockid(thread.ident), []

        def run(inputs):
            before = time.clock_gettime(clock)
            # Chunks of many rows would hide a cost that grows with the workers.
            results = pool.map(kernels.affine, inputs, chunksize=1)
            costs.append((time.clock_gettime(clock) - before) / len(inputs))
            return results

        bench.time(job, f"gpupool x{count}", run, passes=2)
    bench.figure(f"the coordinator's time for a task, x{count}", min(costs) * 1e6, "us")
    return min(costs)
