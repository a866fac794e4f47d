"""Whether writing a block of `out` could change what another block reads."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from gpupool.blocks.split import along, is_hdf5
from gpupool.transport.segments import Array

_EFFORT = 100_000


def overlaps(out: Any, source: Any) -> bool:
    if not (isinstance(out, np.ndarray) and isinstance(source, np.ndarray)):
        return bool(_identity(out) == _identity(source))
    if shift := _file_shift(out, source):
        (low, high), (other_low, other_high) = byte_bounds(out), byte_bounds(source)
        return bool(out.size and low + shift < other_high and other_low < high + shift)
    try:
        return bool(np.shares_memory(out, source, max_work=_EFFORT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def row_for_row(out: Any, out_axis: int, source: Any, axis: int) -> bool:
    """Of two that overlap: whether each row of `out` overlaps only the same row of `source`."""
    if not isinstance(out, np.ndarray):
        return out_axis == axis
    shift, stride = _file_shift(out, source), source.strides[axis]
    if out.strides[out_axis] != stride:
        return False
    layouts = [(x.shape, x.strides, x.itemsize) for x in (out, source)]
    if layouts[0] == layouts[1] and out.ctypes.data + shift == source.ctypes.data:
        return out_axis == axis
    low, high = byte_bounds(out[along(out_axis, 0, 1)])
    other_low, other_high = byte_bounds(source[along(axis, 0, 1)])
    return bool(max(high + shift, other_high) - min(low + shift, other_low) <= abs(stride))


def _identity(array: Any) -> tuple[str, Any]:
    """The same for a Zarr array or an HDF5 dataset, however often it is opened."""
    if hasattr(array, "store_path"):  # its own == finds any two empty stores equal
        return "zarr", os.path.realpath(str(array.store_path).removeprefix("file://"))
    if is_hdf5(array):
        return "hdf5", array.id
    return "object", id(array)


def _file_shift(out: Array, source: Array) -> int:
    """For two mappings of one file, what turns an address in `out` into one in `source`."""
    roots: list[Any] = [_mapped_root(out), _mapped_root(source)]
    if any(root is None for root in roots):
        return 0
    if os.path.realpath(roots[0].filename) != os.path.realpath(roots[1].filename):
        return 0
    out_zero, source_zero = (root.ctypes.data - root.offset for root in roots)
    return int(source_zero - out_zero)


def _mapped_root(array: Any) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array if isinstance(array, np.memmap) and array.filename else None
