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
from typing import Any

import numpy as np

from gpupool import linux
from gpupool.coordinator.area import PAGE, Area
from gpupool.linux import HUGE_PAGE
from gpupool.transport.copying import Threads
from gpupool.transport.segments import Array, Shape
from gpupool.transport.tables import LARGE, SMALL, Stack, round_up

_SMALLEST_SNAPSHOT = 128 << 10  # from here on, malloc may ask the system for fresh pages
_BRIEF_COPY = 256 << 10  # `copy` would give up the GIL, and getting it back takes longer than this
_ARENA = 256 << 20  # of addresses. Within one, dropped arrays join up to fit any later size


class _Arena:
    """One mapping, which goes with its last array. Its gaps are what is dropped but resident."""

    def __init__(self, size: int) -> None:
        self.memory = mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE)
        address = np.frombuffer(self.memory, np.uint8).ctypes.data
        self.untouched = -address % HUGE_PAGE  # where the part that was never used begins
        self.end = self.untouched + size
        # Not the last page if it is only partly used: all of it would be resident.
        linux.prefer_huge_pages(address + self.untouched, size - size % HUGE_PAGE)
        self.dropped = Area(0)
        self.recent: list[tuple[int, int]] = []  # dropped since the last sweep

    def shrink(self, everything: bool) -> int:
        """Give back the gaps, or those that are not recent. Returns their size."""
        spans, self.recent = self.dropped.narrow_to([] if everything else self.recent), []
        for first, end in spans:
            self.give_back(first, end)
        return sum(end - first for first, end in spans)

    def give_back(self, first: int, end: int) -> None:
        first, end = round_up(first, mmap.PAGESIZE), end - end % mmap.PAGESIZE
        if first < end:
            self.memory.madvise(mmap.MADV_DONTNEED, first, end - first)


class _Plot(weakref.ref[Array]):
    """Where an array lies. `weakref.finalize` would give the collector five objects for each."""

    __slots__ = ("arena", "end", "first")
    arena: _Arena
    first: int
    end: int


_plots: dict[int, _Plot] = {}  # by id. They outlive their heap


class Heap:
    def __init__(self, limit: int = 0, on_dropped: Callable[[], object] = int) -> None:
        """At most `limit` bytes await reuse. After `on_dropped`, the owner must soon `sweep`."""
        self._limit, self._on_dropped = limit, on_dropped
        self._lock = threading.Lock()
        # An array may be collected under the lock, so its callback only appends here.
        self._inbox: deque[tuple[_Arena, int, int]] = deque()
        self._idle: dict[_Arena, None] = {}  # those with gaps, oldest first
        self._idle_bytes = 0
        self._newest: Callable[[], _Arena | None] = lambda: None
        self._announced = False

    @property
    def needs_sweep(self) -> bool:
        return bool(self._inbox or self._idle)

    def copy(self, array: Array, threads: Threads) -> Array:
        """A snapshot, which may be read-only."""
        keeps_gil = array.nbytes <= _BRIEF_COPY and array.flags.c_contiguous
        if array.nbytes < _SMALLEST_SNAPSHOT:
            if keeps_gil:
                return np.ndarray(array.shape, array.dtype, array.tobytes())
            return array.copy()
        result = self.empty(array.shape, array.dtype, _SMALLEST_SNAPSHOT)
        if keeps_gil:
            result.ravel().view(np.uint8).data[:] = array.ravel().view(np.uint8).data
        else:
            threads.copy_all([(result, array)])
        return result

    def empty(self, shape: Shape, dtype: np.dtype[Any], smallest: int = LARGE) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        size = round_up(nbytes, PAGE)
        if nbytes < smallest or dtype.hasobject:
            return np.empty(shape, dtype)
        arena, start = self._place(size)
        return self._array(arena, shape, dtype, start, start + size)

    def take(self, stack: Stack, threads: Threads) -> list[Array]:
        """Copies of a stack's arrays."""
        used = stack.offsets[-1]
        if stack.small or used < LARGE:
            return stack.copies(used >= SMALL and threads.at_once)
        size = round_up(used, PAGE)
        arena, start = self._place(size)
        edges = [start + offset for offset in (*stack.offsets[:-1], size)]
        places = zip(stack.shapes, edges, edges[1:], strict=False)
        arrays = [self._array(arena, shape, stack.dtype, *span) for shape, *span in places]
        # As one copy, after which the GIL changes hands once.
        threads.copy_all([(np.frombuffer(arena.memory, np.uint8, used, start), stack.memory)])
        return arrays

    def sweep(self, everything: bool = False) -> None:
        """Give back what has been idle since the sweep before."""
        with self._lock:
            self._read_inbox()
            for arena in list(self._idle):
                self._shrink(arena, everything)

    def close(self) -> None:
        self._limit, self._on_dropped = 0, int
        self.sweep(everything=True)

    def _place(self, size: int) -> tuple[_Arena, int]:
        with self._lock:
            self._read_inbox()
            for idle in self._idle:
                if region := idle.dropped.take(size):
                    self._idle_bytes -= size
                    if not idle.dropped.gaps:
                        del self._idle[idle]
                        idle.recent.clear()
                    return idle, region.start
            self._keep(self._idle_bytes - size)
            arena = self._newest()
            if arena is None or arena.untouched + size > arena.end:
                try:
                    arena = _Arena(max(size, min(_ARENA, self._limit)))
                except OSError:  # `ulimit -v` counts addresses
                    arena = _Arena(size)
                self._newest = weakref.ref(arena)
            arena.untouched += size
            return arena, arena.untouched - size

    def _array(self, arena: _Arena, shape: Shape, dtype: Any, first: int, end: int) -> Array:
        # Its base is no array, so every view of it refers to it and keeps it alive.
        array = np.ndarray(shape, dtype, arena.memory, first)
        plot = _Plot(array, self._on_collected)
        plot.arena, plot.first, plot.end = arena, first, end
        _plots[id(plot)] = plot
        return array

    def _on_collected(self, plot: Any) -> None:
        del _plots[id(plot)]
        arena, first, end = plot.arena, plot.first, plot.end
        if not self._limit:
            arena.give_back(first, end)
        elif first < end:
            self._inbox.append((arena, first, end))
            if not self._announced:
                self._announced = True
                self._on_dropped()

    def _read_inbox(self) -> None:
        self._announced = False
        while self._inbox:
            arena, first, end = self._inbox.popleft()
            arena.dropped.give_back(first, end)
            arena.recent.append((first, end))
            self._idle[arena] = None
            self._idle_bytes += end - first
        self._keep(self._limit)

    def _keep(self, nbytes: int) -> None:
        while self._idle and self._idle_bytes > nbytes:
            self._shrink(next(iter(self._idle)), everything=True)

    def _shrink(self, arena: _Arena, everything: bool) -> None:
        self._idle_bytes -= arena.shrink(everything)
        if not arena.dropped.gaps:
            del self._idle[arena]
