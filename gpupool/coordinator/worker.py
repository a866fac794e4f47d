"""A worker as the scheduler sees it, and when it may be given a row."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpupool.coordinator.area import Area, Region
from gpupool.coordinator.backlog import Group, Place
from gpupool.coordinator.model import Chunk, Home
from gpupool.transport.tables import SMALL

HORIZON = 0.05  # work is queued behind no more than this many seconds of other work
_WORTH_A_CHUNK = 8 << 20
_BRIEF_SECONDS = 0.001  # behind less work than this, the caller is what the worker waits for


class State(enum.Enum):
    STARTING = enum.auto()
    READY = enum.auto()
    DOOMED = enum.auto()
    RETIRED = enum.auto()


@dataclass(eq=False)
class Worker:
    index: int
    device: int
    model: str  # workers of one model are taken to be equally fast
    gpu: bool
    area: Area
    state: State = State.STARTING
    chunks: list[Chunk] = field(default_factory=list)  # not yet answered in full, oldest first
    since: float = 0.0  # when the oldest of them could begin
    taken: int = 0  # rows given to this process
    homes: set[Home] = field(default_factory=set)
    kept: dict[int, Region] = field(default_factory=dict)  # that tasks still refer to, by chunk
    retirement: str = ""

    @property
    def load(self) -> float:
        return sum([chunk.estimate for chunk in self.chunks])

    def overdue(self, now: float) -> bool:
        head = self.chunks[0]
        return head.sent and now - self.since > max(HORIZON, 3 * head.estimate)

    def may_take(self, place: Place, workers: Sequence[Worker]) -> bool:
        if isinstance(place, Home):
            return place.worker == self.index
        if self.homes and not all(workers[i].homes for i in place):
            return False  # a task that crashes would take the actors' state with it
        return self.index in place

    def may_queue(self, group: Group, now: float, depth: int) -> bool:
        """Whether to send it rows while it is still busy, so that it never waits."""
        row = group.rows[0]
        if self.chunks[-1].careful or self.overdue(now):
            return False
        if row.each < SMALL:  # few chunks at a time, so that small rows gather into large ones
            begun = self.chunks[0].sent  # staging more would keep the GIL from sending the first
            most = 4 if row.reach or not row.held else 3
            return begun and len(self.chunks) < most and self.load < HORIZON
        # Rows that come one by one wait for each other: a chunk for each would slow their coming.
        trickles = row.held and group.count * row.each < _WORTH_A_CHUNK
        if trickles and (len(self.chunks) > 1 or self.load < _BRIEF_SECONDS):
            return False
        # A few copies, each on several threads, keep the device fed more evenly than many.
        if sum(not chunk.staged for chunk in self.chunks) > depth // 3:
            return False
        return self.load < (HORIZON if len(self.chunks) > 1 else math.inf)

    def should_wait_for(self, nbytes: int) -> bool:
        """Whether staging that is due to come free is better than a segment for one chunk."""
        # A region that a task keeps is never waited for.
        usable = self.area.size - sum(region.size for region in self.kept.values())
        in_use = sum(stop - start for start, stop in self.area.gaps) < usable
        return len(self.chunks) >= 2 or (in_use and nbytes <= usable // 2)
