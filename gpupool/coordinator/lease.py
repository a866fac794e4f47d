"""An idle worker, lent to the callers' threads for as long as the coordinator sleeps.

A small call would otherwise change threads six times, which takes longer than the call:

    caller -> coordinator -> ZeroMQ's thread -> its twin -> worker, and back
    caller ------------------ express socket -------------> worker, and back

Only a brief call that ends plainly is seen through here. Whatever else happens wakes the
coordinator, which ends the lease and takes the call over as a chunk that it might have sent itself.

The holder may meet Ctrl-C on any line, or a signal handler that waits for the pool. So the
coordinator never waits for it, and its only two steps that matter, sending the work and taking the
answer, are indivisible. Whatever else it does after the lease has ended is harmless.
"""

from __future__ import annotations

import ctypes
import dataclasses
import itertools
import select
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from gpupool import linux
from gpupool.coordinator import staging
from gpupool.coordinator.area import Region
from gpupool.coordinator.heap import Heap
from gpupool.coordinator.link import Link
from gpupool.coordinator.model import Chunk, Deliver, Row
from gpupool.coordinator.record import Record
from gpupool.coordinator.scheduler import Scheduler
from gpupool.transport.copying import Threads
from gpupool.transport.messages import EXPRESS_BYTES, ID_BYTES, decode
from gpupool.transport.parcels import exactly
from gpupool.transport.segments import Array, Ref
from gpupool.transport.tables import Stack, read_columns

_BRIEF_SECONDS = 0.001
_PATIENCE_SECONDS = 2 * _BRIEF_SECONDS
_PEEK = int(socket.MSG_PEEK)
_SCRAP = ctypes.create_string_buffer(1)


class Lender(Protocol):
    """What a lease needs of the event loop."""

    scheduler: Scheduler
    record: Record
    heap: Heap
    threads: Threads
    poll: select.epoll


class Lease:
    def __init__(self, lender: Lender, link: Link, inputs: Region, results: Region) -> None:
        self._lender, self.link, self.regions = lender, link, (inputs, results)
        self._cargo = staging.Cargo(link, inputs, results)
        self.holder = threading.Lock()
        self._open = True
        self._chunk: Chunk | None = None
        self._last: tuple[object, bytes, list[Array | None]] = (None, b"", [])
        self._steps: list[int] = []  # what sending its work and taking its answer returned
        self._express, self._fd, child = link.express, link.express.fileno(), link.child
        self._send, self._receive = linux.indivisible_socket_calls()
        self._answered = [(self._fd, select.POLLIN)]
        self._news = select.poll()
        for source in (self._fd, child.stdout, child.stderr, child.control):
            self._news.register(source, select.POLLIN)

    def send(self, row: Row) -> bool:
        """Send a row that no one can have cancelled yet. False if it must go to the coordinator."""
        if self.holder.locked():
            return False
        with self.holder:
            lender, link, start = self._lender, self.link, time.monotonic()
            if not self._open or self._under_way():
                return False
            chunk = lender.scheduler.lone_chunk(link.index, row, *self.regions)
            if not (chunk and chunk.estimate < _BRIEF_SECONDS):
                return False
            chunk.payload = self._cargo
            work = self._write(chunk, row)
            if work is None or len(work) + ID_BYTES > EXPRESS_BYTES:
                return False
            work += chunk.id.to_bytes(ID_BYTES)
            self._steps, self._chunk = [], chunk
            self._step(self._send, work, len(work))
            if sent := self._under_way() is not None:
                row.job.sink.claim(row)
                lender.record.copied(chunk, True, start, time.monotonic())
            return sent

    def attend(self, row: Row) -> None:
        """Wait a moment for a row's answer, and deliver it."""
        if self.holder.locked():
            return
        with self.holder:
            if not (self._open and (chunk := self._under_way()) and chunk.rows[0] is row):
                return
            deadline = time.monotonic() + _PATIENCE_SECONDS
            try:
                self._wake_coordinator_on(0)
                while not (news := self._news.poll(0)):
                    if not self._open or time.monotonic() > deadline:
                        return
                # What the task has printed must be forwarded before its result.
                if news == self._answered and self._open:
                    self._deliver(chunk, row)
            finally:
                self._wake_coordinator_on(select.EPOLLIN)

    def end(self) -> Chunk | None:
        """For the coordinator's thread. Gives the chunk that is still under way."""
        self._open = False
        self._wake_coordinator_on(select.EPOLLIN)
        chunk = self._under_way()
        return chunk and dataclasses.replace(chunk, rows=[*chunk.rows])  # the holder's stays whole

    def _write(self, chunk: Chunk, row: Row) -> bytes | None:
        """Copy a row in, and give its message: none if the worker lacks what it refers to.

        A row like the last one has the same message, and goes to the same places.
        """
        parcel, task = row.parcel, row.job.task
        assert parcel is not None
        look = (task.id, task.suspect, parcel.skeleton, parcel.form, [*map(_look, parcel.leaves)])
        last, work, places = self._last
        if look != last:
            if not (self.link.holds(task.id) and staging.is_attached(chunk, self.link)):
                return None
            work = staging.write(chunk, [row], [parcel], self._lender.threads, express=True)
            self._last = (look, work, [])
            return work
        if not places:
            columns = read_columns(decode(work).runs[0], [self._cargo.memory[chunk.inputs.start :]])
            places += [c.arrays()[0] if type(c) is Stack else None for c in columns]
        for place, leaf in zip(places, parcel.leaves, strict=True):
            if place is not None:
                place[...] = leaf
        return work

    def _under_way(self) -> Chunk | None:
        return self._chunk if len(self._steps) == 1 and self._steps[0] > 0 else None

    def _step(self, call: Callable[..., int], data: object, size: int) -> None:
        """Make a system call and note its result, if the lease is open. Nothing comes between."""
        result = itertools.starmap(call, [(self._fd, data, size, 0)])
        _ = self._open and self._steps.extend(result)  # type: ignore[func-returns-value]

    def _deliver(self, chunk: Chunk, row: Row) -> None:
        lender, start = self._lender, time.monotonic()
        try:
            answer = decode(self._express.recv(EXPRESS_BYTES, _PEEK))
        except OSError:  # the coordinator has taken it
            return
        delivery = Deliver(chunk, [row], 0, answer, ())
        if self._open and staging.delivers_quickly(delivery, lender.threads):
            staging.deliver(delivery, lender.heap, lender.threads)
            self._step(self._receive, _SCRAP, 1)
            if not self._under_way():
                lender.record.answered(chunk, answer)
                lender.record.copied(chunk, False, start, time.monotonic())

    def _wake_coordinator_on(self, events: int) -> None:
        try:  # noqa: SIM105 (suppress would cost as much as the call)
            self._lender.poll.modify(self._express, events)
        except (OSError, ValueError):  # the worker has gone, or the pool
            pass


def _look(leaf: Any) -> object:
    """What a message says of it, besides its parcel's form."""
    if type(leaf) is not np.ndarray and type(leaf) is not Ref:
        return exactly(leaf)
    if leaf.dtype.names or leaf.dtype.metadata:  # either side can change such a dtype in place
        return object()
    return leaf.__reduce__() if type(leaf) is Ref else leaf.shape
