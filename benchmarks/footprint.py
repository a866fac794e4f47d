"""The memory that a pool of one worker holds, as Linux counts it."""

import ctypes
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil


class Footprint:
    """All its shared memory, and what the caller and the worker have allocated since now.

    The interpreter, the driver and mapped files are left out.
    """

    def __init__(self, pool):
        (worker,) = pool.workers
        self._processes = [psutil.Process(), psutil.Process(worker.pid)]
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # reuse of memory freed earlier would not show
        _, self._private = self._read()
        self.peak = 0

    def watching(self, run):
        def watched(inputs):
            ended = threading.Event()
            with ThreadPoolExecutor(1) as threads:
                watcher = threads.submit(self._watch, ended)
                try:
                    return run(inputs)
                finally:
                    self._sample()
                    ended.set()
                    watcher.result()

        return watched

    def _watch(self, ended):
        while not ended.wait(0.005):
            self._sample()

    def _sample(self):
        shared, private = self._read()
        self.peak = max(self.peak, shared + private - self._private)

    def _read(self):
        maps = [process.memory_maps() for process in self._processes]
        # Both processes map the same shared pages.
        shared = max(sum(m.rss for m in own if "memfd:" in m.path) for own in maps)
        return shared, sum(m.anonymous for own in maps for m in own)
