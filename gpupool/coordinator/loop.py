"""The coordinator's thread. It alone changes the scheduler; others post to it.

    caller --post--> inbox --> scheduler --actions--> copy threads, workers, sinks
                       ^                                   |        |
                       '------------- post ----------------'     ZeroMQ

It runs no user code, and Ctrl-C never lands in it, so its state is always whole. While it
sleeps, it may lend a worker to the callers: see lease.py.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import os
import select
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from gpupool import linux
from gpupool.coordinator import staging
from gpupool.coordinator.area import Area
from gpupool.coordinator.budget import Budget
from gpupool.coordinator.dispatcher import Dispatcher
from gpupool.coordinator.heap import Heap
from gpupool.coordinator.lease import Lease
from gpupool.coordinator.link import Link
from gpupool.coordinator.model import (
    Action,
    Chunk,
    Deliver,
    Discard,
    Fail,
    Loss,
    Recall,
    Release,
    Replace,
    Row,
    Send,
    Stage,
)
from gpupool.coordinator.record import Record
from gpupool.coordinator.relay import Relay
from gpupool.coordinator.scheduler import Scheduler
from gpupool.coordinator.supervisor import Config, Supervisor
from gpupool.coordinator.worker import Worker
from gpupool.errors import CrashError, HangError, PoolClosedError, duplicate, locate
from gpupool.transport.copying import Threads
from gpupool.transport.messages import Answer, Freed, decode
from gpupool.transport.process import Child

_TICK = 0.025
_LONGEST_TICK = 0.1  # a longer gap means that the caller was suspended
_QUIET_SECONDS = 1.0
_SWEEP_SECONDS = 0.5
_JOIN_SECONDS = 2.0
_TERMINATE_SECONDS = 15.0  # longer than all the deadlines of a shutdown together
_NOTABLE_BYTES = 16 << 10
_COPY_THREADS = 16


class Coordinator(Dispatcher):
    def __init__(self, config: Config, children: dict[int, Child], record: Record) -> None:
        super().__init__()
        self.config, self.record = config, record
        # With a copy on every core, a worker that wakes would wait milliseconds for one.
        copiers = max(2, min(_COPY_THREADS, linux.cores() * 3 // 4))
        workers = [
            Worker(
                index,
                d.index,
                f"{d.name} {d.platform}",
                d.kind == "gpu",
                Area(config.staging_bytes),
            )
            for index, d in enumerate(config.devices)
        ]
        # Half of the limit is for staging, and half for snapshots and unread results.
        half = config.memory_limit // 2
        self.scheduler = Scheduler(
            workers, half, copiers * 3 // 2 + 1, config.max_tasks, config.debug
        )
        self.budget = Budget(half)
        self.heap = Heap(half // 2, lambda: self.post(int))
        self.threads = Threads("gpupool-copy", copiers)
        self.relay = Relay()
        self.supervisor = Supervisor(self, config)
        self.finished = threading.Event()

        self._inbox: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._lock = threading.RLock()  # a finalizer may post while its thread holds this
        self._holds: set[object] = set()
        self._asleep = self._closing = self._terminating = self._stopped = False
        self._heard = False  # from a worker, since its output was last looked for
        self._lease: Lease | None = None
        self._lone_at = -math.inf  # when a lone row last found no lease
        self.poll = select.epoll()
        self._handlers: dict[int, Callable[[], bool]] = {}
        self._wake = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.watch(self._wake, lambda: bool(os.eventfd_read(self._wake)))
        self.watch(self.supervisor.channel.fd, lambda: True)
        self._thread = threading.Thread(
            None, self._run, "gpupool-coordinator", [children], daemon=True
        )
        self._thread.start()

    # For any thread

    @property
    def width(self) -> int:
        return len(self.config.devices)

    def post(self, function: Callable[..., object], *args: Any) -> bool:
        """Have the coordinator's thread call this. False if it has stopped."""
        if self.forked:
            return False
        with self._lock:
            if self._stopped:
                return False
            self._inbox.append((function, args))
            if self._asleep:
                self._asleep = False
                os.eventfd_write(self._wake, 1)
        return True

    def add(self, rows: Sequence[Row]) -> None:
        held = sum([row.held for row in rows])
        with self._lock:
            if not self.post(self._added, rows):
                raise PoolClosedError("the pool has been closed.")
            if held:
                self.budget.change(unfinished=held)

    def add_lone(self, row: Row) -> None:
        lease = self._lease
        if self._inbox or not (lease and lease.send(row)):
            self._lone_at = time.monotonic()
            self.add([row])

    def attend(self, row: Row) -> None:
        if lease := self._lease:
            lease.attend(row)

    def cancel(self, rows: Sequence[Row], abort: bool = False) -> None:
        self.post(self.scheduler.rows_cancelled, rows, abort, time.monotonic())

    def hold(self) -> Callable[[], None]:
        token = object()
        self._holds.add(token)

        def release() -> None:
            self._holds.discard(token)
            if self._closing:
                self.post(int)

        return release

    def close(self, terminate: bool = False) -> None:
        self._closing = True
        self._terminating |= terminate
        self.post(int)

    def join(self) -> None:
        # A signal handler that terminates the pool may hold a lock that the coordinator needs.
        if self.finished.wait(_TERMINATE_SECONDS if self._terminating else None):
            self._thread.join()

    # For the coordinator's thread

    def watch(self, fd: int, on_readable: Callable[[], bool]) -> None:
        """Call a function whenever the descriptor is readable, until it returns False."""
        self._handlers[fd] = on_readable
        self.poll.register(fd, select.EPOLLIN)

    def unwatch(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self.poll.unregister(fd)

    def receive(self) -> bool:
        heard = False
        while frames := self.supervisor.channel.receive():
            heard = True
            link = self.supervisor.links.get(frames[0])
            if link and link.doom is None:
                message = decode(frames[1])
                if type(message) is Answer and len(frames[1]) > _NOTABLE_BYTES:
                    # Results that are not arrays count too.
                    message = message._replace(result_bytes=message.result_bytes + len(frames[1]))
                self._handle(link, message, frames[2:])
        return heard

    def receive_express(self, link: Link) -> bool:
        while data := link.receive_express():
            if link.doom is None:
                self._handle(link, decode(data), [])
        return True

    def _added(self, rows: Sequence[Row]) -> None:
        # Another thread may have cancelled a row on its way here.
        self._refund(sum([row.held for row in rows if row.ended]))
        self.scheduler.rows_added(rows)

    def _run(self, children: dict[int, Child]) -> None:
        reason = "the pool was terminated before this task ended."
        try:
            self.supervisor.start(children)
            self._serve()
        except BaseException as error:
            reason = f"the pool's coordinator failed: {error!r}"
            logging.getLogger("gpupool").exception("The coordinator failed.")
        finally:
            self._shut_down(reason)

    def _serve(self) -> None:
        # It blocks and never spins: a spinning thread would keep the GIL from the caller's.
        ticked = swept = active = time.monotonic()
        while not self._terminating:
            if not self.receive() and not self._inbox:
                lending = time.monotonic() - self._lone_at < _QUIET_SECONDS
                timed = self.scheduler.held or self.supervisor.needs_ticks or self.heap.needs_sweep
                if timed or lending:
                    self._sleep(min(ticked + _TICK, self.scheduler.wake_at), lending)
                else:
                    self._sleep(None, lending)
                    ticked = time.monotonic()
                self.receive()
            self._take_posts()
            now = time.monotonic()
            if now - ticked >= _TICK:
                for link in self.supervisor.links.values():  # a holder may have left it muted
                    self.receive_express(link)
                self._dispatch(self.poll.poll(0))
                self.scheduler.ticked(now)
                self.record.tick(now)
                quiet = now - active > _QUIET_SECONDS and not self.scheduler.held
                self.supervisor.tick(min(now - ticked, _LONGEST_TICK), quiet)
                ticked = now
                if now - swept > _SWEEP_SECONDS and self.heap.needs_sweep:
                    self.threads.run(self.heap.sweep)
                    swept = now
            if self._act(now):
                active = now
            if self._closing and self._stop_if_idle():
                return

    def _act(self, now: float) -> bool:
        while self._heard:  # what a task printed goes before its result
            self._heard = False
            self._dispatch(self.poll.poll(0))
        acted = False
        while actions := self.scheduler.plan(now):
            acted = True
            for action in actions:
                self._perform(action)
        return acted

    def _sleep(self, until: float | None, lending: bool) -> None:
        self._asleep, events = True, []
        if not self._inbox:
            if lending and not (self._closing or self.relay.pending):
                self._lend()
            try:
                events = self.poll.poll(None if until is None else max(until - time.monotonic(), 0))
            finally:
                self._end_lease()
        self._asleep = False
        self._dispatch(events)

    def _lend(self) -> None:
        if terms := self.scheduler.lend(staging.QUICK_BYTES):
            self._lease = Lease(self, self.supervisor.link(terms[0]), *terms[1:])

    def _end_lease(self) -> None:
        lease, self._lease = self._lease, None
        if lease and (chunk := lease.end()):
            self._lone_at = time.monotonic()
            self.scheduler.chunk_adopted(chunk, self._lone_at)
            self.budget.change(unfinished=chunk.rows[0].held)
        elif lease:
            key = self.scheduler.lease_ended(lease.link.index, *lease.regions)
            free = functools.partial(self.scheduler.inputs_freed, lease.link.index, key)
            if lease.holder.locked():  # it may still be copying a row in
                weakref.finalize(lease, self.post, free).atexit = False
            else:
                free()

    def _dispatch(self, events: list[tuple[int, int]]) -> None:
        # Handlers are looked up first, since one may close a descriptor and open its namesake.
        for fd, handler in [(fd, self._handlers[fd]) for fd, _ in events]:
            if self._handlers.get(fd) is handler and not handler():
                self.unwatch(fd)

    def _take_posts(self) -> None:
        inbox, added, left = self._inbox, self._added, len(self._inbox)
        while left:
            (function, args), left = inbox.popleft(), left - 1
            if function == added:  # rows that came one by one cost less together
                rows = list(args[0])
                while left and inbox[0][0] == added:
                    rows += inbox.popleft()[1][0]
                    left -= 1
                args = (rows,)
            function(*args)

    def _stop_if_idle(self) -> bool:
        with self._lock:
            self._stopped = not (self._holds or self._inbox or self.scheduler.unfinished)
            return self._stopped

    def _handle(self, link: Link, message: Any, frames: list[bytes]) -> None:
        self._heard = True
        if type(message) is Answer:
            chunks = self.scheduler.workers[link.index].chunks
            chunk = next(chunk for chunk in chunks if chunk.id == message.chunk)
            chunk.payload.kept = message.kept
            self.record.answered(chunk, message)
            self.scheduler.chunk_answered(chunk, message, frames, time.monotonic())
        elif type(message) is Freed:
            self.scheduler.inputs_freed(link.index, message.chunk)
        else:
            self.supervisor.handle(link, message)

    def _perform(self, action: Action) -> None:
        match action:
            case Stage(chunk):
                self._begin_staging(chunk)
            case Send(chunk):
                chunk.payload.link.introduce(chunk.job.task)
                chunk.payload.link.send_work(chunk.payload.message, chunk.results.start)
            case Deliver():
                if not self.relay.pending and staging.delivers_quickly(action, self.threads):
                    self._deliver(action, _now)
                else:
                    self._elsewhere(self._deliver, action)
            case Release(chunk):
                cargo, chunk.payload = chunk.payload, None
                if cargo and not chunk.inputs.area and not cargo.kept:
                    cargo.link.keep_spare(
                        cargo.segment, self.scheduler.memory // len(self.scheduler.workers) // 2
                    )
            case Fail() if self.relay.pending:
                self._elsewhere(self._end, action)
            case Fail() | Discard():
                self._end(action, _now)
            case Recall(worker):
                self.supervisor.link(worker).ping(recall=True)
            case Replace(worker, cause):
                description = "was stopped to abort a task" if cause == "abort" else "was recycled"
                self.supervisor.doom(self.supervisor.link(worker), cause, description)

    def _elsewhere(self, step: Callable[[Any, Callable[..., object]], None], item: Any) -> None:
        """Run a step that is slow, or may run user code, on a copy thread."""
        release = self.hold()

        def run() -> None:
            try:
                if not isinstance(item, Chunk):
                    self.relay.flush()
                step(item, self.post)
            finally:
                release()

        self.threads.run(run)

    def _begin_staging(self, chunk: Chunk) -> None:
        try:
            link = self.supervisor.link(chunk.worker)
            chunk.payload = staging.Cargo(link, chunk.inputs, chunk.results)
        except OSError as error:
            self.scheduler.chunk_staged(chunk, dict.fromkeys(chunk.rows, error))
            return
        if staging.stages_quickly(chunk, self.threads):
            self._stage(chunk, _now)
        else:
            self._elsewhere(self._stage, chunk)

    # Steps that run on either side; `report` gets their outcome to the coordinator's thread.

    def _stage(self, chunk: Chunk, report: Callable[..., object]) -> None:
        start = time.monotonic()
        rejected = staging.stage(chunk, self.threads)
        report(self._staged, chunk, rejected, start, time.monotonic())

    def _staged(self, chunk: Chunk, rejected: Any, start: float, end: float) -> None:
        self.record.copied(chunk, True, start, end)
        self.scheduler.chunk_staged(chunk, rejected)

    def _deliver(self, delivery: Deliver, report: Callable[..., object]) -> None:
        start = time.monotonic()
        try:
            self._let_go([row for row in delivery.rows if row])
            staging.deliver(delivery, self.heap, self.threads)
        except BaseException as error:  # the caller must not be left waiting
            for row in filter(None, delivery.rows):
                for single in row.singles():
                    row.job.sink.fail(single, locate(duplicate(error), single.index, None))
        finally:
            report(self._delivered, delivery.chunk, start, time.monotonic())

    def _delivered(self, chunk: Chunk, start: float, end: float) -> None:
        self.record.copied(chunk, False, start, end)
        self.scheduler.chunk_delivered(chunk)

    def _end(self, action: Fail | Discard, report: Callable[..., object]) -> None:
        row = action.row
        self._let_go([row])
        if isinstance(action, Discard):
            row.job.sink.discard(row)
            return
        device = None if action.worker is None else self.config.devices[action.worker]
        error = action.why
        if isinstance(error, Loss):
            kind = HangError if error.cause == "hang" else CrashError
            message = _explain(row, f"on {device} {error.description}", error.stack)
            error = kind(message, device, error.stack, error.signal, row.attempts)
        row.job.sink.fail(row, locate(error, row.index, device))

    def _let_go(self, rows: list[Row]) -> None:
        for row in rows:
            row.let_go()
        self._refund(sum([row.held for row in rows if row.added]))

    def _refund(self, held: int) -> None:
        if held:
            with self._lock:  # after `add` has charged them
                self.budget.change(unfinished=-held)

    def _shut_down(self, reason: str) -> None:
        with self._lock:
            self._stopped = True
        try:
            self.supervisor.stop(gently=not self._terminating)
            while self._inbox:  # rows among these must end too
                function, args = self._inbox.popleft()
                with contextlib.suppress(Exception):
                    function(*args)
            for action in self.scheduler.stopped(PoolClosedError, reason):
                if isinstance(action, Deliver):
                    self._deliver(action, self.post)
                elif isinstance(action, Fail | Discard):
                    self._end(action, self.post)
        finally:
            if not self.supervisor.started.done():
                self.supervisor.started.set_exception(PoolClosedError(reason))
            for threads in (self.threads, self.callbacks, self.relay):
                threads.close(_JOIN_SECONDS)
            self.heap.close()
            os.close(self._wake)
            self.poll.close()
            self._handlers.clear()
            try:
                self.record.close()
            finally:
                self.finished.set()


def _now(function: Callable[..., object], *args: Any) -> None:
    function(*args)


def _explain(row: Row, what: str, stack: str) -> str:
    message = f"{row.job.task.name}: its worker {what}"
    if row.job.once:
        message += (
            ". It was not run again, since it may have written to a shared array. If running it "
            "twice is safe, use pool.options(retries=...), or pass a read-only view."
        )
    elif row.attempts and not row.job.home:
        message += f" (attempt {row.attempts} of {row.job.retries + 1})."
    return f"{message}\n{stack}".rstrip()
