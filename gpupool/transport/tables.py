"""Many parcels laid out in shared memory, with one small description for all of them.

Consecutive parcels of one form make a run. Each of a run's columns is a list of scalars, which
travels in the message, or a stack of arrays, which lies in memory:

    | x0 .. | x1 .. | x2 .. || y0 | y1 | y2 ||  ...      a run of three (x, y) rows
    ^ each stack starts on a multiple of ALIGN; each array in it on a multiple of `align`
"""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain, cycle, groupby, repeat
from typing import Any, TypeAlias

import numpy as np

from gpupool.transport.parcels import (
    ALIGN,
    ATOM,
    BARE,
    NUMPY_SCALARS,
    SCALARS,
    Parcel,
    Skeleton,
    exactly,
)
from gpupool.transport.segments import Array, Mapping, Ref, Shape, segment_of

SMALL = 64 << 10  # below this, an array costs more in calls than in bytes
TINY = 1 << 10  # and below this, its bytes hardly count
LARGE = 1 << 20  # results that take less than this together each own their memory
DENSE = 1  # the `align` that leaves no gaps, for rows that one launch can take end to end
_WORTH_HUGE_PAGES = 256 << 10

Run: TypeAlias = tuple[Sequence[Skeleton], list[Any]]  # a skeleton per row; described columns
Copier: TypeAlias = Callable[[Sequence[tuple[Array, Any]]], None]

_FORM, _LEAVES, _SHAPE, _SKELETON = map(
    operator.attrgetter, ("form", "leaves", "shape", "skeleton")
)


def round_up(nbytes: int, align: int = ALIGN) -> int:
    return -(-nbytes // align) * align


def is_native(dtype: np.dtype[Any]) -> bool:
    # `isnative` overlooks a field that is a subarray.
    return dtype.isnative and (dtype.names is None or dtype == dtype.newbyteorder("="))


def is_one_value(column: Sequence[Any]) -> bool:
    first = column[0]
    if all(map(operator.is_, column, repeat(first))):
        return True
    is_scalar = type(first) in SCALARS or type(first) is str
    return is_scalar and all(map(exactly(first).__eq__, map(exactly, column)))


class Stack:
    """Arrays of one dtype, one after another in `memory`."""

    __slots__ = ("align", "dtype", "memory", "offsets", "place", "shapes", "small", "uniform")
    memory: Array
    place: tuple[int, int]  # which of the table's memories, and where in it

    def __init__(self, dtype: np.dtype[Any], shapes: list[Shape], align: int) -> None:
        self.dtype, self.shapes, self.align = dtype, shapes, align
        self.uniform = shapes.count(shapes[0]) == len(shapes)
        self.offsets: Sequence[int]  # of each array, then of the end
        if self.uniform and (step := round_up(math.prod(shapes[0]) * dtype.itemsize, align)):
            self.offsets = range(0, step * len(shapes) + 1, step)
        else:
            sizes = [round_up(math.prod(shape) * dtype.itemsize, align) for shape in shapes]
            self.offsets = [0, *accumulate(sizes)]
        self.small = self.offsets[-1] < SMALL * len(shapes)

    def at(self, memories: Sequence[Array], which: int, start: int) -> Stack:
        self.place = (which, start)
        self.memory = memories[which][start : start + self.offsets[-1]]
        return self

    def __getitem__(self, part: slice) -> Stack:
        stack = Stack(self.dtype, self.shapes[part], self.align)
        return stack.at([self.memory], 0, self.offsets[part.start])

    def arrays(self) -> list[Array]:
        return list(self.views())

    def views(self) -> Iterable[Array]:
        dtype, memory = self.dtype, self.memory
        if len(self.shapes) == 1:
            return [np.ndarray(self.shapes[0], dtype, memory)]
        if self._regular():
            return self._block()
        pairs = zip(self.shapes, self.offsets, strict=False)
        return [np.ndarray(shape, dtype, memory, offset) for shape, offset in pairs]

    def copies(self, at_once: bool) -> list[Array]:
        """Arrays that each own their memory."""
        if at_once and self._suits_one_call():
            arrays = list(map(np.empty, self.shapes, repeat(self.dtype)))
            if self._exchange(os.preadv, arrays):
                return arrays
        return list(map(np.ndarray.copy, self.views()))

    def fill(self, arrays: Sequence[Any] | Stack, copy: Copier, at_once: bool = False) -> None:
        if isinstance(arrays, Stack) and self._regular():
            self._block()[...] = arrays._block()
        elif isinstance(arrays, Stack):
            self.fill(arrays.arrays(), copy)
        elif at_once and self._suits_one_call() and self._exchange(os.pwritev, arrays):
            return
        elif self.small and self._regular() and type(arrays[0]) is np.ndarray:
            self._block()[...] = list(arrays)  # a tuple would be read as one record
        else:
            copy(list(zip(self.arrays(), arrays, strict=True)))

    def _suits_one_call(self) -> bool:
        return self.small and self.offsets[-1] >= max(TINY * len(self.shapes), SMALL)

    def _exchange(self, call: Callable[..., int], arrays: Sequence[Any]) -> bool:
        """Copy through the segment's file, if the arrays allow it.

        NumPy would take the GIL back after each array. The kernel copies them all in one call.
        """
        if arrays[0].dtype != self.dtype or not (segment := segment_of(self.memory)):
            return False
        if self.align != DENSE:
            gap, unlike = memoryview(bytearray(self.align)), arrays[:1] if self.uniform else arrays
            gaps = [gap[: -array.nbytes % self.align] for array in unlike]
            arrays = list(chain.from_iterable(zip(arrays, cycle(gaps))))
        try:
            copied = call(segment.fd, arrays, self.memory.ctypes.data - segment.address)
        except (OSError, TypeError, ValueError):  # one is strided, say
            return False
        return copied == len(self.memory)

    def _regular(self) -> bool:
        return self.uniform and len(self.shapes) > 3 and bool(self.shapes[0] and self.offsets[1])

    def _block(self) -> Array:
        first = np.ndarray(self.shapes[0], self.dtype, self.memory)
        strides = (self.offsets[1], *first.strides)
        return np.ndarray((len(self.shapes), *first.shape), self.dtype, self.memory, 0, strides)

    def describe(self) -> tuple[Any, ...]:
        dtype: Any = self.dtype
        if dtype.kind in "biufc" and dtype.isnative and not (dtype.metadata or dtype.names):
            dtype = dtype.char  # which pickles ten times faster
        return dtype, self.shapes[0] if self.uniform else self.shapes, self.align, *self.place


class Writer:
    """Lays stacks out in `memory`. What does not fit goes into further memories of its own."""

    def __init__(
        self, memory: Array, lies_in: tuple[Mapping, int] | None = None, at_once: bool = False
    ) -> None:
        """With `lies_in`, its mapping and its start there, large stretches get huge pages."""
        self.memories, self._lies_in, self._at_once = [memory], lies_in, at_once
        self.wanted = 0  # the size of a memory that would have held everything
        self._used = 0

    def reserve(self, dtype: np.dtype[Any], shapes: list[Shape], align: int) -> Stack:
        stack = Stack(dtype, shapes, align)
        nbytes = round_up(stack.offsets[-1])
        self.wanted += nbytes
        if self._used + nbytes <= len(self.memories[0]):
            start, self._used = self._used, self._used + nbytes
            if self._used > _WORTH_HUGE_PAGES and self._lies_in:
                self._lies_in[0].touch(self._lies_in[1] + start, nbytes)
            return stack.at(self.memories, 0, start)
        spill = np.zeros(nbytes + ALIGN, np.uint8)
        self.memories.append(spill[-spill.ctypes.data % ALIGN :][:nbytes])
        return stack.at(self.memories, len(self.memories) - 1, 0)

    def write(
        self, parcels: Iterable[Parcel], align: int, copy: Copier, native: bool = False
    ) -> list[Run]:
        """Copy the parcels in. With `native`, their byte order is converted on the way."""
        runs: list[Run] = []
        for form, group in groupby(parcels, _FORM):
            run = list(group)
            columns = self.write_columns(
                form, zip(*map(_LEAVES, run), strict=True), align, copy, native
            )
            runs.append((list(map(_SKELETON, run)), columns))
        return runs

    def write_columns(
        self, form: list[Any], leaves: Iterable[Any], align: int, copy: Copier, native: bool = False
    ) -> list[Any]:
        """Copy in rows of this form, whose leaves are given by column. Gives their description."""
        columns: list[Any] = []
        given = list(zip(form[1:], leaves, strict=True))
        if align == DENSE:
            others = [values for dtype, values in given if dtype is ATOM]
            if not all(type(values[0]) is not Ref and is_one_value(values) for values in others):
                align = ALIGN
        for dtype, values in given:
            if dtype is ATOM:
                columns.append(_describe_scalars(values))
                continue
            if native and not is_native(dtype):
                dtype = dtype.newbyteorder("=")
            stack = self.reserve(dtype, list(map(_SHAPE, values)), align)
            stack.fill(values, copy, self._at_once)
            columns.append(stack.describe())
        return columns


def _describe_scalars(values: tuple[Any, ...]) -> list[Any] | Array:
    # NumPy's scalars pickle slowly one by one.
    kind = type(values[0])
    if len(values) > 3 and kind in NUMPY_SCALARS and set(map(type, values)) == {kind}:
        return np.array(values, kind)
    return list(values)


def joined(runs: list[Run]) -> list[Run]:
    """Make one run of lone large arrays that lie one after another, for one copy to take."""
    result: list[Run] = []
    last: tuple[Any, ...] = ()  # the dtype of the previous lone array, and where it ends
    for run in runs:
        skeletons, columns = run
        if skeletons != [BARE] or type(columns[0]) is not tuple:
            result.append(run)
            last = ()
            continue
        dtype, shape, _, which, start = columns[0]
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        if type(dtype) is str and nbytes >= LARGE and last == (dtype, which, start):
            result[-1][0].append(BARE)  # type: ignore[attr-defined]
            result[-1][1][0][1].append(shape)
        else:
            result.append(([BARE], [(dtype, [shape], ALIGN, which, start)]))
        last = (dtype, which, start + round_up(nbytes)) if nbytes >= LARGE else ()
    return result


def read_columns(run: Run, memories: Sequence[Array]) -> list[Stack | list[Any]]:
    skeletons, described = run
    columns: list[Stack | list[Any]] = []
    for column in described:
        if type(column) is tuple:
            dtype, shapes, align, which, start = column
            shapes = [shapes] * len(skeletons) if type(shapes) is tuple else shapes
            columns.append(Stack(np.dtype(dtype), shapes, align).at(memories, which, start))
        else:
            columns.append(list(column))
    return columns


def rows_of(columns: Sequence[Sequence[Any]], count: int) -> list[tuple[Any, ...]]:
    return list(zip(*columns, strict=True)) if columns else [()] * count
