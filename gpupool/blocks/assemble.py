"""Checking each block's result, and writing it into its place."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gpupool.blocks.overlap import overlaps, row_for_row
from gpupool.blocks.split import Split, along, is_hdf5
from gpupool.transport.copying import Copies
from gpupool.transport.segments import Array, Ref, segment_of


class Assembly:
    """The whole result: the caller's `out`, or arrays made to suit the first block that ends."""

    def __init__(self, split: Split, out: Any, empty: Callable[..., Array]) -> None:
        self._split, self._empty = split, empty
        self._making = threading.Lock()
        self._given = out is not None
        self._many = isinstance(out, tuple)
        self._outs: list[Any] = list(out) if self._many else [out] * self._given
        in_place = [self._check(each) for each in self._outs]
        for position, each in enumerate(self._outs):
            if any(overlaps(each, other) for other in self._outs[:position]):
                raise ValueError("two arrays in out overlap. Give each result an array of its own.")
        # A worker that died while writing over its own input would spoil the retry.
        self.direct = self._given and not any(in_place) and all(map(self._reachable, self._outs))

    @property
    def result(self) -> Any:
        return tuple(self._outs) if self._many else self._outs[0]

    def check_apart_from(self, leaves: Iterable[Any]) -> None:
        """Refuse an `out` that overlaps an array which every block reads whole."""
        for leaf in leaves:
            array = leaf.view(leaf.segment) if type(leaf) is Ref and leaf.segment else leaf
            if isinstance(array, np.ndarray) and any(overlaps(out, array) for out in self._outs):
                raise ValueError(
                    "out overlaps an array that every block is given whole, which would change "
                    "while they read it. Give the task a copy, or pool.broadcast(array)."
                )

    def targets(self, index: int) -> list[Ref]:
        """Where a worker may write this block's results itself."""
        if not self.direct:
            return []
        views = [each[slice(*self._split.kept(index))] for each in self._outs]
        return [Ref.to(view, segment) for view in views if (segment := segment_of(view))]

    def place(self, index: int, value: Any) -> Copies:
        """Write a block's result. The plain copies among that are left to the caller."""
        parts = value if isinstance(value, tuple) else (value,)
        if self.direct and parts and all(part is ... for part in parts):
            return []
        split = self._split
        (start, stop), (first, last) = split.kept(index), split.given(index)
        for part in parts:
            self._check_length(part, last - first)
        with self._making:
            if not self._outs:
                self._many, self._outs = isinstance(value, tuple), [self._make(x) for x in parts]
        if len(parts) != len(self._outs):
            raise ValueError(f"a block gave {len(parts)} results, for {len(self._outs)} arrays.")
        for part, out in zip(parts, self._outs, strict=True):
            self._check_fit(part, out)

        copies = []
        for part, out in zip(parts, self._outs, strict=True):
            axis = self._axis(part)
            kept, place = part[along(axis, start - first, stop - first)], along(axis, start, stop)
            if kept.dtype.hasobject:  # arrays among its items still lie in the staging area
                kept = copy.deepcopy(kept)
            if type(out) is np.ndarray or isinstance(out, np.memmap):
                copies.append((np.asarray(out[place]), kept))
            elif stop > start:
                split.files.submit(_store, out, place, kept).result()
        return copies

    def _reachable(self, out: Any) -> bool:
        """Whether each block's place in it is one stretch of shared memory."""
        shared = type(out) is np.ndarray and segment_of(out) is not None
        return shared and out.flags.c_contiguous and self._axis(out) == 0

    def _axis(self, array: Any) -> int:
        axis = self._split.axis
        return axis if axis >= 0 else axis + len(array.shape)

    def _length(self, array: Any) -> int | None:
        axis = self._axis(array)
        return int(array.shape[axis]) if 0 <= axis < len(array.shape) else None

    def _whole_shape(self, part: Array) -> tuple[int, ...]:
        axis = self._axis(part)
        return (*part.shape[:axis], self._split.length, *part.shape[axis + 1 :])

    def _make(self, part: Array) -> Array:
        whole = self._empty(self._whole_shape(part), part.dtype)
        if isinstance(part, np.ma.MaskedArray):
            return np.ma.MaskedArray(whole, True, fill_value=part.fill_value)
        return whole

    def _check(self, out: Any) -> bool:
        """Refuse an unusable `out`. Gives whether it is also an input."""
        split = self._split
        if not all(hasattr(out, name) for name in ("shape", "dtype", "__setitem__")):
            raise TypeError(f"out is an array or a tuple of arrays, not a {type(out).__name__}.")
        if self._length(out) != split.length:
            raise ValueError(
                f"out has shape {out.shape}, but needs length {split.length} on axis {split.axis}."
            )
        if isinstance(out, np.ndarray) and not out.flags.writeable:
            raise ValueError("out is read-only.")
        shared = [(source, axis) for source, axis in split.arrays if overlaps(out, source)]
        if shared and (
            split.halo or not all(row_for_row(out, self._axis(out), *x) for x in shared)
        ):
            raise ValueError(
                "out overlaps an input, so one block would read rows that another has already "
                "overwritten. Pass a separate array as out."
            )
        return bool(shared)

    def _check_length(self, part: Any, rows: int) -> None:
        if not isinstance(part, np.ndarray) or self._length(part) != rows:
            got = f"shape {part.shape}" if isinstance(part, np.ndarray) else type(part).__name__
            halo = ", halo included" if self._split.halo else ""
            raise ValueError(
                f"a block of {rows} rows on axis {self._split.axis}{halo} gave a result of {got}. "
                "map_blocks needs an array with a row for each. To combine smaller results, use "
                "map_reduce."
            )

    def _check_fit(self, part: Array, out: Any) -> None:
        if self._whole_shape(part) != tuple(out.shape):
            raise ValueError(
                f"a block's result has shape {part.shape}, which does not fit into {out.shape}."
            )
        if not np.can_cast(part.dtype, out.dtype, "same_kind" if self._given else "equiv"):
            other = "out" if self._given else "another block's"
            raise TypeError(f"a block's result is {part.dtype}, but {other} is {out.dtype}.")
        if np.ma.is_masked(part) and not isinstance(out, np.ma.MaskedArray):
            raise TypeError("a block's result is masked. Pass a masked array as out.")


def _store(out: Any, place: tuple[slice, ...], rows: Array) -> None:
    # The staging area is reused, and any store but HDF5 may keep what it is given.
    out[place] = rows if is_hdf5(out) else rows.copy()
