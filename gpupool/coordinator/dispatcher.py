"""What a call needs of whatever runs its rows: a pool's coordinator, or a cluster."""

from __future__ import annotations

import abc
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

from gpupool.coordinator.budget import Budget
from gpupool.coordinator.model import Row
from gpupool.transport.copying import Threads


class Dispatcher(abc.ABC):
    budget: Budget
    threads: Threads  # for copies
    callbacks: Threads
    finished: threading.Event

    @property
    @abc.abstractmethod
    def width(self) -> int:
        """How many rows can run at once."""

    @abc.abstractmethod
    def add(self, rows: Sequence[Row]) -> None: ...

    @abc.abstractmethod
    def cancel(self, rows: Sequence[Row], abort: bool = False) -> None: ...

    @abc.abstractmethod
    def hold(self) -> Callable[[], None]:
        """Keep `close` waiting until the function that this returns is called."""

    @abc.abstractmethod
    def close(self, terminate: bool = False) -> None:
        """Stop once all work has ended, or with `terminate` at once. Does not wait."""

    @abc.abstractmethod
    def join(self) -> None: ...

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        release = self.hold()
        try:
            yield
        finally:
            release()
