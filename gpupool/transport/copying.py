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
from typing import TypeAlias, TypeVar

import numpy as np

from gpupool import linux
from gpupool.transport.segments import Array, Mapping

T = TypeVar("T")
Copies: TypeAlias = Sequence[tuple[Array, Array]]  # (destination, source)

_PIECE, _TOUCHED_PIECE = 4 << 20, 32 << 20
_CACHED = 2 << 20  # a smaller array stays in the cache in whatever order it is read
_LINE, _SET_SPACING, _CACHED_LINES = 64, 512, 4096
_STRIP = 32  # elements
_WORDS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_CROWD = 4  # more threads than this wait longer for the GIL than a copy of 1 MiB takes


def copy_all(copies: Copies) -> None:
    for destination, source in copies:
        if destination.nbytes < _CACHED or not _copy_across(destination, source):
            destination[...] = source


def _copy_across(to: Array, source: Array) -> bool:
    """From one order to the other, in strips. NumPy would fetch a cache line for each element."""
    if to.ndim < 2 or to.itemsize not in _WORDS or not _have_the_same_bits(to, source):
        return False
    if abs(to.strides[0]) < abs(to.strides[-1]):
        to, source = to.T, source.T
    length, step = to.shape[-1], abs(source.strides[-1])
    *outer, inner = sorted(range(to.ndim - 1), key=lambda axis: -abs(source.strides[axis]))
    # The lines read for one row last until the next, unless they are many or share a cache set.
    evicted = length > _CACHED_LINES or step % _SET_SPACING == 0 or inner < to.ndim - 2
    if not evicted or length < 4 * _STRIP or step <= max(abs(source.strides[inner]), _LINE):
        return False
    to, source = (x.transpose(*outer, inner, -1) for x in (to, source))
    body = length - length % _STRIP
    # A ufunc, unlike an assignment, can be told to take the axes in the order given.
    strips = [
        x[..., :body].view(_WORDS[x.itemsize]).reshape(*x.shape[:-1], -1, _STRIP).swapaxes(-2, -3)
        for x in (source, to)
    ]
    np.positive(*strips, order="C")
    to[..., body:] = source[..., body:]
    return True


def _copy_at_once(copies: Copies) -> None:
    """NumPy takes the GIL back after each copy. The kernel can make them all in one call."""
    if len(copies) < 3 or not all(map(_is_bytewise, copies)):
        copy_all(copies)
        return
    spans = [(to.ctypes.data, source.ctypes.data, to.nbytes) for to, source in copies]
    if not linux.copy_spans(spans):
        copy_all(copies)


def _is_bytewise(copy: tuple[Array, Array]) -> bool:
    to, source = copy
    return _have_the_same_bits(to, source) and to.flags.c_contiguous and source.flags.c_contiguous


def _have_the_same_bits(to: Array, source: Array) -> bool:
    # The gaps in a record may hold other fields, which a view of some leaves out.
    plain = type(source) is np.ndarray and not (to.dtype.hasobject or to.dtype.names)
    return plain and to.dtype == source.dtype and to.shape == source.shape


def start_thread(thread: threading.Thread) -> None:
    """`start` waits on an Event, whose lock can turn Ctrl-C into a RuntimeError."""
    try:
        thread.start()
    except RuntimeError as error:
        if isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None
        raise


class Threads:
    """Daemon threads, started as needed.

    ThreadPoolExecutor would refuse work during interpreter exit, and wait there for a stuck call.
    """

    def __init__(self, name: str, limit: int) -> None:
        self._name, self._limit = name, limit
        self.crowded = limit > _CROWD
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
                start_thread(self._threads[-1])
        return True

    def owns_current_thread(self) -> bool:
        return threading.current_thread() in self._threads

    @property
    def at_once(self) -> bool:
        """Whether this thread is one of a crowd, and so should take the GIL as seldom as it can."""
        return self.crowded and self.owns_current_thread()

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
        copy = _copy_at_once if self.crowded else copy_all
        nbytes = sum(destination.nbytes for destination, _ in copies)
        if not (helpers := self._helpers_for(nbytes)):
            copy(copies)
            return
        size = -(-nbytes // (helpers + 1))
        pieces = _grouped((p for pair in copies for p in _split(*pair, size)), size)
        self._share(copy, deque(pieces), helpers)

    def touch(self, mapping: Mapping, size: int) -> None:
        """Touch a mapping's first bytes, helped likewise."""
        pieces = deque(range(0, size, _TOUCHED_PIECE))

        def touch(start: int) -> None:
            mapping.touch(start, min(_TOUCHED_PIECE, size - start))

        self._share(touch, pieces, min(self._helpers_for(size), len(pieces) - 1))

    def _helpers_for(self, nbytes: int) -> int:
        idle = self._limit - max(self._unfinished, 1)
        if 2 * idle < self._limit:  # among busy threads, pieces only add hand-overs
            return 0
        return max(min(idle, nbytes // _PIECE - 1), 0)

    def _share(self, work: Callable[[T], None], pieces: deque[T], helpers: int) -> None:
        shares: list[Future[None]] = [Future() for _ in range(helpers)]
        for share in shares:
            self.run(functools.partial(_help, share, work, pieces))
        try:
            _drain(work, pieces)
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


def _grouped(copies: Iterator[tuple[Array, Array]], size: int) -> Iterator[Copies]:
    group, nbytes = [], 0
    for copy in copies:
        group.append(copy)
        if (nbytes := nbytes + copy[0].nbytes) >= size:
            yield group
            group, nbytes = [], 0
    if group:
        yield group


def _help(share: Future[None], work: Callable[[T], None], pieces: deque[T]) -> None:
    if share.set_running_or_notify_cancel():
        try:
            _drain(work, pieces)
            share.set_result(None)
        except BaseException as error:
            share.set_exception(error)


def _drain(work: Callable[[T], None], pieces: deque[T]) -> None:
    while True:
        try:
            piece = pieces.popleft()
        except IndexError:
            return
        work(piece)
