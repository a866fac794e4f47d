"""Copying a chunk's rows into shared memory, and its results out. May run user code."""

from __future__ import annotations

import copy
import functools
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpupool.coordinator.heap import Heap
from gpupool.coordinator.link import Link
from gpupool.coordinator.model import Chunk, Deliver, Row
from gpupool.errors import locate
from gpupool.transport.copying import Threads
from gpupool.transport.failures import unpack_failure
from gpupool.transport.messages import Work, encode
from gpupool.transport.parcels import BARE, Parcel, unpack_result
from gpupool.transport.segments import Segment
from gpupool.transport.tables import SMALL, Stack, Writer, read_columns, rows_of

# Handing less than this to another thread takes longer than copying it.
_QUICK_BYTES = 256 << 10


@dataclass(slots=True)
class Cargo:
    """What the coordinator keeps with a chunk."""

    link: Link
    segment: Segment
    message: bytes = b""
    attached: list[Segment | None] = field(default_factory=list)  # alive until the chunk is over
    kept: bool = False


def _quick(nbytes: int, rows: int) -> bool:
    # Threads that make many small copies spend their time passing the GIL around.
    return nbytes <= _QUICK_BYTES or nbytes < SMALL * rows


def stages_quickly(chunk: Chunk) -> bool:
    link: Link = chunk.payload.link
    if chunk.job.source or not chunk.inputs.area or not _quick(chunk.inputs.size, len(chunk.rows)):
        return False
    refs = [ref for row in chunk.rows if row.parcel and row.parcel.refs for ref in row.parcel.refs]
    return all(link.holds(ref.segment_id) for ref in (*refs, *chunk.job.task.refs))


def stage(chunk: Chunk, threads: Threads) -> dict[Row, BaseException | None]:
    """Prepare the chunk's message. Gives the rows left out, each with its error if it has one."""
    job = chunk.job
    rejected: dict[Row, BaseException | None] = {}
    rows, parcels = [], []
    for row in chunk.rows:
        try:
            if row.unwanted or not job.sink.claim(row):
                rejected[row] = None
                continue
            parcels.append(job.source.parcel(row) if job.source else row.parcel)
            rows.append(row)
        except BaseException as error:
            rejected[row] = error
    try:
        if rows:
            _write(chunk, rows, parcels, threads)  # type: ignore[arg-type]
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        rejected |= {row: copy.copy(error).with_traceback(error.__traceback__) for row in rows}
    return rejected


def _write(chunk: Chunk, rows: list[Row], parcels: list[Parcel], threads: Threads) -> None:
    cargo: Cargo = chunk.payload
    job, segment = chunk.job, cargo.segment
    blocks = [job.source.block(row, chunk.direct) for row in rows] if job.source else None
    refs = [ref for parcel in parcels if parcel.refs for ref in parcel.refs]
    targets = [ref for block in blocks or () for ref in block.targets]
    cargo.attached = [segment, *(ref.segment for ref in (*refs, *targets, *job.task.refs))]
    if not all(each is None or cargo.link.holds(each.id) for each in cargo.attached):
        cargo.link.attach(cargo.attached)

    if chunk.inputs.size > _QUICK_BYTES:
        for region in (chunk.inputs, chunk.results):
            segment.touch(region.start, region.size)
    writer = Writer(np.asarray(segment)[chunk.inputs.start :][: chunk.inputs.size])
    runs = writer.write(parcels, job.task.align, threads.copy_all, native=job.task.on_device)
    if len(writer.memories) > 1:
        raise ValueError("an input gave a block that is larger than its shape and dtype say.")
    inputs, results = ((segment.id, r.start, r.size) for r in (chunk.inputs, chunk.results))
    ordered = job.home is not None
    terms = (chunk.careful, ordered, rows[0].starved, rows[0].starved or job.once or ordered)
    work = Work(chunk.id, job.task.id, runs, inputs, results, bool(refs), blocks, *terms)
    cargo.message = encode(work)


def delivers_quickly(delivery: Deliver) -> bool:
    answer = delivery.answer
    return (
        not answer.errors
        and not delivery.chunk.job.sink.borrows
        and _quick(answer.result_bytes, len(delivery.rows))
        and not any(isinstance(skeletons[0], bytes) for skeletons, _ in answer.runs)
    )


def deliver(delivery: Deliver, heap: Heap, threads: Threads) -> None:
    # An exception keeps this frame's variables alive, so they must not view the staging area.
    if not any(delivery.rows):
        return
    chunk, failures = delivery.chunk, delivery.answer.errors
    errors = {at - delivery.first: unpack_failure(each) for at, each in failures.items()}
    _deliver_results(delivery, errors, heap, threads)
    for at, error in sorted(errors.items()):
        if at + delivery.first not in failures:
            traceback.clear_frames(error.__traceback__)
        if row := delivery.rows[at]:
            chunk.job.sink.fail(row, locate(error, row.index, chunk.payload.link.device))


def _deliver_results(
    delivery: Deliver, errors: dict[int, Exception], heap: Heap, threads: Threads
) -> None:
    """Hand over the rows that have no error. One whose result cannot be unpacked gains one."""
    chunk, sink = delivery.chunk, delivery.chunk.job.sink
    memories = [np.asarray(chunk.payload.segment)[chunk.results.start :]]
    memories += [np.frombuffer(frame, np.uint8) for frame in delivery.frames]
    read = Stack.arrays if sink.borrows else functools.partial(heap.take, threads=threads)
    values: list[Any] = []
    for run in delivery.answer.runs:
        skeletons = run[0]
        try:
            columns = [read(c) if isinstance(c, Stack) else c for c in read_columns(run, memories)]
        except (MemoryError, OSError) as error:
            errors |= {len(values) + row: copy.copy(error) for row in range(len(skeletons))}
            values += [None] * len(skeletons)
            continue
        if skeletons[0] == BARE:
            values += columns[0]
            continue
        for skeleton, leaves in zip(skeletons, rows_of(columns, len(skeletons)), strict=True):
            try:
                values.append(unpack_result(skeleton, leaves))
            except Exception as error:
                error.add_note("gpupool: the task's result could not be unpickled in the caller")
                errors.setdefault(len(values), error)
                values.append(None)

    rows: Sequence[Any] = delivery.rows
    if errors or not all(rows):
        good = [at for at, row in enumerate(rows) if row and at not in errors]
        rows, values = [rows[at] for at in good], [values[at] for at in good]
    sink.deliver(rows, values)
