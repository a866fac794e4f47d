"""What a task has cost on one worker, and so how much of it goes into a chunk."""

from __future__ import annotations

import math
from dataclasses import dataclass

# A row costs about as much in calls as this many bytes do in copying.
ROW_WEIGHT = 256 << 10


@dataclass(slots=True)
class Pace:
    seconds_per_weight: float
    results_per_byte: float
    results_per_row: float
    bytes_per_row: float
    warm: bool = False  # a first chunk's time may be mostly the driver's compiler

    @classmethod
    def after(
        cls, old: Pace | None, rows: int, nbytes: int, seconds: float, result_bytes: int
    ) -> Pace:
        """Believe a rise at once, and a fall by degrees."""
        time = max(seconds, 1e-7) / (nbytes + rows * ROW_WEIGHT)
        results = result_bytes / (nbytes + rows)
        if old and old.warm:
            time = max(time, math.sqrt(time * old.seconds_per_weight))
        if old:
            results = max(results, math.sqrt(results * old.results_per_byte))
        return cls(time, results, result_bytes / rows, nbytes / rows, old is not None)

    def seconds(self, rows: int, nbytes: int) -> float:
        return self.seconds_per_weight * (nbytes + rows * ROW_WEIGHT)

    def weight_in(self, seconds: float) -> float:
        return seconds / self.seconds_per_weight

    def room(self, rows: int, nbytes: int) -> int:
        """Staging for the results, with a margin."""
        # A small argument's result says little of a large one's, whether it was small or large.
        ratio = max(self.results_per_byte, nbytes > 4 * self.bytes_per_row * rows)
        ceiling = max(2 * self.results_per_row * rows, 16 * nbytes)
        return int(min(ratio * (nbytes + rows), ceiling) * 1.03) + 4096
