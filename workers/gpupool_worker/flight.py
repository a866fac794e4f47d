"""A chunk from its first row to its last answer: its results, and the device work it waits for."""

from __future__ import annotations

import itertools
import operator
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpupool.transport.copying import copy_all
from gpupool.transport.failures import Failure, pack_failure
from gpupool.transport.messages import Answer, Work
from gpupool.transport.parcels import BARE, Parcel
from gpupool.transport.segments import Array
from gpupool.transport.tables import SMALL, Copier, Run, Writer, joined
from gpupool_worker.faults import translate
from gpupool_worker.timing import Timesheet

_DTYPE = operator.attrgetter("dtype")
_STATUS = operator.attrgetter("command_execution_status")
_RESULT_ALIGN = 64
_NO_RESULT = Parcel.of(BARE, (None,))


class Deferred(NamedTuple):
    """A result that the host makes once the device has finished."""

    position: int
    make: Callable[[], Parcel]


class Flight:
    def __init__(self, work: Work, inputs: Array, writer: Writer, times: Timesheet) -> None:
        self.work, self.times = work, times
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
        self.since = time.monotonic()  # when the time of its unanswered rows began
        self._began = self.since
        self._entries: list[Run | Deferred] = []
        self._small: list[Any] = []  # parcels and bare arrays, to be written together
        self._reported_bytes = 0

    def track(self, queue: Any, event: Any) -> Any:
        """Wait for this event before answering."""
        self.keep.append(event)
        self.last_events[queue] = event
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
        spans = self.times.take_spans(self.since, now) if runs else []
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

    def release(self) -> weakref.ref[Array]:
        """Let go of the driver's objects. Gives a reference that lives if a task kept an input."""
        self.times.read_events(self._began)
        assert self.inputs is not None
        inputs, self.inputs = weakref.ref(self.inputs), None
        self.keep, self.last_events, self.previous_row = [], {}, []
        return inputs
