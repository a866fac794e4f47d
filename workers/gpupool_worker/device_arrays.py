"""NumPy arrays to pyopencl arrays on the way into a function, and back on the way out."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array

from gpupool.tasks.binding import for_device
from gpupool.transport.messages import Block
from gpupool.transport.parcels import (
    ALIGN,
    BARE,
    NUMPY_SCALARS,
    TUPLE,
    Parcel,
    Pickler,
    flat,
    restrided,
)
from gpupool.transport.segments import Array, Shape
from gpupool.transport.tables import SMALL
from gpupool_worker.device import Device
from gpupool_worker.flight import Flight
from gpupool_worker.residents import Residents
from gpupool_worker.transfers import Transfers

DeviceArray: Any = pyopencl.array.Array
_NUMBERS = frozenset(id(np.dtype(kind)) for kind in NUMPY_SCALARS)  # NumPy makes each only once
# An overlapped upload costs more calls than a small one saves, and needs its size twice over.
_WORTH_OVERLAPPING, _OVERLAPPED_BYTES = 4 << 20, 128 << 20


class _Broadcast(DeviceArray):  # type: ignore[misc]
    """Refuses in-place changes to a buffer that every task on this worker shares."""


def _guard(name: str) -> None:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        data = self.base_data
        if isinstance(data, cl.Buffer) and data.flags & cl.mem_flags.READ_ONLY:
            raise ValueError("a broadcast is read-only. Change a copy: x = x.copy().")
        return getattr(DeviceArray, name)(self, *args, **kwargs)

    setattr(_Broadcast, name, method)


for _name in ("set", "fill", "setitem", "__setitem__"):
    _guard(_name)
for _name in ("add", "sub", "mul", "truediv", "and", "or", "xor"):
    _guard(f"__i{_name}__")


class DeviceArrays:
    def __init__(self, device: Device, transfers: Transfers) -> None:
        self._device, self._transfers = device, transfers

    def place_call(
        self, flight: Flight, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        seen: set[int] = set()
        placed = [self._place(flight, value, seen) for value in args]
        return placed, kwargs and self._place(flight, kwargs, seen)

    def _place(self, flight: Flight, value: Any, seen: set[int]) -> Any:
        """The value with its arrays, also those in lists, tuples and dicts, on the device."""
        if isinstance(value, np.ndarray):
            is_first = id(value) not in seen  # each mention of an array gets its own buffer
            seen.add(id(value))
            return self._upload(flight, value, is_first)
        if isinstance(value, dict):
            placed = copy.copy(value)
            for key, item in value.items():
                placed[key] = self._place(flight, item, seen)
            return placed
        if type(value) in (list, tuple):
            return type(value)([self._place(flight, item, seen) for item in value])
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make([self._place(flight, item, seen) for item in value])
        return value

    def _upload(self, flight: Flight, given: Array, in_place: bool) -> Any:
        device, transfers = self._device, self._transfers
        constant = transfers.constants.get(id(given))
        host = given if constant else for_device(given)
        dtype, nbytes = host.dtype.newbyteorder("=") if constant else host.dtype, host.nbytes
        kind, data = DeviceArray, None
        if constant and constant.broadcast:
            kind, data = _Broadcast, transfers.resident(constant)
        elif in_place and host.base is flight.inputs and (data := transfers.wrap(flight, host)):
            pass
        elif nbytes:
            # From the tasks' own pool and filled in order on their queue, so the task may keep it.
            data = device.allocator(nbytes)
            if constant or (
                transfers.overlaps and _WORTH_OVERLAPPING <= nbytes <= _OVERLAPPED_BYTES
            ):
                waits: list[Any] = []
                source = transfers.upload(flight, device.compute, host, waits)
                transfers.duplicate(flight, device.compute, source, data, nbytes, waits)
            else:
                transfers.write(flight, device.compute, data, host)
        # pyopencl's own shortcut. Checking the shape would take longer than the upload.
        return kind(
            None,
            host.shape,
            dtype,
            allocator=device.allocator,
            data=data,
            strides=_strides(host.shape, dtype.itemsize),
            _fast=True,
            _size=host.size,
            _context=device.context,
            _queue=device.compute,
        )

    def store(self, flight: Flight, block: Block, value: Any, residents: Residents) -> Any:
        """Put a block's results straight into a shared `out` if they fit. `...` then says so."""
        parts = value if type(value) is tuple else (value,)
        if not all(type(part) is np.ndarray or _is_whole(part) for part in parts):
            return value
        if not (targets := residents.targets(block, parts)):
            return value
        pairs = zip(targets, parts, strict=True)
        self.fetch(flight, [(to, part[block.skip : block.skip + len(to)]) for to, part in pairs])
        return (...,) * len(parts) if type(value) is tuple else ...

    def add_result(self, flight: Flight, value: Any) -> None:
        is_vector = type(value) is np.ndarray and value.ndim == 1
        if is_vector and value.nbytes < SMALL and id(value.dtype) in _NUMBERS:
            flight.add_small(value)
            return
        if type(value) is DeviceArray and _is_whole(value):
            stack = flight.writer.reserve(value.dtype, [value.shape], ALIGN)
            self.fetch(flight, [(stack.arrays()[0], value)])
            flight.add_entries([([BARE], [stack.describe()])])
            return
        skeleton, parts = (TUPLE, value) if type(value) is tuple else (BARE, (value,))
        if parcel := flat(skeleton, parts):
            flight.add(parcel)
            return
        if all(part is ... or _is_whole(part) for part in parts):
            parcel = Parcel.of(skeleton, parts)
        else:
            try:
                parcel = _ResultPickler().parcel(value)
            except Exception as error:
                error.add_note("gpupool: the task's result cannot be pickled. Return plain data.")
                raise
        if any(isinstance(leaf, DeviceArray) for leaf in parcel.leaves):
            flight.add(parcel, lambda copies: self.fetch(flight, copies))
        else:
            flight.add(parcel)

    def fetch(self, flight: Flight, copies: Sequence[tuple[Array, Any]]) -> None:
        queue = self._device.compute
        for host, source in copies:
            if not isinstance(source, DeviceArray):
                host[...] = source
            elif source.size and source.queue is not None and source.queue != queue:
                host[...] = source.get()  # the task's own queue, perhaps of its own context
            elif source.size and source.queue is None and source.context != self._device.context:
                host[...] = source.get(cl.CommandQueue(source.context))
            elif source.size:
                if source.events:
                    cl.enqueue_barrier(queue, wait_for=source.events)
                flight.keep.append(source)
                self._transfers.download(flight, queue, source.base_data, host, source.offset)


@functools.lru_cache(256)
def _strides(shape: Shape, itemsize: int) -> Shape:
    """Of a C-contiguous array, as pyopencl writes them."""
    return tuple(
        itemsize * math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape))
    )


def _is_whole(value: Any) -> bool:
    return isinstance(value, DeviceArray) and (
        value.strides == _strides(value.shape, value.dtype.itemsize)
        or value.flags.c_contiguous
        or not value.size
    )


class _ResultPickler(Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, DeviceArray):
            return super().reducer_override(obj)
        if _is_whole(obj):
            return self.leaf(obj)
        # pyopencl cannot fetch a strided view, so the bytes that it spans travel instead.
        reaches = [(n - 1) * stride for n, stride in zip(obj.shape, obj.strides, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        nbytes = sum(map(abs, reaches)) + obj.dtype.itemsize
        place = {"data": obj.base_data, "offset": obj.offset - before, "events": obj.events}
        span = DeviceArray(obj.queue or obj.context, (nbytes,), np.uint8, **place)
        return restrided, (span, obj.shape, obj.dtype, before, obj.strides)
