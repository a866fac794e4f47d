"""Bookkeeping for a stretch of memory, such as one worker's staging area."""

from __future__ import annotations

import bisect
from typing import NamedTuple

from gpupool.transport.tables import round_up

PAGE = 4096


class Area:
    """First fit, so that a light load keeps to the same few pages."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.gaps = [(0, size)] if size else []  # (start, stop), in order

    def take(self, size: int) -> Region | None:
        size = round_up(max(size, 1), PAGE)
        for position, (start, stop) in enumerate(self.gaps):
            first = round_up(start, PAGE)
            if stop - first >= size:
                sides = (start, first), (first + size, stop)
                self.gaps[position : position + 1] = [(a, b) for a, b in sides if a < b]
                return Region(self, first, size)
        return None

    def take_both(self, first: int, second: int) -> tuple[Region, Region] | None:
        if one := self.take(first):
            if other := self.take(second):
                return one, other
            one.free()
        return None

    def give_back(self, start: int, stop: int) -> None:
        first = last = bisect.bisect(self.gaps, (start, stop))
        if first and self.gaps[first - 1][1] == start:
            first -= 1
            start = self.gaps[first][0]
        if last < len(self.gaps) and self.gaps[last][0] == stop:
            stop = self.gaps[last][1]
            last += 1
        self.gaps[first:last] = [(start, stop)]

    def narrow_to(self, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Remove what is free outside these spans, and give it."""
        edges = [(at, step, 0) for gap in self.gaps for at, step in zip(gap, (1, -1), strict=True)]
        edges += [(at, 0, step) for span in spans for at, step in zip(span, (1, -1), strict=True)]
        self.gaps, removed = [], []
        free = inside = last = 0
        for at, free_step, inside_step in sorted(edges):
            if free and inside and last < at:
                self.give_back(last, at)
            elif free and last < at:
                removed.append((last, at))
            free, inside, last = free + free_step, inside + inside_step, at
        return removed


class Region(NamedTuple):
    area: Area | None  # None: it has no place yet, or lies in a segment of its chunk's own
    start: int
    size: int

    def free(self) -> None:
        if self.area:
            self.area.give_back(self.start, self.start + self.size)
