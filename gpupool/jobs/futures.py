"""Rows whose results go to futures."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from typing import Any, TypeVar

from gpupool.coordinator.condition import Condition
from gpupool.coordinator.dispatcher import Dispatcher
from gpupool.coordinator.model import Row, Sink

T = TypeVar("T")


class TaskFuture(Future[T]):
    """A `concurrent.futures.Future` that can also stop a task that is running."""

    def __init__(self, coordinator: Dispatcher) -> None:
        # Future.__init__, less the Condition that it would make.
        self._condition = Condition()  # type: ignore[assignment]
        self._state, self._result, self._exception = "PENDING", None, None
        self._waiters = []
        self._done_callbacks: list[Any] = []
        self._coordinator = coordinator
        self._row: Row | None = None
        self._claimed = False

    def cancel(self) -> bool:
        with self._condition:
            first = not self._claimed and not self.done()
            if not super().cancel():
                return False
            if first:
                self._claim()  # `wait` and `as_completed` see a cancellation only after this
        if row := self._let_go():
            self._coordinator.cancel([row])
        return True

    def abort(self) -> bool:
        """Cancel the task, by replacing its worker if need be. False if it has already ended."""
        if self.cancel():
            return True
        row = self._row
        if row is None or not self._fail(CancelledError("the task was aborted.")):
            return False
        self._coordinator.cancel([row], abort=True)
        return True

    def result(self, timeout: float | None = None) -> T:
        self._check_process()
        try:
            # Ctrl-C in the middle of a delivery on this thread must leave no one else waiting.
            others = self._done_callbacks or self._waiters or self._condition._waiters  # type: ignore[attr-defined]
            if timeout != 0 and not others and (row := self._row):
                self._coordinator.attend(row)
                del row
            if self._state == "FINISHED" and self._exception is None:
                return self._result  # type: ignore[return-value]
            return super().result(timeout)
        except KeyboardInterrupt:
            self._interrupted()
            raise
        finally:
            del self  # the exception's traceback must not keep its own future alive

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check_process()
        return super().exception(timeout)

    def _invoke_callbacks(self) -> None:
        """On a thread that delivers no results, so that a callback may submit and wait."""
        if not self._done_callbacks:
            return
        release = self._coordinator.hold()

        def call() -> None:
            try:
                Future._invoke_callbacks(self)  # type: ignore[attr-defined]
            finally:
                release()

        if not self._coordinator.callbacks.run(call):
            call()

    def _check_process(self) -> None:
        if self._row is not None:  # not `done()`, whose lock may have been held at the fork
            self._coordinator.refuse_if_forked()

    def _interrupted(self) -> None:
        self.abort()

    def _claim(self) -> bool:
        """Mark it as running, unless it has been cancelled."""
        with self._condition:
            if not self._claimed and (self.cancelled() or not self.done()):
                self._claimed = True
                return self.set_running_or_notify_cancel()
            return not self.cancelled()

    def _succeed(self, value: T) -> None:
        self._row = None
        try:  # noqa: SIM105 (suppress would cost as much as the call)
            self.set_result(value)
        except InvalidStateError:
            pass

    def _fail(self, error: BaseException) -> bool:
        self._row = None
        with contextlib.suppress(InvalidStateError):
            self.set_exception(error)
            return True
        return False

    def _let_go(self) -> Row | None:
        row, self._row = self._row, None
        return row


class FutureSink(Sink):
    """Each row's tag is its future."""

    def enqueue(self, future: TaskFuture[Any], row: Row) -> None:
        future._coordinator.add([self.tie(future, row)])

    def tie(self, future: TaskFuture[Any], row: Row) -> Row:
        row.tag, future._row = future, row
        return row

    def claim(self, row: Row) -> bool:
        future: TaskFuture[Any] = row.tag
        return future._claim()

    def deliver(self, rows: Sequence[Row], values: Sequence[Any]) -> None:
        for row, value in zip(rows, values, strict=True):
            row.tag._succeed(value)

    def fail(self, row: Row, error: BaseException) -> None:
        row.tag._fail(error)

    def discard(self, row: Row) -> None:
        pass  # only its future's own cancel or abort leads here
