"""Keeping a slow device from holding up a fast one's job."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from gpupool.coordinator.backlog import Group, Place
from gpupool.coordinator.model import Row
from gpupool.coordinator.pace import Pace
from gpupool.coordinator.worker import State, Worker
from gpupool.transport.messages import Kind

COPY_RATE = 10e9  # bytes a second; a host seldom copies in and out much faster


def too_slow(
    worker: Worker, pace: Pace, place: Place, group: Group, workers: Sequence[Worker], now: float
) -> bool:
    """Whether a faster device would finish the whole group before this one its next row."""
    nbytes = group.rows[0].each
    mine = pace.seconds(1, nbytes)
    for other in workers:
        theirs = group.job.pace(other.index)
        if theirs and other.model != worker.model and other.state is State.READY:
            each = theirs.seconds(1, nbytes)
            stuck = other.chunks and other.overdue(now)
            sooner = other.load + each * group.count < 2 * (worker.load + mine)
            needless = 2 * each < mine and sooner
            # While a GPU waits for the copies, a CPU device would only take cores from them. Both
            # must see it so, or each would leave the rows to the other.
            if other.gpu != worker.gpu and (each if other.gpu else mine) * COPY_RATE < nbytes:
                needless = other.gpu
            if needless and not stuck and other.may_take(place, workers):
                return True
    return False


def stragglers(ready: Sequence[Worker]) -> Iterator[tuple[Worker, float]]:
    """Workers whose rows an idle, faster device could run again, and from when it should."""
    idle = [worker for worker in ready if not worker.chunks]
    for fast, slow in itertools.product(idle, ready):
        if not slow.chunks or slow.model == fast.model or not (head := slow.chunks[0]).sent:
            continue
        job = head.job
        pace = job.pace(fast.index)
        harmless = job.task.kind is Kind.KERNEL and not head.direct  # it has no side effects
        if not (pace and harmless and fast.index in job.workers and not fast.homes):
            continue
        rows = list(filter(_may_move, head.unanswered()))
        seconds = pace.seconds(sum(row.count for row in rows), sum(row.nbytes for row in rows))
        if rows and head.estimate >= 2 * seconds:
            yield slow, slow.since + seconds + 0.001


def back_up(slow: Worker) -> list[Row]:
    """Mark a straggler's rows to run again elsewhere, and give them."""
    rows: list[Row] = []
    for chunk in slow.chunks:
        if chunk.sent and chunk.job == slow.chunks[0].job:
            chunk.unbundle()
            rows += filter(_may_move, chunk.unanswered())
    for row in rows:
        row.backed_up, row.straggler = True, row.chunk
        row.avoid += (slow.device,)
    return rows


def _may_move(row: Row) -> bool:
    # A lone call is left where it is: no job waits for it, and it would hold two devices.
    return row.index is not None and not (row.backed_up or row.careful)
