"""An actor's side of its calls: making it, finding its methods, and copying its state."""

from __future__ import annotations

import contextlib
import gc
import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.elementwise
import pyopencl.tools

from gpupool.tasks.current import current
from gpupool.tasks.on_device import wants_device_arrays
from gpupool.transport.messages import CREATE, RELEASE, RESTORE, SAVE
from gpupool.transport.parcels import Pickler
from gpupool.transport.segments import Array
from gpupool_worker.device import Device, Program
from gpupool_worker.device_arrays import DeviceArray
from gpupool_worker.residents import Task


def method(device: Device, task: Task, name: str) -> tuple[Callable[..., Any], bool]:
    """What to call for a row, and whether it takes device arrays."""
    if name not in (CREATE, SAVE, RESTORE, RELEASE):
        function = getattr(task.prepared, name)
        return function, wants_device_arrays(function)

    def create(*args: Any, **kwargs: Any) -> None:
        task.prepared = task.function(*args, **kwargs)

    def save(rehearse: bool = False) -> tuple[Any, ...]:
        fixtures = _fixtures(device, task)
        try:
            state = _StatePickler(device, fixtures).state(task.prepared)
            if rehearse:
                with contextlib.suppress(cl.MemoryError):  # a real restore has the room to itself
                    _load(fixtures, *state)
        except Exception as error:
            if isinstance(error, cl.Error | MemoryError):
                raise
            raise TypeError(
                f"the state of {task.function.__qualname__} cannot be checkpointed: {error}\n"
                "Take programs from gpupool.current().build, and leave anything else out with "
                "__getstate__, to be made again in __setstate__."
            ) from error
        return state

    def restore(*state: Any) -> None:
        task.prepared = _load(_fixtures(device, task), *state)

    def release() -> None:
        task.prepared = None
        gc.collect()  # a cycle must not keep device memory

    if name == CREATE:
        return create, wants_device_arrays(task.function.__init__)
    own: dict[str, Callable[..., Any]] = {SAVE: save, RESTORE: restore, RELEASE: release}
    return own[name], False


def _fixtures(device: Device, task: Task) -> list[object]:
    """What every worker has one of. A checkpoint holds only its position in this list."""
    parts = [device.compute, device.context, device.allocator, device.handle]
    return [task.function, device, device.device, device.address, device.state, *parts]


def _load(fixtures: list[object], skeleton: bytes, *leaves: Array) -> object:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, position: int) -> object:
            return fixtures[position]

    return Unpickler(io.BytesIO(skeleton), buffers=[leaf.copy() for leaf in leaves]).load()


class _StatePickler(Pickler):
    """Memory goes by value, once, so that views of it are still views after a restore."""

    def __init__(self, device: Device, fixtures: list[object]) -> None:
        super().__init__()
        self._device = device
        self._positions = {id(fixture): position for position, fixture in enumerate(fixtures)}
        self._downloads: list[tuple[Array, Any]] = []

    def state(self, instance: object) -> tuple[Any, ...]:
        parcel = self.parcel(instance)
        # Only now has every queue and event in the state been waited for.
        for content, buffer in self._downloads:
            cl.enqueue_copy(self._device.compute, content, buffer)
        return parcel.skeleton, *parcel.leaves

    def persistent_id(self, obj: object) -> int | None:
        if type(obj) in (cl.Context, cl.CommandQueue, cl.Device):  # pyopencl wraps them afresh
            ours = (self._device.context, self._device.compute, self._device.handle)
            obj = next((each for each in ours if type(each) is type(obj) and each == obj), obj)
        return self._positions.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        device = self._device
        if isinstance(obj, cl.CommandQueue):
            obj.finish()
            return cl.CommandQueue, (obj.context, None, int(obj.properties))
        if isinstance(obj, cl.Event) and not isinstance(obj, cl.UserEvent):
            obj.wait()
            return _past_event, ()
        if isinstance(obj, Program):
            kernels = {name: x for name, x in vars(obj).items() if isinstance(x, cl.Kernel)}
            return _build, (*obj._recipe, {k: vars(x).get("arg_types") for k, x in kernels.items()})
        if isinstance(obj, cl.Kernel) and (program := device.program_of(obj)):
            return getattr, (program, obj.function_name)
        if type(obj) is pyopencl.elementwise.ElementwiseKernel:
            state = {key: x for key, x in vars(obj).items() if not key.startswith("_memoize")}
            return object.__new__, (type(obj),), state
        if isinstance(obj, DeviceArray):
            obj.finish()
            layout = (obj.shape, obj.dtype, obj.strides, obj.offset)
            return _array, (obj.queue or obj.context, obj.base_data, *layout)
        if isinstance(obj, cl.Buffer | pyopencl.tools.PooledBuffer):
            return _buffer, (self._content(obj),)
        if type(obj) is np.ndarray and obj.size and not obj.dtype.hasobject:
            if type(obj.base) is np.ndarray and obj.base.flags.forc:
                offset = obj.ctypes.data - obj.base.ctypes.data
                return np.ndarray, (obj.shape, obj.dtype, obj.base, offset, obj.strides)
            if obj.flags.fnc:  # without the copy, its transpose would lead back here
                return np.transpose, (obj.T.copy(),)
        return super().reducer_override(obj)

    def _content(self, buffer: Any) -> Array:
        if buffer.get_info(cl.mem_info.CONTEXT) != self._device.context:
            raise TypeError("a buffer belongs to another context than gpupool.current()'s")
        if buffer.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT) is not None:
            raise TypeError("a sub-buffer would lose the tie to its buffer")
        self._downloads.append((np.empty(buffer.size, np.uint8), buffer))
        return self._downloads[-1][0]


def _past_event() -> Any:
    return cl.enqueue_marker(current().queue)


def _build(source: str, options: tuple[str, ...], arg_types: dict[str, Any]) -> Any:
    program = current().build(source, options)
    for name, types in arg_types.items():
        if types is not None:
            getattr(program, name).set_arg_types(types)
    return program


def _buffer(content: Array) -> Any:
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    return cl.Buffer(current().context, flags, hostbuf=content)


def _array(queue: Any, data: Any, shape: Any, dtype: Any, strides: Any, offset: int) -> Any:
    place = {"data": data, "offset": offset, "strides": strides}
    return DeviceArray(queue, shape, dtype, allocator=current().allocator, **place)


def _note_arg_types(kernel: Any, arg_types: Sequence[Any]) -> None:
    """pyopencl cannot be asked for a kernel's argument types, so they are noted as they are set."""
    kernel.arg_types = tuple(arg_types)
    _set_arg_types(kernel, kernel.arg_types)


_Kernel: Any = cl.Kernel
_set_arg_types = _Kernel.set_arg_types
_Kernel.set_arg_types = _Kernel.set_scalar_arg_dtypes = _note_arg_types
