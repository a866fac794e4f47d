"""Launching many rows with one upload, one zeroing and one download for each parameter.

A slab is a buffer for one parameter, cut into equal cells: sub-buffers, one for each row.

    slab   | row 0 .. | row 1 .... | row 2 . |

A sub-buffer costs NVIDIA 70 µs to make and first use, so the cells are kept; sub-buffers that
overlap cost it 400 µs a launch, so they never do. Only one in-order queue ever uses a slab, which
lets every chunk reuse it.
"""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from gpupool.tasks.binding import Launch, Output
from gpupool.transport.copying import copy_all
from gpupool.transport.parcels import ALIGN
from gpupool.transport.status import PHASE, Phase
from gpupool.transport.tables import SMALL, Stack, round_up
from gpupool_worker.device import Device
from gpupool_worker.flight import Flight
from gpupool_worker.prepared import Prepared
from gpupool_worker.transfers import Transfers

SLAB_ROWS = 128
_SLAB_BYTES = 32 << 20
_FEWEST_ROWS = 4  # fewer are quicker one by one
_KEPT_SLABS = 32


class _Lane:
    """A queue and its slabs."""

    def __init__(self, queue: Any) -> None:
        self.queue = queue
        self.slab = functools.lru_cache(_KEPT_SLABS)(functools.partial(_new_slab, queue.context))

    def take(self, index: int, stack: Stack) -> tuple[Any, list[Any]]:
        """The slab for this parameter, and the cell of each of the stack's arrays."""
        cell = stack.align
        buffer, cells = self.slab(index, cell)
        while len(cells) < len(stack.shapes):
            cells.append(buffer.get_sub_region(len(cells) * cell, cell))
        return buffer, cells


def _new_slab(context: Any, index: int, cell: int) -> tuple[Any, list[Any]]:
    return cl.Buffer(context, cl.mem_flags.READ_WRITE, min(SLAB_ROWS * cell, _SLAB_BYTES)), []


class Slabs:
    def __init__(self, device: Device, transfers: Transfers) -> None:
        self._device, self._transfers = device, transfers
        # Timing each launch would slow small rows by a third.
        self._small = _Lane(cl.CommandQueue(device.context))
        # Taking turns, one uploads while another downloads.
        self._large = deque(_Lane(device.new_queue()) for _ in range(3 * transfers.overlaps))

    def free(self) -> None:
        for lane in (self._small, *self._large):
            lane.slab.cache_clear()

    def launch(
        self,
        flight: Flight,
        prepared: Prepared,
        launches: list[Launch],
        columns: Sequence[Sequence[Any]],
    ) -> bool:
        """`columns` has each parameter's arguments. False if the rows must go one by one."""
        if len(launches) < _FEWEST_ROWS or self._device.device.simulator:
            return False
        stacks = {}
        for index, values in enumerate(columns):
            if not isinstance(values[0], np.ndarray | Output):
                continue
            if prepared.written[index] or any(value is not values[0] for value in values):
                if (stack := self._lay_out(flight, values)) is None:
                    return False
                stacks[index] = stack
        lane = self._small
        if any(stack.align > SMALL for stack in stacks.values()):
            self._large.rotate()
            lane = self._large[0]
        try:
            self._launch(flight, prepared, launches, columns, stacks, lane)
        except cl.Error:
            return False  # one by one, each row gets an error of its own
        return True

    def _lay_out(self, flight: Flight, values: Sequence[Any]) -> Stack | None:
        """The cells for one parameter's arrays, with the memory to upload if they are inputs."""
        dtype, shapes = values[0].dtype, [value.shape for value in values]
        sizes = [math.prod(shape) * dtype.itemsize for shape in set(shapes)]
        if min(sizes) == 0 or any(value.dtype != dtype for value in values):
            return None
        align, largest = self._transfers.align, max(sizes)
        if largest <= SMALL:
            stack = Stack(dtype, shapes, max(1 << (largest - 1).bit_length(), align))
            if type(values[0]) is not Output:
                stack.memory = np.empty(stack.offsets[-1], np.uint8)
                stack.fill(values, copy_all)
            return stack

        # Larger arrays are not copied again, so they must already lie as the cells do.
        cell = round_up(largest)
        if not self._large or len(sizes) > 1 or ALIGN % align or cell * len(values) > _SLAB_BYTES:
            return None
        stack = Stack(dtype, shapes, cell)
        if type(values[0]) is Output:
            return stack
        if (inputs := flight.inputs) is None or any(value.base is not inputs for value in values):
            return None
        start = values[0].ctypes.data
        if [value.ctypes.data - start for value in values] != list(stack.offsets[:-1]):
            return None
        return stack.at([inputs], 0, start - inputs.ctypes.data)

    def _launch(
        self,
        flight: Flight,
        prepared: Prepared,
        launches: list[Launch],
        columns: Sequence[Sequence[Any]],
        stacks: dict[int, Stack],
        lane: _Lane,
    ) -> None:
        transfers, queue, timed = self._transfers, lane.queue, lane is not self._small
        self._device.page[PHASE] = Phase.UPLOAD
        slabs = {index: lane.take(index, stack) for index, stack in stacks.items()}
        varying: list[tuple[Callable[[int, Any], None], int, Sequence[Any]]] = []
        for index, values in enumerate(columns):
            if stack := stacks.get(index):
                buffer, cells = slabs[index]
                if type(values[0]) is not Output:
                    transfers.write(flight, queue, buffer, stack.memory, timed)
                elif prepared.kernel.zeroed:
                    transfers.zero(flight, queue, buffer, stack.offsets[-1])
                varying.append((prepared.handle.set_arg, index, cells))
            elif isinstance(values[0], np.ndarray):
                waits: list[Any] = []
                prepared.handle.set_arg(index, transfers.upload(flight, queue, values[0], waits))
                if waits:
                    cl.enqueue_barrier(queue, wait_for=waits)
            elif values.count(values[0]) < len(values):
                varying.append((prepared.set_value, index, values))
            else:
                prepared.set_value(index, values[0])

        self._device.page[PHASE] = Phase.RUN
        first = None
        for row, launch in enumerate(launches):
            for set_argument, index, arguments in varying:
                set_argument(index, arguments[row])
            events = prepared.enqueue(queue, launch)
            first = first or events[0]
        flight.track(queue, events[1], "compute" * timed, first)
        results = []
        for index in prepared.returned:
            stack = stacks[index]
            results.append(flight.writer.reserve(stack.dtype, stack.shapes, stack.align))
            transfers.read(flight, queue, slabs[index][0], results[-1].memory, timed)
        flight.add_entries(prepared.entries(launches, results, flight.begun))
        flight.begun += len(launches)
