"""Every interface with every kind of task, size and layout. It is there to find the worst."""

import functools

import numpy as np
import psutil

from benchmarks import tasks
from benchmarks.bench import warm_up
from benchmarks.jobs import GIB, KIB, MIB, sums_to_input

# A size, and the bytes of a job of that size.
_SIZES = {
    "256 B": (256, 500 * 256),
    "16 KiB": (16 * KIB, 8 * MIB),
    "200 KiB": (200 * KIB, 40 * MIB),
    "1 MiB": (MIB, 64 * MIB),
    "16 MiB": (16 * MIB, 128 * MIB),
}
_LAYOUTS = {"uniform": {}, "ragged": {"ragged": True}, "strided": {"strided": True}}


def _map(pool, kind, arrays):
    return pool.map(tasks.AFFINE[kind], arrays)


def _imap(pool, kind, arrays):
    return list(pool.imap(tasks.AFFINE[kind], arrays))


def _submit(pool, kind, arrays):
    futures = [pool.submit(tasks.AFFINE[kind], x) for x in arrays]
    return [future.result() for future in futures]


def _batch(pool, kind, arrays):
    with pool.batch() as batch:
        batch.map(tasks.AFFINE[kind], arrays)
    return batch.results


def _actor(actor, kind, arrays):
    futures = [getattr(actor, kind)(x) for x in arrays]
    return [future.result() for future in futures]


def _map_blocks(pool, kind, arrays, block):
    return [pool.map_blocks(tasks.AFFINE[kind], *arrays, block=block)]


def _map_reduce(pool, kind, arrays, block):
    return [pool.map_reduce(tasks.SUMS[kind], *arrays, combine=_add, block=block)]


def _add(a, b):
    return np.sum(a, dtype=float) + np.sum(b, dtype=float)


def matrix(bench):
    """Every interface, kind of task and layout, with arrays of 256 B to 256 MiB."""
    _build_tasks(bench)
    for label, (size, total) in _SIZES.items():
        for layout, how in _LAYOUTS.items():
            job = bench.jobs.arrays(f"{label}, {layout}", size, total, **how)
            _time_arrays(bench, job, passes=2)
            if layout != "ragged":  # blocks are equally long
                whole = job.but(lengths=[sum(job.lengths)])
                _time_blocks(bench, whole, job.lengths[0], passes=2)
    job = bench.jobs.array("256 MiB, uniform", 256 * MIB)
    _time_arrays(bench, job, passes=1)
    _time_blocks(bench, job, job.lengths[0], passes=1)


def huge(bench):
    """One array of 4 GiB: in blocks with every kind of task, and whole on the device."""
    # Whole, it needs room for itself, a snapshot, staging each way and its result.
    size = min(4 * GIB, psutil.virtual_memory().total // 12, bench.device.max_allocation)
    job = bench.jobs.array(f"{size / GIB:.2g} GiB, uniform", size)
    _build_tasks(bench)
    _time_blocks(bench, job, None, passes=1)
    _time_arrays(bench, job, passes=0, kinds=["Kernel"], methods=["on_device"])
    bench.drop_pool()


def _build_tasks(bench):
    for kind in tasks.AFFINE:
        with bench.attempt(kind):
            warm_up(bench.pool, tasks.AFFINE[kind])
            bench.pool.run_everywhere(tasks.SUMS[kind], np.ones(64, np.float32))


def _time_arrays(bench, job, passes, kinds=tasks.AFFINE, methods=("on_device", "callable")):
    for interface in (_map, _imap, _submit, _batch):
        for kind in kinds:
            _time(bench, job, interface, bench.pool, kind, passes=passes)
    with bench.attempt(f"{job.name}, actor"):
        actor = bench.pool.actor(tasks.Affine)
        for kind in methods:
            _time(bench, job, _actor, actor, kind, passes=passes)
        bench.pool.release(actor)


def _time_blocks(bench, job, block, passes):
    """With `block` None, the pool chooses, and the whole array counts as one task."""
    count = job.lengths[0] // block if block else 1
    for interface, check in ((_map_blocks, job.check), (_map_reduce, sums_to_input)):
        for kind in tasks.AFFINE:
            checked = job.but(check=check)
            _time(bench, checked, interface, bench.pool, kind, passes, count, block=block)


def _time(bench, job, interface, runner, kind, passes, count=None, **keywords):
    run = functools.partial(interface, runner, kind, **keywords)
    bench.time(job, f"{interface.__name__[1:]} {kind}", run, passes=passes, tasks=count)
