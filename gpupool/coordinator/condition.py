"""A condition variable that Ctrl-C cannot leave locked."""

from __future__ import annotations

import _thread
import threading
from collections.abc import Callable
from typing import Any


class Condition(_thread.RLock):  # type: ignore[misc]
    """threading.Condition takes its lock in Python, where KeyboardInterrupt can land before the
    `with` guards it. Here the `with` is all C. It is also a fraction of the size.
    """

    __slots__ = ("_waiters",)

    wait: Callable[..., bool] = threading.Condition.wait
    wait_for: Callable[..., Any] = threading.Condition.wait_for
    notify: Callable[..., None] = threading.Condition.notify
    notify_all: Callable[..., None] = threading.Condition.notify_all

    def __init__(self) -> None:
        self._waiters: list[object] = []
