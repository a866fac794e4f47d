"""The stand-ins that a formula receives. NumPy hands them its calls, and they record them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from gpupool.tasks.fuse.dtypes import DType
from gpupool.tasks.fuse.graph import Graph, Node
from gpupool.tasks.fuse.refusal import ON_DEVICE, WHERE, CannotFuse
from gpupool.tasks.fuse.shapes import Shape, broadcast_axes, common_shape, shape_of

NUMBERS = (int, float, complex, np.number, np.bool)
WEAK_TYPES = (int, float, complex)  # these take their precision from the other operand


class Symbol:
    graph: Graph

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        from gpupool.tasks.fuse import ufuncs  # which is built on this module

        return ufuncs.call(self.graph, ufunc, method, operands, options)

    def __array_function__(
        self, function: Any, types: Iterable[type], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        from gpupool.tasks.fuse import functions  # likewise

        return functions.call(self.graph, function, types, args, kwargs)

    def reveal(self) -> Any:
        """The value, for Python code that cannot do without it."""
        raise CannotFuse(
            "code that needs the data as a Python number or a NumPy array, such as float(x), "
            "math.sin(x) or np.asarray(x)",
            f"Use NumPy's functions and x.astype(...) on it directly. Otherwise: {ON_DEVICE}",
        )

    def __bool__(self) -> bool:
        raise CannotFuse("a branch on data (if, while, and, or, not, Python's min or max)", WHERE)

    def __int__(self) -> int:
        return int(self.reveal())

    def __index__(self) -> int:
        return operator.index(self.reveal())

    def __float__(self) -> float:
        return float(self.reveal())

    def __complex__(self) -> complex:
        return complex(self.reveal())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.reveal(), dtype)


class Array(Symbol, NDArrayOperatorsMixin):
    """Stands for an array. An in-place operation points it at another node."""

    def __init__(self, graph: Graph, index: int) -> None:
        self.graph, self.index = graph, index

    @property
    def node(self) -> Node:
        return self.graph.nodes[self.index]

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def ndim(self) -> int:
        return len(self.node.axes)

    @property
    def shape(self) -> Shape:
        self.graph.depends_on_values = True
        return shape_of(self.node.axes, common_shape(self.graph.shapes))

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def real(self) -> Any:
        return np.real(self)

    @property
    def imag(self) -> Any:
        return np.imag(self)

    def __len__(self) -> int:
        return self.shape[0]

    def __pow__(self, exponent: Any) -> Any:
        # NumPy's `** 2` is `square`, whose dtype differs from that of `power` for bools alone.
        if self.dtype.kind == "b" and type(exponent) is int and exponent == 2:
            return np.square(self)
        return np.power(self, exponent)

    def __getattr__(self, name: str) -> Any:
        from gpupool.tasks.fuse.functions import METHODS

        if name in METHODS:
            return partial(METHODS[name], self.graph, self)
        if hasattr(np.ndarray, name) and not name.startswith("_"):
            raise CannotFuse(f"the array attribute .{name}")
        raise AttributeError(f"an array has no attribute {name!r}")

    def __getitem__(self, key: Any) -> NoReturn:
        raise CannotFuse("indexing", f"For a mask, use np.where. Otherwise: {ON_DEVICE}")

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise CannotFuse("assignment to elements", WHERE)

    def __iter__(self) -> NoReturn:
        raise CannotFuse("iteration over an array")

    def __repr__(self) -> str:
        return f"<traced {self.ndim}-d {self.dtype} array>"


class Part(Array):
    """`z.real` or `z.imag`: a view, which shows later in-place changes to `z`."""

    def __init__(self, whole: Array, component: str) -> None:
        self.graph, self.whole, self.code = whole.graph, whole, "{0}." + component

    @property
    def index(self) -> int:  # type: ignore[override]
        dtype = np.finfo(self.whole.dtype).dtype
        return emit(self.graph, self.code, dtype, self.whole.index).index


class Scalar(Symbol):
    """Stands for a number on the host: a scalar argument, a reduction, or a function of those."""

    def __init__(self, graph: Graph, slot: int, example: Any, *, after_kernel: bool) -> None:
        self.graph, self.slot, self.example, self.after_kernel = graph, slot, example, after_kernel

    def reveal(self) -> Any:
        if self.after_kernel:
            return super().reveal()
        self.graph.depends_on_values = True
        return self.example

    def __bool__(self) -> bool:
        return super().__bool__() if self.after_kernel else bool(self.reveal())

    def __hash__(self) -> int:
        return hash(self.reveal())

    def __format__(self, spec: str) -> str:
        return format(self.reveal(), spec)

    def __repr__(self) -> str:
        return f"<traced {type(self.example).__name__}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        attribute = getattr(self.example, name)
        if name in ("dtype", "ndim", "shape", "size"):
            return attribute
        if callable(attribute):
            return lambda *args, **kwargs: on_host(
                partial(_call_method, name, **kwargs), self, *args
            )
        return on_host(getattr, self, name)


def _call_method(name: str, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(value, name)(*args, **kwargs)


def _scalar_operator(function: Callable[..., Any], *, reflected: bool = False) -> Any:
    def method(*operands: Any) -> Any:
        if any(isinstance(operand, (Array, np.ndarray)) for operand in operands):
            return NotImplemented  # the array's own operator calls the ufunc
        return on_host(function, *(operands[::-1] if reflected else operands))

    return method


def _add_scalar_operators() -> None:
    two_sided = "add sub mul truediv floordiv mod pow lshift rshift and or xor"
    one_sided = "eq ne lt le gt ge neg pos abs invert"
    functions = {name: getattr(operator, f"__{name}__") for name in two_sided.split()}
    for name, function in (functions | {"divmod": divmod}).items():
        setattr(Scalar, f"__{name}__", _scalar_operator(function))
        setattr(Scalar, f"__r{name}__", _scalar_operator(function, reflected=True))
    functions = {name: getattr(operator, name) for name in one_sided.split()}
    for name, function in (functions | {"round": round}).items():
        setattr(Scalar, f"__{name}__", _scalar_operator(function))


_add_scalar_operators()


def is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, (Array, list, tuple))


def example_of(value: Any) -> Any:
    return value.example if isinstance(value, Scalar) else value


def slot_of(graph: Graph, value: Any) -> int:
    if not isinstance(value, Scalar):
        return graph.host.new_slot(value)
    check_graph(graph, value)
    return value.slot


def check_graph(graph: Graph, symbol: Symbol) -> None:
    if symbol.graph is not graph:
        raise CannotFuse("a value kept from an earlier call", "Do not store or cache arguments.")


def on_host(function: Callable[..., Any], *operands: Any) -> Any:
    """Record a call on scalars, for the worker to repeat with each row's values."""
    scalars = [operand for operand in operands if isinstance(operand, Scalar)]
    examples = [example_of(operand) for operand in operands]
    example = function(*examples)
    if not scalars:
        return example
    graph = scalars[0].graph
    after_kernel = any(scalar.after_kernel for scalar in scalars)
    if not after_kernel and not _keeps_its_type(function, operands, example):
        graph.depends_on_values = True
        return example
    slots = [slot_of(graph, operand) for operand in operands]
    slot = graph.host.add_step(function, slots, after_kernel=after_kernel)
    result = Scalar(graph, slot, example, after_kernel=after_kernel)
    if isinstance(example, tuple):
        return tuple(on_host(operator.getitem, result, part) for part in range(len(example)))
    return result


def _keeps_its_type(function: Callable[..., Any], operands: Sequence[Any], example: Any) -> bool:
    """Whether every row gives a number of the example's type. 2 ** -1 is no int, for one."""
    if function is operator.pow and type(example) in WEAK_TYPES:
        return type(operands[1]) is int
    return isinstance(example, (*NUMBERS, np.ndarray)) and not is_array(example)


def emit(graph: Graph, code: str, dtype: DType, *operands: int) -> Array:
    """Record a C expression over nodes."""
    axes = broadcast_axes(*[graph.nodes[operand].axes for operand in operands])
    return Array(graph, graph.add(Node(code, dtype, axes, operands)))
