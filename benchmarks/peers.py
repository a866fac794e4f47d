"""Other pools. Each can change its number of workers, so that its best can be found."""

import contextlib
import functools
import logging
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import plain
from benchmarks.bench import each, time_pass
from benchmarks.jobs import CORES, MIB

_ALWAYS_TRIED = 8  # more workers are tried only while the most is the best
_WARM_UP_SECONDS = 60


class Peer(contextlib.ExitStack):
    fewest = 1

    def __init__(self, place):
        super().__init__()
        self._place = place
        self._pools = {}

    def resize(self, count):
        """Use `count` workers from now on, each with its context made and its kernel built."""
        self.count = count
        if count not in self._pools:
            self._pools[count] = self.start(count)
        self.pool = self._pools[count]
        ready, deadline = set(), time.monotonic() + _WARM_UP_SECONDS
        while len(ready) < count:
            if time.monotonic() > deadline:
                raise TimeoutError(f"only {len(ready)} of {count} workers became ready")
            ready.update(self.spread(plain.warm_up, [self._place] * 2 * count))

    def spread(self, function, items):
        """Like `map`, for items that are not arrays."""
        return self.map(function, items)

    def one_by_one(self, function, arrays):
        return each(functools.partial(self.call, function))(arrays)


class Threads(Peer):
    name = "threaded pyopencl"

    def start(self, count):
        return self.enter_context(ThreadPoolExecutor(count))

    def map(self, function, arrays):
        return list(self.pool.map(function, arrays))

    def call(self, function, x):
        return self.pool.submit(function, x).result()


class Multiprocessing(Peer):
    name = "multiprocessing"

    def start(self, count):
        return self.enter_context(multiprocessing.get_context("spawn").Pool(count))

    def map(self, function, arrays):
        # The default chunks suit small arrays. Large ones overlap better one at a time.
        return self.pool.map(function, arrays, 1 if arrays[0].nbytes > MIB // 2 else None)

    def spread(self, function, items):
        return self.pool.map(function, items, 1)

    def call(self, function, x):
        return self.pool.apply(function, (x,))


class Joblib(Peer):
    """Its workers are fresh interpreters, kept in one executor that grows and shrinks."""

    name = "joblib"
    fewest = 2  # one job would run in the caller

    def start(self, count):
        import joblib
        from joblib.externals.loky import get_reusable_executor

        if not self._pools:
            self.callback(lambda: get_reusable_executor(reuse=True).shutdown(kill_workers=True))
        return joblib.Parallel(count)

    def map(self, function, arrays):
        return self.pool((function, (x,), {}) for x in arrays)

    def call(self, function, x):
        return self.map(function, [x])[0]


class Dask(Peer):
    """One cluster, of which a job uses the first workers. Small arrays are sent in batches."""

    name = "Dask"

    def start(self, count):
        from distributed import Client, LocalCluster

        if not self._pools:
            cluster = LocalCluster(
                n_workers=0,
                threads_per_worker=1,
                memory_limit=0,
                host="127.0.0.1",
                dashboard_address=None,
                silence_logs=logging.CRITICAL,
            )
            self._client = self.enter_context(Client(self.enter_context(cluster)))
        self._client.cluster.scale(count)
        self._client.wait_for_workers(count, timeout=_WARM_UP_SECONDS)
        return list(self._client.nthreads())

    def map(self, function, arrays):
        size = max(1, min(len(arrays) // (4 * self.count), 16 * MIB // arrays[0].nbytes))
        batches = [arrays[i : i + size] for i in range(0, len(arrays), size)]
        sent = self._client.scatter(batches, workers=self.pool, hash=False, direct=True)
        return [y for batch in self.spread(each(function), sent) for y in batch]

    def spread(self, function, items):
        futures = self._client.map(function, items, workers=self.pool, pure=False)
        return self._client.gather(futures, direct=True)

    def call(self, function, x):
        return self._client.submit(function, x, workers=self.pool, pure=False).result()


PROCESS_POOLS = (Multiprocessing, Joblib, Dask)


def time_at_best(bench, kind, entries):
    """Time each (job, method, function) with the number of workers that did a part of it best."""
    with bench.attempt(kind.name), kind(bench.place) as peer:
        runs = [
            (job, functools.partial(getattr(peer, method), function))
            for job, method, function in entries
        ]
        best = _best_counts(peer, runs, most=max(2, CORES) if bench.scale >= 0.1 else 2)
        for count in sorted(set(best), reverse=True):
            peer.resize(count)
            for (job, run), chosen in zip(runs, best, strict=True):
                if chosen == count:
                    bench.time(job, kind.name, run, passes=3, budget=1, peer=True, workers=count)


def _best_counts(peer, runs, most):
    trials = [{} for _ in runs]
    count = peer.fewest
    while count <= most:
        open_trials = [
            (job, run, trial)
            for (job, run), trial in zip(runs, trials, strict=True)
            if count <= _ALWAYS_TRIED or min(trial, key=trial.get) == count // 2
        ]
        if not open_trials:
            break
        peer.resize(count)
        for job, run, trial in open_trials:
            part = job.first(max(len(job.lengths) // 16, 2 * count))
            seconds = time_pass(part, run)
            if seconds < 0.25:  # cheap enough to see it warm
                seconds = min(seconds, time_pass(part, run, turn=1))
            trial[count] = seconds / len(part.lengths)
        count *= 2
    return [min(trial, key=trial.get) for trial in trials]
