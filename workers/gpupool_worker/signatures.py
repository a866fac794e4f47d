"""Building a Kernel, and asking the compiler what its parameters are."""

from __future__ import annotations

import dataclasses
import json
import re
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from gpupool.errors import BuildError
from gpupool.tasks.kernel import Kernel
from gpupool.tasks.parameters import Parameter, builtin_type
from gpupool_worker import cache
from gpupool_worker.device import Device, Program, include

_QUALIFIER, _INFO = cl.kernel_arg_address_qualifier, cl.kernel_arg_info
_SPACES = {
    _QUALIFIER.GLOBAL: "global",
    _QUALIFIER.CONSTANT: "constant",
    _QUALIFIER.LOCAL: "local",
    _QUALIFIER.PRIVATE: "private",
}
# A device may have half only as a storage format.
_UNCASTABLE = ("cfloat_t", "cdouble_t", "complex64_t", "complex128_t", "half")
_SHORTEST_BUILD = 0.02  # any quicker came from a cache
_PROBE = "kernel void gpupool_probe(global long *gpupool_out) {{ {} }}"


@dataclasses.dataclass
class Compiled:
    name: str
    handle: Any
    parameters: list[Parameter]
    patience: float = 0.0  # seconds still to spend on launches before another build is worth it


def compile_kernel(device: Device, kernel: Kernel) -> Compiled:
    options = ["-cl-kernel-arg-info", *kernel.options]
    source = kernel.source
    if kernel.path:
        options += include(Path(kernel.path).parent)
        source = f"#line 1 {json.dumps(kernel.path, ensure_ascii=False)}\n{source}"
    rounding = cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    if kernel.exact and device.handle.single_fp_config & rounding:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")

    began = time.monotonic()
    try:
        program = device.build(source, options)
    except BuildError as error:
        if not kernel.path:
            raise
        # NVIDIA's compiler ignores #line, and counts it as a line.
        message, log = (
            re.sub(r"<kernel>:(\d+)", lambda at: f"{kernel.path}:{int(at[1]) - 1}", text)
            for text in (str(error), error.log)
        )
        raise BuildError(message, log) from None
    # NVIDIA's driver crashes when it is asked for the kernels of a program that has none.
    may_have_one = "kernel" in kernel.source or "#" in kernel.source
    name = _choose(kernel.name, _kernel_names(program) if may_have_one else [])
    # Each value that `partial` binds makes a new task, and opening a kernel is slow.
    if name not in program._opened:
        program._opened[name] = _open(device, program, name)
        program._opened[name].patience = max(time.monotonic() - began, _SHORTEST_BUILD)
    compiled: Compiled = program._opened[name]
    return compiled


def _open(device: Device, program: Program, name: str) -> Compiled:
    source, options = program._recipe
    handle = cl.Kernel(program.program, name)
    # A cached binary need not hold the signature, so that is cached beside it.
    entry = cache.beside(program.program, name)
    if entry and (stored := cache.read(entry)):
        declared = json.loads(stored)
    else:
        try:
            declared = _signature(handle)
        except cl.Error:
            declared = _signature(cl.Kernel(device.compile(source, options, cached=False), name))
        if entry:
            cache.write(entry, json.dumps(declared).encode())
    prober = _Prober(device, source, options)
    parameters = [
        Parameter(key, space, const, kind, None, 1, 0) for key, space, const, kind in declared
    ]
    return Compiled(name, handle, list(map(prober.resolve, parameters)))


def _kernel_names(program: Program) -> list[str]:
    try:
        return [name for name in program.kernel_names.split(";") if name]
    except cl.Error:  # Intel's answer for a program with none
        return []


def _choose(wanted: str | None, names: list[str]) -> str:
    if wanted in names or (wanted is None and len(names) == 1):
        return wanted or names[0]
    if not names:
        raise ValueError("the source defines no kernel. Begin its function with `kernel void`.")
    problem = f"has no kernel named {wanted!r}" if wanted else "defines several kernels"
    raise ValueError(
        f"the source {problem}. Choose from {', '.join(names)}: Kernel(source, {names[0]!r})."
    )


def _signature(handle: Any) -> list[Any]:
    return [_declared(handle, position) for position in range(handle.num_args)]


def _declared(handle: Any, position: int) -> tuple[str, str, bool, str]:
    space = _SPACES[handle.get_arg_info(position, _INFO.ADDRESS_QUALIFIER)]
    const = handle.get_arg_info(position, _INFO.TYPE_QUALIFIER) & cl.kernel_arg_type_qualifier.CONST
    type_name = handle.get_arg_info(position, _INFO.TYPE_NAME).strip("\0 ")
    is_pointer = type_name.endswith("*")
    name = handle.get_arg_info(position, _INFO.NAME)
    is_opaque = not is_pointer and (space != "private" or type_name in ("sampler_t", "queue_t"))
    if is_opaque:
        raise TypeError(
            f"{handle.function_name}: parameter '{name}' is {type_name}, and a Kernel takes only "
            "buffers and scalars. For images, write a function that uses gpupool.current().context."
        )
    return name, space, bool(const), type_name.rstrip("* ")


class _Prober:
    """Resolves a typedef or a struct by running a kernel that measures it."""

    def __init__(self, device: Device, source: str, options: tuple[str, ...]) -> None:
        self._device, self._source, self._options = device, source, options

    def resolve(self, parameter: Parameter) -> Parameter:
        if parameter.type_name == "void" or parameter.space == "local":
            return parameter
        dtype, lanes = builtin_type(parameter.type_name) or self._number(parameter.type_name)
        if dtype is None:
            (size,) = self._measure(f"sizeof({parameter.type_name})")
            return dataclasses.replace(parameter, size=size)
        lanes = 4 if lanes == 3 else lanes
        return dataclasses.replace(parameter, dtype=dtype, lanes=lanes, size=dtype.itemsize * lanes)

    def _number(self, name: str) -> tuple[np.dtype[Any] | None, int]:
        for component in ("", ".s0"):  # a vector's comparisons do not convert to a scalar
            half, minus = f"(({name})0.5f){component}", f"(({name})-1){component}"
            try:
                facts = self._measure(
                    f"sizeof({name})", f"sizeof({half})", f"{half} > 0", f"{minus} < 0"
                )
            except BuildError:
                continue
            size, part, is_float, is_signed = facts
            # Like a float, a bool does not turn 0.5 into 0.
            kind = ("f" if is_signed else "b") if is_float else "i" if is_signed else "u"
            return np.dtype(f"{kind}{part}"), size // part
        for other in _UNCASTABLE:
            if (other in self._source or "include" in self._source) and self._is(name, other):
                return builtin_type(other) or (None, 1)
        return None, 1

    def _is(self, name: str, other: str) -> bool:
        try:
            return bool(self._measure(f"__builtin_types_compatible_p({name}, {other})")[0])
        except BuildError:
            return False

    def _measure(self, *expressions: str) -> list[int]:
        device = self._device
        body = " ".join(f"gpupool_out[{i}] = {text};" for i, text in enumerate(expressions))
        probe = device.build(
            f"{self._source}\n\n{_PROBE.format(body)}", self._options
        ).gpupool_probe
        facts = np.zeros(len(expressions), np.int64)
        buffer = cl.Buffer(device.context, cl.mem_flags.READ_WRITE, facts.nbytes)
        probe.set_arg(0, buffer)
        cl.enqueue_nd_range_kernel(device.compute, probe, (1,), None)
        cl.enqueue_copy(device.compute, facts, buffer)
        return [int(fact) for fact in facts]
