"""Many tasks, while workers are killed or stopped at random."""

import contextlib
import ctypes
import itertools
import logging
import random
import signal
import threading
import time
from collections import Counter

import numpy as np
import psutil

import gpupool

WORKERS = 3
ROUND = 500  # tasks of one kind, through one call
SECONDS_BETWEEN_FAULTS = (0.1, 0.5)
MIB = 1 << 20

KERNEL = gpupool.Kernel("""
kernel void scramble(global const int *x, global int *y) {
    size_t i = get_global_id(0);
    y[i] = 3 * x[i] + 1;
}""")


def soak(tasks, seed, device):
    """Run `tasks` tasks on a `DeviceInfo`, and give what was counted and measured.

    `memory_mib` and `descriptors` are the caller's own, after each tenth of the tasks.
    """
    kinds = [KERNEL, lambda x: 3 * x + 1, gpupool.fuse(lambda x: 3 * x + 1)]
    kinds.append(gpupool.on_device(lambda x: 3 * x + 1))
    ways = itertools.cycle(itertools.product([_map, _imap, _submit], kinds))
    generator, caller = np.random.default_rng(seed), psutil.Process()
    exact, memory, descriptors = 0, [], []
    # A row is charged when a kill finds it alone in flight, which may well happen thrice.
    pool = gpupool.Pool([device], workers_per_device=WORKERS, retries=100, stall_timeout=1)
    with _unreported(), pool, _mayhem(pool, seed) as faults:
        began = time.monotonic()
        for first in range(0, tasks, ROUND):
            count = min(ROUND, tasks - first)
            sizes = generator.choice([1, 1000, 1 << 18], count, p=[0.2, 0.78, 0.02])
            arrays = [np.arange(n, n + size, dtype=np.int32) for n, size in enumerate(sizes, first)]
            call, task = next(ways)
            pairs = zip(arrays, call(pool, task, arrays), strict=True)
            exact += sum(np.array_equal(y, 3 * x + 1) for x, y in pairs)
            if first + count >= (len(memory) + 1) * tasks / 10:
                memory.append(_private_mib(caller))
                descriptors.append(caller.num_fds())
        seconds, workers = time.monotonic() - began, pool.workers
    return {
        "tasks": tasks,
        "exact": exact,
        "seconds": seconds,
        "killed": faults[signal.SIGKILL],
        "stopped": faults[signal.SIGSTOP],
        "restarts": sum(worker.restarts for worker in workers),
        "retired": sum(worker.pid is None for worker in workers),
        "memory_mib": memory,
        "descriptors": descriptors,
    }


def _map(pool, task, arrays):
    return pool.map(task, arrays)


def _imap(pool, task, arrays):
    return pool.imap(task, arrays)


def _submit(pool, task, arrays):
    return [future.result() for future in [pool.submit(task, x) for x in arrays]]


def _private_mib(process):
    """Without the staging areas, which come and go with the workers, or what malloc keeps free."""
    ctypes.CDLL(None).malloc_trim(0)
    memory = process.memory_info()
    return round((memory.rss - memory.shared) / MIB, 1)


@contextlib.contextmanager
def _mayhem(pool, seed):
    chance, faults, over = random.Random(seed), Counter(), threading.Event()

    def run():
        struck = set()
        while not over.wait(chance.uniform(*SECONDS_BETWEEN_FAULTS)):
            # One is spared: a worker can take longer to start than the time between faults.
            well = [w.pid for w in pool.workers if w.ready and w.pid not in struck]
            if len(well) > 1:
                pid = chance.choice(well)
                number = chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP])
                with contextlib.suppress(psutil.NoSuchProcess):
                    psutil.Process(pid).send_signal(number)
                struck.add(pid)
                faults[number] += 1

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield faults
    finally:
        over.set()
        thread.join()


@contextlib.contextmanager
def _unreported():
    log = logging.getLogger("gpupool")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
