"""Jobs, rows and chunks: what the scheduler moves about."""

from __future__ import annotations

import abc
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from gpupool.coordinator.area import Region
from gpupool.coordinator.pace import Pace
from gpupool.tasks.task import Task
from gpupool.transport.messages import Answer, Block
from gpupool.transport.parcels import TUPLE, Parcel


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

    count = 1
    origin: Bundle | None = None  # the bundle that it was taken from
    parts: Sequence[Row] = ()  # what has been taken from it
    added = False  # Ctrl-C may come between making a row and adding it
    answered = False  # a worker ran it
    unwanted = False
    reach = 0  # bytes of shared arrays, which need device memory but no staging
    private = 0  # of its bytes, those that its source holds outside the staging area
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

    @property
    def each(self) -> int:
        return self.nbytes // self.count

    def singles(self) -> list[Row]:
        return [self]

    def let_go(self) -> None:
        """Of its arguments. A failed row's exception may keep the row itself for long."""
        self.parcel = None


Rows: TypeAlias = Generator[Row, None, None]


class Bundle(Row):
    """Consecutive rows of one form. They cost one row's bookkeeping while all goes well.

    A chunk holds a bundle and nothing else. A sink may be given one in `deliver`, and only there.
    """

    index: int  # of the first
    parts: list[Row]

    def __init__(
        self, job: Job, like: Parcel | None, columns: list[Any], sizes: list[int], index: int
    ) -> None:
        """`like` has the form and the broadcasts of each row."""
        super().__init__(job, like, sum(sizes), index)
        self.columns, self.sizes = columns, sizes
        self.count = self.left = len(sizes)  # `left` is the sink's own
        self.parts = []

    def take(self, count: int) -> Row:
        """Remove the first rows, and give them as a row or a bundle."""
        columns, sizes = [column[:count] for column in self.columns], self.sizes[:count]
        part: Row
        like = self.parcel
        if count == 1:
            leaves = [column[0] for column in columns]
            parcel = like and Parcel(TUPLE, leaves, like.form, sizes[0], like.refs)
            part = Row(self.job, parcel, sizes[0], self.index)
        else:
            part = Bundle(self.job, like, columns, sizes, self.index)
        part.added, part.unwanted, part.chunk = self.added, self.unwanted, self.chunk
        part.ended = self.ended
        part.origin = origin = self.origin or self
        origin.parts.append(part)
        # New lists, since a copy thread may be reading the old ones.
        self.columns, self.sizes = [column[count:] for column in self.columns], self.sizes[count:]
        self.index, self.nbytes = self.index + count, self.nbytes - part.nbytes
        self.count -= count
        if not self.count:
            self.ended, self.chunk = True, None
            self.let_go()
        return part

    def let_go(self) -> None:
        self.parcel, self.columns = None, []

    def singles(self) -> list[Row]:
        return [self.take(1) for _ in range(self.count)]


@dataclass(eq=False, slots=True)
class Chunk:
    """Rows of one job that travel to a worker together."""

    id: int
    worker: int
    job: Job
    rows: list[Row]
    count: int  # of rows, a bundle's included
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

    def unbundle(self) -> None:
        """Its rows are about to go different ways."""
        if self.rows and type(bundle := self.rows[0]) is Bundle:
            self.rows = bundle.singles()
            if (when := self.aborted.pop(bundle, None)) is not None:
                self.aborted = dict.fromkeys(self.rows, when)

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
