"""Removing what would hide a kernel's faults from Oclgrind."""

from __future__ import annotations

import math
import os
from typing import Any

import pyopencl as cl
import pyopencl.tools

from gpupool.tasks.current import current

_GROUP_SIDES = {1: 256, 2: 16, 3: 6}  # by the number of dimensions
_EXACT_BITS = 26  # a memory pool rounds a size up to this many leading bits


def prepare(most_work_items: int) -> None:
    """The initializer of `gpupool.check`."""
    open(os.environ["OCLGRIND_LOG"], "w").close()  # or else every kernel would seem clean
    worker, tools, core = current(), pyopencl.tools, vars(cl)["_cl"]
    worker.allocator = tools.MemoryPool(tools.ImmediateAllocator(worker.queue), _EXACT_BITS)
    enqueue = core.enqueue_nd_range_kernel

    def launch(queue: Any, kernel: Any, grid: Any, local: Any, *args: Any, **kwargs: Any) -> Any:
        if (items := math.prod(grid)) > most_work_items:
            raise ValueError(
                f"{kernel.function_name}: {items:,} work-items are too many to simulate. "
                f"Check it on a grid of {most_work_items:,} or fewer."
            )
        return enqueue(queue, kernel, grid, local or _group(queue, kernel, grid), *args, **kwargs)

    core.enqueue_nd_range_kernel = vars(cl)["enqueue_nd_range_kernel"] = launch


def _group(queue: Any, kernel: Any, grid: Any) -> tuple[int, ...]:
    """A group as a GPU might choose it. Oclgrind's have one work-item, which cannot race."""
    size = cl.kernel_work_group_info.COMPILE_WORK_GROUP_SIZE
    if any(required := kernel.get_work_group_info(size, queue.device)):
        return tuple(required[: len(grid)])
    return tuple(_side(length, _GROUP_SIDES[len(grid)]) for length in grid)


def _side(length: int, longest: int) -> int:
    divisors = [side for side in range(2, longest + 1) if length % side == 0]
    # Several groups, where possible, so that races between groups show too.
    return max([side for side in divisors if side < length] or divisors or [1])
