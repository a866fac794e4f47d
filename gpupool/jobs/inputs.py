"""The iterables that `map` and its relatives are given."""

from __future__ import annotations

import itertools
import numbers
from collections import deque
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np

from gpupool.tasks.kernel import Template
from gpupool.tasks.task import unwrap
from gpupool.transport.segments import Broadcast

_EMPTY: list[Iterable[Any]] = [[], (), range(0), deque(), set(), {}.values()]
_STORED = (
    *map(type, _EMPTY),
    *map(type, map(iter, _EMPTY)),
    np.ndarray,
    itertools.repeat,
    Broadcast,
)


def zipped(function: Any, iterables: Sequence[Any]) -> tuple[Iterator[Any], int | None]:
    """Rows of arguments, and how many there are if that is known. A broadcast is repeated."""
    varying = [iterable for iterable in iterables if type(iterable) is not Broadcast]
    if not varying:
        raise TypeError("there is nothing to map over. For a single call, use pool.submit.")
    for number in (each for each in varying if isinstance(each, numbers.Number)):
        is_whole = isinstance(number, numbers.Integral)
        hint = f" For a chunk size, pass chunksize={number}." if is_whole else ""
        raise TypeError(
            f"{number!r} is not an iterable. To give every call the same argument, use "
            f"functools.partial.{hint}"
        )
    lengths = [len(iterable) for iterable in varying if isinstance(iterable, Sized)]
    if len(set(lengths)) > 1:
        raise ValueError(
            f"the iterables have different lengths: {', '.join(map(str, lengths))}. To give every "
            "call the same argument, use functools.partial or pool.broadcast."
        )
    inner, args, kwargs = unwrap(function)
    if isinstance(inner, Template) and all(getattr(each, "ndim", 0) == 1 for each in varying):
        others = (*args, *kwargs.values(), *iterables)
        if sum(isinstance(value, np.ndarray | Broadcast) for value in others) == len(varying):
            raise TypeError(
                "map would launch the formula once for each number in the array. To run it over "
                "one long array, use pool.map_blocks(function, array)."
            )
    columns = [itertools.repeat(each) if type(each) is Broadcast else each for each in iterables]
    total = lengths[0] if len(lengths) == len(varying) else None
    return zip(*columns, strict=False), total


def is_stored(iterable: Any) -> bool:
    """Whether its items already exist. A generator may instead refill one buffer for each."""
    if type(iterable) is zip:
        return all(map(is_stored, iterable.__reduce__()[1]))
    if type(iterable) is type(iter(np.empty(0))):
        return all(isinstance(each, np.ndarray | tuple) for each in iterable.__reduce__()[1])
    return isinstance(iterable, _STORED)
