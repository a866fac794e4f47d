"""A reading of the coordinator's counts and times."""

from __future__ import annotations

import dataclasses
import html
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gpupool.coordinator.record import LANES, Record
from gpupool.coordinator.supervisor import WorkerInfo
from gpupool.devices.info import DeviceInfo
from gpupool.diagnostics import tables

_COUNTS = ("tasks", "errors", "crashes", "hangs", "restarts")

Bound = Literal["copying", "transfer", "compute"]


@dataclass(frozen=True)
class _Measures:
    tasks: int  # that returned or raised
    errors: int  # that raised
    crashes: int
    hangs: int
    restarts: int
    staging: float  # seconds, like the three below
    upload: float
    compute: float
    download: float

    @property
    def bound(self) -> Bound | None:
        """The step that was busy for longest; None before any task has run."""
        steps = self._steps()
        return max(steps, key=steps.__getitem__) if self.tasks else None

    def _steps(self) -> dict[Bound, float]:
        transfer = max(self.upload, self.download)  # the two run at once
        return {"copying": self.staging, "transfer": transfer, "compute": self.compute}

    def _cells(self) -> list[str]:
        counts = [f"{getattr(self, name):,}" for name in _COUNTS]
        return [*counts, *(_duration(getattr(self, lane)) for lane in LANES), self.bound or "-"]


@dataclass(frozen=True)
class WorkerStats(_Measures):
    index: int
    device: DeviceInfo


@dataclass(frozen=True, repr=False)
class Stats(_Measures):
    """The sums over `workers`, during `elapsed` seconds."""

    workers: Sequence[WorkerStats]
    elapsed: float

    @classmethod
    def read(cls, record: Record, workers: Sequence[WorkerInfo]) -> Stats:
        each = [
            WorkerStats(
                *(totals.tasks, totals.errors, totals.crashes, totals.hangs, worker.restarts),
                *(staging.seconds, upload.seconds, compute.seconds, download.seconds),
                *(worker.index, worker.device),
            )
            for worker, totals in zip(workers, record.totals, strict=True)
            for staging, upload, compute, download in [totals.lanes.values()]
        ]
        return cls._summed(each, (record.ended or time.monotonic()) - record.began)

    @classmethod
    def _summed(cls, workers: Sequence[WorkerStats], elapsed: float) -> Stats:
        sums = {name: sum(getattr(w, name) for w in workers) for name in (*_COUNTS, *LANES)}
        return cls(**sums, workers=workers, elapsed=elapsed)

    def __sub__(self, earlier: Stats) -> Stats:
        if [w.device for w in self.workers] != [w.device for w in earlier.workers]:
            raise ValueError("only readings of the same pool can be subtracted.")
        each = [
            dataclasses.replace(
                now, **{n: getattr(now, n) - getattr(then, n) for n in (*_COUNTS, *LANES)}
            )
            for now, then in zip(self.workers, earlier.workers, strict=True)
        ]
        return self._summed(each, self.elapsed - earlier.elapsed)

    def __repr__(self) -> str:
        return f"{tables.as_text(self._table())}\n{self._verdict()}"

    def _repr_html_(self) -> str:
        return f"{tables.as_html(self._table())}<p>{html.escape(self._verdict())}</p>"

    def _table(self) -> tables.Table:
        rows = [[str(w.index), w.device.name, *w._cells()] for w in self.workers]
        total = [["all", "", *self._cells()]] if len(rows) > 1 else []
        return [["worker", "device", *_COUNTS, *LANES, "bound"], *rows, *total]

    def _verdict(self) -> str:
        if self.bound is None:
            return "No task has ended."
        longest = max(worker._steps()[self.bound] for worker in self.workers)
        return f"Bound by {self.bound}: busy for {_duration(longest)} of {_duration(self.elapsed)}."


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"
