"""An idle worker, lent to the callers' threads for as long as the coordinator sleeps.

A small call would otherwise change threads six times, which takes longer than the call:

    caller -> coordinator -> ZeroMQ's thread -> its twin -> worker, and back
    caller ------------------ express socket -------------> worker, and back

Only a brief call that ends plainly is seen through here. Whatever else happens wakes the
coordinator, which ends the lease and takes the call over as a chunk that it might have sent itself.
Ctrl-C may land on any line, so `chunk` alone says whether there is one.
"""

from __future__ import annotations

import select
import socket
import threading
import time
from typing import Protocol

from gpupool.coordinator import staging
from gpupool.coordinator.area import Region
from gpupool.coordinator.heap import Heap
from gpupool.coordinator.link import Link
from gpupool.coordinator.model import Chunk, Deliver, Row
from gpupool.coordinator.record import Record
from gpupool.coordinator.scheduler import Scheduler
from gpupool.transport.copying import Threads
from gpupool.transport.messages import EXPRESS_BYTES, decode

_BRIEF_SECONDS = 0.001
_SEND = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_PEEK = int(socket.MSG_DONTWAIT | socket.MSG_PEEK)


class Lender(Protocol):
    """What a lease needs of the event loop."""

    scheduler: Scheduler
    record: Record
    heap: Heap
    threads: Threads
    poll: select.epoll


class Lease:
    def __init__(self, lender: Lender, link: Link, inputs: Region, results: Region) -> None:
        self._lender, self._link, self.regions = lender, link, (inputs, results)
        self._lock = threading.Lock()
        self._open = True
        self._chunk: Chunk | None = None
        self._express, child = link.express, link.child
        self._answered = [(self._express.fileno(), select.POLLIN)]
        self._news = select.poll()
        for source in (self._express, child.stdout, child.stderr, child.control):
            self._news.register(source, select.POLLIN)

    def send(self, row: Row) -> bool:
        """Send a row now. False if it must go to the coordinator."""
        if self._lock.locked():  # perhaps by the very thread that a signal handler has interrupted
            return False
        with self._lock:
            lender, link, start = self._lender, self._link, time.monotonic()
            if self._chunk or not self._open:
                return False
            chunk = lender.scheduler.lone_chunk(link.index, row, *self.regions)
            if (
                not chunk
                or chunk.estimate > _BRIEF_SECONDS
                or not staging.needs_nothing(chunk, link)
            ):
                return False
            chunk.payload = staging.Cargo(link, chunk)
            message = staging.write(chunk, [row], [row.parcel], lender.threads, express=True)
            if len(message) > EXPRESS_BYTES or not row.job.sink.claim(row):
                return False
            send = self._express.send
            try:
                self._chunk = chunk
                send(message, _SEND)  # Python handles no signal between these two lines
            except OSError:
                self._chunk = None
                return False
            lender.record.copied(chunk, True, start, time.monotonic())
            return True

    def attend(self, row: Row) -> None:
        """Wait a moment for a row's answer, and deliver it."""
        if self._lock.locked():
            return
        with self._lock:
            if not (self._open and self._chunk and self._chunk.rows[0] is row):
                return
            poll, deadline = self._lender.poll, time.monotonic() + _BRIEF_SECONDS
            try:
                poll.modify(self._express, 0)  # so that the answer does not wake the coordinator
                while not (news := self._news.poll(0)):
                    if not self._open or time.monotonic() > deadline:
                        return
                # What the task has printed must be forwarded before its result.
                if news == self._answered:
                    self._deliver(self._chunk)
            finally:
                poll.modify(self._express, select.EPOLLIN)

    def _deliver(self, chunk: Chunk) -> None:
        lender, start = self._lender, time.monotonic()
        answer = decode(self._express.recv(EXPRESS_BYTES, _PEEK))
        delivery = Deliver(chunk, [*chunk.rows], 0, answer, ())
        if answer.chunk == chunk.id and answer.answered and staging.delivers_quickly(delivery):
            staging.deliver(delivery, lender.heap, lender.threads)
            self._chunk = None
            self._express.recv(1)  # if this is not reached, the coordinator ignores the answer
            lender.record.answered(chunk, answer)
            lender.record.copied(chunk, False, start, time.monotonic())

    def end(self) -> Chunk | None:
        """For the coordinator's thread. Gives the chunk that is still under way."""
        self._open = False
        with self._lock:
            self._lender.poll.modify(self._express, select.EPOLLIN)
            return self._chunk
