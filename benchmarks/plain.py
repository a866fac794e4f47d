"""pyopencl used directly and well: context, kernels and buffers are made once and kept.

The workers of other pools import this module, so it must not import gpupool.
"""

import contextlib
import functools
import os
import threading
import time
import warnings

import numpy as np
import pyopencl as cl
import pyopencl.tools

from benchmarks import kernels

warnings.simplefilter("ignore", cl.CompilerWarning)  # Intel's compiler reports good builds too

_lanes = threading.local()


def place_of(device):
    """What another process needs to open a gpupool device."""
    return device.driver, device.address


@contextlib.contextmanager
def _only_driver(driver):
    before = os.environ.copy()
    os.environ["OCL_ICD_VENDORS"] = driver
    os.environ.pop("OCL_ICD_FILENAMES", None)
    try:
        yield
    finally:
        del os.environ["OCL_ICD_VENDORS"]
        os.environ.update(before)


@functools.cache
def _program(place):
    driver, (platform, index) = place
    with _only_driver(driver):
        context = cl.Context([cl.get_platforms()[platform].get_devices()[index]])
    return context, cl.Program(context, kernels.SOURCE).build()


def launch(kernel, queue, length, *args):
    """A work-group's size divides the grid's, so a long, odd grid is launched in two parts."""
    tail = length % 256 if length > 1 << 16 else 0
    kernel(queue, (length - tail,), None, *args)
    if tail:
        kernel(queue, (tail,), None, *args, global_offset=(length - tail,))


class Lane:
    """One thread's queue, kernels and buffers."""

    def __init__(self, place):
        self.context, program = _program(place)
        self.queue = cl.CommandQueue(self.context)
        self.is_cpu = bool(self.queue.device.type & cl.device_type.CPU)
        self.allocator = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(self.queue))
        self.affine, self.spin = cl.Kernel(program, "affine"), cl.Kernel(program, "spin")
        self.spin.set_scalar_arg_dtypes([None, None, np.uint32])

    def apply(self, kernel, x, *scalars, out=None):
        x = np.ascontiguousarray(x)
        y = np.empty(x.shape, x.dtype) if out is None else out
        source, target = self.allocator(x.nbytes), self.allocator(x.nbytes)
        # Intel's CPU runtime copies with work-groups too, so there an odd tail goes apart.
        tail = x.size % 1024 if self.is_cpu and x.size > 1 << 14 else 0
        head = x.nbytes - tail * x.itemsize
        body = (x.ravel()[:-tail], y.ravel()[:-tail]) if tail else (x, y)
        upload = cl.enqueue_copy(self.queue, source, body[0], is_blocking=False)
        if tail:
            cl.enqueue_copy(self.queue, source, x.ravel()[-tail:], dst_offset=head)
        launch(kernel, self.queue, x.size, source, target, *scalars)
        cl.enqueue_copy(self.queue, body[1], target)
        if tail:
            cl.enqueue_copy(self.queue, y.ravel()[-tail:], target, src_offset=head)
        del upload  # dropping it sooner would wait for it
        return y


def lane(place):
    if not hasattr(_lanes, "own"):
        _lanes.own = Lane(place)
    return _lanes.own


def affine(place, x, out=None):
    own = lane(place)
    return own.apply(own.affine, x, out=out)


def affine_in_place(place, x):
    """For a CPU device, which can compute on the caller's own memory."""
    own, flags = lane(place), cl.mem_flags
    y = np.empty_like(x)
    source = cl.Buffer(own.context, flags.READ_ONLY | flags.USE_HOST_PTR, hostbuf=x)
    target = cl.Buffer(own.context, flags.WRITE_ONLY | flags.USE_HOST_PTR, hostbuf=y)
    launch(own.affine, own.queue, x.size, source, target)
    mapped, _ = cl.enqueue_map_buffer(own.queue, target, cl.map_flags.READ, 0, y.shape, y.dtype)
    mapped.base.release().wait()
    return y


def warm_up(place):
    """Says which process and thread is ready, and lingers so that the others get a turn."""
    affine(place, np.zeros(64, np.float32))
    time.sleep(0.02)
    return os.getpid(), threading.get_ident()


def spin_seconds(place, length, rounds, launches=5):
    """The device's own time for one `spin`."""
    own = lane(place)
    queue = cl.CommandQueue(own.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    state = own.allocator(4 * length)
    events = [own.spin(queue, (length,), None, state, state, rounds) for _ in range(launches)]
    queue.finish()
    return float(np.median([event.profile.end - event.profile.start for event in events])) / 1e9


def rounds_for(place, length, seconds):
    """How many rounds make `spin` take this long. It grows by steps, so no launch runs away."""
    rounds = 16
    for _ in range(9):
        ratio = seconds / max(spin_seconds(place, length, rounds), 1e-6)
        rounds = min(max(1, round(rounds * min(ratio, 8))), 1 << 28)
    return rounds
