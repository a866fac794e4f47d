"""Functions that take and return pyopencl arrays, and what `current()` gives a task."""

import collections
import dataclasses
import os
from functools import partial

import numpy as np
import pytest

import gpupool
from gpupool import BuildError, DeviceError, on_device

X = np.arange(24, dtype=np.float32).reshape(4, 6)
BUMP = "kernel void bump(global float *x) { x[get_global_id(0)] += 1; }"


def assert_equal(result, expected):
    assert type(result) is np.ndarray
    np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("repeats", [1, 5000])
def test_arrays_arrive_as_other_libraries_assume(pool, repeats):
    @on_device
    def inspect(x):
        import pyopencl.array

        on_queue = x.queue == gpupool.current().queue
        plain = isinstance(x, pyopencl.array.Array) and x.flags.c_contiguous and x.dtype.isnative
        return on_queue, plain, x.offset, x.shape

    x = np.tile(X, repeats)
    arrays = [x, x.T, x[1:, ::-2], x.astype(">f4"), x[:0], x[0, 0, ...]] * 5
    assert pool.map(inspect, arrays) == [(True, True, 0, each.shape) for each in arrays]


def test_arrays_of_different_layouts_add_up(pool):
    add = on_device(lambda a, b: a + b)
    assert_equal(pool.submit(add, X, np.asfortranarray(X)).result(), 2 * X)
    assert_equal(pool.submit(partial(add, b=np.asfortranarray(X)), X).result(), 2 * X)


def test_arrays_in_containers_are_uploaded_and_other_values_are_not(pool):
    Pair = collections.namedtuple("Pair", "left right")

    @on_device
    def task(tree, ordered, *, scale):
        left, right = tree["pair"].left, tree["pair"].right[0]
        return (left.get() + right.get() + ordered["a"].get()) * scale, type(scale), tree["name"]

    tree, ordered = {"pair": Pair(X, [X]), "name": "n"}, collections.OrderedDict(a=X)
    total, *others = pool.submit(task, tree, ordered, scale=np.float32(2)).result()
    assert_equal(total, 6 * X)
    assert others == [np.float32, "n"]


VIEWS = {
    "row": lambda x: x[2],
    "rows": lambda x: x[1:3],
    "column": lambda x: x[:, 1],
    "steps": lambda x: x[::2, 1::3],
    "backwards": lambda x: x[::-1, ::-2],
    "transposed": lambda x: x.T,
    "reshaped": lambda x: x.reshape(2, -1),
    "retyped": lambda x: x.view(np.int32),
    "empty": lambda x: x[2:2],
}


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("repeats", [1, 5000])
def test_a_view_comes_back_as_numpy_would_give_it(pool, name, repeats):
    view, x = VIEWS[name], np.tile(X, repeats)
    for result in pool.map(on_device(view), [x] * 5):
        assert_equal(result, view(x))
    assert_equal(pool.submit(on_device(lambda x: view(x + x)), x).result(), view(x + x))


def test_device_arrays_come_back_from_anywhere_in_a_result(pool):
    @dataclasses.dataclass
    class Report:
        total: object
        parts: dict

    @on_device
    def task(x):
        import pyopencl.array

        class Tagged(pyopencl.array.Array):
            pass

        tagged = Tagged(x.queue, x.shape, x.dtype, data=x.data)
        return Report(pyopencl.array.sum(x), {"tagged": [tagged], "host": np.ones(2), "n": 3})

    report = pool.submit(task, X).result()
    assert_equal(report.total, np.array(X.sum()))
    assert_equal(report.parts["tagged"][0], X)
    assert_equal(report.parts["host"], np.ones(2))
    assert report.parts["n"] == 3


def test_arrays_from_another_queue_or_context_or_with_no_queue(pool):
    @on_device
    def task(x):
        import pyopencl as cl
        import pyopencl.array

        # Intel's runtime frees a context that only a queue refers to.
        context = gpupool.current().state["context"] = cl.Context(x.context.devices)
        queues = cl.CommandQueue(x.context), cl.CommandQueue(context)
        others = [pyopencl.array.to_device(queue, x.get()) * 2 for queue in queues]
        return *others, (x * 2).with_queue(None), others[1].T.T, others[1].with_queue(None)

    for result in pool.submit(task, X).result():
        assert_equal(result, 2 * X)


def test_methods_callable_objects_and_partials_inside_the_decorator(pool):
    class Scaler:
        factor = np.float32(3)

        @on_device
        def apply(self, x):
            return self.factor * x.get()

        __call__ = apply

    for task in (Scaler().apply, Scaler(), on_device(partial(Scaler.apply, Scaler()))):
        assert_equal(pool.submit(task, X).result(), 3 * X)


def test_called_directly_it_is_the_function():
    @on_device
    def twice(x):
        """Doubles."""
        return 2 * x

    assert (twice(4), twice.__name__, twice.__doc__) == (8, "twice", "Doubles.")
    with pytest.raises(TypeError, match="takes a function"):
        on_device(3)


def test_an_array_of_objects_is_refused(pool):
    with pytest.raises(TypeError, match="dtype object cannot go to a device"):
        pool.submit(on_device(lambda x: x), np.array([None])).result()


def test_build_gives_a_cached_program_with_cached_kernels(pool):
    @on_device
    def bump(x):
        worker = gpupool.current()
        program = worker.build(BUMP)
        program.bump(worker.queue, (x.size,), None, x.data)
        first = worker.state.setdefault("bump", program.bump)
        return x, first is program.bump, worker.build(BUMP, "-DOTHER") is program

    for n, (y, same, mixed_up) in enumerate(pool.map(bump, [X + n for n in range(50)])):
        assert_equal(y, X + n + 1)
        assert (same, mixed_up) == (True, False)


def test_current_describes_the_worker(pool, device):
    def describe():
        import pyopencl as cl

        worker = gpupool.current()
        platform, index = worker.address
        handle = cl.get_platforms()[platform].get_devices()[index]
        assert worker.context.devices == [handle] == cl.create_some_context().devices
        assert worker.queue.context == worker.context
        unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        assert not worker.queue.properties & unordered
        assert worker.allocator(16) is not None
        lasting = tuple(map(id, (worker.context, worker.queue, worker.allocator, worker.state)))
        return worker.device, handle.name.strip(), worker.index, worker.block, lasting

    first = pool.submit(describe).result()
    assert first[:4] == (device, device.name, 0, None)
    assert pool.submit(on_device(describe)).result() == first


def test_current_outside_a_task_is_an_error():
    with pytest.raises(gpupool.GpuPoolError, match="only inside a task"):
        gpupool.current()


@pytest.mark.parametrize("decorate", [on_device, lambda function: function], ids=["device", "host"])
def test_pyopencls_errors_become_the_pools(pool, device, decorate):
    def own_build():
        import pyopencl as cl

        cl.Program(gpupool.current().context, "kernel void k() { oops; }").build()

    def empty_buffer():
        import pyopencl as cl

        cl.Buffer(gpupool.current().context, cl.mem_flags.READ_WRITE, 0)

    def wrapped():
        try:
            empty_buffer()
        except Exception as error:
            raise LookupError("no buffer") from error

    pid = pool.workers[0].pid
    for build in (own_build, lambda: gpupool.current().build("\nkernel void k() { oops; }")):
        error = pool.submit(decorate(build)).exception()
        assert (type(error), error.device, "oops" in error.log) == (BuildError, device, True)
    (error,) = pool.starmap(decorate(empty_buffer), [()], return_exceptions=True)
    assert (type(error), error.code, error.index) == (DeviceError, -61, 0)
    error = pool.submit(decorate(wrapped)).exception()
    assert (type(error), type(error.__cause__)) == (LookupError, DeviceError)
    assert pool.submit(os.getpid).result() == pid


def test_a_failure_among_many_rows_touches_no_other(pool):
    @on_device
    def task(x, n):
        y = x + np.float32(n)
        return y if n % 7 else y[99]

    results = pool.map(task, [X] * 100, range(100), return_exceptions=True)
    for n, result in enumerate(results):
        assert np.array_equal(result, X + n) if n % 7 else type(result) is IndexError
