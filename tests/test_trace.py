"""Pool(trace=path)."""

import itertools
import json
import os
import signal
import subprocess
import sys
import time
import tracemalloc
import types
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import gpupool
from gpupool.diagnostics.trace import Trace

CHUNK = types.SimpleNamespace(id=1, worker=0, count=1)


def read(path):
    """The spans and the marks, once the file has been held to Perfetto's rules."""
    events = json.loads(path.read_text())["traceEvents"]
    lanes = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert len({thread for _, thread in lanes}) == len(lanes)
    spans, marks = ([event for event in events if event["ph"] == kind] for kind in "Xi")
    threads = defaultdict(list)
    for span in spans:
        assert span["ts"] >= 0 and span["dur"] >= 0
        assert lanes[span["pid"], span["tid"]] == span["cat"]
        threads[span["tid"]].append((span["ts"], span["ts"] + span["dur"]))
    for times in threads.values():
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(sorted(times)))
    return spans, marks


def test_each_step_has_its_lane(device, tmp_path):
    path = tmp_path / "trace.json"
    with gpupool.Pool([device], trace=path) as pool:
        pool.map(gpupool.fuse(lambda x: np.sin(x)), [np.ones(1 << 20, np.float32)] * 24)
    spans, marks = read(path)
    stats = pool.stats()
    lanes = {"staging", "compute"} | ({"upload", "download"} if device.kind == "gpu" else set())
    assert {span["cat"] for span in spans} >= lanes and not marks
    computing = [span for span in spans if span["cat"] == "compute"]
    seconds = sum(span["dur"] for span in computing) / 1e6
    assert seconds == pytest.approx(stats.compute, rel=0.2, abs=1e-3)
    # The device's clock is mapped to the host's: a kernel runs after its inputs are staged.
    staged = {s["args"]["chunk"]: s["ts"] for s in spans if s["name"] == "copy in"}
    assert all(staged[s["args"]["chunk"]] <= s["ts"] <= stats.elapsed * 1e6 for s in computing)


def test_workers_have_their_own_lanes_and_faults_are_marked(cpu, tmp_path):
    def odd():
        return 1

    odd.__qualname__ = name = 'a"},\n{\\ <é> %s \ud800'
    path = tmp_path / "trace.json"
    with gpupool.Pool([cpu, cpu], retries=0, trace=str(path)) as pool:
        pool.run_everywhere(odd)
        second = pool.options(device=pool.workers[1])
        second.submit(lambda: 1 / 0).exception()
        second.submit(os._exit, 7).exception()
        second.options(task_timeout=0.2).submit(time.sleep, 600).exception()
    spans, marks = read(path)
    assert {span["pid"] for span in spans if span["name"] == name} == {1, 2}
    assert [(m["name"], m["pid"]) for m in marks] == [("error", 2), ("crash", 2), ("hang", 2)]
    assert "status 7" in marks[1]["args"]["worker"]


def test_overlapping_copies_get_threads_of_their_own(cpu, tmp_path):
    trace = Trace([cpu], path := tmp_path / "trace.json")
    times = [(1, 3), (2, 4), (0, 5), (4, 6), (5, 7)]
    for start, end in times:
        trace.copied(CHUNK, True, trace.began + start, trace.began + end)
    trace.close()
    spans, _ = read(path)
    assert [(round(s["ts"] / 1e6), round((s["ts"] + s["dur"]) / 1e6)) for s in spans] == times


def test_memory_does_not_grow_with_the_trace(cpu, tmp_path):
    trace = Trace([cpu], path := tmp_path / "trace.json")
    tracemalloc.start()
    for n in range(30_000):
        trace.copied(CHUNK, True, trace.began + n * 2e-6, trace.began + n * 2e-6 + 1e-6)
        trace.tick(trace.began)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    trace.close()
    assert peak < 1 << 20 < path.stat().st_size and len(read(path)[0]) == 30_000


def test_a_killed_caller_leaves_a_valid_trace(script, cpu, tmp_path):
    source = f"""
        import os, gpupool
        pool = gpupool.Pool([{cpu.index}], trace="trace.json")
        pool.map(abs, range(1000), chunksize=1)
        os.kill(os.getpid(), 9)
    """
    assert script(source, check=False).returncode == -signal.SIGKILL
    assert len(read(tmp_path / "trace.json")[0]) > 1000


def test_a_full_disk_ends_the_trace_and_not_the_job(script, cpu, tmp_path):
    done = script(f"""
        import resource, gpupool
        with gpupool.Pool([{cpu.index}], trace="trace.json") as pool:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
            assert pool.map(abs, range(1000), chunksize=1) == list(range(1000))
    """)
    assert done.stderr.count("trace.json ends here") == 1
    assert read(tmp_path / "trace.json")[0]


def test_a_bad_path_is_an_error_at_the_start(cpu, tmp_path):
    with pytest.raises(FileNotFoundError):
        gpupool.Pool([cpu], trace=tmp_path / "missing/trace.json").start()


def test_the_script_in_the_docs_draws_a_picture(tmp_path):
    pytest.importorskip("matplotlib")
    script, picture = Path(__file__).parent.parent / "docs/timeline.py", tmp_path / "picture.png"
    subprocess.run([sys.executable, script, picture], check=True)
    assert picture.read_bytes().startswith(b"\x89PNG")
