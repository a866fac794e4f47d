"""Functions such as `lambda x: x.size`, which need calling only once for arrays of one shape."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any

import numpy as np

_NAMES = frozenset(["shape", "size", "ndim", "len", "min", "max"])


class _Outline:
    """Stands for an array, and refuses every use of its content."""

    __slots__ = ("ndim", "shape", "size")
    __bool__ = __eq__ = __repr__ = None  # type: ignore[assignment]

    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self.shape, self.size, self.ndim = array.shape, array.size, array.ndim

    def __len__(self) -> int:
        return int(self.shape[0])


def cache_key(function: object) -> Hashable:
    """Equal for functions that give equal results. None unless it can reach only its arguments."""
    if type(function) is not FunctionType:
        return None
    code, names = function.__code__, function.__code__.co_names
    if function.__closure__ or function.__defaults__ or function.__kwdefaults__ or vars(function):
        return None
    if not _NAMES.issuperset(names) or any(map(function.__globals__.__contains__, names)):
        return None
    # A function inside it has names of its own, and an `except` would hide an outline's refusal.
    return None if code.co_exceptiontable or type(code) in map(type, code.co_consts) else code


def result(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """What such a function gives, if that follows from its arrays' shapes. Otherwise None."""
    given = {k: _Outline(x) if isinstance(x, np.ndarray) else x for k, x in arguments.items()}
    with contextlib.suppress(Exception):
        value = function(**given)
        if {int, float}.issuperset(map(type, value if type(value) is tuple else [value])):
            return value
    return None
