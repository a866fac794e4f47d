"""Waiting: for the first result, for one small call, and between kernels."""

import contextlib
import functools
import multiprocessing

import numpy as np

import gpupool
from benchmarks import kernels, names, peers, plain, tasks
from benchmarks.bench import each, warm_up
from benchmarks.jobs import KIB, equal_to
from gpupool.devices.selection import for_pool


def one_call_job(bench):
    return bench.jobs.arrays(names.ONE_CALL, 4 * KIB, 1000 * 4 * KIB)


def spin_job(bench, name, count, seconds, launches=1):
    """A job of `launches` of `spin` on each array, and the rounds that make one take `seconds`."""
    length = 1 << 16 if bench.gpu else 1 << 12
    rounds = plain.rounds_for(bench.place, length, seconds)
    job = bench.jobs.of(name, [length] * count)
    check = equal_to(functools.partial(kernels.spun, rounds=rounds * launches))
    return job.but(values=job.values.view(np.uint32), check=check), rounds


def startup(bench):
    """From nothing to the first result, listing the devices included."""
    bench.drop_pool()
    job = bench.jobs.of(names.START, [1024])
    is_default = for_pool(None, bench.devices) == [bench.device]
    selection = bench.device.kind if is_default else [bench.device.index]
    with contextlib.ExitStack() as started:

        def ours(inputs):
            pool = started.enter_context(gpupool.Pool(selection))
            return pool.map(tasks.KERNEL, inputs)

        def theirs(inputs):
            pool = started.enter_context(multiprocessing.get_context("spawn").Pool(1))
            return pool.map(functools.partial(plain.affine, bench.place), inputs)

        def check_and_stop(inputs, results):
            started.close()
            job.check(inputs, results)

        runs = {names.KERNEL: ours} | ({"multiprocessing": theirs} if bench.peers else {})
        bench.race(job.but(check=check_and_stop), runs, passes=3, budget=3)


def round_trip(bench):
    """One small call, there and back. joblib's and Dask's times are in `pools`."""
    job = one_call_job(bench)
    for kind, task in tasks.AFFINE.items():
        with bench.attempt(kind), peers.Multiprocessing(bench.place) as peer:
            warm_up(bench.pool, task)
            runs = {f"gpupool {kind}": each(lambda x, f=task: bench.pool.submit(f, x).result())}
            if task is tasks.KERNEL and bench.peers:  # in turns: waking a core varies a great deal
                peer.resize(1)
                affine = functools.partial(plain.affine, bench.place)
                runs[peer.name] = functools.partial(peer.one_by_one, affine)
            bench.race(job, runs, budget=1.5)
    bench.time(job, names.PLAIN, bench.pyopencl())


def compute(bench):
    """Kernels of 5 ms, which should leave the device no time to idle."""
    job, rounds = spin_job(bench, names.COMPUTE, bench.jobs.count(200), 5e-3)
    lane = plain.lane(bench.place)
    runs = {
        names.KERNEL: functools.partial(
            bench.pool.map, functools.partial(tasks.SPIN, rounds=rounds)
        ),
        names.PLAIN: each(lambda x: lane.apply(lane.spin, x, rounds)),
    }
    bench.race(job, runs, passes=3, budget=2.5)
    seconds = plain.spin_seconds(bench.place, job.lengths[0], rounds, bench.jobs.count(50))
    bench.figure(names.DEVICE_TIME, seconds * 1e3, "ms")
