"""What a running task sees of its worker."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from gpupool.devices.info import DeviceInfo
from gpupool.errors import GpuPoolError


class Current(Protocol):
    device: DeviceInfo
    address: tuple[int, int]  # platform and device index, as this process sees them
    context: Any  # pyopencl.Context
    allocator: Any  # pyopencl.tools.MemoryPool, for work on `queue`
    index: int  # the worker's number, stable over restarts
    state: dict[Any, Any]  # lasts as long as the process
    block: slice | None  # in map_blocks and map_reduce: this block's slice, halo included

    @property
    def queue(self) -> Any:
        """An in-order pyopencl.CommandQueue."""

    def build(self, source: str, options: str | Sequence[str] = ()) -> Any:
        """A cached program, with cached kernels as attributes."""


_current: Current | None = None


def current() -> Current:
    """The worker that this task runs in."""
    if _current is None:
        raise GpuPoolError(
            "gpupool.current() works only inside a task. Run this function with pool.submit."
        )
    return _current


def in_worker() -> bool:
    return _current is not None


def set_current(worker: Current) -> None:
    global _current
    _current = worker
