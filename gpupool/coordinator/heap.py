"""Private memory for large results and snapshots. Touching it costs more than copying into it.

So it comes in huge pages, and what the caller has just dropped is used again. Whatever is not
wanted within a moment goes back to the system, and the heap never raises the peak.
"""

from __future__ import annotations

import math
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpupool import linux
from gpupool.transport.copying import Threads
from gpupool.transport.segments import Array, Shape
from gpupool.transport.tables import Stack, round_up

_HUGE_PAGE = 2 << 20
_SMALLEST = 1 << 20  # the C library serves smaller requests well


@dataclass(eq=False)
class _Extent:
    """One mapping, which holds one stack's arrays."""

    memory: mmap.mmap
    start: int
    size: int
    alive: int = 0
    dropped: list[tuple[int, int]] = field(default_factory=list)

    @classmethod
    def new(cls, size: int, used: int) -> _Extent:
        memory = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)
        address = np.frombuffer(memory, np.uint8).ctypes.data
        start = -address % _HUGE_PAGE
        # Not the last page if it is only partly used: all of it would be resident.
        linux.prefer_huge_pages(address + start, used - used % _HUGE_PAGE)
        return cls(memory, start, size)

    def shrink(self) -> None:
        """Give back the pages of the dropped arrays, so that one result does not hold the rest."""
        while self.dropped:
            first, end = self.dropped.pop()
            first, end = round_up(first, mmap.PAGESIZE), end - end % mmap.PAGESIZE
            if first < end:
                self.memory.madvise(mmap.MADV_DONTNEED, first, end - first)


class Heap:
    def __init__(self, limit: int = 0, on_dropped: Callable[[], object] = int) -> None:
        """At most `limit` bytes await reuse. After `on_dropped`, the owner must soon `sweep`."""
        self._limit, self._on_dropped = limit, on_dropped
        self._lock = threading.Lock()
        # Finalizers run anywhere, even under the lock, so they only append here.
        self._inbox: deque[tuple[_Extent, int, int]] = deque()
        self._idle: dict[_Extent, bool] = {}  # with dropped arrays; whether a sweep has seen it
        self._idle_bytes = 0
        self._announced = False

    @property
    def needs_sweep(self) -> bool:
        return bool(self._inbox or self._idle)

    def copy(self, array: Array, threads: Threads) -> Array:
        if array.nbytes < _SMALLEST:
            return array.copy()
        result = self.empty(array.shape, array.dtype)
        threads.copy_all([(result, array)])
        return result

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _SMALLEST or dtype.hasobject:
            return np.empty(shape, dtype)
        return self._array(self._extent(nbytes), shape, dtype, 0, nbytes)

    def take(self, stack: Stack, threads: Threads) -> list[Array]:
        """Copies of a stack's arrays."""
        size = stack.offsets[-1]
        if stack.small or size < _SMALLEST:
            return [view.copy() for view in stack.arrays()]
        extent = self._extent(size)
        # As one copy, after which the GIL changes hands once.
        whole = np.frombuffer(extent.memory, np.uint8, size, extent.start)
        threads.copy_all([(whole, stack.memory)])
        places = zip(stack.shapes, stack.offsets, stack.offsets[1:], strict=False)
        return [self._array(extent, shape, stack.dtype, *span) for shape, *span in places]

    def sweep(self, everything: bool = False) -> None:
        """Give back what has been idle since the sweep before."""
        with self._lock:
            self._read_inbox()
            for extent, seen in list(self._idle.items()):
                if seen or everything:
                    self._forget(extent).shrink()
                else:
                    self._idle[extent] = True

    def close(self) -> None:
        self._limit, self._on_dropped = 0, int
        self.sweep(everything=True)

    def _extent(self, nbytes: int) -> _Extent:
        size = round_up(nbytes, _HUGE_PAGE)
        with self._lock:
            self._read_inbox()
            for extent in reversed(self._idle):
                if not extent.alive and size <= extent.size <= 2 * size:
                    surplus = (extent.start + size, extent.start + extent.size)
                    self._forget(extent).dropped = [surplus]
                    extent.shrink()
                    return extent
            freed = 0
            while self._idle and freed < size:
                extent = self._forget(next(iter(self._idle)))
                freed += sum(end - first for first, end in extent.dropped)
                extent.shrink()
        return _Extent.new(size, nbytes)

    def _array(self, extent: _Extent, shape: Shape, dtype: Any, first: int, end: int) -> Array:
        # Its base is no array, so every view of it refers to it and keeps it alive.
        array = np.ndarray(shape, dtype, extent.memory, extent.start + first)
        extent.alive += 1
        span = (extent.start + first, extent.start + end)
        weakref.finalize(array, self._dropped, extent, *span).atexit = False
        return array

    def _dropped(self, extent: _Extent, first: int, end: int) -> None:
        if not self._limit:
            extent.dropped.append((first, end))
            extent.shrink()
            return
        self._inbox.append((extent, first, end))
        if not self._announced:
            self._announced = True
            self._on_dropped()

    def _read_inbox(self) -> None:
        self._announced = False
        while self._inbox:
            extent, first, end = self._inbox.popleft()
            extent.alive -= 1
            extent.dropped.append((first, end))
            if extent not in self._idle:
                self._idle_bytes += extent.size
            self._idle[extent] = False
            while self._idle_bytes > self._limit:
                self._forget(next(iter(self._idle))).shrink()

    def _forget(self, extent: _Extent) -> _Extent:
        del self._idle[extent]
        self._idle_bytes -= extent.size
        return extent
