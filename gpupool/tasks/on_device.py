"""Functions that take and return device arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


def on_device(function: Callable[..., Any]) -> Callable[..., Any]:
    """Have the pool pass arrays to `function` as `pyopencl.array.Array`s, and fetch its results."""

    # A real function, so that it binds as a method and pickles by name where it can.
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    vars(wrapper)["__gpupool_on_device__"] = True
    return wrapper


def wants_device_arrays(function: object) -> bool:
    return getattr(function, "__gpupool_on_device__", False) is True
