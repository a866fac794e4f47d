"""Turning one call's function and arguments into rows."""

from __future__ import annotations

import contextlib
import itertools
import numbers
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from gpupool.coordinator.model import Bundle, Job, Row, Rows, Sink, Source
from gpupool.coordinator.sizing import CHUNK_ROWS
from gpupool.coordinator.supervisor import WorkerInfo
from gpupool.devices.selection import Selection
from gpupool.errors import locate
from gpupool.jobs.engine import Backend
from gpupool.tasks.kernel import Template
from gpupool.tasks.task import Task, explained, unwrap
from gpupool.transport.messages import Kind
from gpupool.transport.parcels import SCALARS, TUPLE, Parcel, flat, pack_call
from gpupool.transport.segments import Access, Broadcast, Ref
from gpupool.transport.tables import is_one_value

Reject: TypeAlias = Callable[[int, BaseException], None]  # for an item that makes no row

_FEWEST_BUNDLED, _BUNDLED_BYTES = 8, 4 << 20
_BASE, _DTYPE, _SHAPE, _STRIDES = map(operator.attrgetter, ("base", "dtype", "shape", "strides"))


@dataclass(frozen=True)
class Settings:
    task_timeout: float | None
    retries: int
    retries_chosen: bool = False  # by `options`, which vouches that a task may run twice
    device: Selection | WorkerInfo | None = None
    checkpoint_every: int | None = None

    def __post_init__(self) -> None:
        check_positive(float, task_timeout=self.task_timeout)
        check_positive(int, checkpoint_every=self.checkpoint_every)
        if not isinstance(self.retries, numbers.Integral) or self.retries < 0:
            raise ValueError(f"retries must be a whole number, 0 or more, not {self.retries!r}.")


def check_positive(kind: type, **settings: Any) -> None:
    """Each setting is None, or a number above zero: a whole one if `kind` is int."""
    number, whole = (numbers.Integral, "whole ") if kind is int else (numbers.Real, "")
    for name, value in settings.items():
        if value is not None and not (isinstance(value, number) and float(value) > 0):
            raise ValueError(f"{name} must be a {whole}number above zero, not {value!r}.")


class Intake:
    def __init__(
        self,
        engine: Backend,
        function: Any,
        settings: Settings,
        sink: Sink,
        chunksize: int | None = None,
        source: Source | None = None,
    ) -> None:
        if chunksize is not None:
            check_positive(int, chunksize=chunksize)
        self._engine, self._settings = engine, settings
        self._terms = (sink, chunksize, source)
        self._workers = engine.workers_for(settings.device)
        self._function, self._args, self._kwargs = unwrap(function)
        self._template = self._function if isinstance(self._function, Template) else None
        self._jobs: dict[Hashable, Job] = {}
        self._usual: Job | None = None  # the job of any row that is nothing special
        self._last: tuple[object, object, Job | None] = (None, None, None)
        self._unpaid = 0  # bytes of new tasks, which the next snapshot is charged for
        if self._template is None:
            self._usual = self._job(self._task(self._function), (), 0)
        self.any_order = self._usual is None or self._usual.task.on_device

    def row(
        self, args: Sequence[Any], kwargs: dict[str, Any] | None, index: int | None, snapshot: bool
    ) -> Row:
        parcel = None if kwargs else flat(TUPLE, args, self.any_order)
        if parcel is None:
            with explained("an argument"):
                parcel = pack_call(args, kwargs, self.any_order)
        row = Row(self._job_of(args, kwargs, parcel), parcel, parcel.nbytes, index)
        if parcel.refs:
            row.reach = parcel.reach
        if snapshot:
            row.held, self._unpaid = self._engine.snapshot(parcel) + self._unpaid, 0
        elif type(parcel.skeleton) is bytes:
            self._engine.coordinator.budget.wait_for_room(len(parcel.skeleton))
            row.held = len(parcel.skeleton)
        return row

    def rows(
        self, calls: Iterable[Sequence[Any]], snapshot: bool, reject: Reject, start: int = 0
    ) -> Rows:
        for index, args in enumerate(calls, start):
            try:
                row = self.row(args, None, index, snapshot)
            except Exception as error:
                reject(index, locate(error, index, None))
            else:
                yield row

    def bundled_rows(self, calls: Iterator[Sequence[Any]], reject: Reject) -> Rows:
        """For arguments that stay as they are, so that they can be read ahead."""
        start = 0
        while batch := list(itertools.islice(calls, CHUNK_ROWS)):
            bundle = None
            if len(batch) >= _FEWEST_BUNDLED:
                with contextlib.suppress(Exception):  # one by one, the row at fault gets it
                    bundle = self._bundle(batch, start)
            rows: Iterable[Row] = [bundle] if bundle else self.rows(batch, False, reject, start)
            if self._template:  # a chunk has one kernel, so rows of mixed dtypes would go singly
                rows = sorted(rows, key=lambda row: row.job.task.id)
            yield from rows
            start += len(batch)

    def _bundle(self, calls: list[Sequence[Any]], index: int) -> Bundle | None:
        """These rows as one, if they are small and of one form. Of each look, one is packed."""
        first = flat(TUPLE, calls[0], self.any_order)
        if not (calls[0] and first and first.nbytes < _BUNDLED_BYTES):
            return None
        columns = list(zip(*calls, strict=True))
        for at, leaf in enumerate(first.leaves):
            if type(leaf) is Ref:
                if leaf.access != Access.BROADCAST or not is_one_value(columns[at]):
                    return None
                columns[at] = (leaf,) * len(calls)
        traits = itertools.chain.from_iterable(map(self._traits, columns))
        varying = [trait for trait in traits if trait.count(trait[0]) < len(trait)]
        looks = list(zip(*varying, strict=True)) or [()]
        sizes, job = {}, self._job_of(calls[0], None, first)
        for look, args in dict(zip(looks, calls, strict=False)).items():
            parcel = flat(TUPLE, args, self.any_order)
            if not parcel or parcel.nbytes >= _BUNDLED_BYTES or parcel.form != first.form:
                return None
            if len(parcel.refs) != len(first.refs) or self._job_of(args, None, parcel) is not job:
                return None
            sizes[look] = parcel.nbytes
        each = list(map(sizes.__getitem__, looks)) if varying else [first.nbytes] * len(calls)
        return Bundle(job, first, columns, each, index)

    def _traits(self, column: tuple[Any, ...]) -> list[list[Any]]:
        """All that tells one row's argument from another's, for packing it and finding its job."""
        if _all_alike(column) and (self.any_order or column[0].ndim < 2):
            return []
        kinds = list(map(type, column))
        if kinds.count(np.ndarray) < len(kinds):
            by_type = SCALARS.issuperset(kinds) and not self._template
            return [kinds if by_type else list(map(id, column))]
        shapes = list(map(_SHAPE, column))
        # By identity, since dtypes that compare equal may differ in their metadata.
        traits = [shapes, *(list(map(id, map(get, column))) for get in (_DTYPE, _BASE))]
        if not self.any_order and max(map(len, shapes)) > 1:
            traits.append(list(map(_STRIDES, column)))
        return traits

    def _job_of(self, args: Sequence[Any], kwargs: dict[str, Any] | None, parcel: Parcel) -> Job:
        if parcel.refs or parcel.nbytes > self._engine.smallest_allocation:
            return self.job_for(args, kwargs, parcel.leaves)
        if self._usual:
            return self._usual
        # A row of arrays just like the last one's needs no new signature.
        form, shapes, job = self._last
        if job and parcel.form == form and [x.shape for x in parcel.leaves] == shapes:
            return job
        job = self.job_for(args, kwargs, parcel.leaves)
        if parcel.skeleton == TUPLE and all(type(x) is np.ndarray for x in args):
            self._last = (parcel.form, [x.shape for x in args], job)
        return job

    def job_for(
        self, args: Sequence[Any], kwargs: dict[str, Any] | None, leaves: Sequence[Any]
    ) -> Job:
        signature: Hashable = None
        if self._template:
            args = [_seen(value) for value in (*self._args, *args)]
            named = self._kwargs | kwargs if kwargs else self._kwargs
            named = {name: _seen(value) for name, value in named.items()} if named else named
            signature = self._template.signature(args, named)
        writes = largest = 0
        for leaf in leaves:
            if type(leaf) is Ref or type(leaf) is np.ndarray:
                writes |= type(leaf) is Ref and leaf.access == Access.WRITE
                largest = max(largest, leaf.nbytes)
        key = (signature, writes, largest if largest > self._engine.smallest_allocation else 0)
        if (job := self._jobs.get(key)) is None:
            if self._template:
                task = self._task(self._template.specialize(args, named))
            else:
                assert self._usual is not None
                task = self._usual.task
            refs = [leaf for leaf in leaves if type(leaf) is Ref]
            job = self._jobs[key] = self._job(task, refs, largest)
        return job

    def _task(self, function: Any) -> Task:
        task, is_new = self._engine.tasks.get(function, self._args, self._kwargs)
        self._unpaid += task.nbytes if is_new else 0
        return task

    def _job(self, task: Task, refs: Sequence[Ref], largest: int) -> Job:
        settings = self._settings
        if task.refs:
            refs = (*refs, *task.refs)
            largest = max(largest, *(ref.nbytes for ref in refs))
        workers = self._engine.able(self._workers, task, largest)
        writes = task.kind is Kind.PLAIN and any(ref.access == Access.WRITE for ref in refs)
        once = writes and not settings.retries_chosen
        sink, chunksize, source = self._terms
        terms = (settings.retries, settings.task_timeout, once, chunksize, source)
        return Job(task, sink, workers, *terms, writes=writes)


def _all_alike(column: tuple[Any, ...]) -> bool:
    """Whether they are arrays of one shape and dtype, which all own their memory or view one."""
    if (kind := type(first := column[0])) is not np.ndarray:
        return False
    shape, dtype, base = first.shape, first.dtype, first.base
    for x in column:
        if type(x) is not kind or x.shape != shape or x.dtype is not dtype or x.base is not base:
            return False
    return True


def _seen(value: Any) -> Any:
    """An argument as the task will see it."""
    return value.array if type(value) is Broadcast else value
