"""Progress bars, in a terminal and in a notebook."""

import contextlib
import json
import os
import pty
import re
import subprocess
import sys
import termios
import time

import pytest

from gpupool import BatchError


def run_batch(pool, fn, items, progress):
    with pool.batch(progress=progress) as batch:
        batch.map(fn, items)
    return batch.results


CALLS = {
    "map": lambda pool, fn, items, progress: pool.map(fn, items, progress=progress),
    "starmap": lambda pool, fn, xs, progress: pool.starmap(
        fn, [[x] for x in xs], progress=progress
    ),
    "imap": lambda pool, fn, items, progress: list(pool.imap(fn, items, progress=progress)),
    "unordered": lambda pool, fn, xs, progress: [*pool.imap_unordered(fn, xs, progress=progress)],
    "batch": run_batch,
}


def last_frame(capsys):
    out, err = capsys.readouterr()
    assert out == ""
    return err.rstrip().split("\r")[-1]


@pytest.mark.parametrize("call", CALLS)
def test_a_bar_ends_full_and_is_shown_only_on_request(every, capsys, call):
    assert sorted(CALLS[call](every, abs, range(30), False)) == list(range(30))
    assert last_frame(capsys) == ""
    assert sorted(CALLS[call](every, abs, range(30), "frames")) == list(range(30))
    assert re.match(r"frames: 100%.* 30/30 ", last_frame(capsys))
    assert CALLS[call](every, abs, [], True) == []


@pytest.mark.parametrize("call", CALLS)
def test_a_failed_job_does_not_look_finished(every, capsys, call):
    with pytest.raises((ZeroDivisionError, BatchError)):
        CALLS[call](every, lambda n: time.sleep(0.05) or 1 / n, range(200), True)
    assert int(re.search(r"(\d+)/\d+", last_frame(capsys))[1]) < 200


@pytest.mark.parametrize("call", ["map", "imap"])
def test_failures_that_are_returned_count_as_done(every, capsys, call):
    items = [1, 0, (n for n in "unpicklable")]
    list(getattr(every, call)(lambda n: 1 / n, items, progress=True, return_exceptions=True))
    assert "3/3" in last_frame(capsys)


def test_a_generator_is_counted_with_no_total(every, capsys):
    every.map(abs, (n for n in range(7)), progress=True)
    assert last_frame(capsys).startswith("7task")


def test_the_bar_moves_in_a_terminal():
    source = """if True:
        import time, gpupool
        with gpupool.Pool("cpu") as pool:
            pool.map(time.sleep, [0.1] * 20, progress=True)
    """
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 60))
    shown = b""
    with subprocess.Popen([sys.executable, "-c", source], stderr=terminal) as process:
        os.close(terminal)
        with open(screen, "rb", buffering=0) as output, contextlib.suppress(OSError):
            while data := output.read(4096):
                shown += data
    counts = [int(count) for count in re.findall(rb"(\d+)/20", shown)]
    assert process.returncode == 0
    assert (counts[0], counts[-1], counts) == (0, 20, sorted(counts))
    assert len(set(counts)) > 3
    assert shown.count(b"\n") == 1
    assert max(map(len, shown.decode().split("\r"))) <= 60


NOTEBOOK = """
import json, nbclient, nbformat

cells = [
    "import time, numpy as np, gpupool; pool = gpupool.Pool('cpu'); SCALE = 2",
    "def task(n): time.sleep(0.05); return SCALE * np.abs(n)",
    "assert pool.map(task, range(6), progress='<b>x</b>') == list(range(0, 12, 2))",
    "SCALE = 3",
    "with pool.batch(progress=True) as batch: batch.map(task, range(9))",
    "assert batch.results[-1] == 24; pool.close()",
]
notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
client = nbclient.NotebookClient(notebook, timeout=100)
client.km = client.create_kernel_manager()
client.km.transport = "ipc"
client.execute(cleanup_kc=True)
print(json.dumps(notebook))
"""


def test_a_notebook_gets_widgets(script, tmp_path):
    for package in ("nbclient", "ipykernel", "ipywidgets"):
        pytest.importorskip(package)
    home = {"IPYTHONDIR": str(tmp_path), "JUPYTER_RUNTIME_DIR": str(tmp_path)}
    notebook = json.loads(script(NOTEBOOK, env=home).stdout)
    outputs = [output for cell in notebook["cells"] for output in cell["outputs"]]
    assert [output["output_type"] for output in outputs] == ["display_data"] * 2
    (widgets,) = notebook["metadata"]["widgets"].values()
    states = [widget["state"] for widget in widgets["state"].values()]
    bars = [(s["value"], s["max"], s["bar_style"]) for s in states if "bar_style" in s]
    assert bars == [(6, 6, "success"), (9, 9, "success")]
    labels = [state["value"] for state in states if state["_model_name"] == "HTMLModel"]
    assert labels[0].startswith("&lt;b&gt;x")
