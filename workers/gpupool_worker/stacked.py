"""Many rows of a Kernel in one launch, through a second kernel that calls the first.

    kernel void gpupool_rows(x, y, table) {
        find this row by get_global_id(2), and its grid and offsets in the table
        if this work-item lies in that grid: scale(x + offset, y + offset);
    }

Launching a small row costs more than running it, and leaves most of a GPU idle. A CPU device is
left alone: its compiler may not vectorize the call, which is then slower and rounds differently.
"""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gpupool.tasks import grid
from gpupool.tasks.binding import Launch, Output
from gpupool.tasks.kernel import Kernel
from gpupool.tasks.parameters import Parameter
from gpupool.transport.segments import Array, Shape
from gpupool.transport.tables import Stack, round_up
from gpupool_worker.columns import (
    MOST_BYTES,
    Column,
    Layout,
    filled,
    has_own_arrays,
    is_output,
    outline,
)
from gpupool_worker.device import Device
from gpupool_worker.flight import Flight
from gpupool_worker.prepared import Prepared
from gpupool_worker.transfers import Transfers

_NAME = "gpupool_rows"
_SOURCE = """

kernel void {name}({parameters}global const ulong *gpupool_table) {{
    size_t gpupool_row = get_global_id(2);
    gpupool_table += gpupool_row * {width};
    if (get_global_id(0) < gpupool_table[0] && get_global_id(1) < gpupool_table[1])
        {kernel}({arguments});
}}
"""
_LAUNCH_SECONDS = 20e-6
_SHORT_GROUP, _GROUP = 64, 256
_IDLE_ITEMS, _MOST_ITEMS = 1 << 20, 1 << 30


class Stacker:
    def __init__(self, device: Device, transfers: Transfers) -> None:
        self._device, self._transfers = device, transfers
        self._wrappers: WeakKeyDictionary[Prepared, Prepared | None] = WeakKeyDictionary()

    def wrapper_for(self, flight: Flight, prepared: Prepared, rows: int) -> Prepared | None:
        """It is built once the kernel's launches, with these, have cost as much as a build."""
        if prepared not in self._wrappers:
            prepared.compiled.patience -= rows * _LAUNCH_SECONDS
            if prepared.compiled.patience < 0:
                self._wrappers[prepared] = self._build(prepared)
                flight.since = time.monotonic()
        return self._wrappers.get(prepared)

    def _build(self, prepared: Prepared) -> Prepared | None:
        device = self._device
        if device.device.kind != "gpu" or device.device.simulator:
            return None
        text = _wrapper_text(prepared)
        if prepared.kernel.local is not None or not grid.can_share_a_launch(prepared.code, text):
            return None
        inner, out = prepared.kernel, [f"gpupool_{index}" for index in prepared.returned]
        kernel = Kernel(inner.source + text, _NAME, out=out, options=inner.options)
        kernel.zeroed, kernel.exact = inner.zeroed, inner.exact
        try:
            return Prepared(device, kernel, self._transfers)
        except Exception:
            prepared.compiled.patience = math.inf
            return None

    def launch_for(
        self, prepared: Prepared, launches: list[Launch], columns: Sequence[Column]
    ) -> tuple[Launch, list[Layout]] | None:
        """The wrapper's launch and the layout of its results, if these rows allow it."""
        grids = [launch.grid for launch in launches]
        if grids.count(grids[0]) == len(grids):
            del grids[1:]
        if set(map(len, grids)) not in ({1}, {2}) or max(map(max, grids)) > _MOST_ITEMS:
            return None
        table = np.zeros((len(launches), 2 + len(columns)), np.uint64)
        table[:, 1] = 1
        table[:, : len(grids[0])] = grids
        if not (sizes := _cover(prepared.code, table[:, :2])):
            return None
        arguments: list[Any] = []
        layouts: dict[int, Layout] = {}
        column: Any
        for index, column in enumerate(columns):
            space, written = prepared.binding.parameters[index].space, prepared.written[index]
            if space == "private":
                arguments.append(np.frombuffer(b"".join(column), np.uint8))
            elif not has_own_arrays(column, written):
                arguments.append(column[0])
            elif space == "global" and (stack := _stack_of(column)):
                layouts[index] = (stack.dtype, stack.shapes, stack.align)
                table[:, 2 + index] = stack.offsets[:-1]
                whole = Output((stack.offsets[-1],), np.dtype(np.uint8))
                arguments.append(whole if is_output(column) else stack.memory)
            else:
                return None
        return Launch([*arguments, table], *sizes, None), [layouts[i] for i in prepared.returned]


def _wrapper_text(prepared: Prepared) -> str:
    """Its parameters stand in the same places as the kernel's, and the table follows them."""
    passing = [_passing(each, index) for index, each in enumerate(prepared.binding.parameters)]
    return _SOURCE.format(
        name=_NAME,
        parameters="".join(f"{declared}, " for declared, _ in passing),
        width=2 + len(passing),
        kernel=prepared.binding.name,
        arguments=", ".join(passed for _, passed in passing),
    )


def _passing(parameter: Parameter, index: int) -> tuple[str, str]:
    """How the wrapper declares a parameter, and how it hands one row's share on."""
    name, space = f"gpupool_{index}", parameter.space
    if space == "private":
        value = f"((global const {parameter.type_name} *){name})[gpupool_row]"
        return f"global const char *{name}", value
    space += " const" if space == "global" and parameter.const else ""
    return f"{space} char *{name}", f"({space} void *)({name} + gpupool_table[{2 + index}])"


def _cover(code: str, grids: Array) -> tuple[Shape, Shape | None] | None:
    """A grid and a work-group that cover each row's width and height, without too much waste."""
    (width, height), local = grids.max(axis=0).tolist(), None
    if not grid.reads_its_size(code):
        group = _GROUP if width >= _GROUP else _SHORT_GROUP
        width, local = round_up(width, group), (group, 1, 1)
    elif (grids != grids[0]).any():
        return None
    most = min(4 * grids.prod(axis=1, dtype=float).sum() + _IDLE_ITEMS, _MOST_ITEMS)
    return ((width, height, len(grids)), local) if 0 < width * height * len(grids) <= most else None


def _stack_of(column: Column) -> Stack | None:
    stack = column if isinstance(column, Stack) else outline(column)
    if stack is None or stack.offsets[-1] > MOST_BYTES:
        return None
    if stack is column or is_output(column):
        return stack
    return filled(stack, column) if stack.small else None  # large ones are not worth a copy
