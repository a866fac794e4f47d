"""The parts of a run, in their order. Each is a function of a `Bench`."""

from benchmarks.sections import (
    actors,
    blocks,
    ceilings,
    clusters,
    costs,
    faults,
    latency,
    mapping,
    matrix,
)

SECTIONS = {
    # These two come before the caller has loaded a driver for the peers in its own process.
    "startup": latency.startup,
    "idle": costs.idle,
    "throughput": mapping.throughput,
    "latency": latency.round_trip,
    "compute": latency.compute,
    "ceilings": ceilings.ceilings,
    "blocks": blocks.one_array,
    "fuse": blocks.formula,
    "mixed": blocks.added_cpu,
    "files": blocks.out_of_core,
    "actors": actors.actors,
    "trace": costs.tracing,
    "scaling": costs.scaling,
    "memory": costs.memory,
    "coordinator": costs.coordinator,
    "faults": faults.recovery,
    "pools": mapping.other_pools,
    "cluster": clusters.overhead,
    "matrix": matrix.matrix,
    "huge": matrix.huge,
    "soak": faults.endurance,
}
