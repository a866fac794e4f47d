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
from gpupool.transport.copying import copy_all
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
from gpupool.transport.segments import Array
from gpupool.transport.status import PHASE, Phase
from gpupool.transport.tables import DENSE, Stack, rows_of
from gpupool_worker.device import Device
from gpupool_worker.flight import Deferred, Flight
from gpupool_worker.residents import Residents, Task
from gpupool_worker.signatures import compile_kernel
from gpupool_worker.slabs import SLAB_ROWS, Slabs
from gpupool_worker.transfers import Transfers

OnError = Callable[[Flight, int, BaseException], None]


class _Prepared:
    def __init__(self, device: Device, kernel: Kernel, transfers: Transfers) -> None:
        name, self.handle, parameters = compile_kernel(device, kernel)
        self.kernel = kernel
        self.binding = Binding(kernel, name, parameters, transfers.is_broadcast)
        self.returned = self.binding.returned
        self.written = [p.space == "global" and not p.const for p in parameters]
        self.skeleton = BARE if len(self.returned) == 1 else TUPLE

    def set_value(self, index: int, value: bytes | Local) -> None:
        if isinstance(value, Local):
            self.handle.set_arg(index, cl.LocalMemory(value.nbytes))
        else:
            self.handle._set_arg_buf(index, value)  # set_arg takes 10 µs to find that it is bytes


class Launcher:
    def __init__(
        self, device: Device, transfers: Transfers, residents: Residents, on_error: OnError
    ) -> None:
        self._device, self._transfers, self._residents = device, transfers, residents
        self._on_error = on_error
        self._slabs = Slabs(device, transfers.align)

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
            for start in range(0, count, SLAB_ROWS):
                self._launch_many(flight, prepared, launches[start : start + SLAB_ROWS])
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
                    written = prepared.written[index]
                    handle.set_arg(index, transfers.upload(flight, argument, waits, written))
                else:
                    prepared.set_value(index, argument)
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

    def _launch_many(self, flight: Flight, prepared: _Prepared, launches: list[Launch]) -> None:
        """Launch small rows out of slabs, with one upload and one download for each parameter."""
        columns = list(zip(*[launch.arguments for launch in launches], strict=True))
        stacks = self._slabs.lay_out(columns, prepared.written)
        if stacks is None or flight.begun >= flight.limit:
            self._launch_each(flight, prepared, launches)
            return
        try:
            self._launch_in_slabs(flight, prepared, launches, columns, stacks)
        except cl.Error:
            self._launch_each(flight, prepared, launches)

    def _launch_in_slabs(
        self,
        flight: Flight,
        prepared: _Prepared,
        launches: list[Launch],
        columns: list[tuple[Any, ...]],
        stacks: dict[int, Stack],
    ) -> None:
        transfers, handle, compute = self._transfers, prepared.handle, self._transfers.compute
        varying: list[tuple[Callable[[int, Any], None], int, Sequence[Any]]] = []
        for index, values in enumerate(columns):
            if stack := stacks.get(index):
                buffer, cells = self._slabs.take(index, stack)
                if type(values[0]) is not Output:
                    stack.memory = np.empty(stack.offsets[-1], np.uint8)
                    stack.fill(values, copy_all)
                    transfers.write(flight, buffer, stack.memory, compute)
                elif prepared.kernel.zeroed:
                    transfers.zero(buffer, stack.offsets[-1])
                varying.append((handle.set_arg, index, cells))
            elif isinstance(values[0], np.ndarray):
                waits: list[Any] = []
                handle.set_arg(index, transfers.upload(flight, values[0], waits, False))
                if waits:
                    cl.enqueue_barrier(compute, wait_for=waits)
            elif values.count(values[0]) < len(values):
                varying.append((prepared.set_value, index, values))
            else:
                prepared.set_value(index, values[0])

        self._device.page[PHASE] = Phase.RUN
        enqueue, first, last = cl.enqueue_nd_range_kernel, None, None
        for row, launch in enumerate(launches):
            if 0 not in launch.grid:
                for set_argument, index, arguments in varying:
                    set_argument(index, arguments[row])
                last = enqueue(compute, handle, launch.grid, launch.local)
                first = first or last
        if last:
            flight.track(compute, last, "compute", first)
        results = []
        for index in prepared.returned:
            stack = stacks[index]
            results.append(flight.writer.reserve(stack.dtype, stack.shapes, stack.align))
            transfers.download(flight, self._slabs.take(index, stack)[0], results[-1].memory)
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


def _all_scalars(values: Sequence[Any]) -> bool:
    return not any(isinstance(value, np.ndarray) for value in values)


def _one_scalar(column: list[Any]) -> bool:
    # By their text, since 1 == 1.0 == True and 0.0 == -0.0
    return _all_scalars(column) and len(set(map(repr, column))) == 1
