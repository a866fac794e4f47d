"""A pool: choosing its devices, starting it, and looking into it.

caller's process (no driver)                              one process per device
Pool -> rows -> coordinator --- ZeroMQ: small messages --> upload -> compute -> download
                   |                                          ^                    |
                   '- copy threads <--> staging area: shared memory, pinned -------'
"""

from __future__ import annotations

import atexit
import functools
import logging
import math
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeAlias

from gpupool import linux
from gpupool.calls import Calls
from gpupool.coordinator.loop import Coordinator
from gpupool.coordinator.record import Record
from gpupool.coordinator.supervisor import Config
from gpupool.devices import selection
from gpupool.devices.discovery import Survey, survey
from gpupool.devices.drivers import INSTALL_ADVICE, find_drivers, without_simulator
from gpupool.devices.info import DeviceInfo
from gpupool.diagnostics.compare import Difference, compare
from gpupool.diagnostics.report import Report
from gpupool.diagnostics.stats import Stats
from gpupool.diagnostics.trace import Trace
from gpupool.errors import GpuPoolError, NoDeviceError, PoolClosedError
from gpupool.jobs.engine import Engine
from gpupool.jobs.intake import Settings, check_positive
from gpupool.lifetime import Lifetime
from gpupool.tasks.current import in_worker
from gpupool.tasks.kernel import split_options
from gpupool.tasks.task import TaskCache, unwrap
from gpupool.transport.failures import unpack_failure

BuildOptions: TypeAlias = str | Sequence[str] | Callable[[DeviceInfo], str | Sequence[str]]

log = logging.getLogger("gpupool")

_STAGING_BYTES = 384 << 20
_SMALLEST_STAGING = 64 << 10


class Pool(Lifetime[Engine], Calls):
    """`Pool.map` for OpenCL devices, each in a process of its own. See docs/pool.md."""

    def __init__(
        self,
        devices: selection.Selection | None = None,
        *,
        workers_per_device: int = 1,
        initializer: Callable[..., object] | None = None,
        initargs: Sequence[Any] = (),
        task_timeout: float | None = None,
        retries: int = 2,
        stall_timeout: float | None = 60,
        start_timeout: float = 60,
        max_tasks_per_worker: int | None = None,
        memory_limit: int | None = None,
        build_options: BuildOptions = (),
        trace: str | os.PathLike[str] | None = None,
        debug: bool = False,
    ) -> None:
        if type(devices) is int:
            raise TypeError(
                f"Pool's first argument selects devices. For device {devices}, use "
                f"Pool([{devices}]); for more processes, Pool(workers_per_device={devices})."
            )
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be a function, not {initializer!r}.")
        if workers_per_device is None or start_timeout is None:
            raise ValueError("workers_per_device and start_timeout must be numbers, not None.")
        check_positive(int, workers_per_device=workers_per_device)
        check_positive(int, max_tasks_per_worker=max_tasks_per_worker)
        check_positive(float, stall_timeout=stall_timeout, start_timeout=start_timeout)
        check_positive(float, memory_limit=memory_limit)
        if memory_limit == math.inf:
            raise ValueError("memory_limit must be a finite number of bytes, or None.")
        super().__init__()
        self._settings = Settings(task_timeout, retries)
        named = selection.listed(devices)  # it may be a generator
        self._selection = devices if named is None else named
        self._workers_per_device = workers_per_device
        self._initializer = initializer and functools.partial(initializer, *initargs)
        self._stall_timeout, self._start_timeout = stall_timeout, start_timeout
        self._max_tasks, self._memory_limit = max_tasks_per_worker, memory_limit
        self._build_options, self._debug = build_options, debug
        self._trace = None if trace is None else os.path.abspath(trace)
        self._environment: dict[str, str] = {}  # added to the workers'

    def stats(self) -> Stats:
        """Each worker's counts and times so far. Subtract an earlier reading to see one job."""
        coordinator = (self._started or self._engine()).coordinator
        return Stats.read(coordinator.record, coordinator.supervisor.workers())

    def compare(
        self,
        fn: Callable[..., object],
        /,
        *args: Any,
        rtol: float = 1e-5,
        atol: float = 1e-8,
        **kwargs: Any,
    ) -> Report[Difference]:
        """Run one call on each device, and report where the results differ."""
        workers = self.workers
        one_each = workers[: len(workers) // self._workers_per_device]
        return compare(self, one_each, functools.partial(fn, *args, **kwargs), rtol, atol)

    def stacks(self) -> dict[int, str]:
        """Each live worker's Python stack, by worker index. It works on a frozen worker too."""
        coordinator = self._engine().coordinator
        dumps: dict[int, Future[str]] = {w.index: Future() for w in self.workers if w.pid}
        with coordinator.held():
            for index, dump in dumps.items():
                if not coordinator.post(coordinator.supervisor.ask_stack, index, dump.set_result):
                    raise PoolClosedError("the pool has been closed.")
            return {index: dump.result() for index, dump in dumps.items()}

    def __repr__(self) -> str:
        if self._started is None or self._closed:
            return f"<Pool, {'closed' if self._closed else 'not started'}>"
        return f"<Pool on {', '.join(map(str, self._started.devices))}>"

    def _start(self) -> Engine:
        linux.require()
        if in_worker():
            raise GpuPoolError(
                "a task cannot use a pool. If a module uses one while it is imported, move that "
                "into a function: workers import the modules that their tasks come from."
            )
        wanted = selection.from_environment() if self._selection is None else self._selection
        named = selection.listed(wanted)
        known = bool(named) and all(isinstance(item, DeviceInfo) for item in named or ())
        drivers = [] if known else find_drivers()
        if named is None and wanted in (None, "gpu", "cpu", "all"):
            drivers = without_simulator(drivers)  # each costs a process, and its imports
        with survey(self._start_timeout, drivers) as found:
            among = found.devices
            failures: list[str] = []
            while chosen := selection.for_pool(wanted, among):
                coordinator = self._launch(chosen, found)
                workers = coordinator.scheduler.workers
                if not all(worker.retirement for worker in workers):
                    for failure in failures:
                        log.warning("%s", failure)
                    if wanted is None and chosen[0].kind == "cpu":
                        _say_no_gpu(chosen[0])
                    return Engine(coordinator)
                coordinator.close(terminate=True)
                coordinator.join()
                failures += dict.fromkeys(worker.retirement for worker in workers)
                if named is not None:
                    break
                # Another driver may serve the same hardware.
                among = [device for device in among if device not in chosen]
        what = "no usable OpenCL device"
        if wanted is not None:
            what += f" matches {'GPUPOOL_DEVICES=' * (self._selection is None)}{wanted!r}"
        raise NoDeviceError(
            "\n".join([f"{what}.", *failures, *[str(found)] * (not known), INSTALL_ADVICE])
        )

    def _launch(self, chosen: list[DeviceInfo], found: Survey) -> Coordinator:
        config = self._config([d for _ in range(self._workers_per_device) for d in chosen])
        record = Trace(config.devices, self._trace) if self._trace else Record(len(config.devices))
        children = {
            index: found.children.pop(device.driver)
            for index, device in enumerate(config.devices)
            if device.driver in found.children and not self._environment
        }
        coordinator = Coordinator(config, children, record)
        _running[coordinator] = os.getpid()
        try:
            found.dismiss()
            if failure := coordinator.supervisor.started.result():
                error = unpack_failure(failure)
                error.add_note("gpupool: raised by the initializer")
                raise error
        except BaseException:
            coordinator.close(terminate=True)
            coordinator.join()
            raise
        return coordinator

    def _config(self, devices: list[DeviceInfo]) -> Config:
        limit = int(self._memory_limit or linux.memory_allowed() // 4)
        staging = min(_STAGING_BYTES, max(_SMALLEST_STAGING, limit // 2 // len(devices)))
        given = self._build_options
        initializer = TaskCache(0).get(*unwrap(self._initializer))[0] if self._initializer else None
        return Config(
            devices=devices,
            build_options=[split_options(given(d) if callable(given) else given) for d in devices],
            initializer=initializer,
            staging_bytes=staging - staging % _SMALLEST_STAGING,
            memory_limit=limit,
            stall_timeout=None if self._debug else self._stall_timeout,
            start_timeout=self._start_timeout,
            max_tasks=self._max_tasks,
            debug=self._debug,
            traced=self._trace is not None,
            environment=self._environment,
        )


_running: weakref.WeakKeyDictionary[Coordinator, int] = weakref.WeakKeyDictionary()


@atexit.register
def _terminate_all() -> None:
    ours = [
        c for c, pid in list(_running.items()) if pid == os.getpid() and not c.finished.is_set()
    ]
    for coordinator in ours:
        if unfinished := coordinator.scheduler.unfinished:
            log.warning(
                "The program is ending with %d tasks unfinished. To wait for them, use "
                "`with Pool() as pool:` or pool.close().",
                unfinished,
            )
        coordinator.close(terminate=True)
    for coordinator in ours:
        coordinator.join()


_said_no_gpu = threading.Lock()


def _say_no_gpu(device: DeviceInfo) -> None:
    if _said_no_gpu.acquire(blocking=False):
        log.warning(
            'gpupool found no GPU, and is using the CPU: %s. Pool("cpu") says so on purpose; '
            "`gpupool doctor` shows why a GPU is missing.",
            device,
        )
