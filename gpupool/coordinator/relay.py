"""What workers print, log and warn, on its way to the caller's own streams and handlers.

Those are user code, so the coordinator only queues here, and the relay's thread calls them.
"""

from __future__ import annotations

import codecs
import contextlib
import contextvars
import functools
import logging
import os
import pkgutil
import select
import sys
import threading
import warnings
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from gpupool.transport.messages import Notice

log = logging.getLogger("gpupool")

_PIPE_BYTES = 1 << 20  # all that a pipe can hold
_BACKLOG_BYTES = 4 << 20
_NOTICE_WEIGHT = 32  # a record takes far longer to handle than its text does to print


class Relay(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="gpupool-relay", daemon=True)
        self.pending: deque[Callable[[], object]] = deque()
        self._changed = threading.Condition()
        self._forwarded = 0
        self._bytes_read = self._bytes_printed = 0  # each has one thread that writes it
        self._closed = False
        self._warned: defaultdict[str, dict[Any, Any]] = defaultdict(dict)  # by file

    def run(self) -> None:
        # A notebook sends a thread's output to the cell that started it, which it tracks through
        # `Thread.run` or a context variable. Without those, output goes to the running cell.
        contextvars.Context().run(self._serve)

    def warn(self, message: str, *args: object) -> None:
        self._queue(log.warning, message, *args)

    @property
    def full(self) -> bool:
        return self._bytes_read - self._bytes_printed > _BACKLOG_BYTES

    def notice(self, notice: Notice, nbytes: int) -> None:
        weight = _NOTICE_WEIGHT * nbytes

        def forward() -> None:
            self._bytes_printed += weight
            (self._log if notice.kind == "log" else self._warn)(notice.fields)

        self._bytes_read += weight
        self._queue(forward)

    def reader(self, fd: int, stream: str) -> Callable[[], bool]:
        """A function that forwards what the pipe holds, and says whether it is still open."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        hung_up = select.poll()
        hung_up.register(fd, select.POLLHUP)

        def read() -> bool:
            if self.full and not hung_up.poll(1):
                return True  # the task waits for a slow screen, as it would in the caller
            try:
                data = os.read(fd, _PIPE_BYTES)
            except BlockingIOError:
                return True
            if data:
                self._bytes_read += len(data)
                self._queue(self._print, stream, decoder.decode(data), len(data))
            return bool(data)

        return read

    def flush(self) -> None:
        """Wait for what is pending now. Another worker may keep adding to it for ever."""
        with self._changed:
            target = self._forwarded + len(self.pending)
            self._changed.wait_for(lambda: self._forwarded >= target or self._closed)

    def close(self, timeout: float) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self.is_alive():
            self.join(timeout)

    def _queue(self, function: Callable[..., object], *args: object) -> None:
        with self._changed:
            self.pending.append(functools.partial(function, *args))
            self._changed.notify_all()
            if self.ident is None:
                self.start()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.pending or self._closed)
            if not self.pending:
                return
            with contextlib.suppress(BaseException):  # a broken stream must not fail the job
                self.pending[0]()
            with self._changed:
                self.pending.popleft()  # only now, so that no result overtakes a task's output
                self._forwarded += 1
                self._changed.notify_all()

    def _print(self, stream: str, text: str, nbytes: int) -> None:
        self._bytes_printed += nbytes
        file = getattr(sys, stream)
        # One character that the stream cannot encode would lose all the lines around it.
        encoding = getattr(file, "encoding", None) or "utf-8"
        file.write(text.encode(encoding, "backslashreplace").decode(encoding))
        file.flush()

    @staticmethod
    def _log(fields: dict[str, Any]) -> None:
        logger = logging.getLogger(fields["name"])
        if logger.isEnabledFor(fields["levelno"]):
            logger.handle(logging.makeLogRecord(fields))

    def _warn(self, fields: dict[str, Any]) -> None:
        # The nearest class that is already imported: the caller must not import pyopencl.
        known = (name for name in fields["categories"] if name.split(":")[0] in sys.modules)
        category, filename = next(filter(None, map(_resolve, known))), fields["filename"]
        warning = category.__new__(category, fields["message"])  # whatever its __init__ takes
        where = (category, filename, fields["lineno"])
        try:
            warnings.warn_explicit(warning, *where, fields["module"], self._warned[filename])
        except Warning:  # the filters make it an error, but the task has moved on
            warnings.showwarning(warning, *where)


def _resolve(name: str) -> Any:
    """The class of this name, unless it makes its text from attributes that did not travel."""
    with contextlib.suppress(AttributeError, ValueError):
        category = pkgutil.resolve_name(name)
        return category if category.__str__ is Warning.__str__ else None
