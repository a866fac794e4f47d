"""What the hardware can do: no pool can move ordinary arrays faster."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl

from benchmarks import names, plain
from benchmarks.bench import each
from benchmarks.jobs import CORES, GIB, equal_to, on_threads, slices


def ceilings(bench):
    """The threaded memory copy, and on a GPU the pinned two-way copy."""
    job = bench.jobs.array(names.COPY, GIB).but(check=equal_to(np.asarray))
    (length,) = job.lengths
    parts, used = slices(0, length, -(-length // CORES)), np.empty(length, np.float32)
    with ThreadPoolExecutor(CORES) as threads:

        def copy(x, y):
            list(threads.map(lambda part: np.copyto(y[part], x[part]), parts))
            return y

        bench.time(job, "threads, into used memory", each(lambda x: copy(x, used)), passes=3)
        fresh = each(lambda x: copy(x, np.empty_like(x)))
        bench.time(job, "threads, into new memory", fresh, passes=3)
    if bench.gpu:
        pinned_copy(bench, job)


def pinned_copy(bench, job):
    """One buffer goes up while the one that went up before comes down."""
    context, (x,) = plain.lane(bench.place).context, job.inputs()
    up, down = cl.CommandQueue(context), cl.CommandQueue(context)
    source, target = _pinned_like(up, x), _pinned_like(down, x)
    buffers = [cl.Buffer(context, cl.mem_flags.READ_WRITE, x.nbytes) for _ in range(2)]
    parts = slices(0, x.size, 1 << 22)
    on_threads(lambda part: np.copyto(source[part], x[part]), parts)
    cl.enqueue_copy(down, buffers[1], source)

    def both_ways(_):
        upload = cl.enqueue_copy(up, buffers[0], source, is_blocking=False)
        up.flush()
        cl.enqueue_copy(down, target, buffers[1])
        upload.wait()
        buffers.reverse()
        return [target]

    def check_and_clear(_, results):
        job.check([x], results)
        on_threads(lambda part: target[part].fill(0), parts)

    bench.time(job.but(check=check_and_clear), names.PINNED, both_ways, passes=4)


def _pinned_like(queue, x):
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
    buffer = cl.Buffer(queue.context, flags, x.nbytes)
    access = cl.map_flags.READ | cl.map_flags.WRITE
    return cl.enqueue_map_buffer(queue, buffer, access, 0, x.shape, x.dtype)[0]
