"""Objects that live on one device, and the log of calls that lets them outlive its driver.

    log: calls that have run              pending: calls that have been queued
    checkpoint --> call --> call    -->   call --> save --> call ...

Calls end strictly in order, and so move from `pending` to `log`. A save that ends becomes the
checkpoint, and empties the log. After a loss the log is put back in front, and all is sent again.
"""

from __future__ import annotations

import functools
import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpupool.coordinator.model import Home, Job, Row, Sink
from gpupool.errors import NoDeviceError, PoolClosedError, StateLostError, WorkerLostError
from gpupool.jobs.engine import Engine
from gpupool.jobs.futures import TaskFuture
from gpupool.jobs.intake import Settings
from gpupool.tasks.task import actor_task, explained, name_of
from gpupool.transport.messages import CREATE, RELEASE, RESTORE, SAVE
from gpupool.transport.parcels import Parcel, pack_call
from gpupool.transport.segments import Access

log = logging.getLogger("gpupool")

_NO_NEWS = (CancelledError, PoolClosedError, StateLostError)  # the caller knows, or is told anyway


class _CallFuture(TaskFuture[Any]):
    def __init__(self, life: Life) -> None:
        super().__init__(life.coordinator)
        self._life = life
        self._warning: weakref.finalize[[str], _CallFuture] | None = None

    def result(self, timeout: float | None = None) -> Any:
        try:
            return super().result(timeout)
        finally:
            self._seen()
            del self  # the exception's traceback must not keep its own future alive

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._seen()
        return error

    def _seen(self) -> None:
        if self._warning:
            self._warning.detach()

    def _fail(self, error: BaseException) -> bool:
        # Queued steps are seldom waited for one by one, and the actor carries on without this one.
        if not (self.done() or isinstance(error, _NO_NEWS)):
            self._warning = weakref.finalize(self, self._life.warn_unread, repr(error))
        return super()._fail(error)

    def _interrupted(self) -> None:
        # Aborting the running call would cost the actor's state.
        self._life.cancel_waiting()


class _Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None


@dataclass(eq=False, slots=True)
class _Call:
    name: str
    parcel: Parcel
    future: _CallFuture | None = None  # None once it has run, and for the actor's own calls
    row: Row | None = None  # its present attempt; any other row of this call is stale
    outcome: _Outcome | None = None  # kept here until the calls before it have ended
    raised: bool | None = None  # how its first run ended, as a replay must too
    attempts: int = 0


class Life(Sink):
    """An actor's calls, from its creation to its release, over as many workers as it takes."""

    def __init__(self, engine: Engine, settings: Settings, cls: type) -> None:
        if not isinstance(cls, type):
            raise TypeError(f"actor takes a class, and {name_of(cls)} is not one.")
        self._engine, self.coordinator, self._settings = engine, engine.coordinator, settings
        self._every, self._retries = settings.checkpoint_every, settings.retries
        self._allowed = engine.workers_for(settings.device)
        task = actor_task(cls)
        self._job = Job(task, self, self._allowed, 0, settings.task_timeout, home=Home())
        self._latest = Home()  # where a call last ran for the first time
        self._lock = threading.RLock()
        self._log: list[_Call] = []
        self._pending: deque[_Call] = deque()
        self._forget_handle: Callable[[], object] = int
        self._since_save = 0
        self._lost: BaseException | None = None
        self._released = self._warned = False
        self._save_error: BaseException | None = None

    def create(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        try:
            _wait_or_abort(self.call(CREATE, *args, **kwargs))
            if self._every:  # state that cannot be copied is an error now, not at the crash
                _wait_or_abort(self.call(SAVE, rehearse=True))
        except BaseException:
            self.release()
            raise

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> TaskFuture[Any]:
        future = _CallFuture(self)
        try:
            with explained("an argument"):
                call = _Call(name, pack_call((name, *args), kwargs, any_order=False), future)
            if call.parcel.refs or name == CREATE:
                self._check_shared_arrays(call)
            held = self._engine.snapshot(call.parcel)
        except Exception as error:
            future._fail(error)
            return future
        with self._lock:
            if self._released:
                raise StateLostError(f"this {self._job.task.name} has been released.")
            if self._lost:
                future._fail(self._state_lost())
                return future
            if failure := self._save_error:
                self._save_error = None
                raise failure
            self._send([call], held)
            self._since_save += name not in (CREATE, SAVE)
            if self._since_save == self._every:
                self._since_save = 0
                self._send([_own(SAVE)])
        return future

    def release(self) -> TaskFuture[Any]:
        """Free the object after the calls made so far."""
        call = _own(RELEASE)
        future = call.future = _CallFuture(self)
        with self._lock:
            was_over, self._released = self._released or self._lost, True
            try:
                if not was_over:
                    self._send([call])
                    return future
            except PoolClosedError:
                pass
        future._succeed(None)
        return future

    def release_with(self, handle: Actor) -> None:
        finalizer = weakref.finalize(handle, self.coordinator.post, self.release)
        finalizer.atexit, self._forget_handle = False, finalizer.detach

    def cancel_waiting(self) -> None:
        with self._lock:
            # From the last, so that no call runs without those before it.
            for call in reversed(self._pending):
                if call.future and call.name != RELEASE and not call.future.cancel():
                    return

    def warn_unread(self, error: str) -> None:
        if not self._warned:
            self._warned = True
            text = "A call to a %s failed, and its future was dropped unread: %s"
            # This may be the coordinator's thread, which must not run a user's log handler.
            over = self.coordinator.finished.is_set()
            warn = log.warning if over else self.coordinator.relay.warn
            warn(text, self._job.task.name, error)

    def _check_shared_arrays(self, call: _Call) -> None:
        accesses = {ref.access for ref in (*call.parcel.refs, *self._job.task.refs)}
        if self._every and accesses & {Access.WRITE, Access.READ}:
            raise TypeError(
                "an actor with checkpoints cannot take a shared array, which a replay would "
                "find changed. Pass np.array(x), or pool.broadcast(x)."
            )
        if Access.WRITE in accesses and not self._settings.retries_chosen:
            self._retries = 0  # of the constructor, which would write twice

    # The sink

    def claim(self, row: Row) -> bool:
        call: _Call = row.tag
        future = call.future
        return call.row is row and (future is None or (future._claim() and not future.done()))

    def deliver(self, rows: Sequence[Row], values: Sequence[Any]) -> None:
        self._note(rows, [_Outcome(value) for value in values])

    def fail(self, row: Row, error: BaseException) -> None:
        self._note([row], [_Outcome(error=error)])

    def discard(self, row: Row) -> None:
        self._note([row], [_Outcome()])

    def _note(self, rows: Sequence[Row], outcomes: Sequence[_Outcome]) -> None:
        with self._lock:
            for row, outcome in zip(rows, outcomes, strict=True):
                if row.tag.row is row:
                    row.tag.outcome = outcome
            while self._pending and (first := self._pending[0].outcome):
                self._advance(self._pending[0], *first)

    # With the lock held

    def _send(self, calls: Sequence[_Call], held: int = 0) -> None:
        rows = []
        for call in calls:
            row = Row(self._job, call.parcel, call.parcel.nbytes, None, call, held)
            row.careful = bool(call.row and call.row.careful)
            call.row, call.outcome = row, None
            if call.future and not call.future.done():
                call.future._row = row
            rows.append(row)
        self.coordinator.add(rows)
        self._pending += calls

    def _advance(self, call: _Call, value: Any, error: BaseException | None) -> None:
        """Act on the outcome of the first pending call."""
        assert call.row is not None
        ran = call.row.answered
        if call.name == RELEASE:
            self._lose(StateLostError("it has been released."))
        elif not ran and isinstance(error, WorkerLostError | NoDeviceError):
            self._recover(error)
        elif isinstance(error, PoolClosedError) or call.raised is None:
            self._end(call, ran, value, error)
        elif ran and call.raised == (error is not None):
            self._end(call, ran, None, None)
        else:
            now = f"raised {error!r}" if error else "did not raise, as it had at first"
            diverged = StateLostError(f"in the replay after a loss, {call.name} {now}.")
            diverged.__cause__ = error
            self._lose(diverged)

    def _end(self, call: _Call, ran: bool, value: Any, error: BaseException | None) -> None:
        self._pending.popleft()
        future, call.future, call.row, call.outcome = call.future, None, None, None
        if ran and call.raised is None:
            call.raised, self._latest = error is not None, self._job.home or self._latest
        if call.name != SAVE:
            call.attempts = 0
            if ran and self._every:
                self._log.append(call)
        elif error is None and ran:
            self._log, value = [_own(RESTORE, *value)], None
            self._log[0].raised = False
        elif future is None:
            self._save_error = error  # the log still reaches back to the last good one
        if future and error:
            future._fail(error)
        elif future and ran:
            future._succeed(value)

    def _recover(self, error: WorkerLostError | NoDeviceError) -> None:
        calls, workers = [*self._log, *self._pending], self._allowed
        retired = isinstance(error, NoDeviceError)
        if calls[0].name not in (CREATE, RESTORE) or (retired and self._job.workers == workers):
            self._lose(error)
            return
        # Another device would give other bits, so the actor moves only if it has to.
        avoid = None
        for call in self._pending:
            if not (call.row and call.row.attempts and isinstance(error, WorkerLostError)):
                continue
            call.attempts += call.row.attempts
            if call.attempts <= self._retries:
                if call.row.job.home and call.attempts >= min(2, self._retries):
                    avoid = call.row.job.home.worker
            elif call.future:
                error.attempts = call.attempts
                call.future._fail(error)  # and so it is not claimed again
            else:
                self._lose(error)
                return
        if avoid is None and not retired and self._latest.worker is not None:
            workers = frozenset([self._latest.worker])
        self._job = self._job._replace(workers=workers, home=Home(avoid))
        pending, self._pending, self._log = self._pending, deque(), []
        try:
            self._send(calls)
        except PoolClosedError as closed:
            self._pending = pending
            self._lose(closed)

    def _lose(self, cause: BaseException) -> None:
        # First, so that whoever sees a future end finds the worker free.
        self.coordinator.post(self.coordinator.scheduler.home_left, self._job.home)
        self._lost, self._log = cause, []
        self._forget_handle()  # the cause's traceback may lead to it, and so keep both for ever
        while self._pending:
            call = self._pending.popleft()
            call.row = call.outcome = None
            if call.future and call.name == RELEASE:
                call.future._succeed(None)
            elif call.future:
                own = call.name == CREATE or isinstance(cause, PoolClosedError)
                call.future._fail(cause if own else self._state_lost())

    def _state_lost(self) -> StateLostError:
        advice = "" if self._every else " With pool.options(checkpoint_every=n) it would survive."
        name = self._job.task.name
        error = StateLostError(f"the state of this {name} is lost.{advice}\n{self._lost}")
        error.__cause__ = self._lost
        return error


def _wait_or_abort(future: TaskFuture[Any]) -> None:
    try:
        future.result()
    finally:
        future.abort()


def _own(name: str, *args: Any) -> _Call:
    return _Call(name, pack_call((name, *args), None, any_order=False))


class Actor:
    """Stands for an object in a worker. Calling a method queues the call and gives a future."""

    def __init__(self, life: Life, cls: type, engine: Callable[[], Engine]) -> None:
        self._life, self._cls, self._engine = life, cls, engine
        life.release_with(self)

    def __getattr__(self, name: str) -> Callable[..., TaskFuture[Any]]:
        if name.startswith("__") or not callable(getattr(self._cls, name, None)):
            raise AttributeError(
                f"{self._cls.__qualname__} has no method {name!r}. An actor's attributes stay in "
                "its worker: read one with a method that returns it."
            )
        return functools.partial(self._call, name)

    def __call__(self, *args: Any, **kwargs: Any) -> TaskFuture[Any]:
        return self._call("__call__", *args, **kwargs)

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> TaskFuture[Any]:
        self._engine()  # refuses a closed pool
        return self._life.call(name, *args, **kwargs)

    def __repr__(self) -> str:
        return f"<Actor {self._cls.__qualname__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("an actor can be used only in the process that made it")
