"""A pool's life: choosing devices, starting, and closing.

caller's process (no driver)                              one process per device
Pool -> rows -> coordinator --- ZeroMQ: small messages --> upload -> compute -> download
                   |                                          ^                    |
                   '- copy threads <--> staging area: shared memory, pinned -------'
"""

from __future__ import annotations

import atexit
import functools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeAlias

from gpupool import linux
from gpupool.calls import Calls
from gpupool.coordinator.loop import Coordinator
from gpupool.coordinator.record import Record
from gpupool.coordinator.supervisor import Config
from gpupool.devices import selection
from gpupool.devices.discovery import Survey, survey
from gpupool.devices.drivers import INSTALL_ADVICE
from gpupool.devices.info import DeviceInfo
from gpupool.errors import GpuPoolError, NoDeviceError, PoolClosedError
from gpupool.jobs.intake import Engine, Settings, check_positive
from gpupool.tasks.current import in_worker
from gpupool.tasks.kernel import split_options
from gpupool.tasks.task import TaskCache, unwrap
from gpupool.transport.failures import unpack_failure

BuildOptions: TypeAlias = str | Sequence[str] | Callable[[DeviceInfo], str | Sequence[str]]

log = logging.getLogger("gpupool")

_STAGING_BYTES = 384 << 20
_SMALLEST_STAGING = 64 << 10


class Pool(Calls):
    """`Pool.map` for OpenCL devices, each in a process of its own. See docs/pool.md."""

    _environment: dict[str, str] = {}  # noqa: RUF012  # for workers; a subclass may have its own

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
        check_positive(int, workers_per_device=workers_per_device)
        check_positive(int, max_tasks_per_worker=max_tasks_per_worker)
        check_positive(float, stall_timeout=stall_timeout, start_timeout=start_timeout)
        check_positive(float, memory_limit=memory_limit)
        self._settings = Settings(task_timeout, retries)
        self._selection, self._workers_per_device = devices, workers_per_device
        self._initializer = initializer and functools.partial(initializer, *initargs)
        self._stall_timeout, self._start_timeout = stall_timeout, start_timeout
        self._max_tasks, self._memory_limit = max_tasks_per_worker, memory_limit
        self._build_options, self._trace, self._debug = build_options, trace, debug
        self._lock = threading.RLock()
        self._started: Engine | None = None
        self._pid = 0
        self._closed = False

    def start(self) -> Self:
        """Start the workers and wait for them. Any call does this if need be."""
        self._engine()
        return self

    def close(self) -> None:
        """Wait for the work that has been submitted, and stop the workers."""
        self._stop(terminate=False)

    def terminate(self) -> None:
        """Stop the workers now. Unfinished tasks fail with `PoolClosedError`."""
        self._stop(terminate=True)

    def stacks(self) -> dict[int, str]:
        """Each live worker's Python stack, by worker index. It works on a frozen worker too."""
        coordinator = self._engine().coordinator
        dumps: dict[int, Future[str]] = {w.index: Future() for w in self.workers if w.pid}
        with coordinator.held():
            for index, dump in dumps.items():
                if not coordinator.post(coordinator.supervisor.ask_stack, index, dump.set_result):
                    raise PoolClosedError("the pool has been closed.")
            return {index: dump.result() for index, dump in dumps.items()}

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._stop(terminate=error is not None)

    def __repr__(self) -> str:
        if self._started is None or self._closed:
            return f"<Pool, {'closed' if self._closed else 'not started'}>"
        return f"<Pool on {', '.join(map(str, self._started.devices))}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Pool belongs to the process that made it, and a task cannot use one")

    def _engine(self) -> Engine:
        if self._pid and self._pid != os.getpid():
            raise GpuPoolError(
                "this pool belongs to the process that this one was forked from. Make a new Pool."
            )
        engine = self._started
        if self._closed and not (engine and engine.coordinator.callbacks.owns_current_thread()):
            raise PoolClosedError("the pool has been closed. Make a new Pool.")
        if engine:
            return engine
        with self._lock:
            if self._started is None and not self._closed:
                self._started, self._pid = self._start(), os.getpid()
                weakref.finalize(self, self._started.coordinator.close).atexit = False
        return self._engine()

    def _start(self) -> Engine:
        linux.require()
        if in_worker():
            raise GpuPoolError(
                "a task cannot use a pool. If a module uses one while it is imported, move that "
                "into a function: workers import the modules that their tasks come from."
            )
        wanted = selection.from_environment() if self._selection is None else self._selection
        named = selection.listed(wanted)
        known = named is not None and all(isinstance(item, DeviceInfo) for item in named)
        with survey(self._start_timeout, [] if known else None) as found:
            among = found.devices
            failures: list[str] = []
            while chosen := selection.for_pool(wanted, among):
                coordinator = self._launch(chosen, found)
                workers = coordinator.scheduler.workers
                if not all(worker.retirement for worker in workers):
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
        what = "no usable OpenCL device" + ("" if wanted is None else f" matches {wanted!r}")
        raise NoDeviceError(
            "\n".join([f"{what}.", *failures, *[str(found)] * (not known), INSTALL_ADVICE])
        )

    def _launch(self, chosen: list[DeviceInfo], found: Survey) -> Coordinator:
        config = self._config([d for _ in range(self._workers_per_device) for d in chosen])
        record = Record()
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
            environment=self._environment,
        )

    def _stop(self, terminate: bool) -> None:
        if self._pid and self._pid != os.getpid():
            return
        with self._lock:
            self._closed = True
        if self._started is None:
            return
        coordinator = self._started.coordinator
        coordinator.close(terminate)
        if coordinator.callbacks.owns_current_thread():
            return  # closing waits for the callbacks
        try:
            coordinator.join()
        except BaseException:  # Ctrl-C
            coordinator.close(terminate=True)
            coordinator.join()
            raise
        finally:
            self._started.tasks.clear()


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
