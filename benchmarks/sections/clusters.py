"""`ClusterPool` on a Dask cluster over loopback."""

from benchmarks import cluster, names
from benchmarks.bench import Skipped

_FIGURES = {
    "ratio": (names.CLUSTER, 1, "x"),
    "pool_seconds": ("those tasks through ClusterPool", 1, "s"),
    "dask_seconds": ("those tasks through bare Dask", 1, "s"),
    "seconds_per_call": ("a cluster's time for one call, there and back", 1e3, "ms"),
    "seconds_per_task": ("a cluster's time for each Dask task of a long map", 1e3, "ms"),
    "seconds_per_row": ("a cluster's time for each row of a batched map", 1e6, "us"),
    "seconds_per_byte": ("a cluster's time for each GB moved", 1e9, "s"),
}


def overhead(bench):
    """`ClusterPool` against bare Dask. Its size does not follow --scale."""
    if not bench.peers:
        raise Skipped("--no-peers")
    measured = cluster.measure(bench.device)
    for key, (name, factor, unit) in _FIGURES.items():
        bench.figure(name, measured[key] * factor, unit)
