"""Counts and times, kept by whichever thread holds the workers. Every chunk passes here."""

from __future__ import annotations

import math
import time
from collections import deque

from gpupool.coordinator.model import Chunk, Loss
from gpupool.transport.messages import Answer

LANES = ("staging", "upload", "compute", "download")
_OVERLAPS = 64  # more spans than one lane ever has under way


class Busy:
    """The seconds that at least one span covers. Spans arrive roughly in the order they end."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._recent = deque([(-math.inf, -math.inf)], _OVERLAPS)  # disjoint, in order

    def add(self, start: float, end: float) -> None:
        recent, counted = self._recent, 0.0
        while recent and start < recent[-1][1]:
            first, last = recent.pop()
            start, end, counted = min(start, first), max(end, last), counted + last - first
        recent.append((start, end))
        self.seconds += end - start - counted


class Totals:
    """One worker's, over all its processes."""

    def __init__(self) -> None:
        self.tasks = self.errors = self.crashes = self.hangs = 0
        self.lanes = {lane: Busy() for lane in LANES}


class Record:
    def __init__(self, workers: int) -> None:
        self.totals = [Totals() for _ in range(workers)]
        self.began = time.monotonic()
        self.ended: float | None = None

    def copied(self, chunk: Chunk, inwards: bool, start: float, end: float) -> None:
        """A chunk's inputs went into the staging area, or some of its results came out."""
        self.totals[chunk.worker].lanes["staging"].add(start, end)

    def answered(self, chunk: Chunk, answer: Answer) -> None:
        totals = self.totals[chunk.worker]
        totals.tasks += answer.answered - chunk.answered
        totals.errors += len(answer.errors)
        for lane, start, end in answer.spans:
            totals.lanes[lane].add(start, end)

    def lost(self, worker: int, loss: Loss, now: float) -> None:
        self.totals[worker].crashes += loss.cause == "crash"
        self.totals[worker].hangs += loss.cause == "hang"

    def tick(self, now: float) -> None:
        """A moment for slow work, on the coordinator's thread."""

    def close(self) -> None:
        """The pool has stopped."""
        self.ended = time.monotonic()
