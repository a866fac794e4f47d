"""The rows that wait for a worker, oldest first."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from gpupool.coordinator.model import Bundle, Home, Job, Row

Place: TypeAlias = frozenset[int] | Home  # where a row may run


class Group(NamedTuple):
    turn: int
    job: Job
    rows: deque[Row]

    @property
    def count(self) -> int:  # type: ignore[override]
        """Exact unless it holds bundles."""
        return self.rows[0].count + (len(self.rows) - 1) * self.rows[-1].count

    def take(self, count: int) -> list[Row]:
        if type(first := self.rows[0]) is Bundle:
            return [first.take(count)]
        return [self.rows.popleft() for _ in range(count)]


class Backlog:
    """One queue per place, so that a worker never scans rows that it may not take."""

    def __init__(self) -> None:
        self.queues: dict[Place, deque[Group]] = {}
        self._turns = itertools.count(1)

    def append(self, place: Place, job: Job, rows: Iterable[Row]) -> None:
        queue = self.queues.setdefault(place, deque())
        if not queue or queue[-1].job != job:
            queue.append(Group(next(self._turns), job, deque()))
        queue[-1].rows.extend(rows)

    def put_back(self, place: Place, row: Row) -> None:
        queue = self.queues.setdefault(place, deque())
        if not queue or queue[0].job != row.job:
            queue.appendleft(Group(-next(self._turns), row.job, deque()))
        queue[0].rows.appendleft(row)

    def oldest(self, allowed: Callable[[Place], bool]) -> tuple[Place, Group] | None:
        best: tuple[Place, Group] | None = None
        for place, queue in self.queues.items():
            if (best is None or queue[0].turn < best[1].turn) and allowed(place):
                best = place, queue[0]
        return best

    def tidy(self, place: Place) -> None:
        """Drop what has been taken or cancelled from the front of a queue."""
        queue = self.queues[place]
        while queue:
            rows = queue[0].rows
            while rows and rows[0].ended:
                rows.popleft()
            if rows:
                return
            queue.popleft()
        del self.queues[place]

    def remove(self, place: Place) -> list[Row]:
        rows = (row for group in self.queues.pop(place, ()) for row in group.rows if not row.ended)
        return [single for row in rows for single in row.singles()]
