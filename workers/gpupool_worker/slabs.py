"""Device memory for many small rows: one buffer for each parameter, cut into equal cells.

A sub-buffer costs NVIDIA 70 µs to make and first use, so the cells are kept; sub-buffers that
overlap cost it 400 µs a launch, so they never do. Only the in-order compute queue uses a slab,
which lets every chunk reuse it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from gpupool.tasks.binding import Output
from gpupool.transport.tables import SMALL, Stack
from gpupool_worker.device import Device

SLAB_ROWS = 128
_FEWEST_ROWS = 4  # fewer are quicker one by one


class Slabs:
    def __init__(self, device: Device, align: int) -> None:
        self._device, self._align = device, align
        self._slabs: dict[tuple[int, int], tuple[Any, list[Any]]] = {}

    def lay_out(
        self, columns: Sequence[Sequence[Any]], written: Sequence[bool]
    ) -> dict[int, Stack] | None:
        """A stack of cells for each parameter that needs one; None if the rows do not suit."""
        if not columns or len(columns[0]) < _FEWEST_ROWS or self._device.device.simulator:
            return None
        stacks = {}
        for index, values in enumerate(columns):
            first = values[0]
            if not isinstance(first, np.ndarray | Output):
                continue
            if not written[index] and all(value is first for value in values):
                continue
            shapes, dtypes = [x.shape for x in values], [x.dtype for x in values]
            sizes = [math.prod(shape) * first.dtype.itemsize for shape in set(shapes)]
            if min(sizes) == 0 or (largest := max(sizes)) > SMALL:
                return None
            if dtypes.count(first.dtype) < len(dtypes):
                return None
            cell = max(1 << (largest - 1).bit_length(), self._align)
            stacks[index] = Stack(first.dtype, shapes, cell)
        return stacks

    def take(self, index: int, stack: Stack) -> tuple[Any, list[Any]]:
        """The slab for this parameter, and the cell of each of the stack's arrays."""
        cell = stack.align
        if (index, cell) not in self._slabs:
            buffer = cl.Buffer(self._device.context, cl.mem_flags.READ_WRITE, SLAB_ROWS * cell)
            self._slabs[index, cell] = (buffer, [])
        buffer, cells = self._slabs[index, cell]
        while len(cells) < len(stack.shapes):
            cells.append(buffer.get_sub_region(len(cells) * cell, cell))
        return buffer, cells
