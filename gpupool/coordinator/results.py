"""Copying results out. Touching fresh memory costs more than the copy itself."""

from __future__ import annotations

import mmap
import weakref

import numpy as np

from gpupool import linux
from gpupool.transport.copying import Threads
from gpupool.transport.segments import Array
from gpupool.transport.tables import Stack, round_up

_HUGE_PAGE = 2 << 20


def take(stack: Stack, threads: Threads) -> list[Array]:
    """Private, writable copies of the stack's arrays, each of which frees its own memory."""
    size = stack.offsets[-1]
    if stack.small or size < _HUGE_PAGE:
        return [view.copy() for view in stack.arrays()]

    # One copy into huge pages: they fault several times faster, and the GIL changes hands once.
    memory = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)
    whole = np.frombuffer(memory, np.uint8)
    start = -whole.ctypes.data % _HUGE_PAGE
    # Not the last, partly used one: it would take a whole page.
    linux.prefer_huge_pages(whole.ctypes.data + start, size - size % _HUGE_PAGE)
    threads.copy_all([(whole[start : start + size], stack.memory)])
    arrays = []
    for shape, offset, end in zip(stack.shapes, stack.offsets, stack.offsets[1:], strict=False):
        arrays.append(np.ndarray(shape, stack.dtype, memory, start + offset))
        first = round_up(start + offset, mmap.PAGESIZE)
        length = (start + end - first) // mmap.PAGESIZE * mmap.PAGESIZE
        if len(stack.shapes) > 1 and length > 0:
            weakref.finalize(
                arrays[-1], memory.madvise, mmap.MADV_DONTNEED, first, length
            ).atexit = False
    return arrays
