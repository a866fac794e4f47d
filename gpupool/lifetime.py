"""Starting on first use and closing once, for a pool and a cluster pool alike."""

from __future__ import annotations

import abc
import threading
import weakref
from typing import Any, Generic, Self, TypeVar

from gpupool.errors import PoolClosedError
from gpupool.jobs.engine import Backend

E = TypeVar("E", bound=Backend)


class Lifetime(abc.ABC, Generic[E]):
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._started: E | None = None
        self._closed = False

    @abc.abstractmethod
    def _start(self) -> E: ...

    def start(self) -> Self:
        """Start the workers and wait for them. Any call does this if need be."""
        self._engine()
        return self

    def close(self) -> None:
        """Wait for the work that has been submitted, and stop the workers."""
        self._stop(terminate=False)

    def terminate(self) -> None:
        """Stop the workers now. Unfinished tasks fail with `PoolClosedError`."""
        self._stop(terminate=True)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._stop(terminate=error is not None)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Pool belongs to the process that made it, and a task cannot use one")

    def _engine(self) -> E:
        if engine := self._started:
            engine.coordinator.refuse_if_forked()
        if self._closed and not (engine and engine.coordinator.callbacks.owns_current_thread()):
            raise PoolClosedError("the pool has been closed. Make a new Pool.")
        if engine:
            return engine
        with self._lock:
            if self._started is None and not self._closed:
                self._started = self._start()
                weakref.finalize(self, self._started.coordinator.close).atexit = False
        return self._engine()

    def _stop(self, terminate: bool) -> None:
        if self._started and self._started.coordinator.forked:
            return
        with self._lock:
            self._closed = True
        if self._started is None:
            return
        coordinator = self._started.coordinator
        coordinator.close(terminate)
        if coordinator.callbacks.owns_current_thread():
            return  # closing waits for the callbacks
        try:
            coordinator.join()
        except BaseException:  # Ctrl-C
            coordinator.close(terminate=True)
            coordinator.join()
            raise
        finally:
            self._started.tasks.clear()
