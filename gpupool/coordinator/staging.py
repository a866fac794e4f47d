"""Copying a chunk's rows into shared memory, and its results out. May run user code."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpupool.coordinator.area import Region
from gpupool.coordinator.heap import Heap
from gpupool.coordinator.link import Link
from gpupool.coordinator.model import Bundle, Chunk, Deliver, Row
from gpupool.errors import duplicate, locate
from gpupool.transport.copying import Threads, copy_all
from gpupool.transport.failures import unpack_failure
from gpupool.transport.messages import Work, encode
from gpupool.transport.parcels import ALIGN, BARE, TUPLE, unpack_result
from gpupool.transport.segments import Segment
from gpupool.transport.tables import SMALL, TINY, Run, Stack, Writer, read_columns, rows_of

# Handing less than this to another thread takes longer than copying it.
QUICK_BYTES = 256 << 10


class Cargo:
    """What the coordinator keeps with a chunk."""

    message = b""
    attached: Sequence[Segment | None] = ()  # alive until the chunk is over
    kept = False

    def __init__(self, link: Link, inputs: Region, results: Region) -> None:
        segment, memory = link.staging, link.staging_memory
        if not inputs.area:
            segment = link.take_segment(inputs.size + results.size)
            memory = np.asarray(segment)
        assert segment is not None and memory is not None
        self.link, self.segment, self.memory = link, segment, memory


def _quick(chunk: Chunk, nbytes: int, rows: int, threads: Threads) -> bool:
    """Whether this much of a chunk is best copied with no change of threads.

    Small arrays gain from one only on many cores, and not while their caller keeps the GIL busy
    with snapshots of more.
    """
    smallest = TINY + ALIGN if threads.crowded and not chunk.rows[0].held else SMALL
    return nbytes <= QUICK_BYTES or nbytes < smallest * rows


def stages_quickly(chunk: Chunk, threads: Threads) -> bool:
    if chunk.job.source or not chunk.inputs.area:
        return False
    quick = _quick(chunk, chunk.inputs.size, chunk.count, threads)
    return quick and is_attached(chunk, chunk.payload.link)


def is_attached(chunk: Chunk, link: Link) -> bool:
    """Whether the worker already holds all that the chunk's rows and task refer to."""
    refs = [ref for row in chunk.rows if row.parcel and row.parcel.refs for ref in row.parcel.refs]
    refs += chunk.job.task.refs
    return not refs or all(link.holds(ref.segment_id) for ref in refs)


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
            chunk.payload.message = write(chunk, rows, parcels, threads)
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        rejected |= {row: duplicate(error) for row in rows}
    return rejected


def write(
    chunk: Chunk, rows: list[Row], parcels: list[Any], threads: Threads, express: bool = False
) -> bytes:
    """Copy the rows' parcels in. Gives the message that describes them."""
    cargo: Cargo = chunk.payload
    job, segment = chunk.job, cargo.segment
    blocks = [job.source.block(row, chunk.direct) for row in rows] if job.source else None
    refs = [ref for parcel in parcels if parcel and parcel.refs for ref in parcel.refs]
    inputs, results = chunk.inputs, chunk.results
    if refs or blocks or job.task.refs or not inputs.area:
        targets = [ref for block in blocks or () for ref in block.targets]
        cargo.attached = [segment, *(ref.segment for ref in (*refs, *targets, *job.task.refs))]
        if not all(each is None or cargo.link.holds(each.id) for each in cargo.attached):
            cargo.link.attach(cargo.attached)

    if not inputs.area and segment.untouched:  # pinning would touch all of it, on one thread
        pins = job.task.on_device and cargo.link.device.kind == "gpu"
        staged = inputs.size - sum(row.private for row in rows)
        threads.touch(segment, segment.size if pins else staged)
    memory = cargo.memory[inputs.start : inputs.start + inputs.size]
    writer = Writer(memory, (segment, inputs.start), threads.at_once)
    copy = threads.copy_all if inputs.size > QUICK_BYTES else copy_all
    manner = (job.task.align, copy, job.task.on_device)
    runs: list[Run]
    if type(first := rows[0]) is Bundle:
        columns = writer.write_columns(parcels[0].form, first.columns, *manner)
        runs = [([TUPLE] * first.count, columns)]
    else:
        runs = writer.write(parcels, *manner)
    if len(writer.memories) > 1:
        raise ValueError("an input gave a block that is larger than its shape and dtype say.")
    regions = (segment.id, inputs.start, inputs.size), (segment.id, results.start, results.size)
    ordered, starved = job.home is not None, rows[0].starved
    last_try = starved or job.once or ordered
    terms = (chunk.careful, ordered, starved, last_try, job.task.suspect, express)
    return encode(Work(chunk.id, job.task.id, runs, *regions, bool(refs), blocks, *terms))


def delivers_quickly(delivery: Deliver, threads: Threads) -> bool:
    answer = delivery.answer
    for skeletons, _ in answer.runs:
        if type(skeletons[0]) is bytes:
            return False
    chunk, rows = delivery.chunk, answer.answered - delivery.first
    plain = not (answer.errors or chunk.job.sink.borrows)
    return plain and _quick(chunk, answer.result_bytes, rows, threads)


def deliver(delivery: Deliver, heap: Heap, threads: Threads) -> None:
    # An exception keeps this frame's variables alive, so they must not view the staging area,
    # nor lead back to it.
    if not any(delivery.rows):
        return
    chunk, failures = delivery.chunk, delivery.answer.errors
    errors: dict[int, Exception] = {}
    for at, failure in failures.items():
        errors[at - delivery.first] = unpack_failure(failure)
    rows, values = delivery.rows, _read(delivery, errors, heap, threads)
    if errors and rows[0]:
        rows[:1] = rows[0].singles()
    if errors or not all(rows):
        good = [at for at, row in enumerate(rows) if row and at not in errors]
        rows, values = [rows[at] for at in good], [values[at] for at in good]
    chunk.job.sink.deliver(rows, values)  # type: ignore[arg-type]
    del values
    for at in sorted(errors):
        if at + delivery.first not in failures:
            traceback.clear_frames(errors[at].__traceback__)
        if row := delivery.rows[at]:
            chunk.job.sink.fail(row, locate(errors[at], row.index, chunk.payload.link.device))
    errors.clear()


def _read(
    delivery: Deliver, errors: dict[int, Exception], heap: Heap, threads: Threads
) -> list[Any]:
    """Each row's result. One that cannot be unpacked gains an error."""
    chunk, sink = delivery.chunk, delivery.chunk.job.sink
    memories = [chunk.payload.memory[chunk.results.start :]]
    for frame in delivery.frames:
        memories.append(np.frombuffer(frame, np.uint8))
    values: list[Any] = []
    for run in delivery.answer.runs:
        skeletons = run[0]
        try:
            columns: list[Any] = read_columns(run, memories)
            for at, column in enumerate(columns):
                if type(column) is Stack:
                    columns[at] = column.arrays() if sink.borrows else heap.take(column, threads)
        except (MemoryError, OSError) as error:
            error.with_traceback(None)
            errors |= {len(values) + row: duplicate(error) for row in range(len(skeletons))}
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
    return values
