"""Telling a hung worker from a busy one."""

from __future__ import annotations

import contextlib

import psutil

from gpupool.transport.status import Phase, Status

_SHORT_CALLS = (Phase.UPLOAD, Phase.DOWNLOAD, Phase.RELEASE)
# Imports and builds are not the task's own running time, but they too can hang.
_LOADING = (Phase.LOAD, Phase.BUILD)
_LOADING_SECONDS = 10.0
# A thread that waits for the GIL wakes every few milliseconds, so a frozen process is not at zero.
_IDLE_CPU_SHARE = 0.05
_CPU_CLOCK_STEPS = 0.03


class Watchdog:
    """Counts only the time it is told of, so a suspended job does not look hung."""

    def __init__(self, stall_timeout: float | None, pid: int) -> None:
        self._stall_timeout, self._pid = stall_timeout, pid
        self._allowance = min(_LOADING_SECONDS, stall_timeout or _LOADING_SECONDS)
        self.rest()

    def rest(self) -> None:
        self.running = 0.0  # seconds in the present step
        self._last: Status | None = None
        self._in_phase = self._frozen = self._cpu_before = 0.0

    @property
    def overlong(self) -> bool:
        """A moment later than a stall would be found, so that one fault gets one message."""
        return self._stall_timeout is not None and self.running > 1.25 * self._stall_timeout + 0.25

    def verdict(self, now: Status, seconds: float, timeout: float | None) -> str | None:
        """Why the worker counts as hung, `seconds` after the last look; None if it does not."""
        last, self._last = self._last, now
        if last is None or now.step != last.step:
            self.running = self._in_phase = self._frozen = 0.0
            return None
        self._in_phase = self._in_phase + seconds if now.phase == last.phase else 0.0
        loading = now.phase in _LOADING and self._in_phase < self._allowance
        self.running += 0.0 if loading else seconds
        if timeout is not None and self.running > timeout:
            return f"ran for more than task_timeout={timeout:g} s"
        if self._stall_timeout is None:
            return None

        phase = Phase(now.phase)
        if phase in _SHORT_CALLS and self._in_phase > self._stall_timeout:
            return f"stalled for {self._stall_timeout:g} s in the driver ({phase.name.lower()})"
        # A compiler does not hold the GIL, but it does use the CPU.
        if timeout is not None or (now.beat != last.beat and phase is not Phase.BUILD):
            self._frozen = 0.0
            return None
        cpu = _cpu_seconds(self._pid)
        busy = cpu - self._cpu_before > _IDLE_CPU_SHARE * self._frozen + _CPU_CLOCK_STEPS
        if busy or not self._frozen:
            self._frozen, self._cpu_before = 0.0, cpu
        self._frozen += seconds
        if self._frozen > self._stall_timeout:
            return f"was frozen for {self._stall_timeout:g} s, using no CPU"
        return None


def _cpu_seconds(pid: int) -> float:
    with contextlib.suppress(psutil.Error, OSError):
        return sum(psutil.Process(pid).cpu_times()[:4])
    return 0.0
