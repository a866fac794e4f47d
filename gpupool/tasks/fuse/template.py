"""The decorator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from gpupool.tasks.fuse.kernel import FusedKernel
from gpupool.tasks.fuse.refusal import CannotFuse
from gpupool.tasks.fuse.shapes import axes_of
from gpupool.tasks.fuse.symbols import NUMBERS
from gpupool.tasks.fuse.trace import SETTINGS, trace
from gpupool.tasks.kernel import Kernel, Template
from gpupool.transport.parcels import exactly

P = ParamSpec("P")
R = TypeVar("R")


class Fused(Template, Generic[P, R]):
    def __init__(self, formula: Callable[P, R]) -> None:
        functools.update_wrapper(self, formula, updated=())
        self._formula = formula
        # Once a trace has looked at a scalar's value or at a shape, it holds for those alone.
        self._key = _type_key

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._formula(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else Fused(MethodType(self._formula, instance))

    def signature(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
        if kwargs:
            return (*map(self._key, (*args, *kwargs.values())), *kwargs)
        return tuple(map(self._key, args))

    def specialize(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Kernel:
        name = getattr(self, "__name__", "fuse")
        try:
            graph, result = trace(self._formula, args, kwargs)
        except CannotFuse as error:
            raise TypeError(f"{name}: {error}").with_traceback(error.__traceback__) from None
        if graph.depends_on_values:
            self._key = _value_key
        kept = _place_for(name, key, result) if (key := graph.key()) else []
        if not kept:
            kept.append(FusedKernel(name, graph, result))
        return kept[0]


@functools.lru_cache(64)
def _place_for(*key: Hashable) -> list[Kernel]:
    """For a recent kernel. Making and pickling it again would take as long as the trace."""
    return []


def _type_key(value: Any) -> tuple[Any, ...]:
    if isinstance(value, np.ndarray):
        return type(value), value.dtype, axes_of(value.shape)
    return (type(value), value) if isinstance(value, SETTINGS) else (type(value),)


def _value_key(value: Any) -> tuple[Any, ...]:
    if isinstance(value, NUMBERS):
        return exactly(value)
    return _type_key(value), getattr(value, "shape", None)


def fuse(formula: Callable[P, R]) -> Fused[P, R]:
    """Make an element-wise NumPy function run as one kernel when it is given to a pool.

    Called directly, it still runs NumPy. See docs/fuse.md.
    """
    if not callable(formula):
        raise TypeError(f"fuse takes a function, not a {type(formula).__name__}.")
    return Fused(formula)
