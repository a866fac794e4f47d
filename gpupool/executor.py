"""A pool as a `concurrent.futures.Executor`."""

from __future__ import annotations

import concurrent.futures
import threading
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from gpupool.jobs.futures import TaskFuture

P = ParamSpec("P")
T = TypeVar("T")


class Executor(concurrent.futures.Executor):
    """Shutting it down concerns its own futures. The pool stays open."""

    def __init__(self, submit: Callable[..., TaskFuture[Any]], workers: int) -> None:
        self._submit = submit
        self._max_workers = 2 * workers  # Dask keeps this many tasks submitted
        self._futures: weakref.WeakSet[TaskFuture[Any]] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._shut_down = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> TaskFuture[T]:
        with self._lock:
            if self._shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            future = self._submit(fn, *args, **kwargs)
            self._futures.add(future)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._shut_down = True
            futures = list(self._futures)
        if cancel_futures:
            for future in futures:
                future.cancel()
        if wait:
            concurrent.futures.wait(futures)
