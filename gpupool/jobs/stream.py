"""Rows read lazily by a thread, whose results are taken one at a time."""

from __future__ import annotations

import _thread
import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

from gpupool.coordinator.condition import Condition
from gpupool.coordinator.dispatcher import Dispatcher
from gpupool.coordinator.model import Row, Sink
from gpupool.jobs.progress import Progress, showing
from gpupool.transport.copying import start_thread

T = TypeVar("T")

# How far the input is read ahead of the reader, for each worker.
_FIRST_ROWS, _USUAL_ROWS, _MOST_ROWS = 2, 32, 2048
_AHEAD_BYTES = 256 << 20
_BRISK_SECONDS = 0.005


class _Failed(NamedTuple):
    error: BaseException


class Window(Sink):
    """The rows between the input and the reader."""

    def __init__(self, coordinator: Dispatcher, ordered: bool, keep_errors: bool) -> None:
        self._coordinator, self._ordered, self._keep_errors = coordinator, ordered, keep_errors
        self._unfinished: set[Row] = set()
        self._ready: dict[int, tuple[Any, int]] = {}  # (result, bytes), by when it is to be read
        self._added = self.ended = self._read = 0
        self._rows = _FIRST_ROWS  # until the size of a result is known
        self._input_bytes = self._result_bytes = 0  # of a recent row
        self._end: _Failed | None = None  # what follows the last row
        self._closed = False
        self._held_up = False  # the input has waited for room since the reader last waited
        self._changed = Condition()
        self._hold: Callable[[], Callable[[], object]] = lambda: int
        self._release: Callable[[], object] = int

    def feed(self, rows: Iterator[Row], finite: bool) -> None:
        # Closing the pool waits for a finite input to be read, as far as the window allows.
        if finite:
            self._hold = self._coordinator.hold
        self._release = self._hold()
        try:
            start_thread(threading.Thread(None, self._feed, "gpupool-feed", (rows,), daemon=True))
        except BaseException:
            self.close(abort=True)
            raise

    def _feed(self, rows: Iterator[Row]) -> None:
        end: BaseException = StopIteration()
        try:
            for row in rows:
                with self._changed:
                    if self._closed:
                        return
                    self._coordinator.add([row])
                    self._unfinished.add(row)
                    self._added, self._input_bytes = self._added + 1, row.held
                    del row
                    if self._full(1):
                        self._wait_for_room()
                    if self._closed:
                        return
        except BaseException as error:
            end = error
        finally:
            with self._changed:
                self._end = _Failed(end)
                self._changed.notify_all()
            self._release()

    def _wait_for_room(self) -> None:
        while self._full(0.5) and not self._closed and not self._coordinator.finished.is_set():
            self._held_up = True
            if not self._unfinished:  # only the reader can make room now
                self._release()
                self._release = int
            self._changed.wait(0.1)
        if self._release is int:
            self._release = self._hold()

    def _full(self, share: float) -> bool:
        ahead, each = self._added - self._read, self._input_bytes + self._result_bytes
        budget = self._coordinator.budget
        expected = (len(self._unfinished) + 1) * self._result_bytes + self._input_bytes
        if ahead and not budget.has_room(expected):
            return True
        most = min(self._rows, max(2, _AHEAD_BYTES // max(each, 1))) * self._coordinator.width
        return ahead >= (most * share if most > 4 * _USUAL_ROWS else most)

    def deliver(self, rows: Sequence[Row], values: Sequence[Any]) -> None:
        with self._changed:
            self._unfinished.difference_update(rows)
            if self._closed or not rows:
                return
            each = self._result_bytes = rows[0].result_bytes
            self._coordinator.budget.change(unread=each * len(rows))
            for row, value in zip(rows, values, strict=True):
                self._put(row.index, value, each)
            self._rows = max(self._rows, _USUAL_ROWS)
            self._changed.notify_all()

    def fail(self, row: Row, error: BaseException) -> None:
        self.deliver([row], [error if self._keep_errors else _Failed(error)])

    def reject(self, index: int, error: BaseException) -> None:
        """An item could not be made into a row."""
        if not self._keep_errors:
            raise error
        with self._changed:
            self._added += 1
            self._put(index, error, 0)
            self._changed.notify_all()
            self._wait_for_room()

    def _put(self, index: int | None, value: Any, nbytes: int) -> None:
        self._ready[index if self._ordered and index is not None else self.ended] = (value, nbytes)
        self.ended += 1

    def discard(self, row: Row) -> None:
        with self._changed:
            self._unfinished.discard(row)

    def take(self) -> Any:
        self._coordinator.refuse_if_forked()
        with self._changed:
            if self._read not in self._ready:
                self._wait_for_result()
            value, nbytes = self._ready.pop(self._read)
            self._read += 1
            if nbytes:
                self._coordinator.budget.change(unread=-nbytes)
            if not self._full(0.5):
                self._changed.notify_all()
        if type(value) is _Failed:
            try:
                if isinstance(value.error, StopIteration):  # the reader's loop would end silently
                    raise RuntimeError("a task raised StopIteration") from value.error
                raise value.error
            finally:
                del value
        return value

    def _wait_for_result(self) -> None:
        began = time.monotonic()
        while self._read not in self._ready:
            if self._closed:
                raise StopIteration
            if self._end and self._read == self._added:
                raise self._end.error
            self._changed.wait()
        if self._held_up and time.monotonic() - began < _BRISK_SECONDS:  # the window limits it
            self._rows = min(2 * self._rows, _MOST_ROWS)
        self._held_up = False

    def close(self, abort: bool = False) -> None:
        if self._coordinator.forked:
            return
        with self._changed:
            # Once raised, the end would keep the reader's frames alive until a collection.
            self._closed, self._end = True, None
            if self._unfinished:
                self._coordinator.cancel(list(self._unfinished), abort)
            self._coordinator.budget.change(unread=-sum(n for _, n in self._ready.values()))
            self._ready.clear()
            self._changed.notify_all()
        self._release()


class Stream(Generic[T]):
    """An iterator of results. An error ends it; so does `close`, or dropping it."""

    def __init__(
        self, window: Window, owner: object, total: int | None, progress: Progress
    ) -> None:
        self._window, self._owner = window, owner  # the pool lasts as long as its streams
        cleanup = contextlib.ExitStack()
        cleanup.enter_context(showing(progress, lambda: (window.ended, total)))
        cleanup.callback(window.close)
        self._cleanup = cleanup
        # The collector may run on a thread that holds any lock, so another does the work.
        self._finalizer = weakref.finalize(self, _thread.start_new_thread, cleanup.close, ())
        self._finalizer.atexit = False

    def close(self) -> None:
        self._finalizer.detach()
        self._cleanup.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            value: T = self._window.take()
        except BaseException as error:
            self._window.close(abort=not isinstance(error, Exception))
            self.close()
            raise
        return value
