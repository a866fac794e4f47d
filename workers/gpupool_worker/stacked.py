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
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpupool.tasks import grid
from gpupool.tasks.binding import Launch, Output
from gpupool.tasks.kernel import Kernel
from gpupool.tasks.parameters import Parameter
from gpupool.transport.segments import Array, Shape
from gpupool.transport.tables import Stack, round_up
from gpupool_worker.columns import MOST_BYTES, Column, filled, has_own_arrays, is_output, outline
from gpupool_worker.device import Device
from gpupool_worker.prepared import Prepared
from gpupool_worker.transfers import Transfers

_NAME = "gpupool_rows"
_SOURCE = """

kernel void {name}({parameters}, global const ulong *gpupool_table) {{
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

    def is_due(self, prepared: Prepared, rows: int) -> bool:
        """Whether the kernel's launches, with these, have cost as much as building a wrapper."""
        compiled = prepared.compiled
        compiled.launches += rows
        return compiled.launches * _LAUNCH_SECONDS > compiled.seconds

    def build(self, prepared: Prepared) -> Prepared | None:
        """The wrapper, unless the kernel could tell that it shares a launch."""
        device = self._device
        if device.device.kind != "gpu" or device.device.simulator:
            return None
        if prepared.kernel.local is not None or not grid.can_share_a_launch(prepared.code):
            return None
        try:
            return Prepared(device, _wrapper(prepared), self._transfers)
        except Exception:
            prepared.compiled.seconds = math.inf
            return None

    def launch_for(
        self, prepared: Prepared, launches: list[Launch], columns: Sequence[Column]
    ) -> tuple[Launch, list[Stack]] | None:
        """The wrapper's launch and the layout of its results, if these rows allow it."""
        table = np.zeros((len(launches), 2 + len(columns)), np.uint64)
        if not (sizes := _sizes(prepared, [launch.grid for launch in launches], table)):
            return None
        arguments: list[Any] = []
        stacks: dict[int, Stack] = {}
        column: Any
        for index, column in enumerate(columns):
            space, written = prepared.binding.parameters[index].space, prepared.written[index]
            if space == "private":
                arguments.append(np.frombuffer(b"".join(column), np.uint8))
            elif not has_own_arrays(column, written):
                arguments.append(column[0])
            elif space == "global" and (stack := _stack_of(column)):
                stacks[index], table[:, 2 + index] = stack, stack.offsets[:-1]
                whole = Output((stack.offsets[-1],), np.dtype(np.uint8))
                arguments.append(whole if is_output(column) else stack.memory)
            else:
                return None
        return Launch([*arguments, table], *sizes, None), [stacks[i] for i in prepared.returned]


def _wrapper(prepared: Prepared) -> Kernel:
    """Its parameters stand in the same places as the kernel's, and the table follows them."""
    inner, parameters = prepared.kernel, prepared.binding.parameters
    declared, passed = zip(*map(_passing, parameters, range(len(parameters))), strict=True)
    text = _SOURCE.format(
        name=_NAME,
        parameters=", ".join(declared),
        width=2 + len(parameters),
        kernel=prepared.binding.name,
        arguments=", ".join(passed),
    )
    out = [f"gpupool_{index}" for index in prepared.returned]
    kernel = Kernel(inner.source + text, _NAME, out=out, options=inner.options)
    kernel.zeroed, kernel.exact = inner.zeroed, inner.exact
    return kernel


def _passing(parameter: Parameter, index: int) -> tuple[str, str]:
    """How the wrapper declares a parameter, and how it hands one row's share on."""
    name, space = f"gpupool_{index}", parameter.space
    if space == "private":
        value = f"((global const {parameter.type_name} *){name})[gpupool_row]"
        return f"global const char *{name}", value
    space += " const" if space == "global" and parameter.const else ""
    return f"{space} char *{name}", f"({space} void *)({name} + gpupool_table[{2 + index}])"


def _sizes(
    prepared: Prepared, grids: list[Shape], table: Array
) -> tuple[Shape, Shape | None] | None:
    """Write the rows' grids into the table. Gives a grid and a work-group that cover them all."""
    rows = len(grids)
    grids = grids[:1] if grids.count(grids[0]) == rows else grids
    wanted = sum(map(math.prod, grids)) * (rows // len(grids))
    if set(map(len, grids)) not in ({1}, {2}) or max(map(max, grids)) > _MOST_ITEMS:
        return None
    table[:, 1] = 1
    table[:, : len(grids[0])] = grids
    (width, height), local = table[:, :2].max(axis=0).tolist(), None
    if not grid.reads_its_size(prepared.code):
        group = _GROUP if width >= _GROUP else _SHORT_GROUP
        width, local = round_up(width, group), (group, 1, 1)
    elif len(grids) > 1:
        return None
    fits = 0 < width * height * rows <= min(4 * wanted + _IDLE_ITEMS, _MOST_ITEMS)
    return ((width, height, rows), local) if fits else None


def _stack_of(column: Column) -> Stack | None:
    stack = column if isinstance(column, Stack) else outline(column)
    if stack is None or stack.offsets[-1] > MOST_BYTES:
        return None
    if stack is column or is_output(column):
        return stack
    return filled(stack, column) if stack.small else None  # large ones are not worth a copy
