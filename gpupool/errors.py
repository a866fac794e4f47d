"""What can go wrong."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from gpupool.devices.info import DeviceInfo

E = TypeVar("E", bound=BaseException)


class GpuPoolError(Exception):
    """The base of every error that the pool itself raises."""

    device: DeviceInfo | None = None
    index: int | None = None


class NoDeviceError(GpuPoolError):
    """No usable device matches the selection, or every device has been retired."""


class BuildError(GpuPoolError):
    """OpenCL C did not compile. `log` is the compiler's output."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


class DeviceError(GpuPoolError):
    """The driver refused a call. `code` is the OpenCL status."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class WorkerLostError(GpuPoolError):
    """A task lost its worker on every attempt. `stack` is the last worker's Python stack."""

    def __init__(
        self,
        message: str,
        device: DeviceInfo | None = None,
        stack: str = "",
        signal: int | None = None,
        attempts: int = 1,
    ) -> None:
        super().__init__(message)
        self.device = device
        self.stack = stack
        self.signal = signal
        self.attempts = attempts


class CrashError(WorkerLostError):
    """The worker died, or its context broke."""


class HangError(WorkerLostError):
    """The worker ran past `task_timeout`, or stalled, and was killed."""


class BatchError(GpuPoolError, ExceptionGroup[Exception]):
    """The failures of a batch."""

    def derive(self, excs: Sequence[Exception]) -> BatchError:  # type: ignore[override]
        return BatchError(self.message, excs)


class StateLostError(GpuPoolError):
    """An actor's state went with its worker."""


class PoolClosedError(GpuPoolError):
    """The pool was closed or terminated."""


class RemoteError(GpuPoolError):
    """Stands in for an exception that cannot travel from the worker to the caller."""


def too_large(task: str, nbytes: int, limit: int) -> DeviceError:
    return DeviceError(
        f"{task}: an array of {nbytes:,} bytes is larger than the device's largest allocation, "
        f"{limit:,} bytes. Split the work with pool.map_blocks.",
        code=-61,  # CL_INVALID_BUFFER_SIZE
    )


def duplicate(error: E) -> E:
    """A copy that another row can have, and add its own notes to."""
    try:
        twin = copy.copy(error).with_traceback(error.__traceback__)
    except Exception:  # its constructor takes other arguments than it keeps
        twin = type(error).__new__(type(error), *error.args).with_traceback(error.__traceback__)
    # Once Dask has set tblib up, a copy shares even its attributes' dict.
    twin.__dict__ = vars(error) | {"__notes__": [*getattr(error, "__notes__", ())]}
    return twin


def locate(error: BaseException, index: int | None, device: DeviceInfo | None) -> BaseException:
    """Mark an error with the item and the device that it came from."""
    if isinstance(error, GpuPoolError):
        error.index, error.device = index, device or error.device
    item = "the task" if index is None else f"item {index}"
    with contextlib.suppress(AttributeError):  # a frozen dataclass
        error.add_note(f"gpupool: raised by {item}" + (f" on {device}" if device else ""))
    return error
