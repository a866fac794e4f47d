"""What a section works with: a pool, jobs, a stopwatch that checks results, and the record."""

import contextlib
import ctypes
import functools
import statistics
import time
import traceback

import numpy as np

import gpupool
from benchmarks import names, plain, tasks
from benchmarks.jobs import Jobs, check_affine
from benchmarks.results import Figure, Problem, Timing

_SLOW_SECONDS = 1.0
_KEPT_BY_MALLOC = 64 << 20  # the most free memory that glibc keeps on purpose


class Skipped(Exception):
    """This machine, or this run, has no way to make a measurement."""


def time_pass(job, run, turn=0):
    """The seconds that `run(inputs)` takes. Making, checking and freeing arrays is not timed."""
    inputs = job.inputs(turn)
    if max(job.nbytes, job.part_of) > _KEPT_BY_MALLOC:
        # Whether malloc has given the last pass's results back depends on what lies above them.
        ctypes.CDLL(None).malloc_trim(0)
    start = time.perf_counter()
    results = run(inputs)
    seconds = time.perf_counter() - start
    job.check(inputs, results)
    return seconds


def each(function):
    return lambda inputs: [function(x) for x in inputs]


def warm_up(pool, task=tasks.KERNEL):
    """Peers have their kernel built before they are timed, and so does each worker."""
    x = np.ones(64, np.float32)
    for y in pool.run_everywhere(task, x):
        check_affine([x], [y])


class Bench:
    def __init__(self, device, devices, options, results):
        self.device, self.devices, self.results = device, devices, results
        self.place = plain.place_of(device)
        self.gpu = device.kind == "gpu"
        self.scale, self.seed, self.peers = options.scale, options.seed, options.peers
        self.jobs = Jobs(options.scale, options.seed)
        self.section = ""
        self._out, self._most_passes = options.out, options.passes
        self._turn = 0

    @functools.cached_property
    def pool(self):
        pool = gpupool.Pool([self.device]).start()
        warm_up(pool)
        return pool

    def drop_pool(self):
        """The next use of `pool` starts a fresh one."""
        if pool := vars(self).pop("pool", None):
            pool.terminate()

    @property
    def cpu(self):
        """A CPU device, for what needs many workers or many deaths."""
        for device in [self.device, *self.devices]:
            if device.kind == "cpu" and not device.simulator:
                return device
        raise Skipped("there is no CPU device")

    def pyopencl(self):
        plain.warm_up(self.place)
        return each(functools.partial(plain.affine, self.place))

    def time_pyopencl(self, job, **settings):
        """Into new arrays, as a function gives them, and into arrays that it has filled before."""
        self.time(job, names.PLAIN, self.pyopencl(), **settings)
        outs = [np.ones_like(x) for x in job.inputs()]
        into = functools.partial(plain.affine, self.place)
        self.time(job, names.REUSING, lambda inputs: list(map(into, inputs, outs)), **settings)

    def time(self, job, who, run, **settings):
        self.race(job, {who: run}, **settings)

    def race(self, job, runs, *, passes=7, budget=1.5, peer=False, workers=None, tasks=None):
        """Time a first pass, then warm ones until `passes` or `budget` seconds a contender.

        Contenders take turns, so that drift in the machine is shared. A slow peer runs once.
        """
        with self.attempt(f"{job.name}, {' and '.join(runs)}"):
            times = {who: [] for who in runs}
            for done in range(1 + min(passes, self._most_passes)):
                for who, run in runs.items():
                    self._turn += 1
                    times[who].append(time_pass(job, run, self._turn))
                if peer and any(seconds[0] > _SLOW_SECONDS for seconds in times.values()):
                    break
                if done and sum(sum(seconds[1:]) for seconds in times.values()) > budget * len(
                    runs
                ):
                    break
            for who, (first, *warm) in times.items():
                seconds = statistics.median(warm or [first])
                counts = (1 + len(warm), tasks or len(job.lengths), job.nbytes, workers)
                self._add(Timing(self.section, job.name, who, seconds, first, *counts))

    def figure(self, name, value, unit):
        self._add(Figure(self.section, name, float(value), unit))

    @contextlib.contextmanager
    def attempt(self, what):
        """Report what goes wrong inside, and go on."""
        try:
            yield
        except (Skipped, ModuleNotFoundError) as reason:
            self._add(Problem(self.section, what, str(reason), failed=False))
        except Exception as error:
            self.fail(what, error)

    def fail(self, what, error):
        traceback.print_exception(error, limit=-4)
        self._add(Problem(self.section, what, f"{type(error).__name__}: {error}", failed=True))

    def save(self):
        if self._out:
            self.results.save(self._out)

    def _add(self, entry):
        print(entry, flush=True)
        self.results.add(entry)
        self.save()
