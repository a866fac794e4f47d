"""The chunks that a worker has begun and not yet answered in full, oldest first."""

from __future__ import annotations

import sys
import threading
import weakref
from collections import deque
from typing import Any

import pyopencl as cl

from gpupool.transport.messages import Freed
from gpupool.transport.status import PHASE, ROW, STEP, Phase
from gpupool_worker import faults
from gpupool_worker.device import Device
from gpupool_worker.flight import Flight
from gpupool_worker.mail import Mail
from gpupool_worker.transfers import Transfers


class Flights(deque[Flight]):
    def __init__(self, device: Device, transfers: Transfers, mail: Mail) -> None:
        super().__init__()
        self._device, self._page = device, device.page
        self._transfers, self._mail = transfers, mail
        self._kept: dict[int, weakref.ref[Any]] = {}  # inputs that tasks still refer to, by chunk
        # The main thread holds this except while it is in a task or waits for the device. Only
        # then can the watcher answer for it.
        self.lock = threading.Lock()
        self.lock.acquire()

    def wait(self, flight: Flight, events: list[Any]) -> None:
        if not events:
            return
        self._page[PHASE] = Phase.WAIT
        self.lock.release()
        try:
            try:
                for event in events:
                    event.wait()
            finally:
                self.lock.acquire()
        except cl.Error as error:
            position = self._page[ROW]
            if position < 0 or not self._device.works():
                raise faults.DeviceLost(f"lost its context: {error}") from error
            flight.add_error(position, error, placed=True)
            flight.last_events.clear()

    def settle(self, flight: Flight, rows: int) -> None:
        """Wait for the earlier flights, and for this one's first rows, which are all it has run."""
        while self[0] is not flight:
            self.land()
        if flight.settled < rows:
            self.wait(flight, list(flight.last_events.values()))
            flight.settled = rows

    def fail(
        self, flight: Flight, position: int, error: BaseException, plain: bool = False
    ) -> None:
        """A row raised. That may be its result, or show that it needs memory or a new worker."""
        device, cause = self._device, faults.driver_error(error)
        if cause is not None and not faults.is_build_failure(cause):
            if not device.works():
                raise faults.DeviceLost(f"lost its context: {cause}") from error
            if faults.is_out_of_memory(cause) and not flight.work.last_try:
                flight.limit, flight.starved = position, True
                return
        if device.queue_seen or not plain:  # what it queued may still be using its arguments
            for queue in (device.timed, device.untimed):
                flight.track(queue, cl.enqueue_marker(queue))
        flight.add_error(position, error)
        error.with_traceback(None)  # its frames hold the row's arguments

    def land_all(self) -> None:
        while self:
            self.land()

    def land(self) -> None:
        """Wait for the oldest flight, release what it held, and answer."""
        flight, page = self[0], self._page
        self.wait(flight, list(flight.last_events.values()))
        flight.settled = flight.limit
        page[PHASE] = Phase.RELEASE
        inputs = flight.release()
        self.popleft()
        flush_output()
        if self._kept:
            for chunk in [chunk for chunk, ref in self._kept.items() if ref() is None]:
                del self._kept[chunk]
                self._mail.send(Freed(chunk))
        if kept := inputs() is not None:
            self._kept[flight.work.chunk] = inputs
        self.answer(flight, kept)
        self._transfers.trim()
        if self:
            self[0].since = max(self[0].since, flight.since)
        page[STEP] += 1
        page[PHASE] = Phase.WAIT if self else Phase.IDLE

    def answer(self, flight: Flight, kept: bool = False) -> None:
        answer, frames = flight.answer(kept)
        # `Freed` must not overtake the answer that it follows.
        self._mail.send(answer, frames, express=flight.work.express and not kept)


def flush_output() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
