"""A Kernel that has been built: how to set its arguments, launch it, and describe its results."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import pyopencl as cl

from gpupool.tasks.binding import Binding, Launch
from gpupool.tasks.grid import can_be_split, reachable_code
from gpupool.tasks.kernel import Kernel, Local
from gpupool.transport.parcels import BARE, TUPLE, Parcel, Pickler, flat
from gpupool.transport.segments import Array
from gpupool.transport.tables import Run, Stack, rows_of
from gpupool_worker.device import Device
from gpupool_worker.flight import Deferred
from gpupool_worker.signatures import compile_kernel
from gpupool_worker.transfers import Transfers

_GROUP = 256
_LONG_GRID = 16384


class Prepared:
    def __init__(self, device: Device, kernel: Kernel, transfers: Transfers) -> None:
        self.kernel, self.compiled = kernel, compile_kernel(device, kernel)
        name, parameters = self.compiled.name, self.compiled.parameters
        self.handle = self.compiled.handle
        self.code = reachable_code(kernel.source, name, (*device.options, *kernel.options))
        self.binding = Binding(kernel, name, parameters, transfers.is_broadcast)
        self.returned = self.binding.returned
        self.written = [p.space == "global" and not p.const for p in parameters]
        self.skeleton = BARE if len(self.returned) == 1 else TUPLE
        self._divisible = type(kernel) is Kernel and kernel.grid is None and can_be_split(self.code)

    def set_value(self, index: int, value: bytes | Local) -> None:
        if isinstance(value, Local):
            self.handle.set_arg(index, cl.LocalMemory(value.nbytes))
        else:
            self.handle._set_arg_buf(index, value)  # set_arg takes 10 µs to find that it is bytes

    def enqueue(
        self, queue: Any, launch: Launch, waits: list[Any] | None = None
    ) -> tuple[Any, Any]:
        """Launch the kernel. Gives its first and last events."""
        grid, run = launch.grid, cl.enqueue_nd_range_kernel
        if 0 in grid:
            event = cl.enqueue_marker(queue, wait_for=waits)
        elif self._divisible and _is_awkward(launch):
            # A work-group must divide the grid, so a prime length would run one item at a time.
            tail = grid[0] % _GROUP
            body = (grid[0] - tail,)
            first = run(queue, self.handle, body, None, None, waits)
            return first, run(queue, self.handle, (tail,), None, body)
        else:
            event = run(queue, self.handle, grid, launch.local, None, waits)
        return event, event

    def entries(
        self, launches: Sequence[Launch], stacks: list[Stack], first: int
    ) -> Sequence[Run | Deferred]:
        """The results of the rows from `first` on, whose outputs will be in these stacks."""
        count = len(launches)
        if any(launch.finish for launch in launches):
            rows = rows_of([stack.arrays() for stack in stacks], count)
            return [
                Deferred(first + row, functools.partial(_finished, launch, rows[row]))
                for row, launch in enumerate(launches)
            ]
        if not stacks:
            return [([BARE] * count, [[None] * count])]
        return [([self.skeleton] * count, [stack.describe() for stack in stacks])]


def _is_awkward(launch: Launch) -> bool:
    length, is_flat = launch.grid[0], len(launch.grid) == 1 and not launch.local
    return is_flat and length > _LONG_GRID and length % _GROUP > 0


def _finished(launch: Launch, outputs: tuple[Array, ...]) -> Parcel:
    value: Any = outputs if len(outputs) > 1 else outputs[0]
    if launch.finish:
        value = launch.finish(*outputs)
    parcel = flat(TUPLE, value, True) if type(value) is tuple else flat(BARE, (value,), True)
    return parcel or Pickler().parcel(value)
