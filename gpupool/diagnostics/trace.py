"""A record that also writes a timeline, in the JSON format of Chrome and Perfetto.

Each worker is a process there, and each lane a thread. Events are written in batches, and every
batch ends with the closing brackets, so the file is valid even if the caller is killed.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import time
from collections import defaultdict
from collections.abc import Sequence

from gpupool.coordinator.model import Chunk, Loss
from gpupool.coordinator.record import LANES, Record
from gpupool.devices.info import DeviceInfo
from gpupool.transport.messages import Answer

_BATCH_EVENTS = 512
_BATCH_SECONDS = 1.0
_THREADS_PER_LANE = 100
_HEAD, _TAIL = '{"displayTimeUnit":"ms","traceEvents":[\n', "\n]}\n"
_SPAN = (
    '{"ph":"X","name":%s,"cat":"%s","pid":%d,"tid":%d,"ts":%d,"dur":%d,'
    '"args":{"chunk":%d,"rows":%d}}'
)


class Trace(Record):
    def __init__(self, devices: Sequence[DeviceInfo], path: str) -> None:
        super().__init__(len(devices))
        self._events: list[str] = []
        # By worker and lane: when the last span on each of its threads ends.
        self._ends: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
        self._written_at = self.began
        self._size = 0  # less the tail
        self._file = open(path, "wb", buffering=0)  # noqa: SIM115
        for worker, device in enumerate(devices):
            self._describe("process", worker, 0, f"worker {worker}: {device.name}")
            for lane in LANES:
                self._add_thread(worker, lane)
        self._write()

    def copied(self, chunk: Chunk, inwards: bool, start: float, end: float) -> None:
        super().copied(chunk, inwards, start, end)
        self._span(chunk, "staging", '"copy in"' if inwards else '"copy out"', start, end)

    def answered(self, chunk: Chunk, answer: Answer) -> None:
        super().answered(chunk, answer)
        name = json.dumps(chunk.job.task.name)
        for lane, start, end in answer.spans:
            self._span(chunk, lane, name, start, end)
        if answer.errors:
            details = {"task": chunk.job.task.name, "chunk": chunk.id, "rows": len(answer.errors)}
            self._mark(chunk.worker, "error", time.monotonic(), details)

    def lost(self, worker: int, loss: Loss, now: float) -> None:
        super().lost(worker, loss, now)
        self._mark(worker, loss.cause, now, {"worker": loss.description, "stack": loss.stack})
        self._write()

    def close(self) -> None:
        super().close()
        self._write()
        self._file.close()

    def _span(self, chunk: Chunk, lane: str, name: str, start: float, end: float) -> None:
        ends = self._ends[chunk.worker, lane]
        first, last, thread = self._microseconds(start), self._microseconds(end), 0
        # Perfetto drops a span that half overlaps another on its thread.
        if lane == "staging":  # several threads copy at once
            while ends[thread] > first:
                thread += 1
                if thread == len(ends):
                    self._add_thread(chunk.worker, lane)
        else:  # a queue is in order, so an overlap is the error in reading the device's clock
            first = max(first, ends[0])
        ends[thread] = last = max(first, last)
        place = (chunk.worker + 1, _thread_id(chunk.worker, lane, thread), first, last - first)
        self._events.append(_SPAN % (name, lane, *place, chunk.id, len(chunk.rows)))
        if len(self._events) >= _BATCH_EVENTS or end - self._written_at > _BATCH_SECONDS:
            self._write()

    def _mark(self, worker: int, name: str, when: float, details: object) -> None:
        place = {"pid": worker + 1, "tid": _thread_id(worker, "compute", 0)}
        event = {"ph": "i", "s": "p", "name": name, "cat": "fault", "ts": self._microseconds(when)}
        self._events.append(json.dumps(event | place | {"args": details}))

    def _add_thread(self, worker: int, lane: str) -> None:
        ends = self._ends[worker, lane]
        self._describe("thread", worker, _thread_id(worker, lane, len(ends)), lane)
        ends.append(0)

    def _describe(self, what: str, worker: int, thread: int, name: str) -> None:
        place = {"ph": "M", "pid": worker + 1, "tid": thread}  # process 0 is the idle task's
        for key, value in (("name", name), ("sort_index", thread or worker)):
            self._events.append(json.dumps(place | {"name": f"{what}_{key}", "args": {key: value}}))

    def _microseconds(self, when: float) -> int:
        return max(0, int((when - self.began) * 1e6))

    def _write(self) -> None:
        events, self._events = self._events, []
        self._written_at = time.monotonic()
        if not events or self._file.closed:
            return
        text = (",\n" if self._size else _HEAD) + ",\n".join(events)  # all ASCII
        try:
            self._put(text + _TAIL)
            self._size += len(text)
        except OSError as error:  # a full disk must not fail the job
            with contextlib.suppress(OSError), self._file:
                self._file.truncate(self._size)
                self._put(_TAIL)
            logging.getLogger("gpupool").warning(
                "The trace %s ends here: %s", self._file.name, error
            )

    def _put(self, text: str) -> None:
        data, done = text.encode(), 0
        while done < len(data):
            done += os.pwrite(self._file.fileno(), data[done:], self._size + done)


def _thread_id(worker: int, lane: str, thread: int) -> int:
    """Unique over all the processes, as on Linux, and in the order of the lanes."""
    return ((worker + 1) * 10 + LANES.index(lane)) * _THREADS_PER_LANE + thread
