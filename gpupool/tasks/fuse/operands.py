"""Whatever a formula may use as an operand, as a node of the graph."""

from typing import Any

import numpy as np

from gpupool.tasks.fuse.dtypes import DType, cast_code, supported
from gpupool.tasks.fuse.graph import ARRAY_INPUT, SCALAR_INPUT, Graph, Node
from gpupool.tasks.fuse.refusal import ON_DEVICE, CannotFuse
from gpupool.tasks.fuse.shapes import axes_of
from gpupool.tasks.fuse.symbols import (
    NUMBERS,
    WEAK_TYPES,
    Array,
    Scalar,
    check_graph,
    emit,
    example_of,
    on_host,
    slot_of,
)


def lift(graph: Graph, value: Any, dtype: Any = None) -> Array:
    """A new array that holds `value`."""
    own = type_of(value)
    return Array(graph, node_of(graph, value, supported(np.dtype(own if dtype is None else dtype))))


def array_input(graph: Graph, array: Any, slot: int) -> Array:
    graph.host.arrays.append(slot)
    graph.shapes.append(array.shape)
    node = Node(ARRAY_INPUT, supported(array.dtype), axes_of(array.shape))
    return Array(graph, graph.add_input(node, slot))


def node_of(graph: Graph, value: Any, dtype: DType) -> int:
    """The node that holds `value` as a `dtype`, whatever kind of operand it is."""
    if isinstance(value, Array):
        check_graph(graph, value)
        if value.dtype == dtype:
            return value.index
        return emit(graph, cast_code(value.dtype, dtype), dtype, value.index).index
    if isinstance(value, (np.ndarray, list, tuple)):
        return _captured_array(graph, value, dtype)
    if isinstance(value, Scalar) and value.after_kernel:
        raise CannotFuse(
            "an array operation on the result of a reduction",
            f"Compute the reduction in one call, and pass it to the next. Otherwise: {ON_DEVICE}",
        )
    key = id(value), dtype
    if key not in graph.scalars:
        slot = slot_of(graph, on_host(dtype.type, value))
        graph.scalars[key] = graph.add_input(Node(SCALAR_INPUT, dtype, ()), slot), value
    return graph.scalars[key][0]


def _captured_array(graph: Graph, value: Any, dtype: DType) -> int:
    snapshot = np.array(value, dtype, order="C")
    key = snapshot.shape, dtype, snapshot.tobytes()
    if key not in graph.captured:
        graph.captured[key] = array_input(graph, snapshot, graph.host.new_slot(snapshot)).index
    return graph.captured[key]


def type_of(value: Any) -> Any:
    """What NumPy's promotion goes by: a dtype, or the type of a Python number."""
    value = example_of(value)
    if type(value) in WEAK_TYPES:
        return type(value)
    if isinstance(value, Array):
        return value.dtype
    if is_plain_array(value) or isinstance(value, (*NUMBERS, list, tuple)):
        return np.asarray(value).dtype
    raise CannotFuse(f"an operand of type {type(value).__name__}")


def is_plain_array(value: Any) -> bool:
    """Subclasses with arithmetic of their own (masks, matrices, units) would lose it."""
    kind = type(value)
    return kind is np.ndarray or kind is np.memmap
