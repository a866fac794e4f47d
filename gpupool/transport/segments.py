"""Shared memory, and references to arrays that live in it."""

from __future__ import annotations

import enum
import itertools
import math
import os
import weakref
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpupool import linux

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

# Segments, tasks and actors are all residents of a worker, and share one series of ids.
next_id = itertools.count(1).__next__


class Mapping:
    """Mapped bytes, unmapped with the last NumPy array that views them."""

    def __init__(self, fd: int, size: int, *, private: bool = False) -> None:
        self.size = size
        self.address = linux.map_memory(fd, size, private=private)
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.address, False),
        }
        weakref.finalize(self, linux.unmap_memory, self.address, size).atexit = False
        self._touched: set[int] = set()

    @property
    def untouched(self) -> bool:
        return not self._touched

    def touch(self, start: int, size: int) -> None:
        """Back a stretch that is about to be used with huge pages, which fault in faster."""
        for page in range(start - start % linux.HUGE_PAGE, start + size, linux.HUGE_PAGE):
            if page not in self._touched:
                self._touched.add(page)
                linux.prefault(self.address + page, min(linux.HUGE_PAGE, self.size - page))


class Segment(Mapping):
    """A mapped `memfd`. It has no name, so nothing can leak it and no other user can open it."""

    def __init__(self, size: int) -> None:
        self.id = next_id()
        self.fd = linux.memfd("gpupool")
        weakref.finalize(self, os.close, self.fd).atexit = False
        os.ftruncate(self.fd, max(size, 1))
        super().__init__(self.fd, max(size, 1))


def shared_zeros(shape: Shape, dtype: DTypeLike) -> Array:
    dtype = np.dtype(dtype)
    if dtype.hasobject:
        raise TypeError(f"dtype {dtype} holds Python objects, which cannot be in shared memory.")
    if any(length < 0 for length in shape):
        raise ValueError(f"shape {shape} has a negative dimension.")
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes > (allowed := linux.memory_allowed()):  # a memfd would accept it, and fail on use
        raise MemoryError(f"shape {shape} needs {nbytes:,} bytes; this process has {allowed:,}.")
    return np.ndarray(shape, dtype, np.asarray(Segment(nbytes)))


def segment_of(array: Array) -> Segment | None:
    owner: Any = array.base
    while owner is not None and type(owner) is not Segment:
        owner = getattr(owner, "base", None)
    return owner


class Access(enum.IntEnum):
    """What a task may do with an array that it is given by reference."""

    WRITE = 0  # a shared array: a plain callable's writes reach the caller
    READ = 1  # a read-only view of a shared array
    BROADCAST = 2  # a read-only snapshot, uploaded once
    BOUND = 3  # a snapshot inside a task: writes go to a private copy


@dataclass(slots=True)
class Ref:
    """An array that travels by reference. In the caller, it keeps its segment alive."""

    segment_id: int
    offset: int
    shape: Shape
    strides: Shape
    dtype: np.dtype[Any]
    access: int
    segment: Segment | None = None

    @classmethod
    def to(cls, array: Array, segment: Segment, access: Access | None = None) -> Ref:
        if access is None:
            access = Access.WRITE if array.flags.writeable else Access.READ
        offset = array.ctypes.data - segment.address if array.size else 0
        return cls(segment.id, offset, array.shape, array.strides, array.dtype, access, segment)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, mapping: Mapping) -> Array:
        array = np.ndarray(self.shape, self.dtype, np.asarray(mapping), self.offset, self.strides)
        array.flags.writeable = self.access in (Access.WRITE, Access.BOUND)
        return array

    def __reduce__(self) -> tuple[Any, ...]:
        place = (self.segment_id, self.offset, self.shape, self.strides)
        return Ref, (*place, self.dtype, int(self.access))


class Broadcast:
    """A handle to a read-only snapshot, which each worker receives and uploads once."""

    def __init__(self, snapshot: Array) -> None:
        segment = segment_of(snapshot)
        assert segment is not None
        self.shape, self.dtype = snapshot.shape, snapshot.dtype
        self._ref: Ref | None = Ref.to(snapshot, segment, Access.BROADCAST)

    @property
    def ref(self) -> Ref:
        if self._ref is None:
            raise ValueError("this broadcast has been released. Call pool.broadcast again.")
        return self._ref

    @property
    def array(self) -> Array:
        """The snapshot, read-only."""
        assert self.ref.segment is not None
        return self.ref.view(self.ref.segment)

    def release(self) -> None:
        self._ref = None

    def __repr__(self) -> str:
        return f"<Broadcast {self.dtype}{list(self.shape)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a broadcast travels only through a pool. Pickle its .array instead.")
