"""Sending what tasks print, log and warn to the caller, less the compilers' chatter."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import logging
import os
import socket
import threading
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import pyopencl as cl

from gpupool.transport.messages import CONTROL_BYTES, Notice, encode

_PLAIN = (str, int, float, bool, type(None))
_LONGEST = 20_000  # characters of a field
_REPEATS = 100  # of one warning in one second; a loop may raise millions
_LINE_BUFFERED = 1


def forward(control: socket.socket, level: int) -> None:
    send = functools.partial(_send, control)
    logging.root.addHandler(_Handler(send))
    logging.root.setLevel(level)
    for library in ("pyopencl", "pytools"):  # they report every build at level INFO
        logging.getLogger(library).setLevel(logging.WARNING)

    # The caller's filters decide what is shown, and how often.
    warnings.showwarning = _Warner(send)
    warnings.simplefilter("always", append=True)
    for hidden in (DeprecationWarning, PendingDeprecationWarning):
        warnings.simplefilter("always", hidden)
    for chatter in ("Non-empty compiler output", "PyOpenCL compiler caching failed"):
        warnings.filterwarnings("ignore", chatter)
    cl.Program.build = _quiet(cl.Program.build)  # type: ignore[method-assign]

    # C's printf, a kernel's too, would hold its text back from a pipe.
    libc = ctypes.CDLL(None)
    libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _LINE_BUFFERED, ctypes.c_size_t(0))


class _Handler(logging.Handler):
    def __init__(self, send: Callable[..., None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        formatted = dict.fromkeys(("args", "message", "exc_info", "exc_text", "stack_info"))
        try:
            self._send("log", vars(record) | {"msg": self.format(record)} | formatted)
        except Exception:
            self.handleError(record)


class _Warner:
    def __init__(self, send: Callable[..., None]) -> None:
        self._send = send
        self._second = 0
        self._seen: Counter[tuple[str, str, int]] = Counter()

    def __call__(
        self,
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: object = None,
        line: object = None,
    ) -> None:
        if self._second != (second := int(time.monotonic())):
            self._second, self._seen = second, Counter()
        key = (str(message), filename, lineno)
        self._seen[key] += 1
        if self._seen[key] > _REPEATS:
            return
        frames = (f for f, _ in traceback.walk_stack(None) if f.f_code.co_filename == filename)
        module = next((str(frame.f_globals.get("__name__")) for frame in frames), filename)
        names = [f"{cls.__module__}:{cls.__qualname__}" for cls in category.__mro__]
        where = {"filename": filename, "lineno": lineno, "module": module}
        self._send("warning", {"message": str(message), **where}, categories=names)


def _send(control: socket.socket, kind: str, fields: dict[str, Any], **whole: Any) -> None:
    """Send a notice, with its fields made plain, and cut until it fits one message."""
    plain = {key: x if type(x) in _PLAIN else repr(x) for key, x in fields.items()}
    for longest in (_LONGEST, _LONGEST // 10, _LONGEST // 100):
        data = encode(Notice(kind, {key: _cut(x, longest) for key, x in plain.items()} | whole))
        if len(data) <= CONTROL_BYTES:
            with contextlib.suppress(OSError):
                control.send(data)
            return
    raise ValueError("the record has too many fields to be sent to the caller.")


def _cut(value: object, longest: int) -> object:
    if isinstance(value, str) and len(value) > longest:  # a traceback's point is at its end
        return f"{value[: longest // 2]} [...] {value[-longest // 2 :]}"
    return value


def _quiet(build: Callable[..., Any]) -> Callable[..., Any]:
    """Compilers write to standard error even when all is well. The build log holds what matters."""
    lock = threading.RLock()  # a second thread would save the sink, and restore that

    @functools.wraps(build)
    def quiet_build(*args: Any, **kwargs: Any) -> Any:
        with lock, open(os.dup(2), "wb") as saved, open(os.devnull, "wb") as sink:
            os.dup2(sink.fileno(), 2)
            try:
                return build(*args, **kwargs)
            finally:
                os.dup2(saved.fileno(), 2)

    return quiet_build
