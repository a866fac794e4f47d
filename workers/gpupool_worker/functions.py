"""Running rows of Python: plain callables, `on_device` functions, and actors' methods."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import pyopencl as cl

from gpupool.transport.messages import Kind
from gpupool.transport.parcels import TUPLE, Skeleton, unpack_call
from gpupool.transport.status import PHASE, ROW, STEP, Phase
from gpupool.transport.tables import Stack, rows_of
from gpupool_worker import actors
from gpupool_worker.device import Device
from gpupool_worker.device_arrays import DeviceArrays
from gpupool_worker.faults import DeviceLost
from gpupool_worker.flight import Flight
from gpupool_worker.flights import Flights
from gpupool_worker.residents import Residents, Task
from gpupool_worker.transfers import Transfers

# A function that takes longer than this on the host would hold up the answers before it.
_BRIEF_SECONDS = 0.005
# Reading an enum's member costs as much as the rest of a small row's bookkeeping.
_UNPICKLE, _RUN, _PICKLE = int(Phase.UNPICKLE), int(Phase.RUN), int(Phase.PICKLE)


class Functions:
    def __init__(
        self, device: Device, transfers: Transfers, residents: Residents, flights: Flights
    ) -> None:
        self._device, self._page = device, device.page
        self._residents, self._flights = residents, flights
        self._arrays = DeviceArrays(device, transfers)
        self._unmarked = False  # no event yet follows what the last function may have queued
        self.brief: object = None  # the last function or method, if it returned promptly

    def run(
        self, flight: Flight, task: Task, skeletons: Sequence[Skeleton], columns: list[Any]
    ) -> None:
        """Run the rows of one run."""
        kind, page, device = task.message.kind, self._page, self._device
        for position, column in enumerate(columns):
            if isinstance(column, Stack):
                if column.small and kind != Kind.ON_DEVICE:
                    column.memory = column.memory.copy()  # a task may keep it, at no cost
                columns[position] = column.arrays()
        call = self._call_plain if kind == Kind.PLAIN else self._call_overlapped
        flights, blocks, add = self._flights, flight.work.blocks, self._arrays.add_result
        queue, self._unmarked = device.compute, False
        device.block = block = None
        for skeleton, leaves in zip(skeletons, rows_of(columns, len(skeletons)), strict=True):
            position = flight.begun
            if position >= flight.limit:
                return
            flight.begun += 1
            page[STEP] += 1
            page[ROW] = position if flight.settled == position and len(flights) == 1 else -1
            page[PHASE] = _UNPICKLE
            if blocks:
                block = blocks[position]
                device.block = block.span
            try:
                args, kwargs = (leaves, {}) if skeleton == TUPLE else unpack_call(skeleton, leaves)
                value = call(flight, task, args, kwargs)
                page[PHASE] = _PICKLE
                before = self._unmarked and flight.last_events.get(queue)
                if block and block.targets:
                    value = self._arrays.store(flight, block, value, self._residents)
                add(flight, value)
                del value, args, kwargs
                if self._unmarked and flight.last_events.get(queue) is before:  # no download
                    flight.track(queue, cl.enqueue_marker(queue))
            except DeviceLost:
                raise
            except BaseException as error:
                flights.fail(flight, position, error, plain=kind == Kind.PLAIN)
                self.brief = None
            if not flight.last_events and position < flight.limit:
                flight.settled = position + 1
            elif self.brief is None:
                flights.settle(flight, min(flight.begun, flight.limit))
            else:
                self._stay_one_ahead(flight, position)

    def _call_plain(
        self, flight: Flight, task: Task, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if task.has_bound:
            bound_args, bound_kwargs = self._residents.bound(task, private=True)
            args, kwargs = (*bound_args, *args), bound_kwargs | kwargs
        self.brief = None
        return self._unlocked(task.function, args, kwargs, True)

    def _call_overlapped(
        self, flight: Flight, task: Task, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Call a function whose kernels may still be running when the next row begins."""
        page, position = self._page, flight.begun - 1
        name: object = task.message.id
        function, on_device = task.function, True
        if task.message.kind == Kind.ACTOR:
            name, *args = args
            function, on_device = actors.method(self._device, task, str(name))
        elif task.has_bound:
            bound_args, bound_kwargs = self._residents.bound(task, private=False)
            args, kwargs = (*bound_args, *args), bound_kwargs | kwargs
        if name != self.brief and page[ROW] < 0:
            self._flights.settle(flight, position)
            page[ROW] = position
            page[STEP] += 1
        if on_device:
            # Behind another row's kernel, even a short call may have to wait.
            page[PHASE] = Phase.UPLOAD if page[ROW] >= 0 else _RUN
            args, kwargs = self._arrays.place_call(flight, args, kwargs)
        began = time.monotonic()
        value = self._unlocked(function, args, kwargs, False)
        self.brief = name if time.monotonic() - began < _BRIEF_SECONDS else None
        self._unmarked = on_device or self._device.queue_seen
        return value

    def _unlocked(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], drain: bool
    ) -> Any:
        self._page[PHASE] = _RUN
        self._flights.lock.release()
        try:
            value = function(*args, **kwargs)
            if drain and self._device.queue_seen:
                self._device.compute.finish()
            return value
        finally:
            self._flights.lock.acquire()

    def _stay_one_ahead(self, flight: Flight, position: int) -> None:
        """The device then never idles, and yet each row's running time is its own."""
        previous, flight.previous_row = flight.previous_row, list(flight.last_events.values())
        self._device.compute.flush()
        if flight.settled < position:
            self._flights.wait(flight, previous)
            self._flights.settle(flight, 0)  # the earlier flights are complete too
            flight.settled = position
