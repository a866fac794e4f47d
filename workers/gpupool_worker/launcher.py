"""Running rows of a Kernel. Nothing here waits for the device."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from gpupool.tasks.binding import Binding, Launch, Output
from gpupool.tasks.kernel import Kernel, Local
from gpupool.transport.parcels import (
    ALIGN,
    BARE,
    TUPLE,
    Parcel,
    Pickler,
    Skeleton,
    flat,
    unpack_call,
)
from gpupool.transport.segments import Array, Shape
from gpupool.transport.status import PHASE, Phase
from gpupool.transport.tables import DENSE, Stack, rows_of
from gpupool_worker.device import Device
from gpupool_worker.flight import Deferred, Flight
from gpupool_worker.residents import Residents, Task
from gpupool_worker.signatures import compile_kernel
from gpupool_worker.transfers import Transfers

_SLAB_BYTES = 1 << 20
_SLAB_ROWS = 4  # fewer rows than this are quicker one by one

OnError = Callable[[Flight, int, BaseException], None]


class _Slab(dict[int, Any]):
    """A buffer for one parameter of many small rows, with its sub-buffers by offset.

    A sub-buffer costs NVIDIA 70 µs to make and first use, so they are kept. Only the in-order
    compute queue uses a slab, so every chunk can reuse it.
    """

    def __init__(self, context: Any) -> None:
        self.buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, _SLAB_BYTES + ALIGN)

    def __missing__(self, offset: int) -> Any:
        self[offset] = self.buffer.get_sub_region(offset, _SLAB_BYTES + ALIGN - offset)
        return self[offset]


class _Prepared:
    def __init__(self, device: Device, kernel: Kernel, transfers: Transfers) -> None:
        name, self.handle, parameters = compile_kernel(device, kernel)
        self.kernel = kernel
        self.binding = Binding(kernel, name, parameters, transfers.is_broadcast)
        self.returned = self.binding.returned
        self.written = [p.space == "global" and not p.const for p in parameters]
        self.skeleton = BARE if len(self.returned) == 1 else TUPLE


class Launcher:
    def __init__(
        self, device: Device, transfers: Transfers, residents: Residents, on_error: OnError
    ) -> None:
        self._device, self._transfers, self._residents = device, transfers, residents
        self._on_error = on_error
        self._slabs: dict[int, _Slab] = {}

    def prepare(self, task: Task) -> None:
        task.prepared = _Prepared(self._device, task.function, self._transfers)

    def run(
        self, flight: Flight, task: Task, skeletons: Sequence[Skeleton], columns: list[Any]
    ) -> None:
        """Run the rows of one run."""
        prepared: _Prepared = task.prepared
        bound_args, bound_kwargs = self._residents.bound(task, private=False)

        def bind(skeleton: Skeleton, leaves: Sequence[Any]) -> Launch:
            args, kwargs = unpack_call(skeleton, leaves)
            call = prepared.kernel.arrange((*bound_args, *args), bound_kwargs | kwargs)
            return prepared.binding.bind(call)

        count = len(skeletons)
        together = count > 1 and flight.work.blocks is None
        mergeable = together and prepared.kernel.elementwise and _all_scalars(task.bound)
        if mergeable and self._merge(flight, prepared, bind, skeletons, columns):
            return
        arrays = [column.arrays() if isinstance(column, Stack) else column for column in columns]
        launches: list[Any] = []
        for skeleton, leaves in zip(skeletons, rows_of(arrays, count), strict=True):
            try:
                launches.append(bind(skeleton, leaves))
            except Exception as error:
                launches.append(error)
        self._device.page[PHASE] = Phase.UPLOAD
        if together and all(type(launch) is Launch for launch in launches):
            stacks = _stacked_parameters(launches, columns, arrays)
            self._launch_many(flight, prepared, launches, stacks)
        else:
            self._launch_each(flight, prepared, launches)

    def _launch_each(self, flight: Flight, prepared: _Prepared, launches: list[Any]) -> None:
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
                self._on_error(flight, position, error)

    def _launch_row(
        self, flight: Flight, prepared: _Prepared, launch: Launch, position: int
    ) -> None:
        block = flight.work.blocks[position] if flight.work.blocks else None
        outputs = [launch.arguments[index] for index in prepared.returned]
        if block and launch.finish is None and (targets := self._residents.targets(block, outputs)):
            skips = [block.skip * target[:1].nbytes for target in targets]
            self._launch(flight, prepared, launch, targets, skips)
            flight.direct_bytes += sum(
                output.dtype.itemsize * math.prod(output.shape) for output in outputs
            )
            flight.add(Parcel.of(prepared.skeleton, [...] * len(targets)))
            return
        stacks = [flight.writer.reserve(output.dtype, [output.shape], ALIGN) for output in outputs]
        self._launch(flight, prepared, launch, [stack.memory for stack in stacks])
        self._add_results(flight, prepared, [launch], stacks, position)

    def _launch(
        self,
        flight: Flight,
        prepared: _Prepared,
        launch: Launch,
        hosts: Sequence[Array],
        skips: Sequence[int] = (),
    ) -> None:
        """One launch. Each result goes to its host array, less the `skips` leading bytes."""
        transfers, handle = self._transfers, prepared.handle
        destinations = dict(zip(prepared.returned, hosts, strict=True))
        waits: list[Any] = []
        downloads: list[tuple[Any, Array, int]] = []
        wrapped = []
        for index, argument in enumerate(launch.arguments):
            if (host := destinations.get(index)) is None:
                if isinstance(argument, np.ndarray):
                    argument = transfers.upload(flight, argument, waits, prepared.written[index])
                handle.set_arg(index, _by_value(argument))
                continue
            nbytes = math.prod(argument.shape) * argument.dtype.itemsize
            host = host.reshape(-1).view(np.uint8)[:nbytes]
            is_output = type(argument) is Output
            if is_output and host.nbytes == nbytes and (buffer := transfers.wrap(flight, host)):
                wrapped.append(buffer)
            else:
                buffer = (
                    transfers.allocate(flight, nbytes)
                    if is_output
                    else transfers.upload(flight, argument, waits, True)
                )
                downloads.append(
                    (buffer, host, skips[len(downloads) + len(wrapped)] if skips else 0)
                )
            if is_output and prepared.kernel.zeroed:
                transfers.zero(buffer, nbytes)
            handle.set_arg(index, buffer)

        compute = transfers.compute
        self._device.page[PHASE] = Phase.RUN  # some drivers compile at the first launch
        if 0 in launch.grid:
            event = cl.enqueue_marker(compute, wait_for=waits)
        else:
            event = cl.enqueue_nd_range_kernel(
                compute, handle, launch.grid, launch.local, None, waits
            )
        flight.track(compute, event, "compute")
        # Reading into unpinned memory may wait for the kernel.
        pinned = len(flight.writer.memories) == 1
        self._device.page[PHASE] = (
            Phase.DOWNLOAD if pinned and not flight.work.careful else Phase.WAIT
        )
        for buffer in wrapped:
            transfers.synchronize(flight, buffer)
        for buffer, host, skip in downloads:
            transfers.download(flight, buffer, host, skip, after=event)

    def _merge(
        self,
        flight: Flight,
        prepared: _Prepared,
        bind: Callable[[Skeleton, Sequence[Any]], Launch],
        skeletons: Sequence[Skeleton],
        columns: list[Any],
    ) -> bool:
        """Launch an element-wise kernel once over all the rows, if they allow it."""
        stacks = [column for column in columns if isinstance(column, Stack)]
        others = [column for column in columns if not isinstance(column, Stack)]
        if (
            not stacks
            or () in stacks[0].shapes
            or any(s.shapes != stacks[0].shapes for s in stacks)
        ):
            return False
        if skeletons.count(skeletons[0]) < len(skeletons) or not all(map(_one_scalar, others)):
            return False
        leaves = [c.memory.view(c.dtype) if isinstance(c, Stack) else c[0] for c in columns]
        try:
            launch = bind(skeletons[0], leaves)
            outputs = [launch.arguments[index] for index in prepared.returned]
            flat_shape = (len(stacks[0].memory) // stacks[0].dtype.itemsize,)
            if launch.finish or any(output.shape != flat_shape for output in outputs):
                return False
            results = [flight.writer.reserve(o.dtype, stacks[0].shapes, DENSE) for o in outputs]
            self._launch(flight, prepared, launch, [stack.memory for stack in results])
        except Exception:
            return False  # one by one, each row gets an error of its own
        flight.add_entries(
            [([prepared.skeleton] * len(skeletons), [s.describe() for s in results])]
        )
        flight.begun += len(skeletons)
        return True

    def _launch_many(
        self, flight: Flight, prepared: _Prepared, launches: list[Launch], inputs: dict[int, Stack]
    ) -> None:
        """Launch small rows out of slabs, with one upload and one download for each parameter."""
        stacks, first = dict(inputs), launches[0].arguments
        suits = len(launches) >= _SLAB_ROWS and not self._device.device.simulator
        for index, argument in enumerate(first if suits else ()):
            if type(argument) is Output:
                shapes: list[Shape] = [launch.arguments[index].shape for launch in launches]
                stacks[index] = Stack(argument.dtype, shapes, ALIGN)
            elif isinstance(argument, np.ndarray) and index not in stacks:
                shared = all(launch.arguments[index] is argument for launch in launches)
                suits &= shared and not prepared.written[index]
        align = self._transfers.align
        if not suits or not all(s.small and s.align % align == 0 for s in stacks.values()):
            self._launch_each(flight, prepared, launches)
        elif any(stack.offsets[-1] > _SLAB_BYTES for stack in stacks.values()):
            middle = len(launches) // 2
            for start, stop in ((0, middle), (middle, len(launches))):
                parts = {index: stack.part(start, stop) for index, stack in inputs.items()}
                self._launch_many(flight, prepared, launches[start:stop], parts)
        elif flight.begun < flight.limit:
            try:
                self._launch_in_slabs(flight, prepared, launches, stacks)
            except cl.Error:
                self._launch_each(flight, prepared, launches)

    def _launch_in_slabs(
        self, flight: Flight, prepared: _Prepared, launches: list[Launch], stacks: dict[int, Stack]
    ) -> None:
        transfers, handle, compute = self._transfers, prepared.handle, self._transfers.compute
        varying: list[tuple[int, list[Any]]] = []
        for index, argument in enumerate(launches[0].arguments):
            if stack := stacks.get(index):
                if index not in self._slabs:
                    self._slabs[index] = _Slab(self._device.context)
                slab = self._slabs[index]
                if type(argument) is not Output:
                    transfers.write(flight, slab.buffer, stack.memory, compute)
                elif prepared.kernel.zeroed:
                    transfers.zero(slab.buffer, stack.offsets[-1])
                varying.append((index, [slab[offset] for offset in stack.offsets[:-1]]))
            elif isinstance(argument, np.ndarray):
                waits: list[Any] = []
                handle.set_arg(index, transfers.upload(flight, argument, waits, False))
                if waits:
                    cl.enqueue_barrier(compute, wait_for=waits)
            elif (values := [launch.arguments[index] for launch in launches]).count(argument) < len(
                values
            ):
                varying.append((index, [_by_value(value) for value in values]))
            else:
                handle.set_arg(index, _by_value(argument))

        self._device.page[PHASE] = Phase.RUN
        set_arg, enqueue = handle.set_arg, cl.enqueue_nd_range_kernel
        first = last = None
        for row, launch in enumerate(launches):
            if 0 not in launch.grid:
                for index, values in varying:
                    set_arg(index, values[row])
                last = enqueue(compute, handle, launch.grid, launch.local)
                first = first or last
        if last:
            flight.track(compute, last, "compute", first)
        results = []
        for index in prepared.returned:
            results.append(flight.writer.reserve(stacks[index].dtype, stacks[index].shapes, ALIGN))
            transfers.download(flight, self._slabs[index].buffer, results[-1].memory)
        self._add_results(flight, prepared, launches, results, flight.begun)
        flight.begun += len(launches)

    @staticmethod
    def _add_results(
        flight: Flight, prepared: _Prepared, launches: list[Launch], stacks: list[Stack], first: int
    ) -> None:
        if any(launch.finish for launch in launches):
            rows = rows_of([stack.arrays() for stack in stacks], len(launches))
            finish = (
                functools.partial(_finished, *pair) for pair in zip(launches, rows, strict=True)
            )
            flight.add_entries([Deferred(*pair) for pair in enumerate(finish, first)])
        elif stacks:
            flight.add_entries(
                [([prepared.skeleton] * len(launches), [s.describe() for s in stacks])]
            )
        else:
            flight.add_entries([([BARE] * len(launches), [[None] * len(launches)])])


def _finished(launch: Launch, outputs: tuple[Array, ...]) -> Parcel:
    value = (
        launch.finish(*outputs) if launch.finish else outputs if len(outputs) > 1 else outputs[0]
    )
    parcel = flat(TUPLE, value, True) if type(value) is tuple else flat(BARE, (value,), True)
    return parcel or Pickler().parcel(value)


def _by_value(argument: Any) -> Any:
    return cl.LocalMemory(argument.nbytes) if type(argument) is Local else argument


def _all_scalars(values: Sequence[Any]) -> bool:
    return not any(isinstance(value, np.ndarray) for value in values)


def _one_scalar(column: list[Any]) -> bool:
    # By their text, since 1 == 1.0 == True and 0.0 == -0.0
    return _all_scalars(column) and len(set(map(repr, column))) == 1


def _stacked_parameters(
    launches: list[Launch], columns: list[Any], arrays: list[list[Any]]
) -> dict[int, Stack]:
    """The parameters that take a whole column of the run as it lies, by index."""
    return {
        index: column
        for column, views in zip(columns, arrays, strict=True)
        if isinstance(column, Stack)
        for index, argument in enumerate(launches[0].arguments)
        if argument is views[0]
        and all(
            launch.arguments[index] is view for launch, view in zip(launches, views, strict=True)
        )
    }
