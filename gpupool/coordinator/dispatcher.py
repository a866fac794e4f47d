"""What a call needs of whatever runs its rows: a pool's coordinator, or a cluster."""

from __future__ import annotations

import abc
import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence

from gpupool.coordinator.budget import Budget
from gpupool.coordinator.heap import Heap
from gpupool.coordinator.model import Row
from gpupool.errors import GpuPoolError
from gpupool.transport.copying import Threads

_CALLBACK_THREADS = 32  # one callback may wait for another


class Dispatcher(abc.ABC):
    budget: Budget
    threads: Threads  # for copies
    finished: threading.Event

    def __init__(self) -> None:
        self._pid = os.getpid()
        self.heap = Heap()
        self.callbacks = Threads("gpupool-callback", _CALLBACK_THREADS)

    @property
    def forked(self) -> bool:
        return os.getpid() != self._pid

    def refuse_if_forked(self) -> None:
        if self.forked:
            raise GpuPoolError(
                "this pool belongs to the process that this one was forked from. Make a new Pool."
            )

    @property
    @abc.abstractmethod
    def width(self) -> int:
        """How many rows can run at once."""

    @abc.abstractmethod
    def add(self, rows: Sequence[Row]) -> None: ...

    def add_lone(self, row: Row) -> None:
        """Add a row that no one else knows of yet, and that its caller may wait for at once."""
        self.add([row])

    def attend(self, row: Row) -> None:  # noqa: B027
        """This thread is about to wait for the row, and may as well help it along."""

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
