"""On each Dask worker: the plugins that keep its local pool, and the arrays resident there."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from distributed import Worker, WorkerPlugin, get_worker

from gpupool.coordinator.loop import Coordinator
from gpupool.devices.discovery import Survey
from gpupool.devices.info import DeviceInfo
from gpupool.errors import PoolClosedError
from gpupool.pool import Pool
from gpupool.transport.failures import Failure, pack_failure, unpack_failure
from gpupool.transport.parcels import Skeleton, unpack_call
from gpupool.transport.segments import Array, Broadcast, shared_zeros

Packed: TypeAlias = tuple[Skeleton, list[Any]]  # a parcel that can cross the network

SLOTS_PER_WORKER = 2  # chunks given to a local pool at once, so that copies overlap with work

log = logging.getLogger("gpupool")


class Machine(WorkerPlugin):
    """Once its pool is up, it offers a Dask resource of its own name, which chunks require."""

    def __init__(self, name: str, options: Packed) -> None:
        self.name, self._options = name, options
        self.failure: Failure | None = None
        self._pool: Pool | None = None

    async def setup(self, worker: Worker) -> None:
        loop = asyncio.get_running_loop()

        async def ask(request: str, **details: Any) -> Any:
            handler = getattr(worker.scheduler, f"{self.name}-{request}")
            return await handler(address=worker.contact_address, **details)

        def claim(devices: list[str]) -> Any:
            return asyncio.run_coroutine_threadsafe(ask("claim", devices=devices), loop).result()

        try:
            _, options = unpack_call(*self._options)
            if trace := options.get("trace"):
                options["trace"] = Path(trace).with_stem(f"{Path(trace).stem}-{worker.id}")
            self._pool = _Share(claim, options)
            await asyncio.to_thread(self._pool.start)
        except Exception as error:  # raised from here, it would stop a Dask worker that is joining
            error.add_note(f"gpupool: on Dask worker {worker.address}")
            self.failure = pack_failure(error)
            log.warning("This Dask worker gets no tasks, since its pool did not start: %s", error)
        else:
            await worker.set_resources(**{self.name: SLOTS_PER_WORKER * len(self._pool.workers)})
            await ask("ready")

    async def teardown(self, worker: Worker) -> None:
        if self._pool:
            await asyncio.to_thread(self._pool.terminate)

    @property
    def pool(self) -> Pool:
        if self.failure:
            raise unpack_failure(self.failure)
        assert self._pool is not None
        return self._pool


class _Share(Pool):
    """A pool on this Dask worker's share of the devices that the selection gives on its host."""

    def __init__(
        self, claim: Callable[[list[str]], Sequence[int]], options: dict[str, Any]
    ) -> None:
        super().__init__(**options)
        self._claim = claim

    def _launch(self, chosen: list[DeviceInfo], found: Survey) -> Coordinator:
        positions = self._claim([device.bus or str(device) for device in chosen])
        return super()._launch([chosen[position] for position in positions], found)


class Resident(WorkerPlugin):
    """A broadcast, or a large array bound to a task.

    As a plugin it reaches late joiners and outlives any machine. As a dependency it would draw
    every task to the one machine that had it.
    """

    def __init__(self, name: str, array: Array, is_broadcast: bool) -> None:
        self.name, self._is_broadcast = name, is_broadcast
        self.value: Array | Broadcast = array

    def setup(self, worker: Worker) -> None:
        if self._is_broadcast:
            snapshot = shared_zeros(self.value.shape, self.value.dtype)
            snapshot[...] = self.value
            self.value = Broadcast(snapshot)


class Named(NamedTuple):
    """The leaf that stands for a `Resident`."""

    plugin: str


def this_machine(name: str) -> Machine:
    """In a Dask task: what this Dask worker keeps for a cluster pool."""
    machine: Machine = _plugin(name)
    return machine


def unpack(packed: Packed) -> Any:
    """In a Dask task: what a parcel holds, which is a function or (args, kwargs)."""
    skeleton, leaves = packed
    return unpack_call(
        skeleton, [_plugin(x.plugin).value if type(x) is Named else x for x in leaves]
    )


def _plugin(name: str) -> Any:
    if (plugin := get_worker().plugins.get(name)) is None:
        raise PoolClosedError(
            "the cluster pool has been closed. Compute its Dask arrays while it is open."
        )
    return plugin
