"""Threads for copying. One thread moves a fraction of what the memory bus can."""

from __future__ import annotations

import functools
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import TypeAlias

from gpupool.transport.segments import Array

Copies: TypeAlias = Sequence[tuple[Array, Array]]  # (destination, source)

_PIECE = 4 << 20


def copy_all(copies: Copies) -> None:
    for destination, source in copies:
        destination[...] = source


class Threads:
    """Daemon threads, started as needed.

    ThreadPoolExecutor would refuse work during interpreter exit, and wait there for a stuck call.
    """

    def __init__(self, name: str, limit: int) -> None:
        self._name, self._limit = name, limit
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._unfinished = 0
        self._closed = False

    def run(self, call: Callable[[], object]) -> bool:
        """Queue a call. False if the threads have been closed."""
        with self._lock:
            if self._closed:
                return False
            self._unfinished += 1
            self._calls.put(call)
            if len(self._threads) < min(self._unfinished, self._limit):
                self._threads.append(threading.Thread(None, self._serve, self._name, daemon=True))
                self._threads[-1].start()
        return True

    def owns_current_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def close(self, timeout: float) -> None:
        """Let the queued calls run, and wait for them."""
        with self._lock:
            self._closed = True
        for _ in self._threads:
            self._calls.put(None)
        deadline = time.monotonic() + timeout
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(deadline - time.monotonic())

    def _serve(self) -> None:
        while call := self._calls.get():
            try:
                call()
            except BaseException:
                logging.getLogger("gpupool").exception("exception in %s", self._name)
            del call  # it may hold the last view of a segment
            with self._lock:
                self._unfinished -= 1

    def copy_all(self, copies: Copies) -> None:
        """Copy on this thread, helped by as many others as are idle."""
        nbytes = sum(destination.nbytes for destination, _ in copies)
        helpers = min(self._limit - max(self._unfinished, 1), nbytes // _PIECE - 1)
        if helpers <= 0:
            copy_all(copies)
            return
        size = -(-nbytes // (helpers + 1))
        pieces = deque(piece for pair in copies for piece in _split(*pair, size))
        shares: list[Future[None]] = [Future() for _ in range(helpers)]
        for share in shares:
            self.run(functools.partial(_help, share, pieces))
        try:
            _drain(pieces)
        finally:
            pieces.clear()
            # A helper that has not begun is never waited for: it may be queued behind this call.
            for share in [share for share in shares if not share.cancel()]:
                share.result()


def _split(destination: Array, source: Array, size: int) -> Iterator[tuple[Array, Array]]:
    """Cut a copy into pieces of about `size` bytes, along its first axis that is long enough."""
    if destination.nbytes <= size or destination.size == 1:
        yield destination, source
    elif destination.nbytes > size * len(destination):
        for row in range(len(destination)):
            yield from _split(destination[row, ...], source[row, ...], size)
    else:
        step = -(-len(destination) * size // destination.nbytes)
        for start in range(0, len(destination), step):
            yield destination[start : start + step], source[start : start + step]


def _help(share: Future[None], pieces: deque[tuple[Array, Array]]) -> None:
    if share.set_running_or_notify_cancel():
        try:
            _drain(pieces)
            share.set_result(None)
        except BaseException as error:
            share.set_exception(error)


def _drain(pieces: deque[tuple[Array, Array]]) -> None:
    while True:
        try:
            destination, source = pieces.popleft()
        except IndexError:
            return
        destination[...] = source
