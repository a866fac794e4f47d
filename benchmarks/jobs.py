"""Inputs, and the checks of their results. Both run on threads: gigabytes take time."""

import dataclasses
import functools
import itertools
import os
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks import kernels

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
CORES = len(os.sched_getaffinity(0))

_PIECE = 1 << 18  # elements: temporaries stay in the cache
_SHIFT, _SHIFTS = 1024, 16


class WrongResult(Exception):
    pass


def require(condition, problem):
    if not condition:
        raise WrongResult(problem)


def on_threads(function, items):
    with ThreadPoolExecutor(CORES) as threads:
        return list(threads.map(function, items))


def slices(start, stop, step):
    return [slice(i, min(i + step, stop)) for i in range(start, stop, step)]


def equal_to(reference, atol=0):
    """A check that each result is `reference` of its input, in every element."""

    def agree(pairs):
        for x, y in pairs:
            want = reference(x)
            same = np.abs(y - want).max() <= atol if atol else np.array_equal(y, want)
            require(same and y.dtype == want.dtype, "a result differs from NumPy's")

    def check(inputs, results):
        require([y.shape for y in results] == [x.shape for x in inputs], "wrong shapes or count")
        if sum(x.size for x in inputs) < len(inputs) * _PIECE // 16:
            inputs, results = [np.concatenate(inputs)], [np.concatenate(results)]
        pairs = zip(inputs, results, strict=True)
        pieces = [(x[s], y[s]) for x, y in pairs for s in slices(0, x.size, _PIECE)]
        on_threads(agree, [pieces[i::CORES] for i in range(min(CORES, len(pieces)))])

    return check


def sums_to_input(inputs, results):
    (x,), (result,) = inputs, results
    want = sum(on_threads(lambda s: x[s].sum(dtype=float), slices(0, x.size, 16 * _PIECE)))
    require(abs(np.sum(result, dtype=float) - want) <= 1e-5 * want, "the sum differs from NumPy's")


check_affine = equal_to(kernels.affine)


@dataclasses.dataclass(frozen=True)
class Job:
    name: str
    values: np.ndarray
    lengths: list[int]
    step: int = 1
    check: Callable = check_affine
    part_of: int = 0  # the bytes of a larger job that it is compared with

    @property
    def nbytes(self):
        return 4 * sum(self.lengths)

    def inputs(self, turn=0):
        """Each turn has other values, so a result left over from the last one is wrong."""
        flat = self.values[turn % _SHIFTS * _SHIFT :: self.step]
        edges = itertools.accumulate(self.lengths, initial=0)
        return [flat[start:stop] for start, stop in itertools.pairwise(edges)]

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def first(self, count):
        return self.but(lengths=self.lengths[:count])


class Jobs:
    """Makes jobs whose inputs are views of one array of random float32."""

    def __init__(self, scale, seed):
        self.scale, self._seed = scale, seed
        self._filled = 0

    def count(self, nominal, least=4):
        return max(least, round(nominal * self.scale))

    def arrays(self, name, size, total, *, ragged=False, strided=False):
        """About `total` bytes in arrays of about `size`. Scaling takes arrays away, then bytes."""
        count = self.count(total / size, least=min(4, total // size))
        length = self._length(min(size, total * self.scale / count))
        if size >= MIB:
            count = max(1, round(total * self.scale / 4 / length))
        lengths = [length] * count
        if ragged:
            spread = self._random(name).uniform(0.25, 1.75, count)
            lengths = np.maximum(1, spread / spread.mean() * length).astype(int).tolist()
        return self.of(name, lengths, 2 if strided else 1)

    def array(self, name, size):
        """One array. A seed takes up to a sixteenth off it."""
        cut = self._random(name).uniform(0, 1 / 16) if self._seed else 0
        return self.of(name, [max(64, int(size * self.scale * (1 - cut)) // 4)])

    def of(self, name, lengths, step=1):
        needed = step * sum(lengths) + _SHIFT * _SHIFTS
        on_threads(self._fill, slices(self._filled, needed, 16 * _PIECE))
        self._filled = max(self._filled, needed)
        return Job(name, self._values[:needed], lengths, step)

    @functools.cached_property
    def _values(self):
        # Only the part that is filled takes memory.
        return np.empty(int(GIB * self.scale) + 16 * MIB, np.float32)

    def _fill(self, part):
        self._random(part.start).random(dtype=np.float32, out=self._values[part])

    def _length(self, size):
        factor = self._random(int(size)).uniform(0.75, 1.25) if self._seed else 1
        return max(16, int(size * factor) // 4)

    def _random(self, key):
        return np.random.default_rng([self._seed, zlib.crc32(str(key).encode())])
