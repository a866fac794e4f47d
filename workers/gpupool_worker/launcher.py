"""Running rows of a Kernel: merged, stacked, out of slabs, or one by one. Nothing here waits."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from operator import is_
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpupool.errors import too_large
from gpupool.tasks.binding import Launch, Output
from gpupool.transport.parcels import ALIGN, TUPLE, Parcel, Skeleton, unpack_call
from gpupool.transport.segments import Array
from gpupool.transport.status import PHASE, Phase
from gpupool.transport.tables import DENSE, Run, Stack, Writer, is_one_value, rows_of
from gpupool_worker.columns import Column, Layout
from gpupool_worker.device import Device
from gpupool_worker.flight import Deferred, Flight
from gpupool_worker.flights import Flights
from gpupool_worker.prepared import Prepared
from gpupool_worker.residents import Residents, Task
from gpupool_worker.slabs import FEWEST_ROWS, SLAB_ROWS, Slabs
from gpupool_worker.stacked import Stacker
from gpupool_worker.transfers import Transfers

_Launches: TypeAlias = Callable[[Sequence[Skeleton], list[Any]], Iterator[Any]]


class Lone(NamedTuple):
    """A lone call that has come twice, all worked out. Only its arrays' content changes."""

    runs: list[Run]
    inputs: Array
    writer: Writer
    prepared: Prepared
    launch: Launch
    places: list[tuple[Array, int]]
    entries: Sequence[Run | Deferred]


class Launcher:
    def __init__(
        self, device: Device, transfers: Transfers, residents: Residents, flights: Flights
    ) -> None:
        self._device, self._transfers = device, transfers
        self._residents, self._flights = residents, flights
        self.slabs, self._stacker = Slabs(device, transfers), Stacker(device, transfers)
        self.lone: Lone | None = None
        self._last_runs: object = None

    def prepare(self, task: Task) -> None:
        task.prepared = Prepared(self._device, task.function, self._transfers)

    def run(
        self, flight: Flight, task: Task, skeletons: Sequence[Skeleton], columns: list[Any]
    ) -> None:
        """Run the rows of one run."""
        prepared: Prepared = task.prepared
        bound_args, bound_kwargs = self._residents.bound(task, private=False)
        blocks = flight.work.blocks

        def bind(position: int, skeleton: Skeleton, leaves: Sequence[Any]) -> Launch | Exception:
            self._device.block = blocks[position].span if blocks else None
            try:
                args, kwargs = unpack_call(skeleton, leaves)
                call = prepared.kernel.arrange((*bound_args, *args), bound_kwargs | kwargs)
                return prepared.binding.bind(call)
            except Exception as error:
                return error

        def launches(skeletons: Sequence[Skeleton], values: list[Any]) -> Iterator[Any]:
            """Each row's launch, or its error."""
            self._device.page[PHASE] = Phase.RUN  # functions for scalars are the user's code
            return map(bind, count(flight.begun), skeletons, rows_of(values, len(skeletons)))

        together = 1 if any(block.targets for block in blocks or ()) else len(skeletons)
        if together > 1 and self._merge(flight, prepared, launches, skeletons, columns):
            return
        if together < FEWEST_ROWS:
            self._launch_each(flight, prepared, list(launches(skeletons, _values(columns))))
            return
        each, arguments = _bind_together(launches, skeletons, columns)
        if arguments is None:
            self._launch_each(flight, prepared, each)
        elif not self._stack(flight, prepared, each, arguments):
            for start in range(0, len(each), SLAB_ROWS):
                part = slice(start, start + SLAB_ROWS)
                self._launch_slab(flight, prepared, each[part], [c[part] for c in arguments])

    def launch_lone(self, flight: Flight, lone: Lone) -> None:
        flight.begun, self.lone = 1, lone
        try:
            self._launch(flight, lone.prepared, lone.launch, lone.places)
        except Exception as error:
            self._flights.fail(flight, 0, error)
        else:
            flight.add_entries(lone.entries)
        flight.inputs = lone.inputs.view()  # which no one keeps: `lone` is not a task

    def _stack(
        self, flight: Flight, prepared: Prepared, launches: list[Launch], columns: list[Column]
    ) -> bool:
        """Launch the kernel's wrapper once over all the rows, if they allow it."""
        if flight.work.suspect:
            return False
        wrapper = self._stacker.wrapper_for(flight, prepared, len(launches))
        if wrapper and (found := self._stacker.launch_for(prepared, launches, columns)):
            return self._launch_rows(flight, wrapper, launches, *found)
        return False

    def _launch_rows(
        self,
        flight: Flight,
        prepared: Prepared,
        rows: list[Launch],
        launch: Launch,
        layouts: list[Layout],
    ) -> bool:
        """One launch in place of the rows' own. False if it failed."""
        try:
            results = [flight.writer.reserve(*layout) for layout in layouts]
            self._launch(flight, prepared, launch, [(stack.memory, 0) for stack in results])
        except Exception:
            return False  # one by one, each row gets an error of its own
        flight.add_entries(prepared.entries(rows, results, flight.begun))
        flight.begun += len(rows)
        return True

    def _launch_slab(
        self, flight: Flight, prepared: Prepared, launches: list[Launch], columns: list[Column]
    ) -> None:
        if flight.begun >= flight.limit or self.slabs.launch(flight, prepared, launches, columns):
            return
        rows = zip(launches, rows_of(_values(columns), len(launches)), strict=True)
        self._launch_each(flight, prepared, [x._replace(arguments=list(row)) for x, row in rows])

    def _launch_each(self, flight: Flight, prepared: Prepared, launches: list[Any]) -> None:
        for launch in launches:
            position = flight.begun
            if position >= flight.limit:
                return
            flight.begun += 1
            try:
                if isinstance(launch, Exception):
                    raise launch
                self._launch_row(flight, prepared, launch, position)
            except Exception as error:
                self._flights.fail(flight, position, error)

    def _launch_row(
        self, flight: Flight, prepared: Prepared, launch: Launch, position: int
    ) -> None:
        block = flight.work.blocks[position] if flight.work.blocks else None
        outputs = [launch.arguments[index] for index in prepared.returned]
        largest, limit = max(map(_nbytes, outputs), default=0), self._device.device.max_allocation
        if largest > limit:
            raise too_large(prepared.binding.name, largest, limit)
        if block and launch.finish is None and (targets := self._residents.targets(block, outputs)):
            places = [(to.reshape(-1).view(np.uint8), block.skip * to[:1].nbytes) for to in targets]
            self._launch(flight, prepared, launch, places)
            flight.add(Parcel.of(prepared.skeleton, [...] * len(targets)))
            return
        stacks = [flight.writer.reserve(output.dtype, [output.shape], ALIGN) for output in outputs]
        places = [(stack.memory, 0) for stack in stacks]
        entries = prepared.entries([launch], stacks, position)
        work, last_runs, self._last_runs = flight.work, self._last_runs, flight.work.runs
        if work.express and work.runs is last_runs and self._repeats(flight, launch):
            assert flight.inputs is not None
            lone = Lone(work.runs, flight.inputs, flight.writer, prepared, launch, places, entries)
            self.launch_lone(flight, lone)
        else:
            self._launch(flight, prepared, launch, places)
            flight.add_entries(entries)

    def _repeats(self, flight: Flight, launch: Launch) -> bool:
        """Whether the same launch suits a later call that has the same description."""
        for argument in launch.arguments:
            is_made = isinstance(argument, np.ndarray) and argument.base is not flight.inputs
            if is_made and id(argument) not in self._transfers.constants:
                return False
        return launch.repeats and not launch.finish and len(flight.writer.memories) == 1

    def _launch(
        self, flight: Flight, prepared: Prepared, launch: Launch, places: list[tuple[Array, int]]
    ) -> None:
        """One launch. Each result has a place: its host bytes, and leading bytes to leave out."""
        transfers, device, page = self._transfers, self._device, self._device.page
        queue = device.untimed if flight.work.express else device.timed
        page[PHASE] = Phase.UPLOAD
        destinations = dict(zip(prepared.returned, places, strict=True))
        waits: list[Any] = []
        downloads, wrapped = [], []
        for index, argument in enumerate(launch.arguments):
            if isinstance(argument, np.ndarray):
                written = prepared.written[index]
                if written and _mentions(argument, launch) > 1:
                    argument = argument.copy()  # a CPU would write where the other one reads
                buffer = transfers.upload(flight, queue, argument, waits, written)
            elif type(argument) is not Output:
                prepared.set_value(index, argument)
                continue
            if index in destinations:
                (host, skip), nbytes = destinations[index], _nbytes(argument)
                host, zeroed = host[:nbytes], prepared.kernel.zeroed
                if type(argument) is not Output:
                    downloads.append((buffer, host, skip))
                elif host.nbytes == nbytes and (buffer := transfers.wrap(flight, host)):
                    if zeroed:
                        transfers.zero_wrapped(flight, queue, buffer, host)
                    wrapped.append(buffer)
                else:
                    buffer = transfers.allocate(flight, nbytes)
                    transfers.zero(flight, queue, buffer, nbytes if zeroed else 0)
                    downloads.append((buffer, host, skip))
            prepared.handle.set_arg(index, buffer)

        page[PHASE] = Phase.RUN  # some drivers compile at the first launch
        first, last = prepared.enqueue(queue, launch, waits)
        transfers.computed(flight, queue, first, last)
        # Reading into unpinned memory may wait for the kernel.
        short = len(flight.writer.memories) == 1 and not flight.work.careful
        page[PHASE] = Phase.DOWNLOAD if short else Phase.WAIT
        for buffer in wrapped:
            transfers.synchronize(flight, queue, buffer)
        for buffer, host, skip in downloads:
            transfers.download(flight, queue, buffer, host, skip, after=last)

    def _merge(
        self,
        flight: Flight,
        prepared: Prepared,
        launches: _Launches,
        skeletons: Sequence[Skeleton],
        columns: list[Any],
    ) -> bool:
        """Launch an element-wise kernel once over all the rows, if they allow it."""
        stacks = [column for column in columns if isinstance(column, Stack)]
        if not stacks or stacks[0].align != DENSE or len(set(skeletons)) > 1:
            return False
        shapes = stacks[0].shapes
        if () in shapes or any(stack.shapes != shapes for stack in stacks):
            return False
        leaves = [c.memory.view(c.dtype) if isinstance(c, Stack) else c[0] for c in columns]
        launch = next(launches(skeletons[:1], [[leaf] for leaf in leaves]))
        if isinstance(launch, Exception):
            return False
        # Unpickling may make another array of a leaf, as it does for Fortran order.
        arrays = {id(x) for x in launch.arguments if isinstance(x, np.ndarray)}
        if not arrays.issubset(map(id, leaves)):
            return False
        outputs = [launch.arguments[index] for index in prepared.returned]
        flat_shape = (len(stacks[0].memory) // stacks[0].dtype.itemsize,)
        if launch.finish or any(output.shape != flat_shape for output in outputs):
            return False
        layouts = [(output.dtype, shapes, DENSE) for output in outputs]
        return self._launch_rows(flight, prepared, [launch] * len(shapes), launch, layouts)


def _bind_together(
    launches: _Launches, skeletons: Sequence[Skeleton], columns: list[Any]
) -> tuple[list[Any], list[Column] | None]:
    """Each row's launch, and their arguments by parameter unless a row has an error instead.

    Rows that differ only in their arrays' content all get the first one's launch.
    """
    rows, values = len(skeletons), _values(columns)
    # A launch has arrays, and launching them together needs the stack that they lie in.
    stacks = {id(v[0]): (c, v) for c, v in zip(columns, values, strict=True) if c is not v}
    first = next(others := launches(skeletons, values))
    alike = all(c.uniform if type(c) is Stack else is_one_value(c) for c in columns)
    if alike and set(skeletons) == {TUPLE} and type(first) is Launch and first.repeats:
        arguments = [stacks[id(x)][0] if id(x) in stacks else [x] * rows for x in first.arguments]
        return [first] * rows, arguments
    each = [first, *others]
    if not all(type(launch) is Launch for launch in each):
        return each, None
    arguments = []
    for column in zip(*[launch.arguments for launch in each], strict=True):
        stack, arrays = stacks.get(id(column[0]), (None, ()))
        arguments.append(stack if stack and all(map(is_, column, arrays)) else column)
    return each, arguments


def _values(columns: list[Any]) -> list[Any]:
    return [column.arrays() if type(column) is Stack else column for column in columns]


def _mentions(array: Array, launch: Launch) -> int:
    return sum(np.may_share_memory(array, x) for x in launch.arguments if isinstance(x, np.ndarray))


def _nbytes(output: Array | Output) -> int:
    return math.prod(output.shape) * output.dtype.itemsize
