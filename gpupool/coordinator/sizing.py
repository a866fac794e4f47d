"""How many rows go into a chunk, and how much staging their results need."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable

from gpupool.coordinator.backlog import Group, Place
from gpupool.coordinator.model import Bundle, Row
from gpupool.coordinator.pace import ROW_WEIGHT, Pace
from gpupool.coordinator.worker import Worker
from gpupool.transport.tables import SMALL

CHUNK_ROWS = 512  # with a gap after each, as many arrays as `pwritev` takes
CHUNK_REACH = 64 << 20
CHUNK_SECONDS = 0.02
FIRST_ROOM = 32 << 20  # for the results of a task not seen before
# Small chunks stay in a CPU's cache; a GPU's are sized to hide the cost of a message.
SMALL_CHUNK, CPU_CHUNK, GPU_CHUNK = 2 << 20, 8 << 20, 16 << 20


def cut(
    worker: Worker, place: Place, group: Group, pace: Pace | None, most: int
) -> tuple[int, int]:
    """How many of the group's first rows make a chunk, up to `most`, and their bytes."""
    job, first = group.job, group.rows[0]
    most = min(most, job.chunksize or most, CHUNK_REACH // max(first.reach, 1))
    if isinstance(place, frozenset) and len(place) > 1:
        most = min(most, -(-group.count // (2 * len(place))))
    if pace is None or most <= 1:
        return 1, first.sizes[0] if type(first) is Bundle else first.nbytes
    space = SMALL_CHUNK if first.each < SMALL else GPU_CHUNK if worker.gpu else CPU_CHUNK
    space = int(min(space, worker.area.size // 8) / max(1, pace.results_per_byte / 2))
    weight = pace.weight_in(CHUNK_SECONDS)
    if type(first) is Bundle:
        sizes = first.sizes[:most]
    else:
        sizes = _sizes(first, itertools.islice(group.rows, 1, most), space)
    totals = [0, *itertools.accumulate(sizes)]

    def is_full(count: int) -> bool:
        return totals[count] + count > space or totals[count] + count * ROW_WEIGHT > weight

    count = bisect.bisect_left(range(len(sizes)), True, 1, key=is_full)
    if len(sizes) == first.count < 1.25 * count and totals[-1] < 1.25 * totals[count]:
        count = first.count  # the rest of the bundle is not worth a chunk of its own
    return count, totals[count]


def _sizes(first: Row, others: Iterable[Row], space: int) -> list[int]:
    """Of the rows that may share a chunk with the first."""
    sizes, nbytes = [first.nbytes], first.nbytes
    for row in others:
        if nbytes > space or row.nbytes > space or row.reach > 2 * first.reach:
            break
        if row.ended or row.careful or type(row) is Bundle:
            break
        sizes.append(row.nbytes)
        nbytes += row.nbytes
    return sizes


def room(worker: Worker, pace: Pace | None, first: Row, count: int, nbytes: int) -> int:
    if pace:
        return pace.room(count, nbytes)
    return max(nbytes - first.private, min(FIRST_ROOM, worker.area.size // 4))
