"""The benchmark runs, checks its results and reports them. Nothing here depends on speed."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

from benchmarks import jobs, kernels, names  # noqa: E402
from benchmarks.results import Results, Timing  # noqa: E402
from benchmarks.targets import verdicts  # noqa: E402

TINY = ["--scale", "0.001", "--passes", "1"]


def python(*arguments, status=0):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def run(cpu, tmp_path_factory):
    """What a tiny run printed, and the file that it saved."""
    for peer in ("joblib", "distributed", "numexpr", "matplotlib"):
        pytest.importorskip(peer)
    path = tmp_path_factory.mktemp("benchmark") / "run.json"
    # The cluster's jobs do not shrink with the scale.
    options = ["--skip", "cluster", "--device", cpu.index, "--seed", 1, "--out", path]
    return python("-m", "benchmarks", *TINY, *options), path


@pytest.mark.timeout(600)
def test_a_tiny_run_measures_and_judges_every_target(run):
    printed, path = run
    results = Results.load(path)
    assert [problem.section for problem in results.problems] == ["mixed"]  # it needs a GPU
    assert all(timing.checked_passes >= 1 and timing.seconds > 0 for timing in results.timings)
    assert all(str(timing) in printed for timing in results.timings)
    judged = {text: verdict for text, _, _, verdict in verdicts(results)}
    assert judged.pop(names.CLUSTER) == "not measured"
    assert all(verdict in ("met", "MISSED") and text in printed for text, verdict in judged.items())
    interfaces = {t.who.split()[0] for t in results.timings if t.section == "matrix"}
    assert interfaces == {"map", "imap", "submit", "batch", "map_blocks", "map_reduce", "actor"}


@pytest.mark.timeout(600)
def test_the_report_takes_a_later_files_sections_and_draws_a_chart(run, tmp_path):
    _, path = run
    later = Results(Results.load(path).about, sections={"ceilings": 0})
    later.add(Timing("ceilings", names.COPY, "a later | copy", 1, 1, 1, 1, 4))
    later.save(tmp_path / "later.json")
    chart = tmp_path / "chart.png"
    tables = python("-m", "benchmarks.report", path, tmp_path / "later.json", "--chart", chart)
    assert r"a later \| copy" in tables and "into new memory" not in tables
    assert tables.count("### Targets") == 1 and "| joblib |" in tables
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_a_wrong_result_fails_the_run_and_a_missing_peer_is_skipped(cpu, tmp_path):
    sabotage = """
import runpy, sys
from benchmarks import tasks
tasks.AFFINE["callable"] = lambda x: 2 * x + 1 + (x.size > 64 and x == x.max())
sys.modules["numexpr"] = None
runpy.run_module("benchmarks", run_name="__main__")
"""
    path = tmp_path / "run.json"
    only = ["--only", "latency", "fuse"]
    python("-c", sabotage, *TINY, *only, "--device", cpu.index, "--out", path, status=1)
    results = Results.load(path)
    wrong, missing = results.problems
    assert wrong.failed and "callable" in wrong.what and "WrongResult" in wrong.reason
    assert not missing.failed and missing.what == "numexpr"
    timed = {timing.who for timing in results.timings}
    assert "gpupool callable" not in timed and {names.PLAIN, "NumPy"} <= timed


@pytest.mark.parametrize("size", [256, 4 * jobs.MIB])
def test_the_check_sees_one_wrong_element_and_a_stale_result(size):
    job = jobs.Jobs(scale=1, seed=2).arrays("job", size, 4 * size, ragged=True, strided=True)
    results = [kernels.affine(x) for x in job.inputs(0)]
    job.check(job.inputs(0), results)
    for inputs, wrong in [(job.inputs(1), results), (job.inputs(0), results[:-1])]:
        with pytest.raises(jobs.WrongResult):
            job.check(inputs, wrong)
    results[-1][-1] = np.nextafter(results[-1][-1], np.float32(9))
    with pytest.raises(jobs.WrongResult):
        job.check(job.inputs(0), results)


def test_a_target_compares_with_the_best_other_pool():
    results = Results({"kind": "gpu"})
    for who, seconds in [("gpupool callable", 1), ("joblib", 9), ("Dask", 2)]:
        results.add(Timing("pools", names.NUMPY_LARGE, who, seconds, seconds, 1, 64, 1))
    judged = [row[1:] for row in verdicts(results) if row[3] != "not measured"]
    assert judged == [(">= 3x", "2x", "MISSED")]
