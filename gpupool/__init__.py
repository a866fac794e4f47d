"""`Pool.map` for OpenCL devices: one isolated process per device, on a pinned data path."""

from gpupool.actors import Actor
from gpupool.batch import Batch
from gpupool.coordinator.supervisor import WorkerInfo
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
from gpupool.jobs.futures import TaskFuture
from gpupool.pool import Pool
from gpupool.tasks.current import current
from gpupool.tasks.fuse import fuse
from gpupool.tasks.kernel import Kernel, Local
from gpupool.tasks.on_device import on_device
from gpupool.transport.segments import Broadcast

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
    "StateLostError",
    "TaskFuture",
    "WorkerInfo",
    "current",
    "devices",
    "fuse",
    "on_device",
]
