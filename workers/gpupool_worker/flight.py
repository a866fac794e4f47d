"""A chunk from its first row to its last answer: its results, and the device work it waits for."""

from __future__ import annotations

import contextlib
import itertools
import operator
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from gpupool.transport.copying import copy_all
from gpupool.transport.failures import Failure, pack_failure
from gpupool.transport.messages import Answer, Span, Work
from gpupool.transport.parcels import BARE, Parcel
from gpupool.transport.segments import Array
from gpupool.transport.tables import SMALL, Copier, Run, Writer, joined
from gpupool_worker.faults import translate

_QUEUED, _START, _END = cl.profiling_info.QUEUED, cl.profiling_info.START, cl.profiling_info.END
_DTYPE = operator.attrgetter("dtype")
_STATUS = operator.attrgetter("command_execution_status")
_RESULT_ALIGN = 64
_NO_RESULT = Parcel.of(BARE, (None,))


class Deferred(NamedTuple):
    """A result that the host makes once the device has finished."""

    position: int
    make: Callable[[], Parcel]


class Flight:
    def __init__(self, work: Work, inputs: Array, writer: Writer) -> None:
        self.work = work
        self.inputs: Array | None = inputs  # every view of a staged argument has this as its base
        self.writer = writer
        self.limit = sum([len(skeletons) for skeletons, _ in work.runs])
        self.begun = 0  # rows
        self.settled = 0  # rows whose device work is known to be complete
        self.answered = 0
        self.starved = False
        self.errors: dict[int, Failure] = {}
        self.keep: list[Any] = []  # buffers and events that the device may still be using
        self.last_events: dict[Any, Any] = {}  # by queue
        self.previous_row: list[Any] = []  # the events that end the row before this one
        self.computing_since: Any = None  # an event; the next one tracked ends a function's kernels
        self.since = time.monotonic()  # when the time of its unanswered rows began
        self._began = self.since
        self._entries: list[Run | Deferred] = []
        self._small: list[Any] = []  # parcels and bare arrays, to be written together
        self._timed: list[tuple[str, Any, Any, Any, Any]] = []  # lane; an event and its edge, twice
        self._clock: tuple[float, Any] | None = None  # when an event was queued, by the host
        self._reported_bytes = 0
        self._spans: list[Span] = []

    def track(self, queue: Any, event: Any, lane: str = "", first: Any = None) -> Any:
        """Wait for this event before answering, and time it, from `first` if given."""
        self.keep.append(event)
        self.last_events[queue] = event
        if self.work.express:  # reading the times would take as long as the work
            return event
        if since := self.computing_since:
            self._timed.append(("compute", since, _END, event, _START))
            self.computing_since = None
        if lane:
            self._timed.append((lane, first or event, _START, event, _END))
        if self._timed and not self._clock:
            self._clock = (time.monotonic(), event)
        return event

    def done(self) -> bool:
        return max(map(_STATUS, self.last_events.values()), default=0) <= 0

    def add(self, parcel: Parcel, copy: Copier | None = None) -> None:
        """Take one row's result now: the next row may reuse its arrays."""
        if copy is None and parcel.nbytes < SMALL:
            self._small.append(parcel.snapshot(np.ndarray.copy) if parcel.nbytes else parcel)
        else:
            self.add_entries(self.writer.write([parcel], _RESULT_ALIGN, copy or copy_all))

    def add_small(self, array: Array) -> None:
        """`add`, made quick for the commonest result."""
        self._small.append(array.copy())

    def add_entries(self, entries: Sequence[Run | Deferred]) -> None:
        if self._small:
            # The last row may not be settled yet, and an answer cannot end inside a run.
            self._write_small(len(self._small) - 1)
            self._write_small(1)
        self._entries += entries

    def add_error(self, position: int, error: BaseException, placed: bool = False) -> None:
        """`placed`: the row already has an entry, which is then ignored."""
        self.errors[position] = pack_failure(translate(error))
        if not placed:
            self._small.append(_NO_RESULT)

    def answer(self, kept: bool) -> tuple[Answer, list[Array]]:
        """The settled rows that have not been answered, and the frames that go with them."""
        count = self.settled - self.answered
        written = sum([1 if isinstance(e, Deferred) else len(e[0]) for e in self._entries])
        if count > written:
            self._write_small(count - written)
        runs: list[Run] = []
        taken = 0
        while count > 0:
            entry = self._entries[taken]
            runs.append(self._resolve(entry) if isinstance(entry, Deferred) else entry)
            count, taken = count - len(runs[-1][0]), taken + 1
        del self._entries[:taken]
        runs = joined(runs) if taken > 1 else runs
        errors = {at: self.errors.pop(at) for at in list(self.errors) if at < self.settled}

        now = time.monotonic()
        spans, self._spans = self._spans, []
        if runs and not spans and not self._timed:  # the work was the host's
            spans = [("compute", self.since, now)]
        total = self.writer.wanted
        measures = (now - self.since, total - self._reported_bytes, spans, self.starved, kept)
        answer = Answer(self.work.chunk, self.settled, self.limit, runs, errors, *measures)
        if runs:
            self.answered, self.since, self._reported_bytes = self.settled, now, total
        return answer, self._frames(runs)

    def _frames(self, runs: list[Run]) -> list[Any]:
        memories = self.writer.memories
        if len(memories) == 1:
            return []
        used = {column[3] for _, columns in runs for column in columns if type(column) is tuple}
        return [memories[which] if which in used else b"" for which in range(1, len(memories))]

    def _write_small(self, count: int) -> None:
        writer = self.writer
        for kind, group in itertools.groupby(self._small[:count], type):
            if kind is Parcel:
                self._entries += writer.write(group, _RESULT_ALIGN, copy_all)
                continue
            for dtype, alike in itertools.groupby(group, _DTYPE):
                arrays = list(alike)
                columns = writer.write_columns([BARE, dtype], [arrays], _RESULT_ALIGN, copy_all)
                self._entries.append(([BARE] * len(arrays), columns))
        del self._small[:count]

    def _resolve(self, deferred: Deferred) -> Run:
        try:
            parcel = _NO_RESULT if deferred.position in self.errors else deferred.make()
        except Exception as error:
            self.add_error(deferred.position, error, placed=True)
            parcel = _NO_RESULT
        return self.writer.write([parcel], _RESULT_ALIGN, copy_all)[0]

    def release(self, traced: bool) -> weakref.ref[Array]:
        """Let go of the driver's objects. Gives a reference that lives if a task kept an input."""
        if self._clock:
            with contextlib.suppress(cl.Error):  # an event that failed has no times
                now, (host_time, event) = time.monotonic(), self._clock
                zero = host_time - event.get_profiling_info(_QUEUED) * 1e-9
                for lane, first, begins, last, ends in self._timed:
                    start, end = first.get_profiling_info(begins), last.get_profiling_info(ends)
                    start, end = max(zero + start * 1e-9, self._began), min(zero + end * 1e-9, now)
                    if start < end:  # drivers give some commands, such as markers, wild times
                        self._spans.append((lane, start, end))
            if not traced:
                self._spans = _closed_up(self._spans)
        assert self.inputs is not None
        inputs = weakref.ref(self.inputs)
        self.inputs, self._clock, self._timed = None, None, []
        self.keep, self.last_events, self.previous_row = [], {}, []
        self.computing_since = None
        return inputs


def _closed_up(spans: list[Span]) -> list[Span]:
    """Each lane's spans as one, less the gaps. The caller's thread pays for each that it gets."""
    lanes: dict[str, Span] = {}
    for lane, start, end in sorted(spans):
        _, first, last = lanes.get(lane, (lane, start, start))
        lanes[lane] = (lane, first + max(start - last, 0), max(last, end))
    return list(lanes.values())
