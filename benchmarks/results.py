"""What a run has measured, and its JSON file."""

import dataclasses
import json
from pathlib import Path


@dataclasses.dataclass
class Timing:
    """One contender on one job. Every pass's result was checked."""

    section: str
    work: str
    who: str
    seconds: float  # the median of the warm passes, or else the only pass
    first: float
    checked_passes: int
    tasks: int
    nbytes: int
    workers: int | None = None

    @property
    def each(self):
        return self.seconds / self.tasks

    @property
    def rate(self):
        """Input bytes a second."""
        return self.nbytes / self.seconds

    @property
    def label(self):
        return f"{self.who} x{self.workers}" if self.workers else self.who

    def __str__(self):
        return (
            f"{self.work:<42} {self.label:<36} {self.seconds * 1e3:9.2f} ms"
            f"  first {self.first * 1e3:9.2f}  {self.rate / 1e9:6.2f} GB/s"
            f"  {self.each * 1e6:10.1f} us each"
        )


@dataclasses.dataclass
class Figure:
    """A measurement that is not a job's time."""

    section: str
    name: str
    value: float
    unit: str

    def __str__(self):
        return f"{self.name:<69} {self.value:9.3f} {self.unit}"


@dataclasses.dataclass
class Problem:
    section: str
    what: str
    reason: str
    failed: bool  # or else only skipped

    def __str__(self):
        return (
            f"{'FAILED' if self.failed else 'skipped'} {self.section}: {self.what}: {self.reason}"
        )


_LISTS = {Timing: "timings", Figure: "figures", Problem: "problems"}


@dataclasses.dataclass
class Results:
    about: dict
    timings: list[Timing] = dataclasses.field(default_factory=list)
    figures: list[Figure] = dataclasses.field(default_factory=list)
    problems: list[Problem] = dataclasses.field(default_factory=list)
    sections: dict[str, float] = dataclasses.field(default_factory=dict)  # seconds taken

    def add(self, entry):
        getattr(self, _LISTS[type(entry)]).append(entry)

    def timing(self, work, who):
        return {(t.work, t.who): t for t in self.timings}[work, who]

    def figure(self, name):
        return {f.name: f.value for f in self.figures}[name]

    def update(self, later):
        """Take the sections that `later` ran, in place of these."""
        for name in _LISTS.values():
            kept = [entry for entry in getattr(self, name) if entry.section not in later.sections]
            setattr(self, name, kept + getattr(later, name))
        self.sections |= later.sections

    def save(self, path):
        # A run may be cut off at any moment, and must leave a whole file.
        draft = Path(f"{path}.part")
        draft.write_text(json.dumps(self, default=vars))
        draft.replace(path)

    @classmethod
    def load(cls, path):
        saved = json.loads(Path(path).read_text())
        lists = {name: [kind(**entry) for entry in saved[name]] for kind, name in _LISTS.items()}
        return cls(**saved | lists)
