"""The pool that users of a cluster call."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable
from typing import Any

import dask.array as da
from distributed import Client

from gpupool import linux
from gpupool.calls import CommonCalls
from gpupool.coordinator.supervisor import WorkerInfo
from gpupool.dask import arrays as dask_arrays
from gpupool.dask.cluster import Cluster
from gpupool.dask.dispatcher import ANYWHERE, ClusterDispatcher
from gpupool.devices.selection import Selection
from gpupool.jobs.engine import Backend
from gpupool.jobs.intake import Settings
from gpupool.jobs.progress import Progress
from gpupool.lifetime import Lifetime
from gpupool.pool import Pool
from gpupool.tasks.task import Task


class ClusterBackend(Backend):
    """It knows no devices: each local pool checks that its own can run a task."""

    smallest_allocation = math.inf

    def __init__(self, cluster: Cluster, memory_limit: int) -> None:
        super().__init__(ClusterDispatcher(cluster, memory_limit))
        self.cluster = cluster

    def workers_for(self, selection: Selection | WorkerInfo | None) -> frozenset[int]:
        return frozenset([ANYWHERE])

    def able(self, workers: frozenset[int], task: Task, largest: int) -> frozenset[int]:
        return workers


class ClusterCalls(CommonCalls["ClusterView"]):
    @abc.abstractmethod
    def _engine(self) -> ClusterBackend: ...

    def _view(self, settings: Settings) -> ClusterView:
        if settings.device is not None or settings.checkpoint_every is not None:
            raise TypeError(
                "on a cluster, options takes task_timeout and retries. To choose devices, use "
                "ClusterPool(client, devices=...)."
            )
        return ClusterView(self, settings)

    def map_blocks(
        self,
        fn: Callable[..., Any],
        /,
        *arrays: Any,
        axis: int = 0,
        halo: int = 0,
        boundary: str | None = None,
        block: int | None = None,
        out: Any = None,
        progress: Progress = False,
    ) -> Any:
        """As a pool's. Given a Dask array it gives one, and the data stays on the cluster."""
        cut: dict[str, Any] = {"axis": axis, "halo": halo, "boundary": boundary, "block": block}
        if not any(isinstance(array, da.Array) for array in arrays):
            return super().map_blocks(fn, *arrays, **cut, out=out, progress=progress)
        if out is not None or progress:
            raise TypeError(
                "map_blocks of a Dask array is lazy, so it takes no out or progress. Use "
                "result.store(out), and distributed.progress(result.persist())."
            )
        split = dask_arrays.LazySplit(arrays, **cut)
        return dask_arrays.map_blocks(self._engine().cluster, self._settings, fn, split)


class ClusterView(ClusterCalls):
    """Made by `pool.options(...)`."""

    def __init__(self, pool: ClusterCalls, settings: Settings) -> None:
        self._pool, self._settings = pool, settings

    def _engine(self) -> ClusterBackend:
        return self._pool._engine()


class ClusterPool(Lifetime[ClusterBackend], ClusterCalls):
    """A pool's calls, run by a `Pool(**pool_options)` on each Dask worker. See docs/clusters.md."""

    def __init__(self, client: Client, **pool_options: Any) -> None:
        super().__init__()
        if not isinstance(client, Client) or client.asynchronous:
            raise TypeError(
                "ClusterPool takes a blocking distributed.Client, as in "
                f"ClusterPool(Client(address)), not {client!r}."
            )
        checked = Pool(**pool_options)  # this starts nothing
        self._settings, self._memory_limit = checked._settings, checked._memory_limit
        self._client, self._options = client, pool_options

    def _start(self) -> ClusterBackend:
        linux.require()
        cluster = Cluster(self._client)
        cluster.install(self._options)
        return ClusterBackend(cluster, int(self._memory_limit or linux.memory_allowed() // 4))
