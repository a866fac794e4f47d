"""Getting arrays to the device and back without waiting.

On a GPU, large arrays move on queues of their own, so three chunks advance at once:

    upload queue     [ 3 ]
    compute queue    [ 2 ]
    download queue   [ 1 ]

A CPU device computes on large arrays where they lie.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl import _cl

from gpupool.tasks.binding import for_device
from gpupool.transport.segments import Array, Mapping
from gpupool.transport.status import Phase
from gpupool.transport.tables import SMALL, round_up
from gpupool_worker.device import Device
from gpupool_worker.flight import Flight

_FLAGS = cl.mem_flags
_READ_WRITE, _READ_ONLY = int(_FLAGS.READ_WRITE), int(_FLAGS.READ_ONLY)
_IN_PLACE = int(_FLAGS.USE_HOST_PTR)
_POOLED_BYTES = 512 << 20  # above this, the pool's rounding wastes more than reuse saves
_PINNED_BYTES, _ROUND_BYTES = 1 << 20, 4096
_ZEROS, _PATTERN_BYTES = np.zeros(SMALL, np.uint8), 16
_WORTH_A_KERNEL, _ZEROED_PIECE = 4 << 20, 64 << 10
_ZERO_SOURCE = f"""kernel void zero(global ulong8 *x) {{
    const size_t count = {_ZEROED_PIECE} / sizeof *x;
    for (size_t i = 0; i < count; i++) x[get_global_id(0) * count + i] = 0;
}}"""
# These skip enqueue_copy's dispatch, which costs as much as the call itself.
_cl_any: Any = _cl
_write, _read, _copy, _fill = (
    _cl_any._enqueue_write_buffer,
    _cl_any._enqueue_read_buffer,
    _cl_any._enqueue_copy_buffer,
    _cl_any._enqueue_fill_buffer,
)


class Constant:
    """An array that stays the same from row to row, and so is uploaded once."""

    def __init__(self, array: Array, broadcast: bool) -> None:
        self.array, self.broadcast = array, broadcast
        self.buffer: Any = None


class Transfers:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.align = device.handle.mem_base_addr_align // 8
        self.overlaps = device.device.kind == "gpu"
        self._upload, self._download = device.new_queue(), device.new_queue()
        # Apart from the tasks' pool, whose buffers may be freed while a kernel still uses them.
        self._pool = device.new_pool()
        self._cached_bytes = 256 << 20 if device.in_place else device.device.memory // 8
        self.constants: dict[int, Constant] = {}  # by the id of the array
        self._pins: dict[int, Any] = {}

    def pin(self, key: int, mapping: Mapping) -> None:
        """NVIDIA pins host memory, for DMA, while a buffer over it exists. It is never used."""
        limit = self._device.device.max_allocation
        if self.overlaps and _PINNED_BYTES <= mapping.size <= limit:
            with contextlib.suppress(cl.Error):  # unpinned memory is slower, but right
                self._pins[key] = self._wrap(np.asarray(mapping), _READ_WRITE)

    def unpin(self, key: int) -> None:
        self._pins.pop(key, None)

    def is_broadcast(self, array: Array) -> bool:
        return (constant := self.constants.get(id(array))) is not None and constant.broadcast

    def allocate(self, flight: Flight, nbytes: int) -> Any:
        if nbytes > _POOLED_BYTES or self._device.device.simulator:  # which checks exact bounds
            buffer = cl.Buffer(self._device.context, _READ_WRITE, max(nbytes, 1))
        else:
            buffer = self._pool.allocate(round_up(max(nbytes, 1), _PATTERN_BYTES))
        flight.keep.append(buffer)
        return buffer

    def upload(
        self, flight: Flight, queue: Any, host: Array, waits: list[Any], written: bool = False
    ) -> Any:
        """A buffer that `queue` will find this array in, after the events added to `waits`."""
        if constant := self.constants.get(id(host)):
            if not written:
                return self.resident(constant)
            copy = self.allocate(flight, host.nbytes)
            return self.duplicate(flight, queue, self.resident(constant), copy, host.nbytes)
        if (not written or host.base is flight.inputs) and (buffer := self.wrap(flight, host)):
            return buffer
        buffer = self.allocate(flight, host.nbytes)
        if self.overlaps and host.nbytes >= SMALL:
            waits.append(self.write(flight, self._upload, buffer, host))
            self._upload.flush()
        else:
            self.write(flight, queue, buffer, host)
        return buffer

    def resident(self, constant: Constant) -> Any:
        if constant.buffer is None:
            host = for_device(constant.array)
            if self._can_wrap(host):
                constant.buffer = self._wrap(host, _READ_ONLY)
            else:
                buffer = cl.Buffer(self._device.context, _READ_ONLY, max(host.nbytes, 1))
                if host.nbytes:
                    _write(self._upload, buffer, host).wait()  # other queues will read it
                constant.buffer = buffer
        return constant.buffer

    def wrap(self, flight: Flight, host: Array) -> Any:
        """On a CPU device, a buffer that is this array's own memory; otherwise None."""
        if not self._can_wrap(host):
            return None
        flight.keep.append(self._wrap(host, _READ_WRITE if host.flags.writeable else _READ_ONLY))
        return flight.keep[-1]

    def write(self, flight: Flight, queue: Any, buffer: Any, host: Array) -> Any:
        return self._move(flight, "upload", queue, buffer, host, 0, None)

    def computed(self, flight: Flight, queue: Any, first: Any, last: Any) -> None:
        """Kernels have been queued, from one event to another."""
        flight.track(queue, last)
        if queue is not self._device.untimed:
            flight.times.add("compute", first, last)

    def duplicate(
        self,
        flight: Flight,
        queue: Any,
        source: Any,
        target: Any,
        nbytes: int,
        waits: Sequence[Any] = (),
    ) -> Any:
        body = self._body(nbytes)
        for start, size in ((0, body), (body, nbytes - body)):
            if size:
                flight.track(queue, _copy(queue, source, target, size, start, start, waits))
        return target

    def zero(self, flight: Flight, queue: Any, buffer: Any, nbytes: int) -> None:
        if nbytes >= SMALL:
            pattern = _ZEROS[: min(nbytes & -nbytes, _PATTERN_BYTES)]
            flight.track(queue, _fill(queue, buffer, pattern, 0, nbytes))
        else:  # NVIDIA's fill takes 45 µs however small
            self.write(flight, queue, buffer, _ZEROS[:nbytes])

    def zero_wrapped(self, flight: Flight, queue: Any, buffer: Any, host: Array) -> None:
        """A kernel uses every core. Drivers' own fills are slower even than the host's one."""
        pieces = host.nbytes // _ZEROED_PIECE if host.nbytes >= _WORTH_A_KERNEL else 0
        host[pieces * _ZEROED_PIECE :] = 0
        if pieces:
            kernel = self._zeroing_kernel
            kernel.set_arg(0, buffer)
            flight.track(queue, cl.enqueue_nd_range_kernel(queue, kernel, (pieces,), (1,)))

    def download(
        self,
        flight: Flight,
        queue: Any,
        buffer: Any,
        host: Array,
        offset: int = 0,
        after: Any = None,
    ) -> None:
        """With `after`, the buffer is the flight's own, so later kernels need not wait for this."""
        if after and self.overlaps and host.nbytes >= SMALL:
            self._move(flight, "download", self._download, buffer, host, offset, [after])
        else:
            self._move(flight, "download", queue, buffer, host, offset, None)

    def synchronize(self, flight: Flight, queue: Any, wrapped: Any) -> None:
        """OpenCL promises a kernel's writes to a wrapped array only after a map."""
        view, _ = _cl_any.enqueue_map_buffer(
            queue,
            wrapped,
            cl.map_flags.READ,
            0,
            (wrapped.size,),
            np.dtype(np.uint8),
            is_blocking=False,
        )
        flight.track(queue, view.base.release(queue))

    def trim(self) -> None:
        """Ragged sizes would otherwise fill the device with cached buffers."""
        for pool in (self._pool, self._device.allocator):
            if pool.managed_bytes - pool.active_bytes > self._cached_bytes:
                pool.free_held()

    def free_caches(self) -> None:
        self._pool.free_held()
        self._device.allocator.free_held()
        for constant in self.constants.values():
            constant.buffer = None

    @functools.cached_property
    def _zeroing_kernel(self) -> Any:
        with self._device.phase(Phase.BUILD):  # not by `build`, which adds the user's macros
            return cl.Kernel(cl.Program(self._device.context, _ZERO_SOURCE).build(), "zero")

    def _body(self, nbytes: int) -> int:
        """What to copy in one go. Intel's CPU runtime is 50 times slower on a prime length."""
        return (
            nbytes - nbytes % _ROUND_BYTES if self._device.in_place and nbytes >= SMALL else nbytes
        )

    def _move(
        self,
        flight: Flight,
        lane: str,
        queue: Any,
        buffer: Any,
        host: Array,
        offset: int,
        waits: list[Any] | None,
    ) -> Any:
        """Queue a transfer, and give its last event."""
        nbytes, device = host.nbytes, self._device
        if not nbytes:  # which a driver refuses
            return None
        if nbytes >= SMALL and (body := self._body(nbytes)) < nbytes:
            data = host.reshape(-1).view(np.uint8)
            self._move(flight, lane, queue, buffer, data[:body], offset, waits)
            return self._move(flight, lane, queue, buffer, data[body:], offset + body, waits)
        counts = nbytes >= SMALL and not flight.work.express
        # Behind a barrier for another queue, Intel's CPU runtime would use a core less.
        may_detour = counts and queue is device.untimed and not device.in_place
        if may_detour and flight.times.samples(lane, nbytes):
            turn = cl.enqueue_marker(queue, waits)
            queue.flush()
            event = self._move(flight, lane, device.timed, buffer, host, offset, [turn])
            device.timed.flush()
            return flight.track(queue, cl.enqueue_barrier(queue, [event]))
        enqueue = _write if lane == "upload" else _read
        event = flight.track(queue, enqueue(queue, buffer, host, offset, waits, False))
        if counts and queue is not device.untimed:
            # A later row's upload goes beside the kernels of the row before.
            alone = queue is device.timed or flight.begun <= 1
            flight.times.add(lane, event, event, nbytes, alone)
        return event

    def _can_wrap(self, host: Array) -> bool:
        # PoCL crashes on a misaligned vector.
        return self._device.in_place and host.nbytes >= SMALL and not host.ctypes.data % self.align

    def _wrap(self, host: Array, access: int) -> Any:
        return cl.Buffer(self._device.context, access | _IN_PLACE, hostbuf=host)
