"""`map_blocks` and `map_reduce` as jobs: rows that are read when they are sent."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from gpupool.blocks.assemble import Assembly
from gpupool.blocks.split import Split
from gpupool.coordinator.model import Job, Row, Rows, Sink
from gpupool.errors import locate
from gpupool.jobs.engine import Backend
from gpupool.jobs.gather import Gather
from gpupool.jobs.intake import Intake, Settings
from gpupool.jobs.progress import Progress
from gpupool.jobs.stream import Stream, Window
from gpupool.tasks.task import explained
from gpupool.transport.messages import Block
from gpupool.transport.parcels import Parcel, pack_call
from gpupool.transport.segments import Array

T = TypeVar("T")


class _Blocks:
    """The source of a job's rows."""

    def __init__(self, split: Split, assembly: Assembly | None) -> None:
        self._split, self._assembly = split, assembly

    def rows(self, engine: Backend, fn: Any, settings: Settings, sink: Sink) -> Rows:
        split = self._split
        intake = Intake(engine, fn, settings, sink, source=self)
        self._any_order = intake.any_order
        unsplit = self._pack(split.unsplit())

        @functools.cache
        def measure(rows: int, whole: bool) -> tuple[Job, int, int]:
            outline = split.outline(rows, whole)
            parcel = self._pack(outline)
            job = intake.job_for(outline, None, parcel.leaves)
            if self._assembly:
                self._assembly.check_apart_from([*job.task.refs, *unsplit.leaves])
                job = job._replace(direct=self._assembly.direct)
            return job, parcel.nbytes, parcel.reach

        for index in range(split.count):
            start, stop = split.given(index)
            job, nbytes, reach = measure(stop - start, start >= 0 and stop <= split.length)
            # What a file gives is in ordinary memory first, and then in the staging area too.
            private = 0 if split.in_memory else nbytes
            row = Row(job, None, nbytes + private, index)
            row.reach, row.private = reach, private
            yield row

    def _pack(self, arguments: Sequence[Any]) -> Parcel:
        with explained("an argument"):
            return pack_call(arguments, None, self._any_order)

    def parcel(self, row: Row) -> Parcel:
        assert row.index is not None
        return self._pack(self._split.read(row.index))

    def block(self, row: Row, direct: bool) -> Block:
        assert row.index is not None
        split = self._split
        start, stop = split.given(row.index)
        span = slice(split.origin + start, split.origin + stop)
        targets = self._assembly.targets(row.index) if self._assembly and direct else []
        return Block(span, split.kept(row.index)[0] - start, targets)


class _Assembler(Gather):
    borrows = True

    def __init__(self, engine: Backend, assembly: Assembly) -> None:
        super().__init__(engine.coordinator)
        self._assembly = assembly

    def deliver(self, rows: Sequence[Row], values: Sequence[Any]) -> None:
        if len(rows) > 1 and self._write(rows, values) is None:
            for row in rows:
                self.discard(row)
            return
        for row, value in zip(rows, values, strict=True):
            if (error := self._write([row], [value])) is not None:
                self.fail(row, locate(error, row.index, None))
            else:
                self.discard(row)

    def _write(self, rows: Sequence[Row], values: Sequence[Any]) -> BaseException | None:
        """Several blocks are copied in one go, so that the GIL changes hands once."""
        copies: list[tuple[Array, Array]] = []
        try:
            for row, value in zip(rows, values, strict=True):
                assert row.index is not None
                copies += self._assembly.place(row.index, value) if self.error is None else []
            self.coordinator.threads.copy_all(copies)
        except BaseException as error:
            return error.with_traceback(None)  # which would keep the staging area mapped
        return None


def map_blocks(
    engine: Backend, settings: Settings, fn: Any, split: Split, out: Any, progress: Progress
) -> Any:
    assembly = Assembly(split, out, engine.coordinator.heap.empty)
    sink = _Assembler(engine, assembly)
    with split.files:
        sink.run(_Blocks(split, assembly).rows(engine, fn, settings, sink), split.count, progress)
    return assembly.result


def map_reduce(
    engine: Backend,
    settings: Settings,
    fn: Any,
    split: Split,
    combine: Callable[[T, T], T],
    progress: Progress,
) -> T:
    window = Window(engine.coordinator, ordered=True, keep_errors=False)
    window.feed(_Blocks(split, None).rows(engine, fn, settings, window), finite=True)
    results: Stream[T] = Stream(window, engine, split.count, progress)
    with split.files, contextlib.closing(results), engine.coordinator.held():
        return functools.reduce(combine, results)
