"""Measure gpupool, its peers and the hardware, check every result, and judge the targets."""

import argparse
import importlib.metadata
import platform
import shlex
import signal
import sys
import time

import psutil

import gpupool
from benchmarks.bench import Bench
from benchmarks.jobs import CORES, GIB
from benchmarks.results import Results
from benchmarks.sections import SECTIONS
from benchmarks.targets import verdicts
from gpupool.devices.selection import for_pool, from_environment


class OutOfTime(BaseException):
    """Not an Exception, so that it ends the section and not just one measurement."""


def parse_arguments():
    listing = [f"  {name:<12}{run.__doc__.splitlines()[0]}" for name, run in SECTIONS.items()]
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["sections:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    sections = {"nargs": "+", "choices": SECTIONS, "metavar": "SECTION"}
    add("--only", **sections, default=list(SECTIONS), help="run these, in this order")
    add("--skip", **sections, default=[], help="leave these out")
    add("--device", help='"gpu", "cpu", an index or part of a name (default: as Pool())')
    add("--scale", type=float, default=1.0, help="shrink every job, to 0.001 for a smoke run")
    add("--seed", type=int, default=0, help="any but 0 draws sizes near the round ones")
    add("--no-peers", dest="peers", action="store_false", help="compare with plain pyopencl only")
    add("--passes", type=int, default=15, help="the most warm passes of a job")
    add("--timeout", type=int, default=400, help="give up on a section after this many seconds")
    add("--out", help="a JSON file, rewritten after each result")
    options = parser.parse_args()
    if not 0 < options.scale <= 1:
        parser.error("--scale is above 0, and at most 1")
    if options.seed < 0 or options.passes < 0:
        parser.error("--seed and --passes cannot be negative")
    return options


def choose_device(text, devices):
    selection = [int(text)] if text and text.isdigit() else text or from_environment()
    if chosen := for_pool(selection, devices):
        return chosen[0]
    sys.exit(f"No device matches {selection!r}. Found: {', '.join(map(str, devices)) or 'none'}.")


def describe(device, options):
    return {
        "command": shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]]),
        "device": device.name,
        "platform": device.platform,
        "kind": device.kind,
        "cores": CORES,
        "memory_gib": round(psutil.virtual_memory().total / GIB),
        "python": platform.python_version(),
        "numpy": importlib.metadata.version("numpy"),
        "pyopencl": importlib.metadata.version("pyopencl"),
        "scale": options.scale,
        "seed": options.seed,
    }


def run_section(bench, name, timeout):
    def give_up(*_):
        raise OutOfTime(f"not finished after {timeout} s")

    print(f"\n== {name}", flush=True)
    bench.section, bench.results.sections[name] = name, 0
    start = time.monotonic()
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(timeout)
    try:
        with bench.attempt("the section"):
            SECTIONS[name](bench)
    except OutOfTime as error:
        bench.fail("the section", error)
    finally:
        signal.alarm(0)
    if any(problem.failed and problem.section == name for problem in bench.results.problems):
        bench.drop_pool()
    bench.results.sections[name] = round(time.monotonic() - start, 1)
    bench.save()


def summarize(results):
    print("\n== targets" + " (they are meant for --scale 1)" * (results.about["scale"] < 1))
    rows = list(verdicts(results))
    measured = [row for row in rows if row[2]]
    width = max((len(text) for text, *_ in measured), default=0)
    for text, goal, value, verdict in measured:
        print(f"{text:<{width}}  {goal:>13}  {value:>10}  {verdict}")
    met = sum(verdict == "met" for *_, verdict in rows)
    print(f"{met} met, {len(measured) - met} missed, {len(rows) - len(measured)} not measured")
    for problem in results.problems:
        print(str(problem).splitlines()[0])
    print("seconds:", ", ".join(f"{name} {s:.0f}" for name, s in results.sections.items()))


def main():
    options = parse_arguments()
    devices = gpupool.devices()
    device = choose_device(options.device, devices)
    results = Results(describe(device, options))
    print(f"{device}, {CORES} cores", flush=True)
    bench = Bench(device, devices, options, results)
    try:
        for name in dict.fromkeys(options.only):
            if name not in options.skip:
                run_section(bench, name, options.timeout)
    finally:
        bench.drop_pool()
        summarize(results)
    return any(problem.failed for problem in results.problems)


if __name__ == "__main__":
    sys.exit(main())
