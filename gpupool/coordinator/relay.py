"""What workers print, log and warn, on its way to the caller's own streams and handlers.

Those are user code, so the coordinator only queues here, and another thread flushes.
"""

from __future__ import annotations

import codecs
import contextlib
import functools
import logging
import os
import pkgutil
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any

from gpupool.transport.copying import Threads
from gpupool.transport.messages import Notice

log = logging.getLogger("gpupool")


class Relay:
    def __init__(self) -> None:
        self.pending: deque[Callable[[], object]] = deque()
        self._lock = threading.RLock()
        self._thread = Threads("gpupool-relay", 1)
        self._warned: dict[Any, Any] = {}

    def warn(self, message: str, *args: object) -> None:
        self._queue(log.warning, message, *args)

    def notice(self, notice: Notice) -> None:
        self._queue(self._log if notice.kind == "log" else self._warn, notice.fields)

    def reader(self, fd: int, stream: str) -> Callable[[], bool]:
        """A function that forwards what the pipe holds, and says whether it is still open."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")

        def read() -> bool:
            try:
                data = os.read(fd, 1 << 20)
            except BlockingIOError:
                return True
            if data:
                self._queue(self._print, stream, decoder.decode(data))
            return bool(data)

        return read

    def flush(self) -> None:
        with self._lock:
            while self.pending:
                # Removed only afterwards, so that no result overtakes a task's output.
                with contextlib.suppress(Exception):
                    self.pending[0]()
                self.pending.popleft()

    def close(self, timeout: float) -> None:
        self._thread.close(timeout)

    def _queue(self, function: Callable[..., object], *args: object) -> None:
        self.pending.append(functools.partial(function, *args))
        self._thread.run(self.flush)

    @staticmethod
    def _print(stream: str, text: str) -> None:
        print(text, end="", file=getattr(sys, stream), flush=True)

    @staticmethod
    def _log(fields: dict[str, Any]) -> None:
        logger = logging.getLogger(fields["name"])
        if logger.isEnabledFor(fields["levelno"]):
            logger.handle(logging.makeLogRecord(fields))

    def _warn(self, fields: dict[str, Any]) -> None:
        # The nearest class that is already imported: the caller must not import pyopencl.
        known = (name for name in fields["categories"] if name.split(":")[0] in sys.modules)
        category = next(filter(None, map(_resolve, known)))
        where = (category, fields["filename"], fields["lineno"])
        try:
            warnings.warn_explicit(fields["message"], *where, registry=self._warned)
        except Warning:  # the filters make it an error, but the task has moved on
            warnings.showwarning(fields["message"], *where)


def _resolve(name: str) -> Any:
    with contextlib.suppress(AttributeError, ValueError):
        return pkgutil.resolve_name(name)
