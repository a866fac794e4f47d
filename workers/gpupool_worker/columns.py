"""One parameter's arguments over many rows of a Kernel."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from gpupool.tasks.binding import Output
from gpupool.transport.copying import copy_all
from gpupool.transport.parcels import ALIGN
from gpupool.transport.segments import Shape
from gpupool.transport.tables import Stack

MOST_BYTES = 32 << 20  # that go to the device together
_DTYPE, _SHAPE = attrgetter("dtype"), attrgetter("shape")

# Arrays that lie in the staging area come as their stack.
Column: TypeAlias = Sequence[Any] | Stack
Layout: TypeAlias = tuple[np.dtype[Any], list[Shape], int]  # of results, for `Writer.reserve`


def is_output(column: Column) -> bool:
    return not isinstance(column, Stack) and type(column[0]) is Output


def has_own_arrays(column: Column, written: bool) -> bool:
    """Unlike scalars, and one array that every row only reads."""
    if isinstance(column, Stack):
        return True
    first = column[0]
    return isinstance(first, np.ndarray | Output) and (
        written or any(value is not first for value in column)
    )


def outline(column: Column) -> Stack | None:
    """How its arrays would lie in the staging area. None if their dtypes differ."""
    if isinstance(column, Stack):
        return Stack(column.dtype, column.shapes, ALIGN)
    if len(set(map(_DTYPE, column))) > 1:
        return None
    return Stack(column[0].dtype, list(map(_SHAPE, column)), ALIGN)


def filled(stack: Stack, column: Column) -> Stack:
    """The stack, with a copy of the column's arrays if they are inputs."""
    if not is_output(column):
        stack.memory = np.empty(stack.offsets[-1], np.uint8)
        stack.fill(column, copy_all)
    return stack
