"""A short form of the benchmark's soak."""

import runpy
from pathlib import Path

soak = runpy.run_path(Path(__file__).parent.parent / "benchmarks" / "soak.py")["soak"]


def test_every_result_is_exact_while_workers_are_killed_and_stopped(cpu):
    found = soak(12_000, 1, cpu)
    assert found["exact"] == 12_000
    assert found["restarts"] > 0
    assert found["retired"] == 0
    # Lowest values, since a sample may catch a round's arrays or a worker's replacement.
    for measure, margin in (("memory_mib", 50), ("descriptors", 25)):
        samples = found[measure]
        assert min(samples[-3:]) <= max(samples[:3]) + margin, found
