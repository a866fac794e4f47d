"""The parts of a run, in their order. Each is a function of a `Bench`."""

from benchmarks.sections import ceilings, latency, mapping

SECTIONS = {
    "startup": latency.startup,
    "throughput": mapping.throughput,
    "latency": latency.round_trip,
    "compute": latency.compute,
    "ceilings": ceilings.ceilings,
    "pools": mapping.other_pools,
}
