"""One large array, split by `map_blocks`."""

import functools
import tempfile
from pathlib import Path

import numpy as np

import gpupool
from benchmarks import kernels, names, tasks
from benchmarks.bench import Skipped, each, time_pass, warm_up
from benchmarks.footprint import Footprint
from benchmarks.jobs import CORES, GIB, MIB, equal_to

_check_damped = equal_to(kernels.damped, atol=1e-5)


def in_blocks(pool, task=tasks.KERNEL, **options):
    return each(functools.partial(pool.map_blocks, task, **options))


def one_array(bench):
    """`map_blocks` of an ordinary array and of a shared one."""
    pool, job = bench.pool, bench.jobs.array(names.WHOLE, GIB)
    bench.time(job, names.KERNEL, in_blocks(pool))
    bench.time_pyopencl(job, passes=3)
    shared = job.but(name=names.SHARED, values=pool.asarray(job.values))
    bench.time(shared, names.KERNEL, in_blocks(pool, out=pool.empty(job.lengths, np.float32)))


def formula(bench):
    """A formula of eight operations, host array to host array."""
    job = bench.jobs.array(names.FORMULA, GIB).but(check=_check_damped)
    makers = {"gpupool fuse": lambda: functools.partial(bench.pool.map_blocks, tasks.DAMPED)}
    if bench.peers:
        makers |= {"NumPy": lambda: kernels.damped, "numexpr": _numexpr}
        makers |= {"cupy.fuse": _cupy_fuse} if bench.gpu else {}
    for who, make in makers.items():
        with bench.attempt(who):
            run = each(make())
            time_pass(job.but(lengths=[64]), run)
            bench.time(job, who, run, peer=who != "gpupool fuse")


def _numexpr():
    import numexpr

    numexpr.set_num_threads(min(CORES, numexpr.MAX_THREADS))
    return lambda x: numexpr.evaluate(kernels.DAMPED, {"x": x, "half": np.float32(0.5)})


def _cupy_fuse():
    import cupy

    @cupy.fuse()
    def damped(x):
        return kernels.damped(x, cupy).astype(np.float32)

    return lambda x: damped(cupy.asarray(x)).get()


def added_cpu(bench):
    """What a GPU gains or loses when a CPU device shares its job."""
    if not bench.gpu:
        raise Skipped("the device is not a GPU")
    with gpupool.Pool([bench.device, bench.cpu]) as both:
        pools = {"GPU alone": bench.pool, "GPU and CPU": both}
        job = bench.jobs.array(names.ADDED_CPU["Kernel"], GIB)
        heavier = job.but(name=names.ADDED_CPU["fuse"], check=_check_damped)
        for work, task in ((job, tasks.KERNEL), (heavier, tasks.DAMPED)):
            for pool in pools.values():
                pool.run_everywhere(task, np.ones(64, np.float32))
            bench.race(work, {who: in_blocks(pool, task) for who, pool in pools.items()}, passes=15)


def out_of_core(bench):
    """From one memory-mapped file to another, each ten times `memory_limit`."""
    bench.drop_pool()  # its staging area would be counted too
    source = bench.jobs.array(names.FILE, GIB)
    (length,) = source.lengths
    limit = max(source.nbytes // 10, MIB)
    with (
        tempfile.TemporaryDirectory() as folder,
        gpupool.Pool([bench.device], memory_limit=limit) as pool,
    ):
        warm_up(pool)
        source.values.tofile(Path(folder, "in"))
        job = source.but(values=np.memmap(Path(folder, "in"), np.float32, "r"))
        out = np.memmap(Path(folder, "out"), np.float32, "w+", shape=length)
        # The default block does not shrink with the scale, as the limit does.
        block = None if bench.scale == 1 else limit // 64
        run = each(lambda x: pool.map_blocks(tasks.KERNEL, x, out=out[: x.size], block=block))

        footprint = Footprint(pool)
        time_pass(job, footprint.watching(run))
        bench.figure(names.FILE_HELD, footprint.peak / limit, "x")
        tenth = job.but(name=names.tenth_of(job.name), lengths=[length // 10])
        for work in (tenth, job):
            bench.time(work, "gpupool", run, passes=3, budget=1)
