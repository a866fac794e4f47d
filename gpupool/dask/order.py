"""A chunk as a Dask task: made in the caller, run through a local pool, and read back."""

from __future__ import annotations

import concurrent.futures
import functools
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from distributed import Reschedule, get_worker
from distributed.protocol.serialize import (
    dask_deserialize,
    dask_serialize,
    pickle_dumps,
    pickle_loads,
)

from gpupool.coordinator.model import Job, Row
from gpupool.dask.cluster import Cluster
from gpupool.dask.machine import Packed, this_machine, unpack
from gpupool.errors import locate
from gpupool.jobs.futures import FutureSink, TaskFuture
from gpupool.jobs.intake import Intake, Settings
from gpupool.transport.failures import Failure, pack_failure, unpack_failure
from gpupool.transport.messages import Block, Kind
from gpupool.transport.parcels import BARE, Parcel, Pickler, flat, unpack_result

_POLL_SECONDS = 0.1
_repickling = threading.Lock()  # a script's class has one copy here, which each unpickling sets


@dataclass
class Reply:
    seconds: float
    results: dict[int, Packed]  # by position in the order
    failures: dict[int, Failure]

    def value(self, position: int) -> Any:
        """Raises the row's error, if it has one."""
        if position in self.failures:
            raise unpack_failure(self.failures[position])
        skeleton, leaves = self.results[position]
        # What Dask received may be read-only or misaligned, and holds a whole message alive.
        return unpack_result(skeleton, [x.copy() if type(x) is np.ndarray else x for x in leaves])

    @property
    def nbytes(self) -> int:
        return sum(Parcel.of(*packed).nbytes for packed in self.results.values())


# By way of the scheduler Dask would use protocol 4, which copies arrays and drops their byte order.
dask_serialize.register(Reply, lambda reply: pickle_dumps(reply, {"pickle-protocol": 5}))
dask_deserialize.register(Reply, pickle_loads)


class Order:
    """Rows of one job. It is opaque to Dask, which therefore neither searches nor hashes them."""

    __name__ = "gpupool"  # in Dask's keys and dashboard

    def __init__(self, cluster: Cluster, job: Job) -> None:
        self._pool = cluster.name
        self._settings = Settings(job.timeout, job.retries)
        self._chunksize = job.chunksize
        self._may_write = job.task.kind is Kind.PLAIN
        message = job.task.message
        self._function = cluster.pack(*message.function, self._may_write)
        self._bound = cluster.pack(*message.bound, self._may_write)
        self._rows: list[tuple[int | None, Packed, Block | None]] = []

    def add(self, cluster: Cluster, row: Row) -> None:
        source = row.job.source
        parcel = source.parcel(row) if source else row.parcel
        assert parcel is not None
        packed = cluster.pack(parcel.skeleton, parcel.leaves, self._may_write)
        self._rows.append((row.index, packed, source.block(row, False) if source else None))

    def __call__(self) -> Reply:
        began = time.monotonic()
        with _repickling:
            futures = self._submit()
        _wait(futures)
        reply = Reply(time.monotonic() - began, {}, {})
        for position, future in enumerate(futures):
            try:
                value = future.result()
                parcel = flat(BARE, [value]) or Pickler().parcel(value)
                reply.results[position] = (parcel.skeleton, list(parcel.leaves))
            except Exception as error:
                error.add_note(f"gpupool: on Dask worker {get_worker().address}")
                reply.failures[position] = pack_failure(error)
        return reply

    def _submit(self) -> list[TaskFuture[Any]]:
        engine, sink, blocks = this_machine(self._pool).pool._engine(), FutureSink(), _Blocks()

        @functools.cache
        def intake(of_blocks: bool) -> Intake:
            args, kwargs = unpack(self._bound)
            function = functools.partial(unpack(self._function), *args, **kwargs)
            source = blocks if of_blocks else None
            return Intake(engine, function, self._settings, sink, self._chunksize, source)

        futures: list[TaskFuture[Any]] = []
        for index, packed, block in self._rows:
            futures.append(TaskFuture(engine.coordinator))
            try:
                args, kwargs = unpack(packed)
                row = intake(block is not None).row(args, kwargs, index, snapshot=False)
                if block:
                    blocks.rows[row] = (row.parcel, block)
                sink.enqueue(futures[-1], row)
            except Exception as error:
                futures[-1]._fail(locate(error, index, None))
        return futures


class _Blocks:
    """A source for rows that have been read already, so that each task knows its block."""

    def __init__(self) -> None:
        self.rows: dict[Row, tuple[Any, Block]] = {}

    def parcel(self, row: Row) -> Parcel:
        parcel: Parcel = self.rows[row][0]
        return parcel

    def block(self, row: Row, direct: bool) -> Block:
        return self.rows[row][1]


def _wait(futures: Sequence[TaskFuture[Any]]) -> None:
    """Dask cannot interrupt a task that is no longer wanted, so the task looks for itself."""
    worker = get_worker()
    state = worker.state.tasks[worker.get_current_task()]
    while concurrent.futures.wait(futures, _POLL_SECONDS).not_done:
        if state.state == "cancelled":
            for future in reversed(futures):
                future.abort()
            raise Reschedule  # in case it is wanted again by now
