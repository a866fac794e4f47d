"""What gpupool aims for. Each target is worked out from the results of one run."""

import dataclasses
import operator
from collections.abc import Callable

from benchmarks import names
from benchmarks.names import KERNEL, PLAIN

_OTHER_POOLS = ("multiprocessing", "joblib", "Dask")
_COMPARE = {">=": operator.ge, "<=": operator.le, "<": operator.lt}


@dataclasses.dataclass(frozen=True)
class Target:
    text: str
    measure: Callable  # raises KeyError if the run lacks what it needs
    gpu: float | None
    cpu: float | None
    sense: str = ">="
    unit: str = "x"


def speedup(work, ours, *theirs, time="each"):
    """How many times faster than the best of the other contenders that ran."""

    def measure(results):
        times = [getattr(t, time) for t in results.timings if t.work == work and t.who in theirs]
        if not times:
            raise KeyError(theirs)
        return min(times) / getattr(results.timing(work, ours), time)

    return measure


def extra_time(work, ours, theirs):
    """In per cent."""
    return lambda results: 100 / speedup(work, ours, theirs)(results) - 100


def rate(work, who):
    return lambda results: 1 / results.timing(work, who).each


def _device_busy(results):
    busy = results.figure(names.DEVICE_TIME) / 1e3
    return 100 * busy / results.timing(names.COMPUTE, KERNEL).each


def _faster(work, ours, theirs, gpu, cpu, time="each"):
    text = f"{work}{', first pass' * (time == 'first')}: {ours} against {theirs}"
    others = _OTHER_POOLS if theirs == "the best other pool" else [theirs]
    return Target(text, speedup(work, ours, *others, time=time), gpu, cpu)


def _close(work, ours, theirs, gpu, cpu):
    text = f"{work}: extra time of {ours} over {theirs}"
    return Target(text, extra_time(work, ours, theirs), gpu, cpu, "<=", "%")


def _shared_rate(results):
    shared, pinned = results.timing(names.SHARED, KERNEL), results.timing(names.COPY, names.PINNED)
    return 100 * shared.rate / pinned.rate


def _figure(name, sense, bound, unit):
    return Target(name, lambda results: results.figure(name), bound, bound, sense, unit)


def _proportional(work):
    def measure(results):
        tenth, whole = (results.timing(job, "gpupool") for job in (names.tenth_of(work), work))
        return 10 * tenth.rate / whole.rate

    return Target(f"{work}: time against a tenth of it", measure, 11, 11, "<=")


TARGETS = [
    _faster(names.LARGE, KERNEL, PLAIN, 8, None),
    # On a CPU, touching new memory is most of plain pyopencl's time, and would hide the pool's.
    _faster(names.LARGE, KERNEL, names.REUSING, None, 0.8),
    _faster(names.LARGE, KERNEL, "threaded pyopencl", 4, None),
    _faster(names.LARGE, KERNEL, "joblib", None, 10),
    _faster(names.LARGE, KERNEL, PLAIN, 3, None, time="first"),
    _faster(names.LARGE, KERNEL, "joblib", None, 3, time="first"),
    _faster(names.MEDIUM, KERNEL, PLAIN, 10, None),
    _faster(names.MEDIUM, KERNEL, names.REUSING, None, 0.8),
    _faster(names.SMALL, KERNEL, PLAIN, 2, None),
    _faster(names.SMALL, "gpupool fuse", PLAIN, 8, None),
    _faster(names.SMALL, KERNEL, "the best other pool", None, 2),
    _close(names.LARGE, "gpupool on_device", KERNEL, 20, 20),
    _close(names.MEDIUM, "gpupool on_device", KERNEL, 20, 20),
    _faster(names.NUMPY_LARGE, "gpupool callable", "the best other pool", 3, 3),
    _faster(names.NUMPY_LARGE, names.SEVERAL, "the best other pool", 3, None),
    Target(names.NUMPY_TINY, rate(names.NUMPY_TINY, "gpupool callable"), 100_000, None, unit="/s"),
    _faster(names.NUMPY_TINY, "gpupool callable", "the best other pool", None, 2),
    _faster(names.ONE_CALL, KERNEL, "multiprocessing", 4, 1.5),
    Target(f"{names.COMPUTE}: the device is busy", _device_busy, 97, None, unit="%"),
    _close(names.COMPUTE, KERNEL, PLAIN, None, 5),
    Target(names.START, lambda r: r.timing(names.START, KERNEL).seconds, 1.5, None, "<=", " s"),
    Target(
        f"{names.START}: time against multiprocessing's",
        speedup(names.START, "multiprocessing", KERNEL),
        None,
        2,
        "<=",
    ),
    _figure(names.IDLE, "<", 1, "%"),
    *map(_proportional, (names.MANY_KERNELS, names.MANY_CALLABLES)),
    *map(_proportional, (names.MANY_BYTES, names.MANY_BLOCKS, names.FILE)),
    _figure(names.FLATNESS, "<=", 1.25, "x"),  # "flat", with room for noise
    _figure(names.HELD, "<=", 512, " MiB"),
    _figure(names.FILE_HELD, "<", 1, "x"),
    _figure(names.NOTICED, "<", 50, " ms"),
    _figure(names.RECOVERY, "<=", 1.2, "x"),
    _figure(names.PAUSE, "<", 50, " ms"),  # "no pause": less than it may take to notice the crash
    _figure(names.SOAK_GROWTH, "<", 32, " MiB"),  # "flat": about what one round's arrays take
    Target(f"{names.SHARED}: rate against the pinned copy's", _shared_rate, 85, None, unit="%"),
    _faster(names.WHOLE, KERNEL, PLAIN, 8, None),
    *(_close(work, "GPU and CPU", "GPU alone", 5, None) for work in names.ADDED_CPU.values()),
    _faster(names.FORMULA, "gpupool fuse", "NumPy", 20, 2),
    _faster(names.FORMULA, "gpupool fuse", "cupy.fuse", 5, None),
    _faster(names.FORMULA, "gpupool fuse", "numexpr", None, 1),
    _close(names.STEPS, "gpupool actor", PLAIN, 5, 5),
    Target(names.EMPTY_CALLS, rate(names.EMPTY_CALLS, "gpupool actor"), 20_000, 20_000, unit="/s"),
    *(_close(work, "traced", "untraced", 5, 5) for work in names.TRACED.values()),
    _figure(names.CLUSTER, "<=", 1.1, "x"),
]


def verdicts(results):
    """For each target of this kind of device: its text, the goal, the figure, and the verdict."""
    for target in TARGETS:
        if (bound := getattr(target, results.about["kind"])) is None:
            continue
        goal = f"{target.sense} {bound:,}{target.unit}"
        try:
            value = target.measure(results)
        except KeyError:
            yield target.text, goal, "", "not measured"
        else:
            met = _COMPARE[target.sense](value, bound)
            yield target.text, goal, number(value) + target.unit, "met" if met else "MISSED"


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
