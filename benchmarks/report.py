"""Turn saved results into Markdown tables, which are printed, and a chart.

Files from the same device are merged: a later file's sections replace an earlier one's.
"""

import argparse

from benchmarks import names
from benchmarks.results import Results
from benchmarks.targets import number, verdicts

_COMPARED = [
    names.LARGE,
    names.MEDIUM,
    names.SMALL,
    names.NUMPY_LARGE,
    names.ONE_CALL,
    names.FORMULA,
]
_MATRIX_SECTIONS = ("matrix", "huge")
_OURS, _THEIRS = "#1f6fb4", "#a9adb3"


def merge(paths):
    runs = {}
    for results in map(Results.load, paths):
        about = results.about
        key = tuple(about[name] for name in ("device", "platform", "cores", "scale"))
        if earlier := runs.get(key):
            earlier.update(results)
            earlier.about["command"] += "`, `" + about["command"]
        else:
            runs[key] = results
    return list(runs.values())


def table(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    cells = [[" ".join(str(cell).split()).replace("|", r"\|") for cell in line] for line in lines]
    return (
        f"### {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in cells) if rows else ""
    )


def grid(title, timings, cell):
    """Contenders down the side, and jobs across the top."""
    works = list(dict.fromkeys(timing.work for timing in timings))
    cells = {(timing.who, timing.work): cell(timing) for timing in timings}
    whos = dict.fromkeys(timing.who for timing in timings)
    rows = [[who, *(cells.get((who, work), "") for work in works)] for who in whos]
    return table(title, ["", *works], rows)


def duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{number(seconds / size)} {unit}"
    return f"{number(seconds * 1e6)} µs"


def _shown_seconds(timing):
    return timing.each if timing.work == names.ONE_CALL else timing.seconds


def _time_and_workers(timing):
    return duration(_shown_seconds(timing)) + (f" (x{timing.workers})" if timing.workers else "")


def _rate(timing):
    return number(timing.rate / 1e9) if timing.rate >= 1e8 else ""


def _warm_and_first(timing):
    first = duration(timing.first / timing.tasks)
    return f"{duration(timing.each)} ({first})" if timing.checked_passes > 1 else f"({first})"


def markdown(results):
    heading = (
        "## {device}\n\n{platform}; {cores} cores, {memory_gib} GiB; Python {python}, "
        "NumPy {numpy}, pyopencl {pyopencl}; scale {scale:g}. Measured by `{command}`.\n"
    ).format(**results.about)
    mapped = [t for t in results.timings if t.section in ("throughput", "latency", "pools")]
    matrix = [t for t in results.timings if t.section in _MATRIX_SECTIONS]
    others = [
        [t.work, t.label, duration(t.seconds), duration(t.first), _rate(t)]
        for t in results.timings
        if t not in mapped and t not in matrix
    ]
    figures = [[figure.name, f"{number(figure.value)} {figure.unit}"] for figure in results.figures]
    problems = [
        [p.section, p.what, "failed" if p.failed else "skipped", p.reason] for p in results.problems
    ]
    parts = [
        heading,
        table("Targets", ["Target", "Goal", "Measured", ""], list(verdicts(results))),
        grid("Against the alternatives, each at its best worker count", mapped, _time_and_workers),
        table("Other jobs", ["Job", "Run by", "Warm", "First pass", "GB/s"], others),
        table("Other figures", ["Figure", "Measured"], figures),
        *(
            grid(
                f"Time for each {layout} array or block: warm (first pass)",
                [t for t in matrix if t.work.endswith(layout)],
                _warm_and_first,
            )
            for layout in ("uniform", "ragged", "strided")
        ),
        table("Not measured", ["Section", "What", "", "Why"], problems),
    ]
    return "\n".join(filter(None, parts))


def draw(runs, path):
    """A panel for each job, with a bar for each contender."""
    from matplotlib.figure import Figure

    columns = 3
    rows = -(-len(_COMPARED) // columns)
    figure = Figure((13, 2.7 * rows * len(runs)), layout="constrained")
    for results, part in zip(runs, figure.subfigures(len(runs), squeeze=False).flat, strict=True):
        part.suptitle("{device}, {cores} cores: shorter is better".format(**results.about))
        for work, axes in zip(_COMPARED, part.subplots(rows, columns).flat, strict=True):
            _draw_job(axes, work, [timing for timing in results.timings if timing.work == work])
    figure.savefig(path, dpi=110)


def _draw_job(axes, work, timings):
    if not timings:
        axes.set_axis_off()
        return
    timings = sorted(timings, key=_shown_seconds, reverse=True)
    seconds = [_shown_seconds(timing) for timing in timings]
    colours = [_OURS if timing.who.startswith("gpupool") else _THEIRS for timing in timings]
    bars = axes.barh([timing.label for timing in timings], seconds, color=colours)
    axes.bar_label(bars, list(map(duration, seconds)), padding=3, fontsize=9)
    axes.set(xticks=[], xlim=(0, 1.3 * seconds[0]))
    axes.set_title(work, loc="left", fontsize=10, fontweight="bold")
    axes.tick_params(length=0, labelsize=9)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="+", help="made by python -m benchmarks --out")
    parser.add_argument("--chart", help="the PNG file to write")
    options = parser.parse_args()
    runs = merge(options.files)
    print("\n".join(map(markdown, runs)), end="")
    if options.chart:
        draw(runs, options.chart)


if __name__ == "__main__":
    main()
