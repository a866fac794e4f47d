"""The part of a formula that is not worth a device: arithmetic on scalars.

The worker runs it for each row, before the kernel on scalar arguments and after the kernel on
reductions. Python and NumPy do the work, so the answers and errors are their own.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpupool.tasks.fuse.shapes import common_shape

COMMON_SHAPE = 0  # the slot for the shape to which a row's arrays broadcast


class Step(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[int, ...]
    target: int


@dataclass
class HostProgram:
    """Steps over numbered slots. `constants` has an entry for each slot, None if it varies."""

    constants: list[Any] = field(default_factory=lambda: [None])
    arguments: dict[int | str, int] = field(default_factory=dict)
    arrays: list[int] = field(default_factory=list)
    before_kernel: list[Step] = field(default_factory=list)
    after_kernel: list[Step] = field(default_factory=list)

    def new_slot(self, constant: Any = None) -> int:
        self.constants.append(constant)
        return len(self.constants) - 1

    def add_step(
        self, function: Callable[..., Any], operands: Iterable[int], *, after_kernel: bool
    ) -> int:
        """Returns the slot of the step's result."""
        step = Step(function, tuple(operands), self.new_slot())
        (self.after_kernel if after_kernel else self.before_kernel).append(step)
        return step.target

    def start(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The slots as the kernel needs them, for one row."""
        slots = self.constants.copy()
        for key, slot in self.arguments.items():
            slots[slot] = args[key] if isinstance(key, int) else kwargs[key]
        slots[COMMON_SHAPE] = common_shape([slots[slot].shape for slot in self.arrays])
        _run(self.before_kernel, slots)
        return slots

    def finish(self, slots: list[Any], outputs: Iterable[tuple[int, Any]]) -> None:
        for slot, output in outputs:
            slots[slot] = output
        _run(self.after_kernel, slots)


def _run(steps: list[Step], slots: list[Any]) -> None:
    for function, operands, target in steps:
        slots[target] = function(*[slots[operand] for operand in operands])
