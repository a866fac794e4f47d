"""Records a ufunc call. NumPy chooses the dtypes, and the operation table gives the code."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from gpupool.tasks.fuse import operations
from gpupool.tasks.fuse.dtypes import DType, instantiate, supported
from gpupool.tasks.fuse.graph import Graph
from gpupool.tasks.fuse.operands import node_of, type_of
from gpupool.tasks.fuse.refusal import CannotFuse
from gpupool.tasks.fuse.shapes import broadcast_axes
from gpupool.tasks.fuse.symbols import Array, Scalar, emit, example_of, is_array, on_host, slot_of


def call(
    graph: Graph, ufunc: np.ufunc, method: str, operands: Sequence[Any], options: dict[str, Any]
) -> Any:
    if method != "__call__":
        raise CannotFuse(f"{ufunc.__name__}.{method}")
    targets = options.pop("out", ())
    if not targets and not any(map(is_array, operands)):
        return on_host(partial(ufunc, **options), *operands)
    dtype = options.pop("dtype", None)
    if options:
        raise CannotFuse(f"{ufunc.__name__} with {', '.join(options)}=")
    results = _apply(graph, ufunc, operands, dtype)
    for position, target in enumerate(targets):
        if target is not None:
            results[position] = _overwrite(target, results[position], ufunc)
    return results[0] if len(results) == 1 else tuple(results)


def _apply(graph: Graph, ufunc: np.ufunc, operands: Sequence[Any], dtype: Any) -> list[Array]:
    operation = operations.find(ufunc)
    if operation is None:
        raise CannotFuse(f"the ufunc {ufunc.__name__}")
    types = tuple(map(type_of, operands))
    if "m" in operation.code:
        types = _widen_integers(operands, types)
    if ufunc is np.power and not is_array(operands[1]):
        operation = operations.SCALAR_POWER
    inputs, results = _resolve(ufunc, operation, types, dtype)
    if ufunc is np.power and inputs[1].kind == "i":
        is_negative = np.any(np.less(operands[1], 0))
        after_kernel = isinstance(is_negative, Scalar) and is_negative.after_kernel
        slots = [slot_of(graph, is_negative)]
        graph.host.add_step(_refuse_negative_power, slots, after_kernel=after_kernel)
    nodes = [node_of(graph, *pair) for pair in zip(operands, inputs, strict=True)]
    return [emit(graph, code, result, *nodes) for code, result in results]


@lru_cache(maxsize=4096)
def _resolve(
    ufunc: np.ufunc, operation: operations.Operation, types: tuple[Any, ...], dtype: Any
) -> tuple[tuple[DType, ...], list[tuple[str, DType]]]:
    """Ask NumPy which loop it would run: the operands' dtypes, and each result's code and dtype."""
    options: Any = (
        {} if dtype is None else {"signature": (None,) * ufunc.nin + (dtype,) * ufunc.nout}
    )
    loop = ufunc.resolve_dtypes(types + (None,) * ufunc.nout, **options)
    origin = f", which NumPy uses for {ufunc.__name__} of {', '.join(map(str, types))}"
    loop = tuple(supported(each, origin) for each in loop)
    inputs, outputs = loop[: ufunc.nin], loop[ufunc.nin :]
    kind = "m" if {each.kind for each in inputs} == {"i", "u"} else inputs[0].kind
    if kind not in operation.code:
        raise CannotFuse(f"{ufunc.__name__} of {inputs[0]}")
    codes = [instantiate(code, inputs[0]) for code in operation.code[kind]]
    return inputs, list(zip(codes, outputs, strict=True))


def _widen_integers(operands: Sequence[Any], types: tuple[Any, ...]) -> tuple[Any, ...]:
    """A Python int need not fit an array's dtype to be compared with it: `uint8 < 300` holds."""
    if not any(isinstance(each, np.dtype) and each.kind in "iu" for each in types):
        return types
    return tuple(
        np.dtype(np.int64 if example_of(operand) < 2**63 else np.uint64) if each is int else each
        for operand, each in zip(operands, types, strict=True)
    )


def _refuse_negative_power(any_negative: bool) -> None:
    if any_negative:
        raise ValueError("Integers to negative integer powers are not allowed. Use np.float_power.")


def _overwrite(target: Any, result: Array, ufunc: np.ufunc) -> Array:
    if type(target) is not Array:
        raise CannotFuse(
            f"{ufunc.__name__} in place, into a captured array or a complex array's part",
            "Write y = y + x in place of y += x.",
        )
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise TypeError(
            f"{ufunc.__name__} cannot write {result.dtype} into a {target.dtype} array."
        )
    if broadcast_axes(result.node.axes, target.node.axes) != target.node.axes:
        raise ValueError(f"{ufunc.__name__} in place would have to enlarge its output.")
    value = node_of(target.graph, result, target.dtype)
    target.index = emit(target.graph, "{0}", target.dtype, value, target.index).index
    return target
