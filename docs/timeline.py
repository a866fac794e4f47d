"""Runs a traced job on the default device, and draws its trace.

python docs/timeline.py [picture.png]
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import gpupool

ARRAYS, ARRAY_MIB = 32, 16
LANES = {
    "copy in": "#4c78a8",
    "upload": "#72b7b2",
    "compute": "#e45756",
    "download": "#54a24b",
    "copy out": "#b279a2",
}


@gpupool.fuse
def damped(x):
    return np.exp(-x * x) * np.sin(3 * x)


def traced_job():
    """The device, and the spans of one warm pass."""
    x = np.linspace(-4, 4, ARRAY_MIB << 18, dtype=np.float32)
    arrays = [x + n for n in range(ARRAYS)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        with gpupool.Pool(trace=path) as pool:
            worker = pool.workers[0]
            first = pool.options(device=worker)
            for _ in range(3):  # the first passes build the kernel and touch the memory
                results = None  # freeing them takes time, too
                before = pool.stats()
                results = first.map(damped, arrays)
            print(pool.stats() - before)
        events = json.loads(path.read_text())["traceEvents"]
    assert all(np.allclose(y, damped(x), atol=1e-5) for x, y in zip(arrays, results, strict=True))
    spans = [event for event in events if event["ph"] == "X"]
    return worker.device, [span for span in spans if span["ts"] >= before.elapsed * 1e6]


def draw(device, spans, path):
    began = min(span["ts"] for span in spans)
    figure = Figure(figsize=(10, 4), layout="constrained")
    axes = figure.subplots()
    for row, (lane, colour) in enumerate(LANES.items()):
        ours = [span for span in spans if lane in (span["cat"], span["name"])]
        threads = sorted({span["tid"] for span in ours})
        for position, thread in enumerate(threads):
            bars = [((s["ts"] - began) / 1e3, s["dur"] / 1e3) for s in ours if s["tid"] == thread]
            height = 0.8 / len(threads)
            # Shades tell neighbours apart; an outline would cover the shortest spans.
            shades = [(colour, 1.0), (colour, 0.6)]
            axes.broken_barh(bars, (row - 0.4 + position * height, height), facecolors=shades)
    axes.set_yticks(range(len(LANES)), LANES)
    axes.set(xlabel="milliseconds", xlim=(0, None), ylim=(len(LANES) - 0.5, -0.5))
    axes.set_title(f"pool.map over {ARRAYS} arrays of {ARRAY_MIB} MiB on {device.name}", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", default=Path(__file__).with_suffix(".png"))
    picture = parser.parse_args().picture
    draw(*traced_job(), picture)
