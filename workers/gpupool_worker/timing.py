"""Where a flight's time went: to uploads, to computing or to downloads.

A queue that times its commands doubles NVIDIA's cost for each, so on a GPU the tasks' queue does
not. A few of its transfers go by a timed queue instead, and the others are taken to be as fast.
What is left of a function's time counts as computing.
"""

from __future__ import annotations

import contextlib
import math
import time
from typing import Any, TypeAlias

import pyopencl as cl

from gpupool.transport.messages import Span

_QUEUED, _START, _END = cl.profiling_info.QUEUED, cl.profiling_info.START, cl.profiling_info.END
_SECONDS_BETWEEN_SAMPLES = 0.02

_Class: TypeAlias = tuple[str, int]  # of transfers: their lane, and the bit length of their size


class Sampler:
    """Picks the untimed queue's transfers that are timed. A trace needs them all."""

    def __init__(self, traced: bool) -> None:
        self.traced = traced
        self.seconds_per_byte: dict[_Class, float] = {}
        self._due: dict[_Class, float] = {}

    def picks(self, like: _Class) -> bool:
        if picked := (now := time.monotonic()) >= self._due.get(like, 0):
            self._due[like] = 0 if self.traced else now + _SECONDS_BETWEEN_SAMPLES
        return picked


class Timesheet:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._timed: list[tuple[str, Any, Any, int, bool]] = []
        self._queued = 0.0  # when the first of them was, by the host's clock
        self._untimed: dict[_Class, int] = {}  # bytes
        self._spans: list[Span] = []
        self._pauses: list[Span] = []  # those during which no kernel can have run
        self._unreported = math.inf  # since when

    def add(self, lane: str, first: Any, last: Any, nbytes: int = 0, alone: bool = False) -> None:
        """The commands from one event of a timed queue to another."""
        self._queued = self._queued or time.monotonic()
        self._timed.append((lane, first, last, nbytes, alone))

    def samples(self, lane: str, nbytes: int) -> bool:
        """Whether to time a transfer of the untimed queue. If not, its time is estimated."""
        if not (picked := self._sampler.picks(like := (lane, nbytes.bit_length()))):
            self._untimed[like] = self._untimed.get(like, 0) + nbytes
        return picked

    def read_events(self, began: float) -> None:
        """Once they are complete. This lets go of them."""
        timed, self._timed = self._timed, []
        if not timed:
            return
        with contextlib.suppress(cl.Error):  # an event that failed has no times
            now, rates = time.monotonic(), self._sampler.seconds_per_byte
            zero = self._queued - timed[0][2].get_profiling_info(_QUEUED) * 1e-9
            for lane, first, last, nbytes, alone in timed:
                start, end = first.get_profiling_info(_START), last.get_profiling_info(_END)
                if nbytes and start < end:
                    rates[lane, nbytes.bit_length()] = (end - start) * 1e-9 / nbytes
                start, end = max(zero + start * 1e-9, began), min(zero + end * 1e-9, now)
                if start < end:  # drivers give some commands, such as markers, wild times
                    self._spans.append((lane, start, end))
                    if alone:
                        self._pauses.append((lane, start, end))

    def take_spans(self, since: float, now: float) -> list[Span]:
        """Those of the rows being answered: an empty list until the events have been read."""
        since = min(since, self._unreported)
        if self._timed:
            self._unreported = since
            return []
        spans = self._spans
        if not (spans or self._untimed):
            return [("compute", since, now)]
        if all(lane != "compute" for lane, _, _ in spans):
            spans += _gaps(self._pauses, since, now)
        return spans if self._sampler.traced else self._with_estimates(_closed_up(spans), now)

    def _with_estimates(self, lanes: dict[str, tuple[float, float]], now: float) -> list[Span]:
        """Move the untimed transfers' time from computing to their own lanes."""
        while self._untimed:
            like, nbytes = self._untimed.popitem()
            start, end = lanes.get("compute", (now, now))
            seconds = min(nbytes * self._sampler.seconds_per_byte.get(like, 0), end - start)
            lanes["compute"] = (start + seconds, end)
            start, end = lanes.get(like[0], (now, now))
            lanes[like[0]] = (now - (end - start) - seconds, now)
        return [(lane, *times) for lane, times in lanes.items()]


def _gaps(transfers: list[Span], since: float, now: float) -> list[Span]:
    gaps = []
    for start, end in [*sorted(span[1:] for span in transfers), (now, now)]:
        if since < start:
            gaps.append(("compute", since, start))
        since = max(since, end)
    return gaps


def _closed_up(spans: list[Span]) -> dict[str, tuple[float, float]]:
    """Each lane's spans as one, less the gaps. The caller's thread pays for each that it gets."""
    lanes: dict[str, tuple[float, float]] = {}
    for lane, start, end in sorted(spans):
        first, last = lanes.get(lane, (start, start))
        lanes[lane] = (first + max(start - last, 0), max(last, end))
    return lanes
