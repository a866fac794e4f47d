"""What pyopencl's errors mean, and what the caller gets instead: they cannot be pickled."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any

import pyopencl as cl

from gpupool.errors import BuildError, DeviceError

_CODES = cl.status_code
_BUILD_FAILURES = (
    _CODES.BUILD_PROGRAM_FAILURE,
    _CODES.INVALID_BUILD_OPTIONS,
    _CODES.COMPILE_PROGRAM_FAILURE,
    _CODES.LINK_PROGRAM_FAILURE,
)
_OUT_OF_MEMORY = (
    _CODES.MEM_OBJECT_ALLOCATION_FAILURE,
    _CODES.OUT_OF_RESOURCES,
    _CODES.OUT_OF_HOST_MEMORY,
)
_SPLIT = "Split the work with pool.map_blocks, or use smaller blocks."
_ADVICE: dict[int | None, str] = {
    _CODES.MEM_OBJECT_ALLOCATION_FAILURE: f"The device is out of memory. {_SPLIT}",
    _CODES.INVALID_BUFFER_SIZE: f"A buffer is empty, or larger than the device allows. {_SPLIT}",
    _CODES.INVALID_WORK_GROUP_SIZE: "local must divide grid, and be within the device's limit.",
}


class DeviceLost(Exception):
    """The context no longer works. Only a new process is reliable after that."""


def driver_error(error: BaseException | None) -> Any:
    """The pyopencl error behind this one, if there is one."""
    seen = set()
    while error is not None and not isinstance(error, cl.Error) and id(error) not in seen:
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return error if isinstance(error, cl.Error) else None


def code_of(error: Any) -> int | None:
    with contextlib.suppress(AttributeError):  # some carry only a message
        return int(error.code)
    return None


def is_build_failure(error: Any) -> bool:
    return code_of(error) in _BUILD_FAILURES


def is_out_of_memory(error: Any) -> bool:
    return isinstance(error, cl.MemoryError) or code_of(error) in _OUT_OF_MEMORY


def translate(error: BaseException) -> BaseException:
    """The error, with pyopencl's own replaced throughout its chain."""
    if driver_error(error) is None:
        return error
    if not isinstance(error, cl.Error):
        cause, context = error.__cause__, error.__context__
        error.__cause__ = cause and translate(cause)
        error.__context__ = context and translate(context)
        return error
    text, code = str(error), code_of(error)
    if saved := re.search(r"\n\(source saved as (.*\.cl)\)$", text):
        with contextlib.suppress(OSError):
            os.unlink(saved[1])
        text = text[: saved.start()]
    ours: Exception = DeviceError(f"{text}. {_ADVICE.get(code, '')}".strip(), code)
    if is_build_failure(error):
        log = re.sub(r"\A.*?Build on <.*?>:\s*", "", text, flags=re.DOTALL).strip()
        ours = BuildError(f"the OpenCL source does not compile:\n{log}", log)
    return ours.with_traceback(error.__traceback__)
