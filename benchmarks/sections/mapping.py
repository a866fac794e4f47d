"""Many arrays in, a list out."""

import functools

import gpupool
from benchmarks import kernels, names, peers, plain, tasks
from benchmarks.bench import Skipped, each, warm_up
from benchmarks.jobs import CORES, GIB, KIB, MIB
from benchmarks.sections.latency import one_call_job


def kernel_jobs(bench):
    return [
        bench.jobs.arrays(names.LARGE, 16 * MIB, GIB),
        bench.jobs.arrays(names.MEDIUM, MIB, GIB),
        bench.jobs.arrays(names.SMALL, 4 * KIB, 4000 * 4 * KIB),
    ]


def numpy_jobs(bench):
    return [
        bench.jobs.arrays(names.NUMPY_LARGE, 16 * MIB, GIB),
        bench.jobs.arrays(names.NUMPY_TINY, 256, 50_000 * 256),
    ]


def throughput(bench):
    """`map` with each kind of task, against pyopencl and CuPy in the caller's process."""
    jobs = kernel_jobs(bench)
    bench.drop_pool()  # the first pass is that of a pool which has seen no large array
    for job in jobs:
        for kind in ("Kernel", "on_device", "fuse"):
            _time_map(bench, job, kind)
        bench.time_pyopencl(job)
    for job in numpy_jobs(bench):
        _time_map(bench, job, "callable")
    if (workers := CORES // 4) > 1:  # a plain callable has one core for each worker
        with gpupool.Pool([bench.device], workers_per_device=workers) as pool:
            run = functools.partial(pool.map, kernels.affine)
            bench.time(numpy_jobs(bench)[0], names.SEVERAL, run, workers=workers)
    if not bench.peers:
        return
    affine = functools.partial(plain.affine, bench.place)
    peers.time_at_best(bench, peers.Threads, [(job, "map", affine) for job in jobs])
    with bench.attempt("CuPy" if bench.gpu else "pyopencl in place"):
        who, function = _cupy() if bench.gpu else _in_place(bench)
        function(jobs[-1].inputs()[0])
        for job in jobs:
            bench.time(job, who, each(function), passes=3, budget=1, peer=True)


def other_pools(bench):
    """multiprocessing, joblib and Dask on the jobs of `throughput` and `latency`."""
    if not bench.peers:
        raise Skipped("--no-peers")
    affine = functools.partial(plain.affine, bench.place)
    entries = [(job, "map", affine) for job in kernel_jobs(bench)]
    entries += [(job, "map", kernels.affine) for job in numpy_jobs(bench)]
    calls = [(one_call_job(bench).first(32), "one_by_one", affine)]  # of some 10 ms each
    for kind in peers.PROCESS_POOLS:
        peers.time_at_best(bench, kind, entries + calls * (kind is not peers.Multiprocessing))


def _time_map(bench, job, kind):
    with bench.attempt(f"{job.name}, {kind}"):
        warm_up(bench.pool, tasks.AFFINE[kind])
        bench.time(job, f"gpupool {kind}", functools.partial(bench.pool.map, tasks.AFFINE[kind]))


def _cupy():
    import cupy

    kernel = cupy.ElementwiseKernel("float32 x", "float32 y", "y = 2 * x + 1")
    return "CuPy", lambda x: kernel(cupy.asarray(x)).get()


def _in_place(bench):
    return "pyopencl in place", functools.partial(plain.affine_in_place, bench.place)
