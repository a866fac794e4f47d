"""Counts and times, kept by the coordinator's thread."""

from __future__ import annotations

from collections import Counter, defaultdict

from gpupool.coordinator.model import Chunk, Loss
from gpupool.transport.messages import Answer


class Record:
    def __init__(self) -> None:
        self.totals: defaultdict[int, Counter[str]] = defaultdict(Counter)

    def copied(self, chunk: Chunk, inwards: bool, start: float, end: float) -> None:
        """A chunk's inputs went into the staging area, or some of its results came out."""
        self.totals[chunk.worker]["copy"] += end - start  # type: ignore[assignment]

    def answered(self, chunk: Chunk, answer: Answer) -> None:
        totals = self.totals[chunk.worker]
        totals["tasks"] += answer.answered - chunk.answered
        for lane, start, end in answer.spans:
            totals[lane] += end - start  # type: ignore[assignment]

    def lost(self, worker: int, loss: Loss, now: float) -> None:
        self.totals[worker][loss.cause] += 1

    def close(self) -> None:
        """The pool has stopped."""
