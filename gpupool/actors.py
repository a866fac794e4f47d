"""Objects that live on one device, and the log of calls that lets them outlive its driver.

checkpoint --> call --> call --> save --> call ...
'----------- sent again after a loss -----------'      a finished save becomes the checkpoint
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gpupool.coordinator.model import Home, Job, Row, Sink
from gpupool.errors import NoDeviceError, PoolClosedError, StateLostError, WorkerLostError
from gpupool.jobs.futures import TaskFuture
from gpupool.jobs.intake import Engine, Settings
from gpupool.tasks.task import actor_task, explained
from gpupool.transport.messages import CREATE, RELEASE, RESTORE, SAVE
from gpupool.transport.parcels import Parcel, pack_call
from gpupool.transport.segments import Access


class _CallFuture(TaskFuture[Any]):
    life: Life

    def _interrupted(self) -> None:
        # Aborting the running call would cost the actor's state.
        self.life.cancel_waiting()


@dataclass(eq=False, slots=True)
class _Call:
    name: str
    parcel: Parcel
    future: _CallFuture | None
    row: Row | None = None
    attempts: int = 0
    ran: bool = False  # it has changed the state, so a replay needs it
    skipped: bool = False


class Life(Sink):
    """An actor's calls, from its creation to its release, over as many workers as it takes."""

    def __init__(self, engine: Engine, settings: Settings, cls: type) -> None:
        self._engine, self._coordinator = engine, engine.coordinator
        self._every, self._retries = settings.checkpoint_every, settings.retries
        workers = engine.workers_for(settings.device)
        self._job = Job(actor_task(cls), self, workers, 0, settings.task_timeout, home=Home())
        self._name = self._job.task.name
        self._lock = threading.RLock()
        self._log: deque[_Call] = deque()
        self._waiting: dict[_Call, None] = {}  # the calls that have not ended, in order
        self._since_save = 0
        self._lost: BaseException | None = None
        self._released = False
        self._save_error: BaseException | None = None

    def create(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        try:
            _wait_or_abort(self.call(CREATE, *args, **kwargs))
            if self._every:  # state that cannot be copied is an error now, not at the crash
                _wait_or_abort(self.call(SAVE))
        except BaseException:
            self.release()
            raise

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> TaskFuture[Any]:
        future = _CallFuture(self._coordinator)
        future.life = self
        try:
            with explained("an argument"):
                parcel = pack_call((name, *args), kwargs, any_order=False)
            if self._every and any(ref.access < Access.BROADCAST for ref in parcel.refs):
                raise TypeError(
                    "an actor with checkpoints cannot take a shared array, which a replay would "
                    "find changed. Pass np.array(x), or pool.broadcast(x)."
                )
            held = self._engine.snapshot(parcel)
        except Exception as error:
            future._fail(error)
            return future
        with self._lock:
            if self._released:
                raise StateLostError(f"this {self._name} has been released.")
            if failure := self._save_error:
                self._save_error = None
                raise failure
            if self._lost:
                future._fail(self._state_lost())
                return future
            self._begin(_Call(name, parcel, future), held)
            self._since_save += name not in (CREATE, SAVE)
            if self._since_save == self._every:
                self._since_save = 0
                self._begin(_own(SAVE))
        return future

    def release(self) -> TaskFuture[Any]:
        """Free the object after the calls made so far."""
        call = _own(RELEASE)
        future = call.future = _CallFuture(self._coordinator)
        future.life = self
        with self._lock:
            was_over, self._released = self._released or self._lost, True
            try:
                if not was_over:
                    self._begin(call)
                    return future
            except PoolClosedError:
                pass
        future._succeed(None)
        return future

    def cancel_waiting(self) -> None:
        with self._lock:
            # From the last, so that no call runs without those before it.
            for call in reversed(list(self._waiting)):
                if call.future and call.name != RELEASE and not call.future.cancel():
                    return

    # The sink

    def claim(self, row: Row) -> bool:
        future: _CallFuture | None = row.tag.future
        return future is None or future._claim()

    def deliver(self, rows: Sequence[Row], values: Sequence[Any]) -> None:
        with self._lock:
            for row, value in zip(rows, values, strict=True):
                call = self._end(row)
                if call.name == SAVE:
                    if call.row is row and call in self._log:
                        while self._log.popleft() is not call:
                            pass
                        self._log.appendleft(_own(RESTORE, *value))
                    value = None
                elif call.name == CREATE and not self._every:
                    self._log.clear()
                if call.future:
                    call.future._succeed(value)

    def fail(self, row: Row, error: BaseException) -> None:
        with self._lock:
            call: _Call = row.tag
            if isinstance(error, WorkerLostError) and not self._lost:
                if row.job.home is not self._job.home:
                    return  # another row brought the news, and this call has been sent again
                if self._log:
                    self._recover(error)
                    return
            if isinstance(error, WorkerLostError | NoDeviceError) or call.name == RESTORE:
                self._lose(error)
            self._end(row)
            if call.future and call.name == RELEASE:
                call.future._succeed(None)
            elif call.future:
                call.future._fail(self._state_lost() if self._lost else error)
            elif call.name == SAVE and not isinstance(error, PoolClosedError) and not self._lost:
                self._save_error = error  # the log still reaches back to the last good one

    def discard(self, row: Row) -> None:
        with self._lock:
            if row.tag.row is row:
                self._end(row).skipped = True

    # With the lock held

    def _begin(self, call: _Call, held: int = 0) -> None:
        self._coordinator.add([self._row(call, held)])
        if self._every or call.name == CREATE:
            self._log.append(call)

    def _row(self, call: _Call, held: int = 0) -> Row:
        careful = bool(call.row and call.row.careful)
        call.row = Row(
            self._job, call.parcel, call.parcel.nbytes, None, call, held, careful=careful
        )
        self._waiting[call] = None
        if call.future and not call.future.done():
            call.future._row = call.row
        return call.row

    def _end(self, row: Row) -> _Call:
        call: _Call = row.tag
        call.ran = True
        if call.row is row:
            self._waiting.pop(call, None)
            row.tag = None  # breaks the cycle, so that its arguments are freed at once
        if call.name == RELEASE:
            self._leave()
        return call

    def _recover(self, error: WorkerLostError) -> None:
        replay: deque[_Call] = deque()
        for call in self._log:
            row = call.row
            call.attempts += row.attempts if row else 0
            if call.attempts > self._retries and (call.ran or not call.future):
                self._lose(error)
                return
            if call.attempts > self._retries and call.future:
                error.attempts = call.attempts
                call.future._fail(error)
            elif not call.skipped and (call.ran or not (row and row.unwanted)):
                replay.append(call)
        self._waiting.clear()
        self._log = replay
        if not replay or replay[0].name not in (CREATE, RESTORE):
            self._lose(error)
            return
        self._job = self._job._replace(home=Home(error.device.index if error.device else None))
        try:
            self._coordinator.add([self._row(call) for call in replay])
        except PoolClosedError as closed:
            self._lose(closed)

    def _lose(self, cause: BaseException) -> None:
        self._lost = self._lost or cause
        for call in self._waiting:
            if call.future and call.name == RELEASE:
                call.future._succeed(None)
            elif call.future and not (call.row and call.row.answered):
                call.future._fail(self._state_lost())
        self._leave()

    def _leave(self) -> None:
        self._log.clear()
        self._coordinator.post(self._coordinator.scheduler.home_left, self._job.home)

    def _state_lost(self) -> StateLostError:
        advice = "" if self._every else " With pool.options(checkpoint_every=n) it would survive."
        error = StateLostError(f"the state of this {self._name} is lost.{advice}\n{self._lost}")
        error.__cause__ = self._lost
        return error


def _wait_or_abort(future: TaskFuture[Any]) -> None:
    try:
        future.result()
    finally:
        future.abort()


def _own(name: str, *args: Any) -> _Call:
    return _Call(name, pack_call((name, *args), None, any_order=False), None)


class Actor:
    """Stands for an object in a worker. Calling a method queues the call and gives a future."""

    def __init__(self, life: Life, cls: type, engine: Callable[[], Engine]) -> None:
        self._life, self._cls, self._engine = life, cls, engine
        weakref.finalize(self, engine().coordinator.post, life.release).atexit = False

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
