"""Where the blocks lie, and reading each with its halo."""

from __future__ import annotations

import contextlib
import math
import operator
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gpupool.transport.segments import Array, Broadcast

_BLOCKS = 64
_SMALLEST_BLOCK, _LARGEST_BLOCK = 512 << 10, 16 << 20

_NEAR_MODES = ("constant", "edge", "linear_ramp", "reflect", "symmetric", "wrap")
_WHOLE_AXIS_MODES = ("maximum", "mean", "median", "minimum")
_FROM_SCIPY = {"nearest": "edge", "mirror": "reflect", "grid-wrap": "wrap"}


def along(axis: int, start: int, stop: int) -> tuple[slice, ...]:
    return (slice(None),) * axis + (slice(start, stop),)


class Split:
    """Arguments with an axis are split. Broadcasts and scalars go whole to every block."""

    def __init__(
        self,
        arguments: Sequence[Any],
        axis: int,
        halo: int,
        boundary: str | None,
        block: int | None,
    ) -> None:
        self.arguments = [np.asarray(x) if isinstance(x, list | range) else x for x in arguments]
        self.axis, self.halo, self.boundary = axis, operator.index(halo), boundary
        self.axes = {
            position: normalize_axis_index(axis, len(x.shape))
            for position, x in enumerate(self.arguments)
            if type(x) is not Broadcast and len(getattr(x, "shape", ()))
        }
        self.arrays = [(self.arguments[position], axis) for position, axis in self.axes.items()]
        lengths = [int(x.shape[axis]) for x, axis in self.arrays]
        if not lengths:
            raise TypeError("there is no array to split. For a single call, use pool.submit.")
        if len(set(lengths)) > 1:
            raise ValueError(
                f"the arrays have different lengths along axis {axis}: {lengths}. To give every "
                "block the whole of one, pass pool.broadcast(array)."
            )
        if halo < 0 or (block is not None and operator.index(block) < 1):
            raise ValueError(f"halo must be 0 or more and block 1 or more, not {halo} and {block}.")
        modes = _NEAR_MODES + _WHOLE_AXIS_MODES
        if boundary is not None and boundary not in modes:
            hint = _FROM_SCIPY.get(boundary)
            raise ValueError(
                f"boundary is None or a numpy.pad mode ({', '.join(modes)}), not {boundary!r}."
                + (f" SciPy's {boundary!r} is {hint!r}." if hint else "")
            )
        self.length = lengths[0]
        self.block = block or self._default_block()
        self.count = max(1, -(-self.length // self.block))
        self.lock = threading.Lock()  # files and their libraries need not be thread-safe
        self._padded = bool(boundary and halo and self.length)
        self._margins = {at: self._margin(at) for at in self.axes} if self._padded else {}

    def kept(self, index: int) -> tuple[int, int]:
        """The rows that a block's result stands for."""
        return index * self.block, min((index + 1) * self.block, self.length)

    def given(self, index: int) -> tuple[int, int]:
        """The rows that a block is given. With a boundary, they reach beyond the array."""
        start, stop = self.kept(index)
        start, stop = start - self.halo, stop + self.halo
        return (start, stop) if self._padded else (max(start, 0), min(stop, self.length))

    def read(self, index: int) -> list[Any]:
        start, stop = self.given(index)
        values = list(self.arguments)
        for position, axis in self.axes.items():
            values[position] = self._slice(position, max(start, 0), min(stop, self.length))
            if start < 0 or stop > self.length:
                before, after = self._margins[position]
                parts = (
                    before[along(axis, self.halo + min(start, 0), self.halo)],
                    values[position],
                    after[along(axis, 0, max(stop - self.length, 0))],
                )
                values[position] = _join(parts, axis)
        return values

    def outline(self, rows: int, within: bool) -> list[Any]:
        """Arguments the size of a block's, without reading a file. `within`: it needs no margin."""
        values = list(self.arguments)
        for position, axis in self.axes.items():
            source = values[position]
            if within and isinstance(source, np.ndarray):
                values[position] = self._slice(position, 0, rows)
                continue
            shape = (*source.shape[:axis], rows, *source.shape[axis + 1 :])
            values[position] = np.broadcast_to(np.zeros((), source.dtype), shape)
            if isinstance(source, np.ma.MaskedArray):
                values[position] = np.ma.MaskedArray(values[position], np.ones(shape, bool))
        return values

    def _slice(self, position: int, start: int, stop: int) -> Array:
        source, index = self.arguments[position], along(self.axes[position], start, stop)
        if isinstance(source, np.ndarray):
            part: Array = source[index]
            return np.asarray(part) if isinstance(part, np.memmap) else part
        with self.lock:
            part = np.asanyarray(source[index])
        return part

    def _margin(self, position: int) -> tuple[Array, Array]:
        """What lies before and after an array. Most modes need only its two ends."""
        axis, halo, length = self.axes[position], self.halo, self.length
        if self.boundary in _WHOLE_AXIS_MODES or length <= 2 * (halo + 1):
            ends = self._slice(position, 0, length)
        else:
            reaches = ((0, halo + 1), (length - halo - 1, length))
            ends = _join([self._slice(position, *reach) for reach in reaches], axis)
        widths = [(halo, halo) if each == axis else (0, 0) for each in range(ends.ndim)]
        mode: Any = self.boundary
        padded = np.pad(ends, widths, mode)
        if isinstance(ends, np.ma.MaskedArray):
            padded = np.ma.MaskedArray(padded, np.pad(np.ma.getmaskarray(ends), widths, mode))
        size = padded.shape[axis]
        return padded[along(axis, 0, halo)].copy(), padded[along(axis, size - halo, size)].copy()

    def _default_block(self) -> int:
        """From shapes and dtypes alone, so that a result does not depend on the workers."""
        total = sum(math.prod(x.shape) * _itemsize(x) for x, _ in self.arrays)
        wanted = min(max(total // _BLOCKS, _SMALLEST_BLOCK), _LARGEST_BLOCK)
        rows = max(wanted * self.length // max(total, 1), 4 * self.halo, 1)
        return rows - rows % 128 if rows > 1024 else rows  # so that each block starts aligned


def _itemsize(source: Any) -> int:
    with contextlib.suppress(AttributeError, TypeError):
        return int(np.dtype(source.dtype).itemsize)
    raise TypeError(f"a {type(source).__name__} has no NumPy dtype. Pass np.asarray(it).")


def _join(parts: Sequence[Array], axis: int) -> Array:
    joined = np.concatenate([np.asarray(part) for part in parts], axis, dtype=parts[0].dtype)
    if not any(isinstance(part, np.ma.MaskedArray) for part in parts):
        return joined
    return np.ma.MaskedArray(joined, np.concatenate(list(map(np.ma.getmaskarray, parts)), axis))
