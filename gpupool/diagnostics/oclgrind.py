"""Reading Oclgrind's log. A message there is one line, followed by indented details."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

Kind = Literal["race", "access", "divergence", "incomplete"]

_TEXT = "input.cl"  # Oclgrind's name for the source that it was given
_MESSAGE = re.compile(r"^(\S.*)((?:\n\t.*)*)", re.MULTILINE)
_PLACE = re.compile(r"At line (\d+) \(column \d+\) of (.*):\n\t+(.*)")
_KINDS: dict[str, Kind] = {
    "data race": "race",
    "divergence|wait": "divergence",
    "^Invalid|^Unaligned|exceeds static array": "access",
    "": "incomplete",
}
_ADVICE: dict[Kind, str] = {
    "race": "Put a barrier between them, use atomics, or give each work-item its own slot.",
    "access": "Compare the index with the array's length, and the grid with the array's shape.",
    "divergence": "A whole group must reach the same barrier. Take it out of the branch.",
    "incomplete": "The rest of the task was not checked.",
}


class Place(NamedTuple):
    file: str  # "" for source that was given as text
    line: int
    source: str

    def __str__(self) -> str:
        return f"{self.file + ', ' if self.file else ''}line {self.line}: {self.source}"


@dataclass(frozen=True)
class Finding:
    kind: Kind
    message: str
    kernel: str = ""
    places: tuple[Place, ...] = ()  # a race has two, unless both accesses are on one line
    work_items: tuple[str, ...] = ()  # of the first occurrence
    count: int = 1

    @property
    def line(self) -> int | None:
        return self.places[0].line if self.places else None

    def __str__(self) -> str:
        where = f"{self.kernel}: " if self.kernel else ""
        times = f", {self.count:,} times" if self.count > 1 else ""
        first = f", first in work-item {' and '.join(self.work_items)}" if self.work_items else ""
        details = [*map(str, self.places), _ADVICE[self.kind]]
        return "\n  ".join([f"{where}{self.message}{times}{first}", *details])


def findings_in(log: str) -> list[Finding]:
    """One finding for each fault in the source, however many work-items ran into it."""
    folded: dict[object, Finding] = {}
    files: dict[str, list[str]] = {}
    for heading, details in _MESSAGE.findall(log):
        kind = next(kind for text, kind in _KINDS.items() if re.search(text, heading))
        message = re.sub(r" address 0x\w+|(?<=^Index) \(-?\d+\)", "", heading)
        if kind == "incomplete":  # the details say what Oclgrind could not simulate
            message = " ".join([heading, *details.split("\n\t")[1:2]])
        kernel = "".join(re.findall(r"Kernel: +(\w+)", details)[:1])
        places = tuple(sorted({_place(files, *place) for place in _PLACE.findall(details)}))
        key = (message, kernel, places)
        if first := folded.get(key):
            folded[key] = dataclasses.replace(first, count=first.count + 1)
        else:
            work_items = tuple(re.findall(r"Global(\(.*?\))", details))
            folded[key] = Finding(kind, message, kernel, places, work_items)
    return list(folded.values())


def _place(files: dict[str, list[str]], line: str, file: str, quoted: str) -> Place:
    if file == _TEXT:
        return Place("", int(line), quoted.strip())
    # The compiler drops as much of a path as it shares with the working directory.
    candidates = (folder / file for folder in (Path.cwd(), *Path.cwd().parents))
    file = str(next(filter(Path.is_file, candidates), file))
    # Oclgrind quotes from the source that it was given, whichever file the line is in.
    if file not in files:
        files[file] = (
            Path(file).read_text(errors="replace").split("\n") if Path(file).is_file() else []
        )
    return Place(file, int(line), "".join(files[file][int(line) - 1 : int(line)]).strip())
