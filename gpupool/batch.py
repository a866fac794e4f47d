"""A `with` block that owns its tasks: on leaving it, none runs and no error is lost."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError
from typing import Any, Literal, Self, TypeVar

from gpupool.coordinator.condition import Condition
from gpupool.coordinator.model import Row
from gpupool.errors import BatchError, GpuPoolError, locate
from gpupool.jobs.engine import Backend
from gpupool.jobs.futures import FutureSink, TaskFuture
from gpupool.jobs.inputs import zipped
from gpupool.jobs.intake import Intake, Settings
from gpupool.jobs.progress import Progress, showing
from gpupool.tasks.task import unwrap_scalars

T = TypeVar("T")


class _Members(FutureSink):
    """A batch's futures, and how many of their rows are not over yet."""

    def __init__(self, stop_on_error: bool) -> None:
        self.futures: list[TaskFuture[Any]] = []
        self.ran = 0  # gave a result or an error
        self.ended = 0  # ran, or were cancelled
        self.stopped = False
        self.changed = Condition()
        self._stop_on_error = stop_on_error

    def claim(self, row: Row) -> bool:
        if self.stopped:
            row.tag.cancel()
        return super().claim(row)

    def deliver(self, rows: Sequence[Row], values: Sequence[Any]) -> None:
        super().deliver(rows, values)
        self.count(len(rows))

    def fail(self, row: Row, error: BaseException) -> None:
        self.failed()
        super().fail(row, error)
        self.count(1)

    def discard(self, row: Row) -> None:
        self.count(1, ran=False)

    def failed(self) -> None:
        if self._stop_on_error:
            self.stop()

    def stop(self) -> None:
        if not self.stopped:
            self.stopped = True
            for future in list(self.futures):
                future.cancel()

    def count(self, ended: int, ran: bool = True) -> None:
        with self.changed:
            self.ran += ended * ran
            self.ended += ended
            if self.ended >= len(self.futures):
                self.changed.notify_all()

    def wait(self) -> None:
        with self.changed:
            self.changed.wait_for(lambda: self.ended >= len(self.futures))


class Batch:
    """Made by `pool.batch()`."""

    def __init__(
        self,
        engine: Callable[[], Backend],
        settings: Settings,
        progress: Progress,
        on_error: Literal["raise", "continue"],
    ) -> None:
        if on_error not in ("raise", "continue"):
            raise ValueError(f'on_error is "raise" or "continue", not {on_error!r}.')
        self._engine, self._settings, self._progress = engine, settings, progress
        self._members = _Members(stop_on_error=on_error == "raise")
        self._lock = threading.Lock()
        self._bar = contextlib.ExitStack()
        self._entered = self._left = False

    @property
    def results(self) -> list[Any]:
        """One entry per task, in the order submitted. None where a task gave no result."""
        return [
            future.result() if _ran(future) and future.exception() is None else None
            for future in self._members.futures
        ]

    @property
    def errors(self) -> list[Exception]:
        """What the failed tasks raised, in the order submitted."""
        raised = (future.exception() for future in self._members.futures if _ran(future))
        return [e for e in raised if isinstance(e, Exception) and type(e) is not CancelledError]

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> TaskFuture[T]:
        fn, args, kwargs = unwrap_scalars(fn, args, kwargs)
        return self._submit(functools.partial(self._intake, fn), args, kwargs)

    def map(self, fn: Callable[..., T], /, *iterables: Iterable[Any]) -> list[TaskFuture[T]]:
        """A future for each item. The input is not read further once the batch has failed."""
        rows, total = zipped(fn, iterables)
        intake = functools.cache(functools.partial(self._intake, fn))
        futures = []
        for args in rows:
            futures.append(self._submit(intake, args, None))
            if self._members.stopped:  # the rest of a sized input get cancelled futures
                futures += [self._submit(intake, (), None) for _ in range(len(futures), total or 0)]
                break
        return futures

    def __enter__(self) -> Self:
        if self._entered:
            raise GpuPoolError("a batch can be entered only once. Make another with pool.batch().")
        self._engine()
        self._entered, members = True, self._members
        self._bar.enter_context(
            showing(self._progress, lambda: (members.ran, len(members.futures)))
        )
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is not None:
                self._members.stop()
            if error is None or isinstance(error, Exception):
                self._members.wait()
        finally:
            self._left = True
            with self._bar:
                for future in self._members.futures:  # any still running were interrupted
                    if not future.done():
                        future.abort()
                self._members.wait()
        if errors := self.errors:
            summary = f"{len(errors)} of {len(self._members.futures)} tasks failed"
            # The block may have met a failure early, by reading a future's result.
            if error is None or type(error) is CancelledError or any(e is error for e in errors):
                raise BatchError(summary, errors) from None
            error.add_note(f"gpupool: in the batch, {summary}. See its .errors.")

    def _intake(self, fn: Any) -> Intake:
        return Intake(self._engine(), fn, self._settings, self._members)

    def _submit(
        self, intake: Callable[[], Intake], args: Sequence[Any], kwargs: dict[str, Any] | None
    ) -> TaskFuture[Any]:
        if self._left or not self._entered:
            raise GpuPoolError("a batch takes tasks only inside `with pool.batch() as batch:`.")
        members, coordinator = self._members, self._engine().coordinator
        future: TaskFuture[Any] = TaskFuture(coordinator)
        with self._lock:
            index = len(members.futures)
            members.futures.append(future)
        added = False
        try:
            if not members.stopped:
                members.enqueue(future, intake().row(args, kwargs, index, snapshot=True))
                added = True
        except Exception as error:
            future._fail(locate(error, index, None))
            members.failed()
        finally:
            if not added:
                members.count(1, ran=not future.cancel())
        return future


def _ran(future: TaskFuture[Any]) -> bool:
    return future.done() and not future.cancelled()
