"""The Kernel that a trace becomes. It is made in the caller, and arranges rows in the worker."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from gpupool.tasks.fuse.graph import Graph
from gpupool.tasks.fuse.host import COMMON_SHAPE
from gpupool.tasks.fuse.shapes import Axes, Shape, shape_of, size_of
from gpupool.tasks.fuse.source import LANES, TILE, generate
from gpupool.tasks.kernel import Call, Kernel
from gpupool.transport.tables import round_up

# A driver's work-groups must divide the grid, so a prime size would run 20 times slower. And PoCL
# compiles anew for each size of group that it picks, so grids should leave it few to pick from.
_FINEST_GRID, _COARSEST_GRID = 4 * LANES, 4096


class FusedKernel(Kernel):
    zeroed = False
    exact = True

    def __init__(self, label: str, graph: Graph, result: int | None) -> None:
        outputs = tuple(output for output, _ in graph.output_slots)
        program = generate(tuple(graph.nodes), outputs)
        reduces = any(output.reduction for output in outputs)
        local = LANES if reduces else None
        super().__init__(program.source, "fused", local=local, dtypes=program.dtypes)
        self.label = label
        self.needs_fp64 = program.needs_fp64
        # An array of one element is read as a scalar, so its rows cannot be laid end to end.
        has_axes = all(any(graph.nodes[output.node].axes) for output in outputs)
        self.elementwise = program.is_flat and has_axes and not graph.captured

        slot_of = graph.input_slots
        self._host, self._result, self._lengths = graph.host, result, program.lengths
        self._is_flat = program.is_flat
        self._inputs = {name: slot_of[node] for name, node in program.inputs.items()}
        self._tables = {
            name: [slot_of[node] for node in nodes] for name, nodes in program.tables.items()
        }
        self._output_slots = [slot for _, slot in graph.output_slots]
        self._outputs = {
            f"out{k}": (graph.nodes[output.node].axes, output.reduction is not None)
            for k, output in enumerate(outputs)
        }

    def _settings(self) -> dict[str, Any] | None:
        """No user holds it, so nothing changes, and one pickle serves every call."""
        return {"label": self.label}

    def arrange(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        slots = self._host.start(args, kwargs)
        values = {name: slots[slot] for name, slot in self._inputs.items()}
        shapes: dict[str, Shape]
        if self._is_flat:  # the arrays come first, and may hold many rows end to end
            array = next(iter(values.values()))
            shapes = dict.fromkeys(self._outputs, array.shape)
            values["size"] = array.size
        else:
            common = slots[COMMON_SHAPE]
            shapes = {name: _output_shape(*each, common) for name, each in self._outputs.items()}
            values |= {name: common[axis] for name, axis in self._lengths.items()}
            for name, members in self._tables.items():
                values[name] = np.array([slots[slot] for slot in members])
        items = max(map(prod, shapes.values()))
        finish = None if self._result is None else partial(self._finish, slots, self._result)
        multiple = _FINEST_GRID
        if self.local is None:
            multiple = min(max(multiple, 1 << (items - 1).bit_length()), _COARSEST_GRID)
        return Call((), values, shapes, round_up(items, multiple), finish)

    def _finish(self, slots: list[Any], result: int, *outputs: Any) -> Any:
        self._host.finish(slots, zip(self._output_slots, outputs, strict=True))
        return slots[result]


def _output_shape(axes: Axes, is_reduced: bool, common: Shape) -> Shape:
    if is_reduced:
        return (-(-size_of(axes, common) // TILE) * LANES,)
    return shape_of(axes, common)
