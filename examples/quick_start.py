"""The four kinds of task, each run on the pool and checked against NumPy."""

from functools import partial

import numpy as np

import gpupool


@gpupool.fuse
def formula(x, gain):
    """NumPy calls, which become one kernel."""
    return gain * np.abs(x) + 1


kernel = gpupool.Kernel("""
    kernel void amplify(global const float *x, float gain, global float *y) {
        size_t i = get_global_id(0);
        y[i] = gain * fabs(x[i]) + 1;
    }
""")


@gpupool.on_device
def device_function(x, gain):
    """Gets and returns pyopencl arrays."""
    return np.float32(gain) * abs(x) + np.float32(1)


def plain_function(x, gain):
    """Gets NumPy arrays, as with multiprocessing, and may use any OpenCL library."""
    return gain * np.abs(x) + 1


TASKS = {
    "fuse": formula,
    "Kernel": kernel,
    "on_device": device_function,
    "plain function": plain_function,
}

signals = np.random.default_rng(0).standard_normal((16, 250_000), np.float32)
expected = 3 * np.abs(signals) + 1

with gpupool.Pool() as pool:
    for worker in pool.workers:
        print(f"process {worker.pid} runs {worker.device}")

    for name, task in TASKS.items():
        results = pool.map(partial(task, gain=3), signals)
        np.testing.assert_allclose(results, expected, rtol=1e-6)
        print(f"{name:<15} {len(results)} arrays match NumPy")

    with pool.batch(progress="batch") as batch:
        for gain in range(8):
            batch.submit(kernel, signals[0], gain)
    sweep = [gain * np.abs(signals[0]) + 1 for gain in range(8)]
    np.testing.assert_allclose(batch.results, sweep, rtol=1e-6)
    print("All results are right.")
