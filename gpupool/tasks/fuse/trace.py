"""Runs a formula on symbols, and gives the graph of what it did."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from gpupool.tasks.fuse.graph import Graph, Output
from gpupool.tasks.fuse.operands import array_input, is_plain_array, lift
from gpupool.tasks.fuse.refusal import CannotFuse
from gpupool.tasks.fuse.symbols import NUMBERS, Array, Scalar, slot_of

# Arguments of these types reach the formula as they are, and each value gets a trace of its own.
SETTINGS = (bool, str, type(None), type, np.dtype)


def trace(
    formula: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Graph, int | None]:
    """The graph, and the host slot for the result: None if that is just the kernel's outputs."""
    graph = Graph()
    symbols = [_symbol(graph, position, value) for position, value in enumerate(args)]
    named = {name: _symbol(graph, name, value) for name, value in kwargs.items()}
    with np.errstate(all="ignore"):  # the worker repeats the scalar steps, and warns then
        result = formula(*symbols, **named)
    items = result if type(result) is tuple and len(result) > 1 else (result,)
    if not graph.output_slots and all(isinstance(item, Array) and item.ndim for item in items):
        for item in items:
            _result_slot(graph, item)
        return graph, None
    slot = _result_slot(graph, result)
    if not graph.output_slots:
        raise CannotFuse(
            "a call whose result depends on no array",
            "Return the result. To split one long array, use pool.map_blocks and not pool.map.",
        )
    return graph, slot


def _symbol(graph: Graph, key: int | str, value: Any) -> Any:
    if isinstance(value, SETTINGS):
        return value
    slot = graph.host.arguments[key] = graph.host.new_slot()
    if is_plain_array(value):
        return array_input(graph, value, slot)
    if isinstance(value, NUMBERS):
        return Scalar(graph, slot, value, after_kernel=False)
    raise CannotFuse(
        f"argument {key!r}, a {type(value).__name__}",
        "Pass plain NumPy arrays, numbers, strings, dtypes or None, or use @gpupool.on_device.",
    )


def _result_slot(graph: Graph, result: Any) -> int:
    if isinstance(result, (Array, np.ndarray)):
        array = lift(graph, result)
        slot = graph.add_output(Output(array.index))
        return slot if array.ndim else graph.host.add_step(_only_element, [slot], after_kernel=True)
    if isinstance(result, (tuple, list, dict)):
        keys, items = (
            (list(result), result.values()) if isinstance(result, dict) else (None, result)
        )
        slots = [_result_slot(graph, item) for item in items]
        return graph.host.add_step(
            partial(_container, type(result), keys), slots, after_kernel=True
        )
    if isinstance(result, (Scalar, *NUMBERS, *SETTINGS)):
        return slot_of(graph, result)
    raise CannotFuse(
        f"a result of type {type(result).__name__}",
        "Return arrays and numbers, alone or in a tuple, list or dict.",
    )


def _only_element(array: Any) -> Any:
    """NumPy's ufuncs give a scalar for 0-d arrays."""
    return array[()]


def _container(kind: Any, keys: list[Any] | None, *items: Any) -> Any:
    if keys is not None:
        return dict(zip(keys, items, strict=True))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)
