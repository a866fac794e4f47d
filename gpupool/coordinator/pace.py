"""What a task has cost on one worker, and so how much of it goes into a chunk."""

from __future__ import annotations

import math
from dataclasses import dataclass

# A row costs about as much in calls as this many bytes do in copying.
_ROW_WEIGHT = 256 << 10


@dataclass(slots=True)
class Pace:
    seconds_per_weight: float
    results_per_byte: float

    @classmethod
    def after(
        cls, old: Pace | None, rows: int, nbytes: int, seconds: float, result_bytes: int
    ) -> Pace:
        """Believe a rise at once, and a fall by degrees."""
        time = max(seconds, 1e-7) / (nbytes + rows * _ROW_WEIGHT)
        results = result_bytes / (nbytes + rows)
        if old:
            time = max(time, math.sqrt(time * old.seconds_per_weight))
            results = max(results, math.sqrt(results * old.results_per_byte))
        return cls(time, results)

    def seconds(self, rows: int, nbytes: int) -> float:
        return self.seconds_per_weight * (nbytes + rows * _ROW_WEIGHT)

    def room(self, rows: int, nbytes: int) -> int:
        """Staging for the results, with a margin."""
        return int(self.results_per_byte * (nbytes + rows) * 1.03) + 4096
