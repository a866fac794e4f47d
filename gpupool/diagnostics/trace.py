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
from dataclasses import dataclass

from gpupool.coordinator.model import Chunk, Loss
from gpupool.coordinator.record import LANES, Record
from gpupool.devices.info import DeviceInfo
from gpupool.transport.messages import Answer

_BATCH_EVENTS = 512
_BATCH_SECONDS = 1.0
_THREADS_PER_LANE = 100
_HEAD, _TAIL = '{"displayTimeUnit":"ms","traceEvents":[\n', "\n]}\n"


@dataclass(slots=True)
class _Thread:
    fields: str  # that all its spans share, as JSON
    end: int = 0  # of its last span


class Trace(Record):
    def __init__(self, devices: Sequence[DeviceInfo], path: str) -> None:
        super().__init__(len(devices))
        self._events: list[str] = []
        self._lanes: defaultdict[tuple[int, str], list[_Thread]] = defaultdict(list)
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

    def tick(self, now: float) -> None:
        if len(self._events) >= _BATCH_EVENTS or now - self._written_at > _BATCH_SECONDS:
            self._write()

    def close(self) -> None:
        super().close()
        self._write()
        self._file.close()

    def _span(self, chunk: Chunk, lane: str, name: str, start: float, end: float) -> None:
        threads = self._lanes[chunk.worker, lane]
        first, last = int((start - self.began) * 1e6), int((end - self.began) * 1e6)
        # Perfetto drops a span that half overlaps another on its thread.
        if first < (thread := threads[0]).end:
            if lane == "staging":  # several threads copy at once
                free = (other for other in threads if other.end <= first)
                thread = next(free, None) or self._add_thread(chunk.worker, lane)
            else:  # a queue is in order, so this is the error in reading the device's clock
                first = thread.end
        thread.end = last if last > first else first
        self._events.append(
            f'{{"name":{name},{thread.fields},"ts":{first},"dur":{thread.end - first},'
            f'"args":{{"chunk":{chunk.id},"rows":{chunk.count}}}}}'
        )

    def _mark(self, worker: int, name: str, when: float, details: object) -> None:
        place = {"pid": worker + 1, "tid": _thread_id(worker, "compute", 0)}
        event = {"ph": "i", "s": "p", "name": name, "cat": "fault", "args": details}
        self._events.append(json.dumps(event | place | {"ts": int((when - self.began) * 1e6)}))

    def _add_thread(self, worker: int, lane: str) -> _Thread:
        threads = self._lanes[worker, lane]
        number = _thread_id(worker, lane, len(threads))
        self._describe("thread", worker, number, lane)
        threads.append(_Thread(f'"ph":"X","cat":"{lane}","pid":{worker + 1},"tid":{number}'))
        return threads[-1]

    def _describe(self, what: str, worker: int, thread: int, name: str) -> None:
        place = {"ph": "M", "pid": worker + 1, "tid": thread}  # process 0 is the idle task's
        for key, value in (("name", name), ("sort_index", thread or worker)):
            self._events.append(json.dumps(place | {"name": f"{what}_{key}", "args": {key: value}}))

    def _write(self) -> None:
        events, self._events = self._events, []
        self._written_at = time.monotonic()
        for start in range(0, len(events), _BATCH_EVENTS):  # a full disk then keeps what fitted
            self._append(events[start : start + _BATCH_EVENTS])

    def _append(self, events: list[str]) -> None:
        if self._file.closed:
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
