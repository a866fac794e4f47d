"""The worker's main thread: unpack, place, run, fetch and pack, for one chunk after another.

It is the only thread that calls the driver. It holds `_lock` except while it is in a task or
waiting for the device, and only then can the watcher answer for it.
"""

from __future__ import annotations

import gc
import os
import select
import socket
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import pyopencl as cl

from gpupool.transport import messages
from gpupool.transport.failures import pack_failure
from gpupool.transport.messages import SPIN_SECONDS, Answer, Channel, Kind, Work, decode, encode
from gpupool.transport.parcels import Skeleton, unpack_call
from gpupool.transport.status import CHUNK, PHASE, ROW, STEP, Phase
from gpupool.transport.tables import Stack, read_columns, rows_of
from gpupool_worker import faults
from gpupool_worker.device import Device
from gpupool_worker.device_arrays import DeviceArrays
from gpupool_worker.flight import Flight
from gpupool_worker.launcher import Launcher
from gpupool_worker.residents import Residents, Task
from gpupool_worker.transfers import Transfers
from gpupool_worker.watcher import watch

# A function that takes longer than this on the host would hold up the answers before it.
_BRIEF_SECONDS = 0.005
_LONGEST_NAP = 0.001


class Pipeline:
    def __init__(
        self, device: Device, channel: Channel, control: socket.socket, staging: int
    ) -> None:
        self._device, self._page, self._channel = device, device.page, channel
        self._transfers = Transfers(device)
        self.residents = Residents(self._transfers)
        self._arrays = DeviceArrays(device, self._transfers)
        self._launcher = Launcher(device, self._transfers, self.residents, self._row_failed)
        self._inbox: deque[Any] = deque()
        self._flights: deque[Flight] = deque()  # oldest first
        self._kept: dict[int, weakref.ref[Any]] = {}
        self._overlapping: object = None  # what may start while the flights are still running
        self._lock = threading.Lock()
        self._lock.acquire()
        watch(control, self._page, self.residents, self._recall)
        self.residents.memory((staging, 0, 0), pin=True)

    def serve(self) -> None:
        self._page[ROW] = -1
        while not isinstance(message := self._next(), messages.Stop):
            if type(message) is Work:
                self._begin(message)
                if message.careful or self._device.debug or not self._transfers.overlaps:
                    self._land_all()
            elif isinstance(message, messages.Resident):
                self.residents.add(message)
            elif isinstance(message, messages.Drop):
                self._land_all()
                with self._device.phase(Phase.RELEASE):
                    self._page[ROW] = -1
                    self.residents.drop(message.id)
            elif isinstance(message, messages.Start):
                self._initialize(message.initializer)

    def _next(self) -> Any:
        """The next message. Meanwhile, flights are answered as the device finishes them."""
        since = time.monotonic()
        while True:
            while self._flights and self._flights[0].done():
                self._land()
                since = time.monotonic()
            if self._inbox:
                return self._inbox.popleft()
            if frames := self._channel.receive():
                return decode(frames[0])
            waited = time.monotonic() - since
            if waited < SPIN_SECONDS:
                os.sched_yield()
            else:
                nap = min(waited / 16, _LONGEST_NAP) if self._flights else None
                select.select([self._channel.fd], [], [], nap)

    def _initialize(self, task_id: int | None) -> None:
        failure = None
        try:
            if task_id is not None:
                self.residents.initialize(task_id)
        except BaseException as error:
            failure = pack_failure(faults.translate(error))
        _flush_output()
        self._channel.send(encode(messages.Ready(failure)))

    def _begin(self, work: Work) -> None:
        task, page = self.residents.task(work.task), self._page
        kind = task.message.kind
        same = self._flights and self._flights[-1].work.task == work.task
        if not same or work.careful or self._overlapping is None:
            # The watcher may hand this chunk back while the earlier ones land.
            self._inbox.appendleft(work)
            self._land_all()
            if not self._inbox or self._inbox[0] is not work:
                return
            self._inbox.popleft()
        if work.starved:
            gc.collect()
            self._transfers.free_caches()

        page[CHUNK], page[ROW], page[PHASE] = work.chunk, -1, Phase.UNPICKLE
        page[STEP] += 1
        pin = kind != Kind.PLAIN
        memory = self.residents.memory
        flight = Flight(work, memory(work.inputs, pin), memory(work.results, pin))
        self._flights.append(flight)
        if len(self._flights) == 1 and (flight.limit == 1 or kind == Kind.PLAIN):
            page[ROW] = 0
        if self._prepare(flight, task):
            self._run(flight, task)
        if len(self._flights) > 1 or flight.limit > 1:
            page[ROW] = -1
        page[PHASE] = Phase.WAIT
        for queue in flight.last_events:
            queue.flush()

    def _prepare(self, flight: Flight, task: Task) -> bool:
        """Unpickle and build a task at its first use. Neither counts as its running time."""
        is_kernel = task.message.kind == Kind.KERNEL
        if task.function is not None and (task.prepared or not is_kernel):
            return True
        try:
            if task.function is None:
                self.residents.load(task)
                self._page[STEP] += 1
            if is_kernel:
                self._launcher.prepare(task)
                self._page[STEP] += 1
        except BaseException as error:
            if task.function is None:
                error.add_note("gpupool: the worker could not unpickle the function")
            while flight.begun < flight.limit:
                flight.begun += 1
                self._row_failed(flight, flight.begun - 1, error)
            return False
        flight.since = time.monotonic()
        return True

    def _run(self, flight: Flight, task: Task) -> None:
        work, kind = flight.work, task.message.kind
        assert flight.inputs is not None
        for run in work.runs:
            if flight.begun >= flight.limit:
                return
            columns: list[Any] = read_columns(run, [flight.inputs])
            if work.has_refs:
                resolve, pin = self.residents.resolve, kind != Kind.PLAIN
                columns = [[resolve(x, pin) for x in c] if type(c) is list else c for c in columns]
            if kind == Kind.KERNEL:
                self._overlapping = task
                self._launcher.run(flight, task, run[0], columns)
                continue
            for position, column in enumerate(columns):
                if isinstance(column, Stack):
                    if column.small and kind != Kind.ON_DEVICE:
                        column.memory = column.memory.copy()  # a task may keep it, at no cost
                    columns[position] = column.arrays()
            for skeleton, leaves in zip(run[0], rows_of(columns, len(run[0])), strict=True):
                if flight.begun < flight.limit:
                    self._call(flight, task, skeleton, leaves)

    def _call(self, flight: Flight, task: Task, skeleton: Skeleton, leaves: Sequence[Any]) -> None:
        """Run one row of a Python function or an actor."""
        device, page, kind = self._device, self._page, task.message.kind
        position, function = flight.begun, task.function
        flight.begun += 1
        page[STEP] += 1
        page[ROW] = position if flight.settled == position and len(self._flights) == 1 else -1
        page[PHASE] = Phase.UNPICKLE
        block = flight.work.blocks[position] if flight.work.blocks else None
        device.block = block and block.span
        name, on_device = task, kind == Kind.ON_DEVICE
        try:
            args, kwargs = unpack_call(skeleton, leaves)
            if kind == Kind.ACTOR:
                from gpupool_worker import actors  # its imports would slow every worker's start

                name, *args = args
                function, on_device = actors.method(device, task, str(name))
            elif task.bound or isinstance(task.message.bound[0], bytes):
                bound_args, bound_kwargs = self.residents.bound(task, private=not on_device)
                args, kwargs = (*bound_args, *args), bound_kwargs | kwargs
            if kind != Kind.PLAIN:
                if name != self._overlapping:
                    self._settle(flight, position)
                page[PHASE] = Phase.UPLOAD if page[ROW] >= 0 else Phase.RUN
                if on_device:
                    args, kwargs = self._arrays.place(flight, (args, kwargs))
                before = cl.enqueue_marker(device.compute) if on_device else None
                began = time.monotonic()

            page[PHASE] = Phase.RUN
            value = self._unlocked(function, args, kwargs)
            if kind == Kind.PLAIN:
                if device.queue_seen:
                    page[PHASE] = Phase.WAIT
                    device.compute.finish()
            else:
                self._overlapping = name if time.monotonic() - began < _BRIEF_SECONDS else None
                marker = cl.enqueue_marker(device.compute)
                flight.track(device.compute, marker, "compute" if before else "", before)
            page[PHASE] = Phase.PICKLE
            if block and block.targets:
                value = self._arrays.store(flight, block, value, self.residents)
            self._arrays.add_result(flight, value)
        except faults.DeviceLost:
            raise
        except BaseException as error:
            self._row_failed(flight, position, error)
            self._overlapping = None
        if kind == Kind.PLAIN and not flight.last_events:
            flight.settled = min(flight.begun, flight.limit)
        elif self._overlapping is None or kind == Kind.PLAIN or device.debug:
            self._settle(flight, min(flight.begun, flight.limit))
        else:
            self._follow(flight, position)

    def _follow(self, flight: Flight, position: int) -> None:
        """Stay one row ahead of the device: it never idles, and a row's time is its own."""
        previous, flight.previous_row = flight.previous_row, list(flight.last_events.values())
        self._device.compute.flush()
        if flight.settled < position:
            self._wait(flight, previous)
            flight.settled = position

    def _settle(self, flight: Flight, rows: int) -> None:
        """Wait for the earlier flights, and for the rows of this one so far."""
        while self._flights[0] is not flight:
            self._land()
        if flight.settled < rows:
            self._wait(flight, list(flight.last_events.values()))
            flight.settled = rows
        if flight.begun > rows:
            self._page[ROW] = rows
            self._page[STEP] += 1

    def _wait(self, flight: Flight, events: list[Any]) -> None:
        if not events:
            return
        self._page[PHASE] = Phase.WAIT
        try:
            self._unlocked(cl.wait_for_events, (events,), {})
        except cl.Error as error:
            position = self._page[ROW]
            if position < 0 or not self._device.works():
                raise faults.DeviceLost(f"lost its context: {error}") from error
            flight.add_error(position, error, placed=True)
            flight.last_events.clear()

    def _unlocked(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self._lock.release()
        try:
            return function(*args, **kwargs)
        finally:
            self._lock.acquire()

    def _row_failed(self, flight: Flight, position: int, error: BaseException) -> None:
        cause = faults.driver_error(error)
        if cause is not None and not faults.is_build_failure(cause):
            if not self._device.works():
                raise faults.DeviceLost(f"lost its context: {cause}") from error
            if faults.is_out_of_memory(cause) and not flight.work.last_try:
                flight.limit, flight.starved = position, True
                return
        # What the row had queued may still be using the staging area.
        if self._device.queue_seen or flight.keep:
            flight.track(self._device.compute, cl.enqueue_marker(self._device.compute))
        flight.add_error(position, error)
        error.__traceback__ = None  # its frames hold the row's arguments

    def _land_all(self) -> None:
        while self._flights:
            self._land()

    def _land(self) -> None:
        """Wait for the oldest flight, release what it held, and answer."""
        flight, page = self._flights[0], self._page
        self._wait(flight, list(flight.last_events.values()))
        flight.settled = flight.limit
        page[PHASE] = Phase.RELEASE
        inputs = flight.release()
        self._transfers.trim()
        self._flights.popleft()
        _flush_output()
        if self._kept:
            for chunk in [chunk for chunk, ref in self._kept.items() if ref() is None]:
                del self._kept[chunk]
                self._channel.send(encode(messages.Freed(chunk)))
        if kept := inputs() is not None:
            self._kept[flight.work.chunk] = inputs
        self._answer(flight, kept)
        if self._flights:
            self._flights[0].since = max(self._flights[0].since, flight.since)
        page[STEP] += 1
        page[PHASE] = Phase.WAIT if self._flights else Phase.IDLE

    def _answer(self, flight: Flight, kept: bool = False) -> None:
        answer, frames = flight.answer(kept)
        self._channel.send(encode(answer), *frames)

    def _recall(self) -> None:
        """On the watcher's thread: answer what is finished, and hand back what has not begun."""
        if not self._lock.acquire(timeout=0.005):
            return  # the coordinator will ask again
        try:
            while frames := self._channel.receive():
                self._inbox.append(decode(frames[0]))
            for work in reversed([message for message in self._inbox if type(message) is Work]):
                if not work.ordered:
                    self._inbox.remove(work)  # equal only to itself: chunk ids differ
                    self._channel.send(encode(Answer(work.chunk, 0, 0, [], {}, 0.0, 0, [])))
            if self._flights:
                flight = self._flights[-1]
                limit = flight.limit if flight.work.ordered else min(flight.begun, flight.limit)
                # A flight's last answer is the main thread's to give.
                if flight.settled < limit and (
                    limit < flight.limit or flight.answered < flight.settled
                ):
                    flight.limit = limit
                    self._answer(flight)
        finally:
            self._lock.release()


def _flush_output() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
