"""Rows whose results one caller waits for together."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable, Sequence
from concurrent.futures import CancelledError
from typing import Any

from gpupool.coordinator.condition import Condition
from gpupool.coordinator.dispatcher import Dispatcher
from gpupool.coordinator.model import Bundle, Row, Rows, Sink
from gpupool.errors import PoolClosedError
from gpupool.jobs.progress import Progress, showing

_BATCH_ROWS = 256
# For each worker. Reading further ahead would only keep the GIL from the coordinator.
_AHEAD_ROWS = 2048
_COUNT, _ORIGIN = operator.attrgetter("count"), operator.attrgetter("origin")


class Gather(Sink):
    def __init__(self, coordinator: Dispatcher, keep_errors: bool = False) -> None:
        self.coordinator = coordinator
        self._results: list[Any] = []  # by index
        self.error: BaseException | None = None
        self.ended = 0
        self._keep_errors = keep_errors
        self._unfinished: set[Row] = set()
        self._away = 0  # as `_unfinished`, with each bundle's rows counted
        self._wake_below = 1
        self._changed = Condition()

    def deliver(self, rows: Sequence[Row], values: Sequence[Any]) -> None:
        with self._changed:
            if rows and type(first := rows[0]) is Bundle:
                self._put(first.index, values)
            else:
                for row, value in zip(rows, values, strict=True):
                    self._put(row.index, [value])
            self._end(rows)

    def fail(self, row: Row, error: BaseException) -> None:
        with self._changed:
            self._record(row.index, error)
            self._end([row])

    def discard(self, row: Row) -> None:
        with self._changed:
            self._end([row])

    def reject(self, index: int, error: BaseException) -> None:
        """An item could not be made into a row."""
        with self._changed:
            self._record(index, error)
            self.ended += 1

    def _record(self, index: int | None, error: BaseException) -> None:
        if self._keep_errors:
            self._put(index, [error])
        elif self.error is None:
            self.error = error
            self.cancel(abort=False)

    def _put(self, index: int | None, values: Sequence[Any]) -> None:
        assert index is not None
        if self.error is None:
            self._results += [None] * (index - len(self._results))
            self._results[index : index + len(values)] = values

    def take(self) -> list[Any]:
        results, self._results = self._results, []
        return results

    def add(self, rows: list[Row]) -> None:
        with self._changed:
            if rows and self.error is None:
                self._unfinished.update(rows)  # first, so that Ctrl-C finds them
                self._away += sum(map(_COUNT, rows))
                try:
                    self.coordinator.add(rows)
                except PoolClosedError:
                    self._unfinished.difference_update(rows)
                    raise

    def cancel(self, abort: bool) -> None:
        with self._changed:
            self.coordinator.cancel(list(self._unfinished), abort)

    def run(self, rows: Rows, total: int | None, progress: Progress) -> None:
        """Run the rows and wait for them. Raises the first error."""
        shown = showing(progress, lambda: (self.ended, total))
        with self.coordinator.held(), shown, contextlib.closing(rows):
            try:
                try:
                    self._feed(rows)
                    self._wait_below(1)
                except Exception as error:
                    self.error = self.error or error
                    self.cancel(abort=False)
                self._wait_for_writers()
            except BaseException as interruption:
                self.error = interruption
                self.cancel(abort=True)
                self._wait_for_writers()
        if self.error is not None:
            self._results.clear()
            try:
                raise self.error
            finally:  # it now leads to the caller's frames, which must not wait for a collection
                self.error = CancelledError()

    def _feed(self, rows: Iterable[Row]) -> None:
        batch: list[Row] = []
        ahead = _AHEAD_ROWS * self.coordinator.width
        for row in rows:
            batch.append(row)
            # The memory limit sees a row only once it has been added.
            if row.held or row.count > 1 or len(batch) == _BATCH_ROWS:
                self.add(batch)
                batch = []
                if self._away >= ahead:
                    self._wait_below(ahead - _BATCH_ROWS)
            if self.error is not None:
                return
        self.add(batch)

    def _wait_below(self, count: int) -> None:
        with self._changed:
            self._wake_below = count
            self._changed.wait_for(lambda: self._away < count or self.error is not None)

    def _wait_for_writers(self) -> None:
        """Once a call has returned, nothing may still be writing to the caller's arrays."""
        if self._unfinished:
            with self._changed:
                if self.borrows or any(row.job.writes for row in self._unfinished):
                    self._changed.wait_for(lambda: not self._unfinished)

    def _end(self, rows: Sequence[Row]) -> None:
        self._unfinished.difference_update(rows)
        count = sum(map(_COUNT, rows))
        for row in filter(_ORIGIN, rows):
            assert row.origin is not None
            row.origin.left -= row.count
            if not row.origin.left:
                self._unfinished.discard(row.origin)
                row.origin.parts = []  # they refer to it in turn
        self._away -= count
        self.ended += count if self.error is None else 0
        if self._away < self._wake_below or self.error is not None:
            self._changed.notify_all()
