"""What `check` and `compare` give."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

Finding = TypeVar("Finding")


@dataclass(frozen=True, repr=False)
class Report(Generic[Finding]):
    """True if nothing was found, so `assert report` prints the findings when it fails."""

    subject: str
    findings: Sequence[Finding]

    @property
    def ok(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        count = len(self.findings)
        heading = f"{self.subject}: {count or 'no'} finding{'s' * (count != 1)}"
        return "\n".join([heading, *(textwrap.indent(str(each), "  ") for each in self.findings)])
