"""Which rows go where, and who is to blame. Pure: events go in, and `plan` gives the actions.

backlog --Stage--> staging --Send--> worker --answer--> Deliver --> sink
   ^                                   |
   '--- loss, recall, backup ----------'
"""

from __future__ import annotations

import enum
import itertools
import math
import signal
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gpupool.coordinator.area import PAGE, Area, Region
from gpupool.coordinator.backlog import Backlog, Group, Place
from gpupool.coordinator.model import (
    Action,
    Chunk,
    Deliver,
    Discard,
    Fail,
    Home,
    Job,
    Loss,
    Recall,
    Release,
    Replace,
    Row,
    Send,
    Stage,
)
from gpupool.coordinator.pace import ROW_WEIGHT, Pace
from gpupool.errors import NoDeviceError
from gpupool.transport.messages import Answer, Kind
from gpupool.transport.tables import SMALL, round_up

CHUNK_ROWS = 512
GPU_CHUNK, CPU_CHUNK = 16 << 20, 8 << 20
CHUNK_REACH = 64 << 20
CHUNK_SECONDS = 0.005
HORIZON = 0.05  # work is queued behind no more than this many seconds of other work
ABORT_GRACE = 0.1  # a task that ends this soon is not worth a new worker
MISHAPS = 5
COPY_RATE = 10e9  # bytes a second; a host seldom copies in and out much faster
FIRST_ROOM = 32 << 20  # for the results of a task not seen before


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


class Scheduler:
    def __init__(
        self,
        workers: list[Worker],
        memory: int,
        depth: int,
        max_tasks: int | None = None,
        debug: bool = False,
    ) -> None:
        """`memory` caps the staging in use; `depth` is the most chunks that a worker queues."""
        self.workers = workers
        self.memory, self._depth, self._max_tasks = memory, depth, max_tasks
        self._debug = debug
        self.held = 0  # bytes of staging
        self.unfinished = 0  # rows
        self.wake_at = math.inf  # when `plan` should be called even if nothing happens
        self._mixed = len({worker.model for worker in workers}) > 1
        self._backlog = Backlog()
        self._actions: list[Action] = []
        self._ids = itertools.count(1)
        self._now = 0.0

    # Events

    def rows_added(self, rows: Sequence[Row]) -> None:
        rows = [row for row in rows if not row.ended]
        self.unfinished += len(rows)
        for row in rows:
            row.added = True
        for job, group in itertools.groupby(rows, lambda row: row.job):
            place = self._place(job, ())
            if isinstance(place, frozenset | Home):
                self._backlog.append(place, job, group)
            else:
                for row in group:
                    self._end(Fail(row, place, job.home.worker if job.home else None))

    def rows_cancelled(self, rows: Iterable[Row], abort: bool, now: float) -> None:
        for row in rows:
            if abort and row.straggler:
                row.straggler.aborted.setdefault(row, now)
            if row.ended:
                continue
            row.unwanted = True
            if row.chunk is None:
                self._end(Discard(row))
            elif abort:
                row.chunk.aborted.setdefault(row, now)
        for place in list(self._backlog.queues):
            self._backlog.tidy(place)

    def chunk_staged(self, chunk: Chunk, rejected: dict[Row, BaseException | None]) -> None:
        chunk.staged = True
        if rejected:
            for row, error in rejected.items():
                if row.chunk is chunk:
                    self._end(Discard(row) if error is None else Fail(row, error))
            chunk.rows = [row for row in chunk.rows if row not in rejected]
        if chunk.closed:
            chunk.inputs.free()
            self._release(chunk)
        elif not chunk.rows:
            self._close(chunk)

    def chunk_answered(
        self, chunk: Chunk, answer: Answer, frames: Sequence[bytes], now: float
    ) -> None:
        worker = self.workers[chunk.worker]
        first, rows = chunk.answered, chunk.rows[chunk.answered : answer.answered]
        if answer.starved:
            chunk.rows[answer.limit].starved = chunk.rows[answer.limit].careful = True
        self._requeue([row for row in chunk.rows[answer.limit :] if row.chunk is chunk])
        worker.taken -= len(chunk.rows) - answer.limit
        del chunk.rows[answer.limit :]
        chunk.answered = answer.answered
        if rows:
            nbytes = sum([row.nbytes for row in rows])
            chunk.job.timed(worker.index, len(rows), nbytes, answer.seconds, answer.result_bytes)
            ours = [row if row.chunk is chunk else None for row in rows]
            each = answer.result_bytes // len(rows)
            for row in ours:
                if row:
                    row.ended = row.answered = True
                    row.chunk, row.result_bytes = None, each
                    self.unfinished -= 1
            chunk.deliveries += 1
            self._actions.append(Deliver(chunk, ours, first, answer, frames))
        if chunk.answered == len(chunk.rows):
            if worker.chunks[0] is chunk:
                worker.since = now
            self._close(chunk, kept=answer.kept)

    def chunk_delivered(self, chunk: Chunk) -> None:
        chunk.deliveries -= 1
        self._release(chunk)

    def inputs_freed(self, index: int, chunk_id: int) -> None:
        if region := self.workers[index].kept.pop(chunk_id, None):
            region.free()

    def home_left(self, home: Home) -> None:
        if home.worker is not None:
            self.workers[home.worker].homes.discard(home)

    def worker_ready(self, index: int) -> None:
        self.workers[index].state = State.READY

    def worker_doomed(self, index: int) -> None:
        """It is about to be killed. Its memory stays untouched until it is lost."""
        self.workers[index].state = State.DOOMED

    def worker_lost(self, index: int, loss: Loss) -> None:
        worker = self.workers[index]
        again: list[Row] = []
        for chunk in list(worker.chunks):
            culprit = (
                chunk.rows[loss.row]
                if chunk.id == loss.begun and 0 <= loss.row < len(chunk.rows)
                else None
            )
            for row in chunk.unanswered():
                if self._survives(row, chunk, loss, row is culprit):
                    again.append(row)
                else:
                    self._end(Fail(row, loss, index))
            self._close(chunk)
        self._requeue(again)
        self._evict(worker, loss)
        # The next process gets a new area, so copies still under way in this one are harmless.
        worker.area, worker.kept, worker.taken = Area(worker.area.size), {}, 0
        worker.state = State.STARTING

    def worker_retired(self, index: int, reason: str) -> None:
        worker = self.workers[index]
        worker.state, worker.retirement = State.RETIRED, reason
        self._evict(worker, Loss("crash", reason))
        for place in [place for place in self._backlog.queues if isinstance(place, frozenset)]:
            if index in place:
                self._requeue(self._backlog.remove(place))

    def ticked(self, now: float) -> None:
        someone_idle = any(w.state is State.READY and not w.chunks for w in self.workers)
        for worker in self.workers:
            if worker.state is not State.READY or not worker.chunks or not worker.chunks[0].sent:
                continue
            head = worker.chunks[0]
            aborted = [
                when for row, when in head.aborted.items() if head in (row.chunk, row.straggler)
            ]
            if aborted and now > max(min(aborted), worker.since) + ABORT_GRACE:
                self._replace(worker, Replace(worker.index, "abort"))
            elif (len(worker.chunks) > 1 or len(head.rows) - head.answered > 1) and (
                worker.overdue(now) or (someone_idle and now - worker.since > HORIZON)
            ):
                self._actions.append(Recall(worker.index))

    def stopped(self, error: type[BaseException], message: str) -> list[Action]:
        """Every worker is gone for good."""
        rows = [row for w in self.workers for chunk in w.chunks for row in chunk.unanswered()]
        for place in list(self._backlog.queues):
            rows += self._backlog.remove(place)
        for row in rows:
            self._end(Fail(row, error(message)))
        for worker in self.workers:
            worker.chunks.clear()
        actions, self._actions = self._actions, []
        return actions

    def plan(self, now: float) -> list[Action]:
        self._now = now
        ready = [worker for worker in self.workers if worker.state is State.READY]
        for worker in ready:
            self._send(worker)
            spent = self._max_tasks is not None and worker.taken >= self._max_tasks
            if spent and not worker.chunks and not worker.homes:
                self._replace(worker, Replace(worker.index, "recycle"))
        if self._mixed:
            self._back_up(ready)
        while ready and self._backlog.queues:
            ready.sort(key=lambda worker: (len(worker.chunks), not worker.gpu))
            ready = [w for w in ready if w.state is State.READY and self._give(w)]
        actions, self._actions = self._actions, []
        return actions

    # Leases

    def lend(self, size: int) -> tuple[int, Region, Region] | None:
        """While there is nothing to do: the worker that a row would go to, and two regions."""
        ready = [worker for worker in self.workers if worker.state is State.READY]
        if self.unfinished or self.held or self._debug or self._max_tasks or not ready:
            return None
        worker = min(ready, key=lambda worker: (bool(worker.homes), not worker.gpu))
        if regions := worker.area.take_both(size, size):
            return worker.index, *regions
        return None

    def lone_chunk(self, index: int, row: Row, inputs: Region, results: Region) -> Chunk | None:
        """For a lease's holder, so it changes nothing: the row's chunk, if it may go there."""
        job = row.job
        pace = job.pace(index)
        if not pace or job.writes or not self._may_take(self.workers[index], job.workers):
            return None
        if row.nbytes > inputs.size or pace.room(1, row.nbytes) > results.size:
            return None
        estimate = pace.seconds(1, row.nbytes)
        return Chunk(next(self._ids), index, job, [row], inputs, results, estimate, False, False)

    def lease_ended(self, regions: tuple[Region, Region], chunk: Chunk | None, now: float) -> None:
        if chunk is None:
            for region in regions:
                region.free()
            return
        (row,), worker = chunk.rows, self.workers[chunk.worker]
        row.added, row.chunk, worker.since = True, chunk, now
        chunk.staged = chunk.sent = True
        worker.chunks.append(chunk)
        self.unfinished += 1
        self.held += chunk.inputs.size + chunk.results.size

    # Placement

    def _place(self, job: Job, avoid: tuple[int, ...]) -> Place | Loss | BaseException:
        """Where a row may run, or why it cannot."""
        home = job.home
        if home and home.worker is not None:
            return home.loss or home
        alive = [i for i in job.workers if self.workers[i].state is not State.RETIRED]
        if not alive:
            reasons = dict.fromkeys(self.workers[i].retirement for i in sorted(job.workers))
            return NoDeviceError("no device is left to run this task.\n" + "\n".join(reasons))
        if home:
            shunned = None if home.avoid is None else self.workers[home.avoid].device
            worker = min(
                (self.workers[i] for i in sorted(alive)),
                key=lambda w: (
                    w.device == shunned,
                    w.index == home.avoid,
                    w.state is State.DOOMED,
                    len(w.homes),
                ),
            )
            home.worker = worker.index
            worker.homes.add(home)
            return home
        if avoid:  # a task that has crashed once is the last that should go near an actor
            alive = [i for i in alive if not self.workers[i].homes] or alive
        return frozenset([i for i in alive if self.workers[i].device not in avoid] or alive)

    def _may_take(self, worker: Worker, place: Place) -> bool:
        if isinstance(place, Home):
            return place.worker == worker.index
        if worker.homes and not all(self.workers[i].homes for i in place):
            return False  # a task that crashes would take the actors' state with it
        return worker.index in place

    def _give(self, worker: Worker) -> bool:
        """Cut one chunk for this worker, if there is one that it should take now."""
        if len(worker.chunks) >= self._depth:
            return False
        oldest = self._backlog.oldest(lambda place: self._may_take(worker, place))
        if oldest is None:
            return False
        place, group = oldest
        job, first = group.job, group.rows[0]
        pace = job.pace(worker.index)
        careful = first.careful or job.once or self._debug
        if worker.chunks and (careful or not self._may_queue(worker, first)):
            return False
        if self._mixed and pace and pace.warm and self._too_slow(worker, pace, place, group):
            return False
        count, nbytes = self._cut(worker, place, group, None if careful else pace)
        if not count:
            return False
        room = max(nbytes, min(FIRST_ROOM, worker.area.size // 4))
        regions = self._reserve(worker, nbytes, pace.room(count, nbytes) if pace else room)
        if regions is None:
            return False

        rows = [group.rows.popleft() for _ in range(count)]
        self._backlog.tidy(place)
        estimate = pace.seconds(count, nbytes) if pace else math.inf
        # A straggler's chunk may be backed up, and must then not write into the caller's memory.
        direct = job.direct and (worker.gpu or not self._mixed)
        chunk = Chunk(next(self._ids), worker.index, job, rows, *regions, estimate, direct, careful)
        for row in rows:
            row.chunk = chunk
        worker.chunks.append(chunk)
        worker.taken += count
        self._actions.append(Stage(chunk))
        return True

    def _may_queue(self, worker: Worker, row: Row) -> bool:
        """Whether to send a row to a worker that is still busy, so that it never waits."""
        if worker.chunks[-1].careful or worker.overdue(self._now):
            return False
        if row.nbytes < SMALL:  # few chunks at a time, so that small rows gather into large ones
            return len(worker.chunks) < 3 + bool(row.reach) and worker.load < HORIZON
        # A few copies, each on several threads, keep the device fed more evenly than many.
        if sum(not chunk.staged for chunk in worker.chunks) > self._depth // 3:
            return False
        return worker.load < (HORIZON if len(worker.chunks) > 1 else math.inf)

    def _too_slow(self, worker: Worker, pace: Pace, place: Place, group: Group) -> bool:
        """Whether a faster device would finish the whole group before this one its next row."""
        row = group.rows[0]
        mine = pace.seconds(1, row.nbytes)
        for other in self.workers:
            theirs = row.job.pace(other.index)
            if theirs and other.model != worker.model and other.state is State.READY:
                each = theirs.seconds(1, row.nbytes)
                stuck = other.chunks and other.overdue(self._now)
                sooner = other.load + each * len(group.rows) < 2 * (worker.load + mine)
                # While a GPU waits for the copies, a CPU device would only take cores from them.
                starves = other.gpu and not worker.gpu and each * COPY_RATE < row.nbytes
                needless = starves or (2 * each < mine and sooner)
                if needless and not stuck and self._may_take(other, place):
                    return True
        return False

    def _cut(
        self, worker: Worker, place: Place, group: Group, pace: Pace | None
    ) -> tuple[int, int]:
        """How many of the group's first rows make a chunk, and their bytes."""
        job, first = group.job, group.rows[0]
        most = min(CHUNK_ROWS, job.chunksize or CHUNK_ROWS) if pace else 1
        if isinstance(place, frozenset) and len(place) > 1:
            most = min(most, -(-len(group.rows) // (2 * len(place))))
        if self._max_tasks is not None and not worker.homes:
            most = min(most, self._max_tasks - worker.taken)
        if most <= 1 or pace is None:
            return max(most, 0), first.nbytes
        # Small chunks stay in a CPU's cache; a GPU's are sized to hide the cost of a message.
        space = 1 << 20 if first.nbytes < SMALL else GPU_CHUNK if worker.gpu else CPU_CHUNK
        space = int(min(space, worker.area.size // 8) / max(1, pace.results_per_byte / 2))
        weight = pace.weight_in(CHUNK_SECONDS * (4 if job.home else 1))
        most = min(most, CHUNK_REACH // max(first.reach, 1))
        count, nbytes = 1, first.nbytes
        for row in itertools.islice(group.rows, 1, max(most, 1)):
            if nbytes + count > space or nbytes + count * ROW_WEIGHT > weight:
                break
            if row.ended or row.careful or row.nbytes > space or row.reach > 2 * first.reach:
                break
            count, nbytes = count + 1, nbytes + row.nbytes
        return count, nbytes

    def _reserve(self, worker: Worker, nbytes: int, room: int) -> tuple[Region, Region] | None:
        sizes = round_up(max(nbytes, 1), PAGE), round_up(room, PAGE)
        if self.held and self.held + sum(sizes) > self.memory:
            return None
        if not (regions := worker.area.take_both(*sizes)):
            usable = worker.area.size - sum(region.size for region in worker.kept.values())
            would_fit = sum(sizes) <= usable // 2
            if len(worker.chunks) >= 2 or (would_fit and self._uses_area(worker, usable)):
                return None
            regions = Region(None, 0, sizes[0]), Region(None, sizes[0], sizes[1])
        self.held += sum(sizes)
        return regions

    @staticmethod
    def _uses_area(worker: Worker, usable: int) -> bool:
        """Whether a region is due to come free. One that a task keeps is never waited for."""
        return sum(stop - start for start, stop in worker.area.gaps) < usable

    def _send(self, worker: Worker) -> None:
        for chunk in worker.chunks:  # in order, whichever was staged first
            if not chunk.staged:
                return
            if not chunk.sent:
                chunk.sent = True
                if chunk is worker.chunks[0]:
                    worker.since = self._now
                self._actions.append(Send(chunk))

    def _back_up(self, ready: list[Worker]) -> None:
        """Take a straggler's rows for an idle, faster device. Kernels have no side effects."""
        self.wake_at = math.inf
        idle = [worker for worker in ready if not worker.chunks]
        for fast, slow in itertools.product(idle, ready):
            if not slow.chunks or slow.model == fast.model or not (head := slow.chunks[0]).sent:
                continue
            job = head.job
            pace = job.pace(fast.index)
            harmless = job.task.kind is Kind.KERNEL and not head.direct
            if not (pace and harmless and fast.index in job.workers and not fast.homes):
                continue
            # A lone call is left where it is: no job waits for it, and it would hold two devices.
            rows = [row for row in head.unanswered() if row.index is not None]
            rows = [row for row in rows if not (row.backed_up or row.careful)]
            seconds = pace.seconds(len(rows), sum(row.nbytes for row in rows))
            if not rows or head.estimate < 2 * seconds:
                continue
            if self._now < (due := slow.since + seconds + 0.001):
                self.wake_at = min(self.wake_at, due)
                continue
            for chunk in slow.chunks[1:]:
                if chunk.sent and chunk.job == job:
                    rows += [row for row in chunk.unanswered() if not row.backed_up]
            for row in rows:
                row.backed_up, row.straggler = True, row.chunk
                row.avoid += (slow.device,)
            self._requeue(rows)

    # Endings

    def _survives(self, row: Row, chunk: Chunk, loss: Loss, culprit: bool) -> bool:
        """Apply a loss to one of the worker's unanswered rows; False if that ends it."""
        begun = chunk.sent and chunk.id <= loss.begun
        if begun and loss.cause != "abort" and not loss.idle:
            if culprit:
                row.attempts += 1
                row.avoid += (self.workers[chunk.worker].device,)
            # A kernel is asynchronous, so with several rows in flight any may be at fault.
            row.careful |= culprit or loss.row < 0
        elif chunk.sent and loss.cause == "crash" and loss.signal != signal.SIGKILL and loss.idle:
            # Receiving the row may be what kills the worker, and that must not go on for ever.
            row.mishaps += 1
            row.careful |= row.mishaps > 1
            if row.mishaps >= MISHAPS:
                return False
        if row.job.once and begun:
            row.attempts = 1
            return False
        return row.attempts <= row.job.retries and not row.job.home

    def _requeue(self, rows: list[Row]) -> None:
        for row in reversed(rows):
            row.chunk = None
            place = self._place(row.job, row.avoid)
            if row.unwanted:
                self._end(Discard(row))
            elif isinstance(place, frozenset | Home):
                self._backlog.put_back(place, row)
            else:
                self._end(Fail(row, place))

    def _evict(self, worker: Worker, loss: Loss) -> None:
        for home in worker.homes:
            home.loss = loss
            for row in self._backlog.remove(home):
                self._end(Fail(row, loss, worker.index))
        worker.homes = set()

    def _replace(self, worker: Worker, action: Replace) -> None:
        worker.state = State.DOOMED
        self._actions.append(action)

    def _end(self, action: Fail | Discard) -> None:
        action.row.ended, action.row.chunk = True, None
        self.unfinished -= action.row.added
        self._actions.append(action)

    def _close(self, chunk: Chunk, kept: bool = False) -> None:
        worker = self.workers[chunk.worker]
        worker.chunks.remove(chunk)
        chunk.closed = True
        for row in chunk.rows:
            if row.straggler is chunk:
                row.straggler = None
        if kept and chunk.inputs.area:
            worker.kept[chunk.id] = chunk.inputs
        elif chunk.staged:
            chunk.inputs.free()
        self._release(chunk)

    def _release(self, chunk: Chunk) -> None:
        if chunk.closed and chunk.staged and not chunk.deliveries:
            chunk.results.free()
            self.held -= chunk.inputs.size + chunk.results.size
            self._actions.append(Release(chunk))
