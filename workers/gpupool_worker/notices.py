"""Sending what tasks log and warn to the caller."""

from __future__ import annotations

import contextlib
import logging
import socket
import warnings
from typing import Any

from gpupool.transport.messages import Notice, encode

_LONGEST = 10_000  # characters of each field, so that a notice fits one message
_PLAIN = (str, int, float, bool, type(None))


def forward(control: socket.socket, level: int) -> None:
    def send(kind: str, fields: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):
            control.send(encode(Notice(kind, fields)))

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            try:
                fields = vars(record) | {"msg": self.format(record)}
            except Exception:
                self.handleError(record)
                return
            for formatted in ("args", "message", "exc_info", "exc_text", "stack_info"):
                fields[formatted] = None
            send("log", {key: _plain(value) for key, value in fields.items()})

    def show(message: object, category: type, filename: str, lineno: int, *_: object) -> None:
        names = [f"{cls.__module__}:{cls.__qualname__}" for cls in category.__mro__]
        where = {"categories": names, "filename": filename, "lineno": lineno}
        send("warning", {"message": _plain(str(message)), **where})

    logging.root.addHandler(Handler())
    logging.root.setLevel(level)
    for library in ("pyopencl", "pytools"):  # they report every build at level INFO
        logging.getLogger(library).setLevel(logging.WARNING)
    warnings.showwarning = show  # type: ignore[assignment]
    warnings.filterwarnings("default", category=DeprecationWarning, module="__main__")
    warnings.filterwarnings("ignore", message="Non-empty compiler output")


def _plain(value: object) -> object:
    text = value if type(value) in _PLAIN else repr(value)
    return text[:_LONGEST] if isinstance(text, str) else text
