"""NumPy functions that are not ufuncs, written in terms of ufuncs and a little C."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from gpupool.tasks.fuse.dtypes import DType, instantiate, supported
from gpupool.tasks.fuse.graph import Graph, Output
from gpupool.tasks.fuse.host import COMMON_SHAPE
from gpupool.tasks.fuse.operands import lift, node_of, type_of
from gpupool.tasks.fuse.refusal import CannotFuse
from gpupool.tasks.fuse.shapes import size_of
from gpupool.tasks.fuse.symbols import (
    Array,
    Part,
    Scalar,
    Symbol,
    emit,
    example_of,
    is_array,
    on_host,
)

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
METHODS: dict[str, Callable[..., Any]] = {}


def _implements(*names: str) -> Callable[[F], F]:
    """Serve the NumPy functions of these names, and the array methods where there are any."""

    def register(implementation: F) -> F:
        for name in names:
            checked = partial(_checked, name, implementation)
            FUNCTIONS[getattr(np, name)] = checked
            if hasattr(np.ndarray, name):
                METHODS[name] = checked
        return implementation

    return register


def _checked(name: str, implementation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return implementation(*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(implementation).bind(*args, **kwargs)
        except TypeError as mismatch:
            raise CannotFuse(f"this form of {name} ({mismatch})") from None
        raise


def call(
    graph: Graph, function: Any, types: Iterable[type], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Record a call that NumPy has handed to a symbol."""
    if function in FUNCTIONS and any(map(is_array, [*args, *kwargs.values()])):
        return FUNCTIONS[function](graph, *args, **kwargs)
    if any(issubclass(kind, Array) for kind in types):
        raise CannotFuse(f"{function.__module__}.{function.__name__}")
    options = {name: _reveal_all(value) for name, value in kwargs.items()}
    if function in FUNCTIONS:
        return on_host(partial(function, **options), *args)
    return function(*_reveal_all(args), **options)


def _reveal_all(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)(map(_reveal_all, value))
    return value.reveal() if isinstance(value, Symbol) else value


def _promote(*operands: Any) -> DType:
    # result_type takes a Python number as weak, but not its type.
    kinds = [type_of(operand) for operand in operands]
    return supported(np.result_type(*[kind() if type(kind) is type else kind for kind in kinds]))


@_implements("where")
def _where(graph: Graph, condition: Any, x: Any, y: Any) -> Array:
    dtype = _promote(x, y)
    choices = node_of(graph, x, dtype), node_of(graph, y, dtype)
    return emit(graph, "{0} ? {1} : {2}", dtype, lift(graph, condition, bool).index, *choices)


@_implements("clip")
def _clip(
    graph: Graph, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    a = lift(graph, a)
    result = lift(graph, a, _promote(a, *[limit for limit in (low, high) if limit is not None]))
    for limit, ufunc in (low, np.maximum), (high, np.minimum):
        if type(example_of(limit)) is int and a.dtype.kind in "iu":
            limit = on_host(partial(_reachable, a.dtype, ufunc), limit)
        if limit is not None:
            result = ufunc(result, limit)
    return result


def _reachable(dtype: DType, ufunc: np.ufunc, limit: int) -> int:
    """NumPy lets a limit lie outside the dtype's range, on the side where it has no effect."""
    return (
        max(limit, np.iinfo(dtype).min) if ufunc is np.maximum else min(limit, np.iinfo(dtype).max)
    )


@_implements("astype")
def _astype(graph: Graph, x: Array, dtype: Any, *, copy: bool = True) -> Array:
    return x if not copy and x.dtype == dtype else lift(graph, x, np.dtype(dtype))


@_implements("copy")
def _copy(graph: Graph, a: Array) -> Array:
    return lift(graph, a)


@_implements("real")
def _real(graph: Graph, val: Array) -> Array:
    return Part(val, "x") if val.dtype.kind == "c" else val


@_implements("imag")
def _imag(graph: Graph, val: Array) -> Array:
    return Part(val, "y") if val.dtype.kind == "c" else _zeros_like(graph, val)


def _conjugate(graph: Graph, a: Array) -> Any:
    return np.conjugate(a) if a.dtype.kind == "c" else a


METHODS.update(conj=_conjugate, conjugate=_conjugate)


@_implements("angle")
def _angle(graph: Graph, z: Array, deg: bool = False) -> Any:
    radians = np.arctan2(z.imag if z.dtype.kind == "c" else 0, z.real)
    return radians * (180 / np.pi) if deg else radians


@_implements("round", "around")
def _round(graph: Graph, a: Array, decimals: Any = 0) -> Any:
    decimals = int(decimals)
    if a.dtype.kind in "iu" and decimals >= 0:
        return lift(graph, a)
    if decimals == 0:
        return np.rint(a)
    if a.dtype.kind == "c":
        parts = [_round(graph, part, decimals).index for part in (a.real, a.imag)]
        return emit(graph, instantiate("($T)({0}, {1})", a.dtype), a.dtype, *parts)
    scale = 10.0 ** abs(decimals)
    rounded = np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale
    return lift(graph, rounded, a.dtype)


@_implements("full_like")
def _full_like(graph: Graph, a: Any, fill_value: Any, dtype: Any = None) -> Array:
    filling = lift(graph, fill_value, a.dtype if dtype is None else dtype)
    return emit(graph, "{0}", filling.dtype, filling.index, a.index)


@_implements("zeros_like")
def _zeros_like(graph: Graph, a: Array, dtype: Any = None) -> Array:
    return _full_like(graph, a, 0, dtype)


@_implements("ones_like")
def _ones_like(graph: Graph, a: Array, dtype: Any = None) -> Array:
    return _full_like(graph, a, 1, dtype)


@_implements("shape")
def _shape(graph: Graph, a: Array) -> tuple[int, ...]:
    return a.shape


@_implements("ndim")
def _ndim(graph: Graph, a: Array) -> int:
    return a.ndim


@_implements("iscomplexobj")
def _iscomplexobj(graph: Graph, x: Array) -> bool:
    return x.dtype.kind == "c"


@_implements("result_type")
def _result_type(graph: Graph, *operands: Any) -> DType:
    return np.result_type(*[x.dtype if isinstance(x, Array) else example_of(x) for x in operands])


def _reduce(graph: Graph, ufunc: np.ufunc, a: Array, axis: Any, dtype: Any) -> Any:
    """The device reduces runs of elements, and the host reduces what those give."""
    if axis is not None and not (a.ndim == 1 and axis in (0, -1)):
        raise CannotFuse("a reduction along an axis (only the whole array can be reduced)")
    values = lift(graph, a, dtype)
    slot = graph.add_output(Output(values.index, ufunc.__name__))
    # Only the example's type matters; its value should just not be a likely singularity.
    partials = Scalar(graph, slot, np.full(1, 7, values.dtype), after_kernel=True)
    return on_host(partial(_combine, ufunc), partials)


def _combine(ufunc: np.ufunc, partials: Any) -> Any:
    return ufunc.reduce(partials, dtype=partials.dtype)


@_implements("sum")
def _sum(graph: Graph, a: Array, axis: Any = None, dtype: Any = None) -> Any:
    return _reduce(graph, np.add, a, axis, np.zeros(1, a.dtype).sum(dtype=dtype).dtype)


@_implements("mean")
def _mean(graph: Graph, a: Array, axis: Any = None, dtype: Any = None) -> Any:
    total = _sum(graph, a, axis, np.zeros(1, a.dtype).mean(dtype=dtype).dtype)
    shape = Scalar(graph, COMMON_SHAPE, (1,) * a.ndim, after_kernel=True)
    return on_host(_average, total, on_host(size_of, a.node.axes, shape))


def _average(total: Any, count: int) -> Any:
    return total.dtype.type(total / np.intp(count))


@_implements("min", "amin")
def _min(graph: Graph, a: Array, axis: Any = None) -> Any:
    return _reduce(graph, np.minimum, a, axis, a.dtype)


@_implements("max", "amax")
def _max(graph: Graph, a: Array, axis: Any = None) -> Any:
    return _reduce(graph, np.maximum, a, axis, a.dtype)


@_implements("any")
def _any(graph: Graph, a: Array, axis: Any = None) -> Any:
    return _reduce(graph, np.logical_or, a, axis, bool)


@_implements("all")
def _all(graph: Graph, a: Array, axis: Any = None) -> Any:
    return _reduce(graph, np.logical_and, a, axis, bool)
