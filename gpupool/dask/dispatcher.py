"""What stands in for the coordinator: it cuts the waiting rows into chunks, and Dask places them.

One thread owns the rows' state, and others post to it. Each chunk has a thread while it is away.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import queue
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence

from gpupool.coordinator.budget import Budget
from gpupool.coordinator.dispatcher import Dispatcher
from gpupool.coordinator.model import Row
from gpupool.coordinator.pace import Pace
from gpupool.dask.cluster import DISCONNECTED, POLL_SECONDS, Cluster
from gpupool.dask.machine import SLOTS_PER_WORKER
from gpupool.dask.order import Order, Reply
from gpupool.errors import PoolClosedError, duplicate, locate
from gpupool.transport.copying import Threads

_CHUNKS_PER_WORKER = SLOTS_PER_WORKER + 1  # one more is on the network
_CHUNK_SECONDS, _CHUNK_BYTES, _CHUNK_ROWS = 0.1, 16 << 20, 4096
_COUNT_SECONDS = 1.0
_JOIN_SECONDS = 2.0
_COPY_THREADS, _CHUNK_THREADS = 4, 4096
ANYWHERE = 0  # a cluster's one place, to jobs and paces


class _Chunk:
    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self.recalled = False


class ClusterDispatcher(Dispatcher):
    def __init__(self, cluster: Cluster, memory_limit: int) -> None:
        super().__init__()
        self.budget = Budget(memory_limit)
        self.threads = Threads("gpupool-copy", _COPY_THREADS)
        self.finished = threading.Event()
        self._cluster = cluster
        self._couriers = Threads("gpupool-chunk", _CHUNK_THREADS)
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._holds: set[object] = set()
        self._waiting: OrderedDict[Row, None] = OrderedDict()
        self._away: set[_Chunk] = set()
        self._closing = self._stopped = False
        self._ending: str | None = None  # why unfinished rows are to fail
        self._count_workers()
        self._thread = threading.Thread(None, self._run, "gpupool-coordinator", daemon=True)
        self._thread.start()

    # For any thread

    @property
    def width(self) -> int:
        return max(self._workers, 1)

    def add(self, rows: Sequence[Row]) -> None:
        with self._lock:
            if self._stopped:
                raise PoolClosedError("the pool has been closed.")
            self.budget.change(unfinished=sum(row.held for row in rows))
            self._inbox.put(functools.partial(self._waiting.update, dict.fromkeys(rows)))

    def cancel(self, rows: Sequence[Row], abort: bool = False) -> None:
        if not self._stopped:
            self._inbox.put(functools.partial(self._cancel, rows, abort))

    def hold(self) -> Callable[[], None]:
        self._holds.add(token := object())
        return lambda: self._inbox.put(lambda: self._holds.discard(token))

    def close(self, terminate: bool = False) -> None:
        self._closing = True
        if terminate:
            self._ending = "the pool was terminated before this task ended."
        self._inbox.put(int)

    def join(self) -> None:
        self._thread.join()

    # For the dispatcher's thread

    def _run(self) -> None:
        while not self._stop_if_idle():
            try:
                self._take_posts()
                if not self._cluster.connected:
                    self._ending = DISCONNECTED
                if self._ending:
                    self._give_up(self._ending)
                else:
                    self._send_waiting()
                    self._cluster.drop_unused()
            except Exception as error:
                if self._cluster.connected:  # otherwise the next turn gives up
                    self._ending = f"the pool's dispatcher failed: {error!r}"
                    logging.getLogger("gpupool").exception("The dispatcher failed.")
        try:
            self._cluster.dismiss()
        finally:
            for threads in (self._couriers, self.threads, self.callbacks):
                threads.close(_JOIN_SECONDS)
            self.finished.set()

    def _stop_if_idle(self) -> bool:
        with self._lock:
            busy = self._waiting or self._away or not self._inbox.empty()
            idle = self._closing and not self._holds and not busy
            self._stopped = self._stopped or idle or self._ending is not None
            return self._stopped and not busy

    def _take_posts(self) -> None:
        with contextlib.suppress(queue.Empty):
            self._inbox.get(timeout=POLL_SECONDS)()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _cancel(self, rows: Sequence[Row], abort: bool) -> None:
        for row in rows:
            row.unwanted = True
            if row in self._waiting:
                del self._waiting[row]
                self._end(row).job.sink.discard(row)
        if abort:
            unfinished = {row for row in rows if not row.ended}
            for chunk in self._away:
                chunk.recalled |= not unfinished.isdisjoint(chunk.rows)

    def _give_up(self, reason: str) -> None:
        for chunk in self._away:
            chunk.recalled = True
        while self._waiting:
            row, _ = self._waiting.popitem(last=False)
            self._fail(row, locate(PoolClosedError(reason), row.index, None))

    def _count_workers(self) -> None:
        self._workers, self._counted = self._cluster.count_workers(), time.monotonic()

    def _send_waiting(self) -> None:
        if self._waiting and time.monotonic() - self._counted > _COUNT_SECONDS:
            with contextlib.suppress(OSError):  # the last count will do
                self._count_workers()
        while self._waiting and len(self._away) < _CHUNKS_PER_WORKER * self.width:
            self._away.add(chunk := _Chunk(self._take_rows()))
            self._couriers.run(functools.partial(self._carry, chunk))

    def _take_rows(self) -> list[Row]:
        """As many as hide Dask's cost for a task, but only one until the task has been timed."""
        first, _ = self._waiting.popitem(last=False)
        job, rows, nbytes = first.job, [first], first.nbytes
        if pace := job.task.paces.get(ANYWHERE):
            most = min(job.chunksize or _CHUNK_ROWS, len(self._waiting) // self.width + 1)
            for row in itertools.islice(self._waiting, most - 1):
                size = (len(rows) + 1, nbytes := nbytes + row.nbytes)
                heavy = max(nbytes, pace.room(*size)) > _CHUNK_BYTES
                if row.job != job or heavy or pace.seconds(*size) > _CHUNK_SECONDS:
                    break
                rows.append(row)
        for row in rows[1:]:
            del self._waiting[row]
        return rows

    def _returned(self, chunk: _Chunk) -> None:
        """The rows of a recalled chunk that are still wanted go out again."""
        self._away.remove(chunk)
        left = [row for row in chunk.rows if not row.ended]
        for row in reversed(left):
            self._waiting[row] = None
            self._waiting.move_to_end(row, last=False)
        self._cancel([row for row in left if row.unwanted], abort=False)

    # For a chunk's thread

    def _carry(self, chunk: _Chunk) -> None:
        try:
            order = Order(self._cluster, chunk.rows[0].job)
            rows = [row for row in chunk.rows if self._load(order, row)]
            if rows and (reply := self._fetch(order, chunk)):
                self._deliver(rows, reply)
        except BaseException as error:
            if self._cluster.connected:  # otherwise `_give_up` has the better words
                error.add_note("gpupool: raised on the way to or from the cluster")
                for row in chunk.rows:
                    if not row.ended:
                        self._fail(row, locate(duplicate(error), row.index, None))
        finally:
            self._inbox.put(functools.partial(self._returned, chunk))

    def _load(self, order: Order, row: Row) -> bool:
        try:
            if row.unwanted or not row.job.sink.claim(row):
                self._end(row).job.sink.discard(row)
            else:
                order.add(self._cluster, row)
        except Exception as error:
            self._fail(row, locate(error, row.index, None))
        return not row.ended

    def _fetch(self, order: Order, chunk: _Chunk) -> Reply | None:
        future = self._cluster.submit(order)
        try:
            while not future.done():
                if chunk.recalled:
                    return None
                with contextlib.suppress(TimeoutError):
                    future.exception(POLL_SECONDS)
            reply: Reply = self._cluster.call(future.result)
            return reply
        finally:
            future.release()

    def _deliver(self, rows: list[Row], reply: Reply) -> None:
        job, nbytes = rows[0].job, reply.nbytes
        measured = (len(rows), sum(row.nbytes for row in rows), reply.seconds, nbytes)
        job.task.paces[ANYWHERE] = Pace.after(job.task.paces.get(ANYWHERE), *measured)
        values, errors = {}, {}
        for position, row in enumerate(rows):
            self._end(row).result_bytes = nbytes // len(rows)
            try:
                values[row] = reply.value(position)
            except Exception as error:
                errors[row] = error
        job.sink.deliver(list(values), list(values.values()))
        for row, failure in errors.items():
            job.sink.fail(row, failure)

    # For either

    def _fail(self, row: Row, error: BaseException) -> None:
        self._end(row).job.sink.fail(row, error)

    def _end(self, row: Row) -> Row:
        row.ended = True
        row.let_go()
        self.budget.change(unfinished=-row.held)
        return row
