"""`Pool.map` for OpenCL devices: one isolated process per device, on a pinned data path."""

import importlib
from typing import TYPE_CHECKING

from gpupool.devices.info import DeviceInfo
from gpupool.devices.selection import devices
from gpupool.errors import (
    BatchError,
    BuildError,
    CrashError,
    DeviceError,
    GpuPoolError,
    HangError,
    NoDeviceError,
    PoolClosedError,
    RemoteError,
    StateLostError,
)
from gpupool.tasks.current import current
from gpupool.tasks.kernel import Kernel, Local
from gpupool.tasks.on_device import on_device
from gpupool.transport.segments import Broadcast

# Every worker imports this package as it starts, and needs none of these.
_ON_FIRST_USE = {
    "Actor": "gpupool.actors",
    "Batch": "gpupool.batch",
    "WorkerInfo": "gpupool.coordinator.supervisor",
    "check": "gpupool.diagnostics.check",
    "Report": "gpupool.diagnostics.report",
    "Stats": "gpupool.diagnostics.stats",
    "TaskFuture": "gpupool.jobs.futures",
    "Pool": "gpupool.pool",
    "fuse": "gpupool.tasks.fuse",
}

if TYPE_CHECKING:
    from gpupool.actors import Actor
    from gpupool.batch import Batch
    from gpupool.coordinator.supervisor import WorkerInfo
    from gpupool.diagnostics.check import check
    from gpupool.diagnostics.report import Report
    from gpupool.diagnostics.stats import Stats
    from gpupool.jobs.futures import TaskFuture
    from gpupool.pool import Pool
    from gpupool.tasks.fuse import fuse
else:

    def __getattr__(name: str) -> object:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module 'gpupool' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_ON_FIRST_USE[name]), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "Actor",
    "Batch",
    "BatchError",
    "Broadcast",
    "BuildError",
    "CrashError",
    "DeviceError",
    "DeviceInfo",
    "GpuPoolError",
    "HangError",
    "Kernel",
    "Local",
    "NoDeviceError",
    "Pool",
    "PoolClosedError",
    "RemoteError",
    "Report",
    "StateLostError",
    "Stats",
    "TaskFuture",
    "WorkerInfo",
    "check",
    "current",
    "devices",
    "fuse",
    "on_device",
]
