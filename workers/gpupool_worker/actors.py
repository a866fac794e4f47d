"""An actor's side of its calls: making it, finding its methods, and copying its state."""

from __future__ import annotations

import pickle
from collections.abc import Callable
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

    def create(*args: Any, **kwargs: Any) -> None:
        task.prepared = task.function(*args, **kwargs)

    def restore(skeleton: bytes, *leaves: Array) -> None:
        task.prepared = pickle.loads(skeleton, buffers=[leaf.copy() for leaf in leaves])

    def release() -> None:
        task.prepared = None

    if name == CREATE:
        return create, wants_device_arrays(getattr(task.function, "__init__", None))
    own = {SAVE: lambda: _save(device, task.prepared), RESTORE: restore, RELEASE: release}
    function: Any = own.get(name) or getattr(task.prepared, name)
    return function, wants_device_arrays(function)


def _save(device: Device, instance: object) -> tuple[Any, ...]:
    try:
        parcel = _StatePickler(device).parcel(instance)
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"the state of {type(instance).__qualname__} cannot be checkpointed: {error}. "
            "Take programs from gpupool.current().build, and leave anything else out with "
            "__getstate__, to be made again in __setstate__."
        ) from error
    return parcel.skeleton, *parcel.leaves


class _StatePickler(Pickler):
    """Memory goes by value, once, so that views of it are still views after a restore."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device
        attached = {"queue": device.compute, "context": device.context}
        attached |= {"allocator": device.allocator, "handle": device.handle}
        self._attached = {id(value): name for name, value in attached.items()}

    def reducer_override(self, obj: Any) -> Any:
        device = self._device
        if obj is device:
            return current, ()
        if obj is device.device:
            return _attached, ("device",)
        if name := self._attached.get(id(obj)):
            return _attached, (name,)
        if isinstance(obj, cl.Context) and obj == device.context:
            return _attached, ("context",)
        if isinstance(obj, cl.CommandQueue) and obj.context == device.context:
            obj.finish()
            return cl.CommandQueue, (device.context, None, int(obj.properties))
        if isinstance(obj, Program):
            return _build, obj.recipe
        if isinstance(obj, cl.Kernel) and (program := device.program_of(obj)):
            return getattr, (program, obj.function_name)
        if type(obj) is pyopencl.elementwise.ElementwiseKernel:
            state = {key: x for key, x in vars(obj).items() if not key.startswith("_memoize")}
            return object.__new__, (type(obj),), state
        if isinstance(obj, DeviceArray):
            obj.finish()
            return _array, (obj.base_data, obj.shape, obj.dtype, obj.strides, obj.offset)
        if isinstance(obj, cl.Buffer | pyopencl.tools.PooledBuffer):
            return _buffer, (self._content(obj),)
        is_view = type(obj) is np.ndarray and type(obj.base) is np.ndarray and obj.size
        if is_view and obj.base.flags.c_contiguous and not obj.dtype.hasobject:
            offset = obj.ctypes.data - obj.base.ctypes.data
            return np.ndarray, (obj.shape, obj.dtype, obj.base, offset, obj.strides)
        return super().reducer_override(obj)

    def _content(self, buffer: Any) -> Array:
        if getattr(buffer, "associated_memobject", None) is not None:
            raise TypeError("a sub-buffer would lose the tie to its buffer")
        content = np.empty(buffer.size, np.uint8)
        cl.enqueue_copy(self._device.compute, content, buffer)
        return content


def _attached(name: str) -> Any:
    return getattr(current(), name)


def _build(source: str, options: tuple[str, ...]) -> Any:
    return current().build(source, options)


def _buffer(content: Array) -> Any:
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    return cl.Buffer(current().context, flags, hostbuf=content)


def _array(data: Any, shape: Any, dtype: Any, strides: Any, offset: int) -> Any:
    place = {"data": data, "offset": offset, "strides": strides}
    return DeviceArray(current().queue, shape, dtype, allocator=current().allocator, **place)
