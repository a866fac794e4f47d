"""The caller's side of the plugins: installing them, and sending each resident array once."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import logging
import threading
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import dask.config
import numpy as np
from distributed import Client, Future, Worker

from gpupool.dask.machine import SLOTS_PER_WORKER, Machine, Named, Packed, Resident
from gpupool.dask.registrar import Registrar, dismiss
from gpupool.errors import PoolClosedError
from gpupool.tasks.task import explained
from gpupool.transport.failures import Failure, unpack_failure
from gpupool.transport.parcels import Skeleton, pack_call
from gpupool.transport.segments import Access, Ref

log = logging.getLogger("gpupool")

DISCONNECTED = "the pool's Dask client has closed, or has lost its scheduler."
POLL_SECONDS = 0.2
_SEND_ATTEMPTS = 3
# Data in the graph is what lets Dask rerun a lost machine's chunk.
_LARGE_GRAPHS = {"distributed.admin.large-graph-warning-threshold": 1 << 62}
_configuring = threading.Lock()


class Cluster:
    def __init__(self, client: Client) -> None:
        self.client = client
        self.name = f"gpupool-{uuid.uuid4().hex[:12]}"
        self.kept: list[Ref] = []  # for Dask arrays, which may be computed at any time
        self._sent: set[str] = set()
        self._unused: deque[str] = deque()
        self._sending = threading.Lock()

    def call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Dask's own wait for one of its methods never ends if the client closes meanwhile."""

        async def on_its_loop() -> Any:  # where each gives an awaitable
            return await method(*args, **kwargs)

        if self.connected:
            loop = self.client.loop.asyncio_loop  # type: ignore[union-attr]
            outcome = asyncio.run_coroutine_threadsafe(on_its_loop(), loop)
            try:
                while self.connected:
                    if concurrent.futures.wait([outcome], POLL_SECONDS).done and self.connected:
                        return outcome.result()
            except KeyboardInterrupt:
                outcome.cancel()
                raise
        raise PoolClosedError(DISCONNECTED)

    def install(self, options: dict[str, Any]) -> None:
        """Start a pool on each Dask worker. Raises if there are some, and none can."""
        with explained("an option of the pool"):
            parcel = pack_call((), options, False)
        if parcel.refs:
            raise TypeError("shared memory cannot reach another machine. Put a copy in initargs.")
        self.call(self.client.register_plugin, Registrar(self.name, self.client.id))
        try:
            machine = Machine(self.name, self.pack(parcel.skeleton, parcel.leaves))
            self.call(self.client.register_plugin, machine)
            outcomes = self.call(self.client.run, _failure, self.name, on_error="ignore")
            errors = {at: unpack_failure(each) for at, each in outcomes.items() if each}
            if errors and len(errors) == len(outcomes):
                raise errors.popitem()[1]
        except BaseException:
            self.dismiss()
            raise
        for address, error in errors.items():
            log.warning("Dask worker %s is left out. Its pool did not start: %s", address, error)

    def dismiss(self) -> None:
        self.kept.clear()
        # If the client has gone, the registrar sees to it. A scheduler's plugins go with it.
        with contextlib.suppress(OSError, PoolClosedError):
            self.call(self.client.run_on_scheduler, dismiss, self.name)

    @property
    def connected(self) -> bool:
        return bool(self.client.status == "running")

    def count_workers(self) -> int:
        """Those of all the local pools together."""
        scheduler: Any = self.client.scheduler
        machines = self.call(scheduler.identity, n_workers=-1)["workers"].values()
        return int(sum(m["resources"].get(self.name, 0) for m in machines)) // SLOTS_PER_WORKER

    def submit(self, task: Callable[[], Any]) -> Future[Any]:
        with _configuring, dask.config.set(_LARGE_GRAPHS):
            future: Future[Any] = self.client.submit(task, pure=False, resources={self.name: 1})
        return future

    def pack(self, skeleton: Skeleton, leaves: Sequence[Any], may_write: bool = False) -> Packed:
        return skeleton, [self._portable(leaf, may_write) for leaf in leaves]

    def drop_unused(self) -> None:
        while self._unused and self.connected:
            name = self._unused.popleft()
            self._sent.discard(name)
            with contextlib.suppress(OSError):  # a Dask worker has just died
                self.call(self.client.unregister_worker_plugin, name)

    def _portable(self, leaf: Any, may_write: bool) -> Any:
        if type(leaf) is Ref:
            if leaf.access >= Access.BROADCAST:
                return self._resident(leaf)
            if may_write and leaf.access == Access.WRITE:
                raise TypeError(
                    "a task on another machine cannot write to this one's shared memory. "
                    "Pass x.copy(), or a read-only view."
                )
            assert leaf.segment is not None
            leaf = leaf.view(leaf.segment)
        # Only a contiguous array is pickled out of band, and with its byte order.
        return np.asarray(leaf, order="C") if type(leaf) is np.ndarray else leaf

    def _resident(self, ref: Ref) -> Named:
        assert ref.segment is not None
        name = f"{self.name}-{ref.segment_id}"
        if name not in self._sent:
            with self._sending:
                if name not in self._sent:
                    array = np.array(ref.view(ref.segment))
                    self._send(Resident(name, array, ref.access == Access.BROADCAST))
                    weakref.finalize(ref.segment, self._unused.append, name).atexit = False
                    self._sent.add(name)
        return Named(name)

    def _send(self, resident: Resident) -> None:
        for _ in range(_SEND_ATTEMPTS - 1):
            with contextlib.suppress(OSError):  # a Dask worker has just died
                self.call(self.client.register_plugin, resident)
                return
        self.call(self.client.register_plugin, resident)


def _failure(name: str, dask_worker: Worker) -> Failure | None:
    return getattr(dask_worker.plugins.get(name), "failure", None)
