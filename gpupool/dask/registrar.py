"""On Dask's scheduler: which Dask worker has which device, and tidying up after a pool."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from distributed import Scheduler, SchedulerPlugin


def share(devices: Sequence[str], taken: Sequence[str], sharers: int) -> list[int]:
    """The positions of one sharer's devices: its part of the free ones, or else the least used."""
    uses = Counter(taken)
    order = sorted(range(len(devices)), key=lambda position: uses[devices[position]])
    free = sum(device not in uses for device in devices)
    return order[: max(1, -(-free // sharers))]


class Registrar(SchedulerPlugin):
    """One pool's. The names of its worker plugins all begin with its own."""

    def __init__(self, name: str, client: str) -> None:
        self.name, self._client = name, client
        self._claims: dict[str, list[str]] = {}  # by Dask worker

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        scheduler.handlers[f"{self.name}-claim"] = self.claim
        scheduler.handlers[f"{self.name}-ready"] = self.ready

    def claim(self, address: str, devices: Sequence[str]) -> list[int]:
        workers = self._scheduler.workers
        self._claims.pop(address, None)  # it may be trying another driver
        neighbours = [other for other in workers if workers[other].host == workers[address].host]
        taken = [device for other in neighbours for device in self._claims.get(other, ())]
        positions = share(devices, taken, sum(other not in self._claims for other in neighbours))
        self._claims[address] = [devices[position] for position in positions]
        return positions

    def ready(self, address: str) -> None:
        """Dask looks at the tasks that lack a resource when a worker joins, but not after that."""
        scheduler = self._scheduler
        moves = scheduler.bulk_schedule_unrunnable_after_adding_worker(scheduler.workers[address])
        scheduler.transitions(moves, f"{self.name}-ready-{address}")

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        # A caller that was killed must not leave processes holding the cluster's devices.
        if client == self._client:
            scheduler.loop.add_callback(dismiss, self.name, scheduler)


async def dismiss(name: str, dask_scheduler: Scheduler) -> None:
    """Remove a pool from the whole cluster."""
    if name not in dask_scheduler.plugins:
        return
    dask_scheduler.remove_plugin(name)
    del dask_scheduler.handlers[f"{name}-claim"], dask_scheduler.handlers[f"{name}-ready"]
    for plugin in [each for each in dask_scheduler.worker_plugins if each.startswith(name)]:
        del dask_scheduler.worker_plugins[plugin]
        # Unlike unregister_worker_plugin, this gets past a Dask worker that has just died.
        await dask_scheduler.broadcast(
            msg={"op": "plugin-remove", "name": plugin}, on_error="ignore"
        )
