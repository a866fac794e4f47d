"""Where the blocks lie, and reading each with its halo."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gpupool.coordinator.heap import Heap
from gpupool.transport.segments import Array, Broadcast, segment_of

_BLOCKS = 64
_SMALLEST_BLOCK, _LARGEST_BLOCK = 512 << 10, 16 << 20

_NEAR_MODES = ("constant", "edge", "linear_ramp", "reflect", "symmetric", "wrap")
_WHOLE_AXIS_MODES: dict[str, Any] = {
    "maximum": np.max,
    "mean": np.mean,
    "median": np.median,
    "minimum": np.min,
}
_FROM_SCIPY = {"nearest": "edge", "mirror": "reflect", "grid-wrap": "wrap"}


def along(axis: int, start: int, stop: int) -> tuple[slice, ...]:
    return (slice(None),) * axis + (slice(start, stop),)


def is_hdf5(array: Any) -> bool:
    return hasattr(array, "write_direct")


def _load(source: Any, index: tuple[slice, ...]) -> Array:
    if not is_hdf5(source) or source.dtype.kind not in "biufc" or not source.size:
        part: Array = np.asanyarray(source[index])
        return part
    # Into memory that is given back with the block, where malloc would keep two blocks' worth.
    shape = np.broadcast_to(0, source.shape)[index].shape
    part = Heap().empty(shape, source.dtype)
    source.read_direct(part, index)
    return part


class Split:
    """Arguments with an axis are split. Broadcasts and scalars go whole to every block."""

    origin = 0  # where its first row lies in a larger array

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
        for array, _ in self.arrays:
            if not isinstance(getattr(array, "dtype", None), np.dtype | str | type):
                kind = type(array).__name__
                raise TypeError(f"a {kind} has no NumPy dtype. Pass np.asarray(it).")
        if halo < 0 or (block is not None and operator.index(block) < 1):
            raise ValueError(f"halo must be 0 or more and block 1 or more, not {halo} and {block}.")
        modes = (*_NEAR_MODES, *_WHOLE_AXIS_MODES)
        if boundary is not None and boundary not in modes:
            hint = _FROM_SCIPY.get(boundary)
            raise ValueError(
                f"boundary is None or a numpy.pad mode ({', '.join(modes)}), not {boundary!r}."
                + (f" SciPy's {boundary!r} is {hint!r}." if hint else "")
            )
        self.in_memory = all(isinstance(array, np.ndarray) for array, _ in self.arrays)
        self.length = lengths[0]
        self.block = int(block or self._default_block())
        self.count = max(1, -(-self.length // self.block))
        # One thread reads and writes files: their libraries need not be thread-safe, and malloc
        # would keep a freed block for every thread that had read one.
        self.files = ThreadPoolExecutor(1, "gpupool-files")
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

    def unsplit(self) -> list[Any]:
        return [x for position, x in enumerate(self.arguments) if position not in self.axes]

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
        if not isinstance(source, np.ndarray):
            part: Array = self.files.submit(_load, source, index).result()
            return part
        part = source[index]
        if self.halo and segment_of(part):
            part.flags.writeable = False  # a write would reach the neighbouring blocks
        return np.asarray(part) if isinstance(part, np.memmap) else part

    def _margin(self, position: int) -> tuple[Array, Array]:
        """What lies before and after an array. Most modes need only its two ends."""
        axis, halo, length = self.axes[position], self.halo, self.length
        mode: Any = self.boundary
        if mode in _WHOLE_AXIS_MODES:
            row, dtype = self._statistic(position, mode), np.dtype(self.arguments[position].dtype)
            margin = (row.round() if dtype.kind in "iu" else row).astype(dtype).repeat(halo, axis)
            return margin, margin
        if length <= 2 * (halo + 1):
            ends = self._slice(position, 0, length)
        else:
            reaches = ((0, halo + 1), (length - halo - 1, length))
            ends = _join([self._slice(position, *reach) for reach in reaches], axis)
        widths = [(halo, halo) if each == axis else (0, 0) for each in range(ends.ndim)]
        padded = np.pad(ends, widths, mode)
        if isinstance(ends, np.ma.MaskedArray):
            padded = np.ma.MaskedArray(padded, np.pad(np.ma.getmaskarray(ends), widths, mode))
        size = padded.shape[axis]
        return padded[along(axis, 0, halo)].copy(), padded[along(axis, size - halo, size)].copy()

    def _statistic(self, position: int, mode: str) -> Any:
        """One row that sums up the whole axis. A file is read in blocks where the mode allows."""
        source, axis = self.arguments[position], self.axes[position]
        statistic = functools.partial(_WHOLE_AXIS_MODES[mode], axis=axis, keepdims=True)
        if isinstance(source, np.ndarray) or mode == "median":
            return statistic(self._slice(position, 0, self.length))
        blocks = (self._slice(position, *self.kept(index)) for index in range(self.count))
        if mode == "mean":
            wide = np.result_type(source.dtype, float)
            return sum(block.sum(axis, wide, keepdims=True) for block in blocks) / self.length
        return functools.reduce(getattr(np, mode), map(statistic, blocks))

    def _default_block(self) -> int:
        """From shapes and dtypes alone, so that a result does not depend on the workers."""
        total = sum(math.prod(x.shape) * np.dtype(x.dtype).itemsize for x, _ in self.arrays)
        wanted = min(max(total // _BLOCKS, _SMALLEST_BLOCK), _LARGEST_BLOCK)
        rows = max(wanted * self.length // max(total, 1), 4 * self.halo, 1)
        return rows - rows % 128 if rows > 1024 else rows  # so that each block starts aligned


def _join(parts: Sequence[Array], axis: int) -> Array:
    joined = np.concatenate([np.asarray(part) for part in parts], axis, dtype=parts[0].dtype)
    if not any(isinstance(part, np.ma.MaskedArray) for part in parts):
        return joined
    mask = np.concatenate([np.ma.getmaskarray(part) for part in parts], axis)
    return np.ma.MaskedArray(joined, mask, fill_value=getattr(parts[1], "fill_value", None))
