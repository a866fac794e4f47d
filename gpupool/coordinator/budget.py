"""The caller's own share of `memory_limit`: snapshots of unfinished rows, and unread results."""

from __future__ import annotations

from gpupool.coordinator.condition import Condition


class Budget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.unfinished = 0
        self.unread = 0
        self._changed = Condition()

    def has_room(self, nbytes: int) -> bool:
        return self.unfinished + self.unread + nbytes <= self.limit

    def wait_for_room(self, nbytes: int) -> None:
        # Unread results are not waited for: their reader may be this very thread.
        if not self.has_room(nbytes):
            with self._changed:
                self._changed.wait_for(lambda: self.unfinished <= 0 or self.has_room(nbytes))

    def change(self, unfinished: int = 0, unread: int = 0) -> None:
        with self._changed:
            self.unfinished += unfinished
            self.unread += unread
            if unfinished + unread < 0:
                self._changed.notify_all()
