"""The calls that a pool and its `options` views offer. Each makes rows and a sink for them."""

from __future__ import annotations

import abc
import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gpupool import linux
from gpupool.actors import Actor, Life
from gpupool.batch import Batch
from gpupool.blocks import jobs as block_jobs
from gpupool.blocks.split import Split
from gpupool.coordinator.supervisor import WorkerInfo
from gpupool.devices.selection import Selection
from gpupool.executor import Executor
from gpupool.jobs.engine import Backend, Engine
from gpupool.jobs.futures import FutureSink, TaskFuture
from gpupool.jobs.gather import Gather
from gpupool.jobs.inputs import is_stored, zipped
from gpupool.jobs.intake import Intake, Settings
from gpupool.jobs.progress import Progress
from gpupool.jobs.stream import Stream, Window
from gpupool.tasks.task import unwrap, unwrap_scalars
from gpupool.transport.segments import Array, Broadcast, segment_of, shared_zeros

T = TypeVar("T")
V = TypeVar("V")

_KEEP: Any = object()
_FUTURES = FutureSink()


class CommonCalls(abc.ABC, Generic[V]):
    """Those that need not know where the workers are."""

    _settings: Settings

    @abc.abstractmethod
    def _engine(self) -> Backend:
        """The started pool. Raises if it is closed, or cannot start."""

    @abc.abstractmethod
    def _view(self, settings: Settings) -> V: ...

    def options(
        self,
        *,
        task_timeout: float | None = _KEEP,
        retries: int = _KEEP,
        device: Selection | WorkerInfo | None = _KEEP,
        checkpoint_every: int | None = _KEEP,
    ) -> V:
        """A view of the pool with these settings, and the same calls."""
        given = {"task_timeout": task_timeout, "retries": retries, "device": device}
        given["checkpoint_every"] = checkpoint_every
        changes: dict[str, Any] = {key: x for key, x in given.items() if x is not _KEEP}
        if "retries" in changes:
            changes["retries_chosen"] = True
        return self._view(dataclasses.replace(self._settings, **changes))

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> TaskFuture[T]:
        """Start one call. Its arguments are copied, so their buffers can be reused at once."""
        engine = self._engine()
        fn, args, kwargs = unwrap_scalars(fn, args, kwargs)
        future: TaskFuture[T] = TaskFuture(engine.coordinator)
        try:
            row = Intake(engine, fn, self._settings, _FUTURES).row(
                args, kwargs, None, snapshot=True
            )
        except Exception as error:
            future._fail(error)
        else:
            engine.coordinator.add_lone(_FUTURES.tie(future, row))
        return future

    def map(
        self,
        fn: Callable[..., T],
        /,
        *iterables: Iterable[Any] | Broadcast,
        progress: Progress = False,
        return_exceptions: bool = False,
        chunksize: int | None = None,
    ) -> list[T]:
        """`fn` of each item, in order. Several iterables give several arguments."""
        items, total = zipped(fn, iterables)
        stored = all(map(is_stored, iterables))
        return self._gather(fn, items, total, stored, progress, return_exceptions, chunksize)

    def starmap(
        self,
        fn: Callable[..., T],
        iterable: Iterable[Iterable[Any]],
        /,
        *,
        progress: Progress = False,
        return_exceptions: bool = False,
        chunksize: int | None = None,
    ) -> list[T]:
        """`fn(*item)` of each item, in order."""
        items, stored = map(tuple, iterable), is_stored(iterable)
        total = len(iterable) if isinstance(iterable, Sized) else None
        return self._gather(fn, items, total, stored, progress, return_exceptions, chunksize)

    def imap(
        self,
        fn: Callable[..., T],
        /,
        *iterables: Iterable[Any] | Broadcast,
        progress: Progress = False,
        return_exceptions: bool = False,
        chunksize: int | None = None,
    ) -> Stream[T]:
        """Like `map`, but lazy: a thread reads the input a bounded way ahead of the results."""
        return self._stream(fn, iterables, True, progress, return_exceptions, chunksize)

    def imap_unordered(
        self,
        fn: Callable[..., T],
        /,
        *iterables: Iterable[Any] | Broadcast,
        progress: Progress = False,
        return_exceptions: bool = False,
        chunksize: int | None = None,
    ) -> Stream[T]:
        """Like `imap`, with each result as soon as it is ready."""
        return self._stream(fn, iterables, False, progress, return_exceptions, chunksize)

    def batch(
        self, *, progress: Progress = False, on_error: Literal["raise", "continue"] = "raise"
    ) -> Batch:
        """A `with` block that is left only when all its tasks have ended."""
        return Batch(self._engine, self._settings, progress, on_error)

    def map_blocks(
        self,
        fn: Callable[..., Any],
        /,
        *arrays: Any,
        axis: int = 0,
        halo: int = 0,
        boundary: str | None = None,
        block: int | None = None,
        out: Any = None,
        progress: Progress = False,
    ) -> Any:
        """`fn` of whole arrays, computed in blocks of `block` rows along `axis` on every device."""
        split = Split(arrays, axis, halo, boundary, block)
        return block_jobs.map_blocks(self._engine(), self._settings, fn, split, out, progress)

    def map_reduce(
        self,
        fn: Callable[..., T],
        /,
        *arrays: Any,
        combine: Callable[[T, T], T],
        axis: int = 0,
        block: int | None = None,
        progress: Progress = False,
    ) -> T:
        """`fn` of each block, combined in the caller from the first block to the last."""
        split = Split(arrays, axis, 0, None, block)
        return block_jobs.map_reduce(self._engine(), self._settings, fn, split, combine, progress)

    def broadcast(self, array: ArrayLike) -> Broadcast:
        """A read-only snapshot that any task can take, sent and uploaded once for each worker."""
        return Broadcast(self._shared_copy(array, None))

    def release(self, handle: Broadcast) -> None:
        """Free a broadcast, once the work already submitted is done with it."""
        if not isinstance(handle, Broadcast):
            raise TypeError(
                f"release takes an actor or a broadcast, not a {type(handle).__name__}."
            )
        handle.release()

    @property
    def executor(self) -> Executor:
        """The pool as a `concurrent.futures.Executor`."""
        return Executor(self.submit, self._engine().coordinator.width)

    def _shared_copy(self, array: ArrayLike, dtype: DTypeLike | None) -> Array:
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError("shared memory has no masks. Pass x.filled(value), or x.data.")
        source = np.asarray(array, dtype)
        shared = shared_zeros(source.shape, source.dtype)
        threads = self._engine().coordinator.threads
        if segment := segment_of(shared):
            threads.touch(segment, segment.size)
        threads.copy_all([(shared, source)])
        return shared

    def _gather(
        self,
        fn: Any,
        items: Iterator[Sequence[Any]],
        total: int | None,
        stored: bool,
        progress: Progress,
        keep_errors: bool,
        chunksize: int | None,
    ) -> list[Any]:
        engine = self._engine()
        sink = Gather(engine.coordinator, keep_errors)
        intake = Intake(engine, fn, self._settings, sink, chunksize)
        if stored and engine.takes_bundles:
            rows = intake.bundled_rows(items, sink.reject)
        else:
            rows = intake.rows(items, not stored, sink.reject)
        del intake  # an error keeps this frame, and the task may hold a broadcast
        sink.run(rows, total, progress)
        return sink.take()

    def _stream(
        self,
        fn: Any,
        iterables: Sequence[Any],
        ordered: bool,
        progress: Progress,
        keep_errors: bool,
        chunksize: int | None,
    ) -> Stream[Any]:
        engine = self._engine()
        items, total = zipped(fn, iterables)
        window = Window(engine.coordinator, ordered, keep_errors)
        intake = Intake(engine, fn, self._settings, window, chunksize)
        stream: Stream[Any] = Stream(window, self, total, progress)  # first, to close the window
        window.feed(intake.rows(items, True, window.reject), finite=total is not None)
        return stream


class Calls(CommonCalls["View"]):
    """With those that need the workers on this machine."""

    @abc.abstractmethod
    def _engine(self) -> Engine: ...

    def _view(self, settings: Settings) -> View:
        return View(self, settings)

    def run_everywhere(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> list[T]:
        """One call on each worker that has not been retired, in the order of `workers`."""
        engine = self._engine()
        allowed = engine.workers_for(self._settings.device)
        workers = [w for w in self.workers if w.index in allowed]
        workers = [worker for worker in workers if worker.pid] or workers
        sink = Gather(engine.coordinator)
        rows = [
            Intake(engine, fn, dataclasses.replace(self._settings, device=worker), sink).row(
                args, kwargs, worker.index, snapshot=False
            )
            for worker in workers
        ]
        sink.run((rows.pop(0) for _ in workers), len(workers), progress=False)
        results = sink.take()
        return [results[worker.index] for worker in workers]

    def actor(self, cls: type, /, *args: Any, **kwargs: Any) -> Actor:
        """Make `cls(*args, **kwargs)` in a worker. Its methods run in order and give futures."""
        cls, bound_args, bound_kwargs = unwrap(cls)
        life = Life(self._engine(), self._settings, cls)
        life.create((*bound_args, *args), bound_kwargs | kwargs)
        return Actor(life, cls, self._engine)

    def release(self, handle: Actor | Broadcast) -> None:
        """Free an actor or a broadcast, once the work already submitted is done with it."""
        if isinstance(handle, Actor):
            handle._life.release().result()
        else:
            super().release(handle)

    def zeros(self, shape: int | Sequence[int], dtype: DTypeLike = float) -> Array:
        """An array in shared memory. It and its views reach the workers with no copy."""
        linux.require()
        lengths: Any = shape if np.ndim(shape) else (shape,)
        return shared_zeros(tuple(map(operator.index, lengths)), dtype)

    empty = zeros  # new shared memory is zero at no cost

    def asarray(self, array: ArrayLike, dtype: DTypeLike | None = None) -> Array:
        """The array itself if it is in shared memory, and otherwise a copy that is."""
        if (
            type(array) is np.ndarray
            and segment_of(array)
            and array.dtype == (dtype or array.dtype)
        ):
            return array
        return self._shared_copy(array, dtype)

    @property
    def workers(self) -> list[WorkerInfo]:
        """Each worker's `index`, `device`, `pid` and `restarts`, as they are now."""
        return self._engine().coordinator.supervisor.workers()


class View(Calls):
    """Made by `pool.options(...)`."""

    def __init__(self, pool: Calls, settings: Settings) -> None:
        self._pool, self._settings = pool, settings

    def _engine(self) -> Engine:
        return self._pool._engine()
