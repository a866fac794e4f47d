"""Broadcasting. The source depends on which axes an array has; their lengths are arguments."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest
from math import prod
from typing import TypeAlias

import numpy as np

Shape: TypeAlias = tuple[int, ...]
# A shape without its numbers: False for an axis of length 1, which broadcasts.
Axes: TypeAlias = tuple[bool, ...]


@lru_cache(maxsize=256)
def axes_of(shape: Shape) -> Axes:
    return tuple(length != 1 for length in shape)


@lru_cache(maxsize=256)
def broadcast_axes(*operands: Axes) -> Axes:
    return tuple(map(any, zip_longest(*map(reversed, operands))))[::-1]


def common_shape(shapes: Sequence[Shape]) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = ", ".join(map(str, shapes))
        raise ValueError(
            f"The arrays of a fused formula must all broadcast together, but their shapes are "
            f"{listed}. Reshape them before the call."
        ) from None


def shape_of(axes: Axes, common: Shape) -> Shape:
    lengths = common[len(common) - len(axes) :]
    return tuple(length if kept else 1 for kept, length in zip(axes, lengths, strict=True))


def size_of(axes: Axes, common: Shape) -> int:
    return prod(shape_of(axes, common))
