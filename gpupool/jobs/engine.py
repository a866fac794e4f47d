"""A started pool, as its calls see it."""

from __future__ import annotations

import abc

from gpupool.coordinator.dispatcher import Dispatcher
from gpupool.coordinator.loop import Coordinator
from gpupool.coordinator.supervisor import WorkerInfo
from gpupool.devices.selection import Selection, matching
from gpupool.errors import NoDeviceError, too_large
from gpupool.tasks.task import Task, TaskCache
from gpupool.transport.parcels import Parcel

_ROW_BYTES = 2048  # what a row and its future take, even with no arrays


class Backend(abc.ABC):
    """What a pool and a cluster have in common."""

    takes_bundles = False
    smallest_allocation: float  # no device refuses an array of this size

    def __init__(self, coordinator: Dispatcher) -> None:
        self.coordinator = coordinator
        self.tasks = TaskCache(coordinator.budget.limit // 4)

    @abc.abstractmethod
    def workers_for(self, selection: Selection | WorkerInfo | None) -> frozenset[int]: ...

    @abc.abstractmethod
    def able(self, workers: frozenset[int], task: Task, largest: int) -> frozenset[int]:
        """Those that can run the task on an array of this many bytes. Raises if none can."""

    def snapshot(self, parcel: Parcel) -> int:
        """Copy a parcel's arrays once the memory limit allows. Gives the bytes to charge."""
        self.coordinator.budget.wait_for_room(parcel.nbytes)
        heap, threads = self.coordinator.heap, self.coordinator.threads
        parcel.snapshot(lambda array: heap.copy(array, threads))
        return parcel.nbytes + _ROW_BYTES


class Engine(Backend):
    coordinator: Coordinator
    takes_bundles = True

    def __init__(self, coordinator: Coordinator) -> None:
        super().__init__(coordinator)
        self.devices = coordinator.config.devices  # by worker
        self.everywhere = frozenset(range(len(self.devices)))
        self.smallest_allocation = min(device.max_allocation for device in self.devices)

    def workers_for(self, selection: Selection | WorkerInfo | None) -> frozenset[int]:
        if selection is None:
            return self.everywhere
        if isinstance(selection, WorkerInfo):
            if self.devices[selection.index :][:1] != [selection.device]:
                raise NoDeviceError(f"worker {selection.index} belongs to another pool.")
            return frozenset([selection.index])
        chosen = matching(selection, self.devices)
        if workers := frozenset(i for i, device in enumerate(self.devices) if device in chosen):
            return workers
        have = "".join(f"\n  {device}" for device in dict.fromkeys(self.devices))
        raise NoDeviceError(f"none of this pool's devices matches {selection!r}. It has:{have}")

    def able(self, workers: frozenset[int], task: Task, largest: int) -> frozenset[int]:
        devices = self.devices
        if task.needs_fp64 and not (workers := frozenset(i for i in workers if devices[i].fp64)):
            raise NoDeviceError(
                f"{task.name} computes in float64, which none of these devices has. Pass float32 "
                "arrays, or add a device whose fp64 is true."
            )
        if not task.on_device or largest <= self.smallest_allocation:
            return workers
        if largest > (most := max(devices[i].max_allocation for i in workers)):
            raise too_large(task.name, largest, most)
        return frozenset(i for i in workers if devices[i].max_allocation >= largest)
