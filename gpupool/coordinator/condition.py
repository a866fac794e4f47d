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

    wait_for: Callable[..., Any] = threading.Condition.wait_for
    notify: Callable[..., None] = threading.Condition.notify
    notify_all: Callable[..., None] = threading.Condition.notify_all

    def __init__(self) -> None:
        self._waiters: list[object] = []

    def wait(self, timeout: float | None = None) -> bool:
        waiter, saved = threading.Lock(), list[object]()
        waiter.acquire()
        self._waiters.append(waiter)
        this: Any = self
        try:
            saved.extend(
                map(type(this)._release_save, [self])
            )  # one call, so nothing comes between
            return waiter.acquire(True, -1 if timeout is None else max(timeout, 0))
        finally:
            if saved:
                this._acquire_restore(saved[0])
            if waiter in self._waiters:
                self._waiters.remove(waiter)
