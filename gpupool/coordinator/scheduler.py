"""Which rows go where, and who is to blame. Pure: events go in, and `plan` gives the actions.

backlog --Stage--> staging --Send--> worker --answer--> Deliver --> sink
   ^                                   |
   '--- loss, recall, backup ----------'
"""

from __future__ import annotations

import itertools
import math
import signal
from collections.abc import Iterable, Sequence

from gpupool.coordinator import sizing, unequal
from gpupool.coordinator.area import PAGE, Area, Region
from gpupool.coordinator.backlog import Backlog, Place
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
from gpupool.coordinator.worker import HORIZON, State, Worker
from gpupool.errors import NoDeviceError, duplicate
from gpupool.transport.messages import Answer
from gpupool.transport.tables import round_up

ABORT_GRACE = 0.1  # a task that ends this soon is not worth a new worker
MISHAPS = 5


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
        for row in rows:
            row.added = True
            self.unfinished += row.count
        for job, group in itertools.groupby(rows, lambda row: row.job):
            place = self._place(job, ())
            if isinstance(place, frozenset | Home):
                self._backlog.append(place, job, group)
            else:
                for row in group:
                    why = place if isinstance(place, Loss) else duplicate(place)
                    self._end(Fail(row, why, job.home.worker if job.home else None))

    def rows_cancelled(self, rows: Iterable[Row], abort: bool, now: float) -> None:
        for row in [part for whole in rows for part in (whole, *whole.parts)]:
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
            chunk.count = len(chunk.rows)
        if chunk.closed:
            chunk.inputs.free()
            self._release(chunk)
        elif not chunk.rows:
            self._close(chunk)

    def chunk_answered(
        self, chunk: Chunk, answer: Answer, frames: Sequence[bytes], now: float
    ) -> None:
        worker = self.workers[chunk.worker]
        if answer.answered < chunk.count:
            chunk.unbundle()
        if answer.starved:
            chunk.rows[answer.limit].starved = chunk.rows[answer.limit].careful = True
        if returned := chunk.rows[answer.limit :]:
            self._requeue([row for row in returned if row.chunk is chunk])
            worker.taken -= len(returned)
            del chunk.rows[answer.limit :]
            chunk.count = answer.limit
        first, rows = chunk.answered, chunk.rows[chunk.answered : answer.answered]
        chunk.answered, count = answer.answered, answer.answered - first
        if count:
            nbytes = sum([row.nbytes for row in rows])
            chunk.job.timed(worker.index, count, nbytes, answer.seconds, answer.result_bytes)
            ours = [row if row.chunk is chunk else None for row in rows]
            each = answer.result_bytes // count
            for row in ours:
                if row:
                    row.ended = row.answered = True
                    row.chunk, row.result_bytes = None, each
                    self.unfinished -= row.count
            chunk.deliveries += 1
            self._actions.append(Deliver(chunk, ours, first, answer, frames))
        if chunk.answered == answer.limit:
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
            chunk.unbundle()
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
            elif (len(worker.chunks) > 1 or head.count - head.answered > 1) and (
                worker.overdue(now) or (someone_idle and now - worker.since > HORIZON)
            ):
                self._actions.append(Recall(worker.index))

    def stopped(self, error: type[BaseException], message: str) -> list[Action]:
        """Every worker is gone for good."""
        rows = [row for w in self.workers for chunk in w.chunks for row in chunk.unanswered()]
        for place in list(self._backlog.queues):
            rows += self._backlog.remove(place)
        for single in [single for row in rows for single in row.singles()]:
            self._end(Fail(single, error(message)))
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
        self.wake_at = math.inf
        for slow, due in unequal.stragglers(ready) if self._mixed else ():
            if now < due:
                self.wake_at = min(self.wake_at, due)
            else:
                self._requeue(unequal.back_up(slow))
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
        if not pace or job.writes or not self.workers[index].may_take(job.workers, self.workers):
            return None
        if row.nbytes > inputs.size or pace.room(1, row.nbytes) > results.size:
            return None
        estimate = pace.seconds(1, row.nbytes)
        return Chunk(next(self._ids), index, job, [row], 1, inputs, results, estimate, False, False)

    def lease_ended(self, index: int, inputs: Region, results: Region) -> int:
        """With no chunk under way. Gives the key with which `inputs_freed` is to follow."""
        results.free()
        self.workers[index].kept[key := next(self._ids)] = inputs
        return key

    def chunk_adopted(self, chunk: Chunk, now: float) -> None:
        """A lease has ended with this chunk under way."""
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

    def _give(self, worker: Worker) -> bool:
        """Cut one chunk for this worker, if there is one that it should take now."""
        if len(worker.chunks) >= self._depth:
            return False
        oldest = self._backlog.oldest(lambda place: worker.may_take(place, self.workers))
        if oldest is None:
            return False
        place, group = oldest
        job, first = group.job, group.rows[0]
        pace = job.pace(worker.index)
        careful = first.careful or job.once or self._debug
        if worker.chunks and (careful or not worker.may_queue(group, self._now, self._depth)):
            return False
        if (
            self._mixed
            and pace
            and pace.warm
            and unequal.too_slow(worker, pace, place, group, self.workers, self._now)
        ):
            return False
        most = 1 if careful else sizing.CHUNK_ROWS
        if self._max_tasks is not None and not worker.homes:
            most = min(most, self._max_tasks - worker.taken)
        if most <= 0:
            return False
        count, nbytes = sizing.cut(worker, place, group, pace, most)
        regions = self._reserve(worker, nbytes, sizing.room(worker, pace, first, count, nbytes))
        if regions is None:
            return False

        rows = group.take(count)
        self._backlog.tidy(place)
        estimate = pace.seconds(count, nbytes) if pace else math.inf
        # A straggler's chunk may be backed up, and must then not write into the caller's memory.
        direct = job.direct and (worker.gpu or not self._mixed)
        chunk = Chunk(
            next(self._ids), worker.index, job, rows, count, *regions, estimate, direct, careful
        )
        for row in rows:
            row.chunk = chunk
        worker.chunks.append(chunk)
        worker.taken += count
        self._actions.append(Stage(chunk))
        return True

    def _reserve(self, worker: Worker, nbytes: int, room: int) -> tuple[Region, Region] | None:
        """Results get their place only when the chunk is sent, so that more chunks fit at once.

        None can wait for ever, since new inputs must leave a gap that suits any of them.
        """
        size, room = round_up(max(nbytes, 1), PAGE), round_up(max(room, 1), PAGE)
        if self.held and self.held + size + room > self.memory:
            return None
        owed = [c.results.size for c in worker.chunks if c.inputs.area and not c.sent]
        if regions := worker.area.take_both(size, max([room, *owed])):
            inputs, gap = regions
            gap.free()
        elif worker.should_wait_for(size + room):
            return None
        else:
            inputs = Region(None, 0, size)
        self.held += size + room
        return inputs, Region(None, size, room)

    def _send(self, worker: Worker) -> None:
        for chunk in worker.chunks:  # in order, whichever was staged first
            if not chunk.staged:
                return
            if not chunk.sent:
                if area := chunk.inputs.area:
                    if not (results := area.take(chunk.results.size)):
                        return  # until an earlier chunk is delivered
                    chunk.results = results
                chunk.sent = True
                if chunk is worker.chunks[0]:
                    worker.since = self._now
                self._actions.append(Send(chunk))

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
            row.job.task.suspect = True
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
        for row in action.row.singles():
            row.ended, row.chunk = True, None
            self.unfinished -= row.added
            own = action._replace(row=row)
            if row is not action.row and isinstance(own, Fail) and not isinstance(own.why, Loss):
                own = own._replace(why=duplicate(own.why))  # each is marked with its own row
            self._actions.append(own)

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
