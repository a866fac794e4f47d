"""What a trace records: nodes for the device and steps for the host."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpupool.tasks.fuse.dtypes import DType
from gpupool.tasks.fuse.host import HostProgram
from gpupool.tasks.fuse.shapes import Axes, Shape
from gpupool.transport.parcels import SCALARS, exactly

ARRAY_INPUT, SCALAR_INPUT = "array", "scalar"


class Node(NamedTuple):
    """One value per element: an input, or `code` applied to earlier nodes."""

    code: str
    dtype: DType
    axes: Axes
    operands: tuple[int, ...] = ()


class Output(NamedTuple):
    """A node that is stored, or reduced with the ufunc of that name."""

    node: int
    reduction: str | None = None


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)
    host: HostProgram = field(default_factory=HostProgram)
    shapes: list[Shape] = field(default_factory=list)  # of the arrays in the traced row
    input_slots: dict[int, int] = field(default_factory=dict)  # by node
    output_slots: list[tuple[Output, int]] = field(default_factory=list)
    # Nodes made so far, so that a constant in a loop is passed once. Scalars go by identity, which
    # keeps their values out of the source; the entry holds the object, so the id stays its own.
    scalars: dict[tuple[int, DType], tuple[int, Any]] = field(default_factory=dict)
    captured: dict[tuple[Shape, DType, bytes], int] = field(default_factory=dict)
    # The formula looked at a shape, or at a scalar argument's value.
    depends_on_values: bool = False

    def key(self) -> Hashable:
        """Equal for graphs that make the same kernel. None if a constant is more than a number."""
        host = self.host
        if not SCALARS.issuperset(map(type, host.constants)):
            return None
        slots = (self.input_slots.items(), self.output_slots, host.arguments.items(), host.arrays)
        steps = (map(exactly, host.constants), host.before_kernel, host.after_kernel)
        return tuple(map(tuple, (self.nodes, *slots, *steps)))

    def add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def add_input(self, node: Node, slot: int) -> int:
        index = self.add(node)
        self.input_slots[index] = slot
        return index

    def add_output(self, output: Output) -> int:
        slot = self.host.new_slot()
        self.output_slots.append((output, slot))
        return slot
