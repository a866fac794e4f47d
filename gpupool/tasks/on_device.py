"""Functions that take and return device arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


def on_device(function: Callable[..., Any]) -> Callable[..., Any]:
    """Have the pool pass arrays to `function` as `pyopencl.array.Array`s, and fetch its results."""
    if not callable(function):
        raise TypeError(f"on_device takes a function, not a {type(function).__name__}.")

    # A real function, so that it binds as a method and pickles by name where it can.
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    vars(wrapper)["__gpupool_on_device__"] = True
    return wrapper


def wants_device_arrays(function: object) -> bool:
    candidates = (function, type(function).__call__)
    return any(getattr(each, "__gpupool_on_device__", False) is True for each in candidates)
