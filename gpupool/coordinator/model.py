"""Jobs, rows and chunks: what the scheduler moves about."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from gpupool.coordinator.area import Region
from gpupool.coordinator.pace import Pace
from gpupool.tasks.task import Task
from gpupool.transport.messages import Answer, Block
from gpupool.transport.parcels import Parcel


class Sink(abc.ABC):
    """Where a job's results go. Each row reaches `deliver`, `fail` or `discard`, once.

    These are called from any of the pool's threads, and must neither block nor run user code,
    unless the sink borrows.
    """

    borrows = False  # `deliver` gets views of the staging area, valid only until it returns

    def claim(self, row: Row) -> bool:
        """The row is about to be sent. False discards it."""
        return True

    @abc.abstractmethod
    def deliver(self, rows: Sequence[Row], values: Sequence[Any]) -> None: ...

    @abc.abstractmethod
    def fail(self, row: Row, error: BaseException) -> None: ...

    @abc.abstractmethod
    def discard(self, row: Row) -> None: ...


class Source(Protocol):
    """Makes rows' arguments only when they are about to be sent."""

    def parcel(self, row: Row) -> Parcel: ...

    def block(self, row: Row, direct: bool) -> Block: ...


@dataclass(frozen=True)
class Loss:
    """Why a worker went, and what it had in flight."""

    cause: Literal["crash", "hang", "abort", "recycle"]
    description: str
    stack: str = ""
    signal: int | None = None
    begun: int = 0  # the last chunk that it began
    row: int = -1  # the position in that chunk of the only row in flight
    idle: bool = True


@dataclass(eq=False)
class Home:
    """One stay of an actor on one worker. Its rows run in order, and are never retried."""

    avoid: int | None = None  # a worker, and its device
    worker: int | None = None
    loss: Loss | None = None


class Job(NamedTuple):
    """A task and its terms. Rows of equal jobs may share a chunk."""

    task: Task
    sink: Sink
    workers: frozenset[int]
    retries: int
    timeout: float | None
    once: bool = False  # running a row twice could apply its writes twice
    chunksize: int | None = None
    source: Source | None = None
    home: Home | None = None
    direct: bool = False  # workers may write its results into a shared `out`
    writes: bool = False  # its task may write to the caller's shared arrays

    def pace(self, worker: int) -> Pace | None:
        pace: Pace | None = self.task.paces.get((worker, self.direct))
        return pace

    def timed(self, worker: int, rows: int, nbytes: int, seconds: float, results: int) -> None:
        pace = Pace.after(self.pace(worker), rows, nbytes, seconds, results)
        self.task.paces[worker, self.direct] = pace


class Row:
    """One call of a task. The defaults are the class's, which makes a row quick to create."""

    added = False  # Ctrl-C may come between making a row and adding it
    answered = False  # a worker ran it
    unwanted = False
    reach = 0  # bytes of shared arrays, which need device memory but no staging
    result_bytes = 0
    attempts = 0  # the losses charged to it
    avoid: tuple[int, ...] = ()  # the devices where that happened
    starved = False  # it ran out of device memory once
    backed_up = False
    straggler: Chunk | None = None  # the chunk that it was taken from, while that still runs
    mishaps = 0  # crashes of a worker that had been sent it, but had not begun it

    def __init__(
        self,
        job: Job,
        parcel: Parcel | None,
        nbytes: int,
        index: int | None = None,
        tag: Any = None,
        held: int = 0,
        careful: bool = False,
    ) -> None:
        self.job, self.parcel, self.nbytes, self.index = job, parcel, nbytes, index
        self.tag = tag  # the sink's own
        self.held = held  # bytes charged to the memory limit
        self.careful = careful  # it runs with nothing else in flight
        self.chunk: Chunk | None = None
        self.ended = False


@dataclass(eq=False, slots=True)
class Chunk:
    """Rows of one job that travel to a worker together."""

    id: int
    worker: int
    job: Job
    rows: list[Row]
    inputs: Region
    results: Region
    estimate: float  # seconds; infinite until the task has been timed on this worker
    direct: bool  # it may write into a shared `out`
    careful: bool
    staged: bool = False
    sent: bool = False
    closed: bool = False  # the worker has answered in full, or is gone
    answered: int = 0
    deliveries: int = 0
    aborted: dict[Row, float] = field(default_factory=dict)  # and when
    payload: Any = None  # the coordinator's own

    def unanswered(self) -> list[Row]:
        return [row for row in self.rows[self.answered :] if row.chunk is self]


class Stage(NamedTuple):
    chunk: Chunk


class Send(NamedTuple):
    chunk: Chunk


class Deliver(NamedTuple):
    chunk: Chunk
    rows: list[Row | None]  # None where the row has gone to another worker meanwhile
    first: int
    answer: Answer
    frames: Sequence[bytes]


class Fail(NamedTuple):
    row: Row
    why: Loss | BaseException
    worker: int | None = None


class Discard(NamedTuple):
    row: Row


class Release(NamedTuple):
    """No one will touch this chunk's memory again."""

    chunk: Chunk


class Recall(NamedTuple):
    worker: int


class Replace(NamedTuple):
    worker: int
    cause: Literal["abort", "recycle"]


Action = Stage | Send | Deliver | Fail | Discard | Release | Recall | Replace
