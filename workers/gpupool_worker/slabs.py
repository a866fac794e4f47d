"""Launching many rows with one upload, one zeroing and one download for each parameter.

A slab is a buffer for one parameter, cut into equal cells: sub-buffers, one for each row.

    slab   | row 0 .. | row 1 .... | row 2 . |

A sub-buffer costs NVIDIA 70 µs to make and first use, so the cells are kept; sub-buffers that
overlap cost it 400 µs a launch, so they never do. Only one in-order queue ever uses a slab, which
lets every chunk reuse it. On a CPU device, a slab of large arrays is their own staging memory.
"""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyopencl as cl

from gpupool.tasks.binding import Launch
from gpupool.transport.parcels import ALIGN
from gpupool.transport.status import PHASE, Phase
from gpupool.transport.tables import SMALL, Stack
from gpupool_worker.columns import MOST_BYTES, Column, filled, has_own_arrays, is_output, outline
from gpupool_worker.device import Device
from gpupool_worker.flight import Flight
from gpupool_worker.prepared import Prepared
from gpupool_worker.transfers import Transfers

SLAB_ROWS = 128
FEWEST_ROWS = 4  # fewer are quicker one by one
_KEPT_SLABS = 32


class _Lane:
    """A queue and its slabs."""

    def __init__(self, queue: Any) -> None:
        self.queue = queue
        self.slab = functools.lru_cache(_KEPT_SLABS)(functools.partial(_new_slab, queue.context))

    def take(self, index: int, stack: Stack) -> tuple[Any, list[Any]]:
        """The slab for this parameter, and the cell of each of the stack's arrays."""
        cell = stack.offsets[1]
        buffer, cells = self.slab(index, cell)
        while len(cells) < len(stack.shapes):
            cells.append(buffer.get_sub_region(len(cells) * cell, cell))
        return buffer, cells


def _new_slab(context: Any, index: int, cell: int) -> tuple[Any, list[Any]]:
    return cl.Buffer(context, cl.mem_flags.READ_WRITE, min(SLAB_ROWS * cell, MOST_BYTES)), []


class Slabs:
    def __init__(self, device: Device, transfers: Transfers) -> None:
        self._device, self._transfers = device, transfers
        self._small = _Lane(device.untimed)
        # Taking turns, one uploads while another downloads.
        queues = [device.new_queue() for _ in range(3)] if transfers.overlaps else [device.timed]
        self._large = deque(map(_Lane, queues))

    def free(self) -> None:
        for lane in (self._small, *self._large):
            lane.slab.cache_clear()

    def launch(
        self, flight: Flight, prepared: Prepared, launches: list[Launch], columns: Sequence[Column]
    ) -> bool:
        """False if the rows must go one by one."""
        if len(launches) < FEWEST_ROWS or self._device.device.simulator:
            return False
        stacks = {}
        for index, column in enumerate(columns):
            if has_own_arrays(column, prepared.written[index]):
                if (stack := self._lay_out(column, prepared.written[index])) is None:
                    return False
                stacks[index] = stack
        lane = self._small
        if not all(map(_is_small, stacks.values())):
            self._large.rotate()
            lane = self._large[0]
        try:
            self._launch(flight, prepared, launches, columns, stacks, lane)
        except cl.Error:
            return False  # one by one, each row gets an error of its own
        return True

    def _lay_out(self, column: Column, written: bool) -> Stack | None:
        """The cells for one parameter's arrays, with the memory to upload if they are inputs."""
        if (stack := outline(column)) is None:
            return None
        sizes = list(map(math.prod, set(stack.shapes)))
        align, largest = self._transfers.align, max(sizes) * stack.dtype.itemsize
        if min(sizes) == 0:
            return None
        if largest <= SMALL:
            cell = max(1 << (largest - 1).bit_length(), align)
            return filled(Stack(stack.dtype, stack.shapes, cell), column)

        # Larger arrays are not copied again, so they must already lie as the cells do.
        in_place = self._device.in_place
        if ALIGN % align or stack.offsets[-1] > MOST_BYTES or not (in_place or len(sizes) == 1):
            return None
        if is_output(column):
            return stack
        if not isinstance(column, Stack) or column.offsets != stack.offsets:
            return None
        # Rows that had changed their inputs in place could not start again after a failure.
        return None if in_place and (written or column.memory.ctypes.data % align) else column

    def _launch(
        self,
        flight: Flight,
        prepared: Prepared,
        launches: list[Launch],
        columns: Sequence[Column],
        stacks: dict[int, Stack],
        lane: _Lane,
    ) -> None:
        transfers, queue = self._transfers, lane.queue
        self._device.page[PHASE] = Phase.UPLOAD
        returned = {index: stacks[index] for index in prepared.returned}
        results = {
            i: flight.writer.reserve(s.dtype, s.shapes, s.align) for i, s in returned.items()
        }
        slabs, wrapped = {}, {}
        varying: list[tuple[Callable[[int, Any], None], int, Sequence[Any]]] = []
        for index, column in enumerate(columns):
            if stack := stacks.get(index):
                made, zeroed = is_output(column), prepared.kernel.zeroed
                if self._device.in_place and not _is_small(stack):
                    memory = (results[index] if made else stack).memory
                    slab = wrapped[index] = transfers.wrap(flight, memory)
                    if made and zeroed:
                        transfers.zero_wrapped(flight, queue, slab, memory)
                    cells = [slab.get_sub_region(a, b - a) for a, b in pairwise(stack.offsets)]
                    flight.keep += cells
                else:
                    slabs[index], cells = lane.take(index, stack)
                    if not made:
                        transfers.write(flight, queue, slabs[index], stack.memory)
                    elif zeroed:
                        transfers.zero(flight, queue, slabs[index], stack.offsets[-1])
                varying.append((prepared.handle.set_arg, index, cells))
                continue
            assert not isinstance(column, Stack)
            if isinstance(column[0], np.ndarray):
                waits: list[Any] = []
                prepared.handle.set_arg(index, transfers.upload(flight, queue, column[0], waits))
                if waits:
                    cl.enqueue_barrier(queue, wait_for=waits)
            elif column.count(column[0]) < len(column):
                varying.append((prepared.set_value, index, column))
            else:
                prepared.set_value(index, column[0])

        self._device.page[PHASE] = Phase.RUN
        first = None
        for row, launch in enumerate(launches):
            for set_argument, index, arguments in varying:
                set_argument(index, arguments[row])
            events = prepared.enqueue(queue, launch)
            first = first or events[0]
        transfers.computed(flight, queue, first, events[1])
        for index, result in results.items():
            if index in wrapped:
                transfers.synchronize(flight, queue, wrapped[index])
            else:
                transfers.download(flight, queue, slabs[index], result.memory)
        flight.add_entries(prepared.entries(launches, list(results.values()), flight.begun))
        flight.begun += len(launches)


def _is_small(stack: Stack) -> bool:
    """Small arrays are spaced by aligning each to a whole cell."""
    return stack.offsets[-1] == stack.align * len(stack.shapes)
