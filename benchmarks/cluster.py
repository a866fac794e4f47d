"""What a cluster costs: ClusterPool against bare Dask, on two Dask workers over loopback."""

import functools
import statistics
import time

import numpy as np

_DASK_WORKERS = 2
_PASSES = 3
_TASK_SECONDS = 0.1


def measure(device) -> dict[str, float]:
    """Each Dask worker's pool opens `device`, a DeviceInfo. All times are medians, in seconds.

    pool_seconds, dask_seconds   40 tasks of 100 ms each way; `ratio` is the first over the second
    seconds_per_call             one task that does nothing, from submit to result
    seconds_per_task             in a long map of those, each in a Dask task of its own
    seconds_per_row              the same, with the usual batching
    seconds_per_byte             16 MiB arrays there and back, for each byte moved either way
    """
    from distributed import Client, LocalCluster

    from gpupool.dask import ClusterPool

    # The task waits, as for a GPU, so that the cluster's own processes do not slow it.
    def work(x):
        time.sleep(_TASK_SECONDS)
        return 2 * x + 1

    def nothing(x):
        return x

    small = [np.full(1024, n, np.float32) for n in range(40)]
    worked = [2 * x + 1 for x in small]
    large = [np.full(4 << 20, n, np.float32) for n in range(12)]
    few, many = list(range(200)), list(range(10_000))

    # With one thread each, both sides run as many tasks at once.
    with (
        LocalCluster(
            n_workers=_DASK_WORKERS,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            memory_limit=0,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
        ClusterPool(client, devices=[device]) as pool,
    ):
        echo = functools.partial(pool.map, nothing)
        through_pool = _seconds(lambda: pool.map(work, small), worked)
        through_dask = _seconds(lambda: client.gather(client.map(work, small, pure=False)), worked)
        calls = _seconds(lambda: [pool.submit(nothing, n).result() for n in few[:20]], few[:20])
        return {
            "pool_seconds": through_pool,
            "dask_seconds": through_dask,
            "ratio": through_pool / through_dask,
            "seconds_per_call": calls / 20,
            "seconds_per_task": _seconds(lambda: echo(few, chunksize=1), few) / len(few),
            "seconds_per_row": _seconds(lambda: echo(many), many) / len(many),
            "seconds_per_byte": _seconds(lambda: echo(large), large)
            / (2 * sum(x.nbytes for x in large)),
        }


def _seconds(job, expected):
    times = []
    for _ in range(1 + _PASSES):
        began = time.perf_counter()
        results = job()
        times.append(time.perf_counter() - began)
        if len(results) != len(expected) or not all(map(np.array_equal, results, expected)):
            raise AssertionError("the cluster gave a wrong result")
    return statistics.median(times[1:])  # the first pass warms up
