"""`map_blocks` of Dask arrays: each Dask task runs the local `map_blocks` on one part.

array      |   part 0   |   part 1   |   part 2   |
window 1              |h|   part 1   |h|              with a halo from its neighbours
its blocks              |   |   |    |
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import delayed
from distributed import worker_client

from gpupool.blocks import jobs as block_jobs
from gpupool.blocks.split import _WHOLE_AXIS_MODES, Split, along
from gpupool.dask.cluster import Cluster
from gpupool.dask.machine import Packed, this_machine, unpack
from gpupool.jobs.intake import Settings
from gpupool.tasks.task import explained, unwrap
from gpupool.transport.parcels import pack_call
from gpupool.transport.segments import Array


class LazySplit(Split):
    """Checks the arguments as a pool does, but reads nothing."""

    def __init__(self, arguments: Sequence[Any], **cut: Any) -> None:
        if any(isinstance(x, da.Array) and np.isnan(x.shape).any() for x in arguments):
            raise ValueError("a Dask array's shape is unknown. Pass x.compute_chunk_sizes().")
        super().__init__(arguments, **cut)
        self.padded = bool(self.boundary and self.halo and self.length)
        self.edges = self._edges(self.block if cut["block"] else 1)

    def windows(self, position: int) -> list[Any]:
        """An argument's parts with their halos, each as one `Delayed`."""
        axis, halo = self.axes[position], self.halo
        sizes = tuple(np.diff(self.edges).tolist())
        array = da.asanyarray(self.arguments[position])
        array = array.rechunk(dict.fromkeys(range(array.ndim), -1) | {axis: sizes})
        if self.padded:
            before, after = self._lazy_margins(array, axis)
            array = da.concatenate([before, array, after], axis)
        if len(sizes) == 1:
            return [array.rechunk(-1).to_delayed().item()]
        if halo:
            array = da.overlap.overlap(array, {axis: halo}, "none", allow_rechunk=False)
        windows = list(array.to_delayed().flat)
        return windows[1:-1] if self.padded else windows

    def _edges(self, multiple: int) -> list[int]:
        """Parts are as long as the first Dask array's chunks, and no shorter than the halo."""
        array, axis = next((x, axis) for x, axis in self.arrays if isinstance(x, da.Array))
        if array.npartitions > array.numblocks[axis] and array.size:
            array = array.rechunk(dict.fromkeys(range(array.ndim), -1) | {axis: "auto"})
        step = -(-max(*array.chunks[axis], self.halo, 1) // multiple) * multiple
        return [0, *range(step, self.length - max(self.halo, 1) + 1, step), self.length]

    def _margin(self, position: int) -> Any:
        return None

    def _lazy_margins(self, array: Any, axis: int) -> tuple[Any, Any]:
        halo, reach = self.halo, self.halo + 1
        if self.boundary not in _WHOLE_AXIS_MODES and self.length > 2 * reach:
            ends = [along(axis, 0, reach), along(axis, self.length - reach, self.length)]
            array = da.concatenate([array[end] for end in ends], axis)
        shape = (*array.shape[:axis], array.shape[axis] + 2 * halo, *array.shape[axis + 1 :])
        padded = da.from_delayed(
            delayed(_pad)(array, axis, halo, self.boundary), shape, meta=array._meta
        )
        return padded[along(axis, 0, halo)], padded[along(axis, shape[axis] - halo, shape[axis])]


def _pad(array: Array, axis: int, halo: int, boundary: str) -> Any:
    return Split([array], axis, halo, boundary, array.shape[axis]).read(0)[0]


class _Window(Split):
    """Only the blocks of the part itself are computed."""

    def __init__(self, arguments: Sequence[Any], call: _Call, part: range, lead: int) -> None:
        super().__init__(arguments, call.axis, call.halo, None, call.block)
        self.origin, self._start, self._stop = part.start - lead, lead, lead + len(part)
        self.count = max(1, -(-len(part) // self.block))

    def kept(self, index: int) -> tuple[int, int]:
        start = self._start + index * self.block
        return start, min(start + self.block, self._stop)


@dataclass
class _Call:
    pool: str
    settings: Settings
    packed: Packed  # the function, and the arguments with None for each array
    positions: list[int]  # of the arrays
    axis: int
    halo: int
    block: int

    def run(self, part: range, lead: int, windows: Sequence[Array]) -> Any:
        (fn, *arguments), _ = unpack(self.packed)
        for position, window in zip(self.positions, windows, strict=True):
            arguments[position] = window
        engine, split = this_machine(self.pool).pool._engine(), _Window(arguments, self, part, lead)
        return _each(
            lambda whole: whole[along(self.axis % whole.ndim, lead, lead + len(part))],
            block_jobs.map_blocks(engine, self.settings, fn, split, None, False),
        )


def _compute(call: list[_Call], start: int, stop: int, lead: int, *windows: Array) -> Any:
    run = functools.partial(call[0].run, range(start, stop), lead, windows)
    if this_machine(call[0].pool).failure is None:
        return run()
    # Dask's optimizer drops a task's resources, so it can land where there is no pool.
    with worker_client() as client:
        return client.submit(run, pure=False, resources={call[0].pool: 1}).result()


def _each(function: Any, result: Any) -> Any:
    return tuple(map(function, result)) if isinstance(result, tuple) else function(result)


def _without_rows(result: Any, axis: int) -> Any:
    return _each(lambda array: array[along(axis % array.ndim, 0, 0)].copy(), result)


def map_blocks(cluster: Cluster, settings: Settings, fn: Any, split: LazySplit) -> Any:
    unwrap(fn)
    whole = [None if at in split.axes else x for at, x in enumerate(split.arguments)]
    with explained("the function or an argument"):
        parcel = pack_call([fn, *whole], None, False)
    cluster.kept += parcel.refs
    packed = cluster.pack(parcel.skeleton, parcel.leaves, may_write=True)
    call = _Call(cluster.name, settings, packed, [*split.axes], split.axis, split.halo, split.block)
    shared = delayed([call], traverse=False)

    spans = list(itertools.pairwise(split.edges))
    windows = zip(*map(split.windows, split.axes), strict=True)
    compute = delayed(_compute, name="gpupool")
    parts = [
        compute(shared, start, stop, split.halo if start or split.padded else 0, *arrays)
        for (start, stop), arrays in zip(spans, windows, strict=True)
    ]

    def join(pieces: list[Any], empty: Array) -> Any:
        axis = split.axis % empty.ndim
        shapes = [(*empty.shape[:axis], b - a, *empty.shape[axis + 1 :]) for a, b in spans]
        pairs = zip(pieces, shapes, strict=True)
        return da.concatenate([da.from_delayed(*pair, meta=empty) for pair in pairs], axis)

    # Only running the task tells its results' dtypes and shapes.
    kinds = cluster.client.compute(delayed(_without_rows)(parts[0], split.axis), sync=True)
    if not isinstance(kinds, tuple):
        return join(parts, kinds)
    return tuple(join([part[at] for part in parts], empty) for at, empty in enumerate(kinds))
