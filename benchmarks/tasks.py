"""The work of `kernels`, as each of gpupool's kinds of task."""

import functools

import numpy as np
import pyopencl.array as cl_array

import gpupool
from benchmarks import kernels, plain


def _program():
    return gpupool.current().build(kernels.SOURCE)


def _affine(x):
    y = cl_array.empty_like(x)
    plain.launch(_program().affine, x.queue, x.size, x.data, y.data)
    return y


def _sum_count(x):
    return -(-x.size // 64) if x.size < 1 << 20 else 1 << 14


def _partial_sums(x):
    y = cl_array.empty(x.queue, _sum_count(x), x.dtype, allocator=x.allocator)
    _program().partial_sums(x.queue, y.shape, None, x.data, y.data, np.uint64(x.size))
    return y


@gpupool.on_device
def affine_on_device(x):
    return _affine(x)


@gpupool.on_device
def sums_on_device(x):
    return _partial_sums(x)


class Affine:
    """An actor. A method is a plain callable or `on_device`, never one of the other kinds."""

    def callable(self, x):
        return kernels.affine(x)

    @gpupool.on_device
    def on_device(self, x):
        return _affine(x)


class Stepper:
    """A simulation whose state stays on the device. `step` only queues its kernel."""

    def __init__(self, rounds, lane=None):
        self.queue = lane.queue if lane else gpupool.current().queue
        self.spin = lane.spin if lane else _program().spin
        self.rounds = rounds
        # In NVIDIA's own groups, `spin` is 5% slower once any other program has run in the context.
        self.group = (512,) if self.queue.device.vendor.startswith("NVIDIA") else None
        self.spin.set_scalar_arg_dtypes([None, None, np.uint32])

    def load(self, x):
        self.state = cl_array.to_device(self.queue, x)

    def step(self):
        state = self.state
        self.spin(self.queue, state.shape, self.group, state.data, state.data, self.rounds)

    def read(self):
        return self.state.get()


class Counter:
    count = 0

    def next(self):
        self.count += 1
        return self.count


KERNEL = gpupool.Kernel(kernels.SOURCE, "affine")
SPIN = gpupool.Kernel(kernels.SOURCE, "spin")
DAMPED = gpupool.fuse(kernels.damped)

AFFINE = {
    "Kernel": KERNEL,
    "on_device": affine_on_device,
    "fuse": gpupool.fuse(kernels.affine),
    "callable": kernels.affine,
}

# Each gives numbers whose sum is the block's.
SUMS = {
    "Kernel": functools.partial(
        gpupool.Kernel(kernels.SOURCE, "partial_sums", shape=_sum_count, grid=_sum_count),
        n=lambda x: x.size,
    ),
    "on_device": sums_on_device,
    "fuse": gpupool.fuse(kernels.total),
    "callable": kernels.total,
}
