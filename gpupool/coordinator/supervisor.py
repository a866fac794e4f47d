"""Keeping one process alive for each worker: starting, watching, replacing and stopping them.

starting --Ready--> ready --doomed, or seen dying--> leaving --reaped--> lost --> starting
                                                        '-- its successor loads meanwhile

A driver may take long to let go of a dead process. Until then the device could still write to
shared memory, so the worker's rows are neither run again nor failed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

import zmq

from gpupool import linux
from gpupool.coordinator.link import Link
from gpupool.coordinator.listener import Listener
from gpupool.coordinator.model import Loss
from gpupool.coordinator.record import Record
from gpupool.coordinator.relay import Relay
from gpupool.coordinator.scheduler import Scheduler
from gpupool.coordinator.watchdog import Watchdog
from gpupool.devices.info import DeviceInfo
from gpupool.tasks.task import Task
from gpupool.transport import messages
from gpupool.transport.copying import Threads
from gpupool.transport.failures import Failure
from gpupool.transport.process import REAP_SECONDS, Child, describe_exit, reap_all
from gpupool.transport.status import Phase, Status

STOP_SECONDS = 2.0
_RESTART_TRIES = 3
# SIGKILL from outside, such as the OOM killer's, says little about the device.
_OUTSIDE_KILL_WEIGHT = 0.1


@dataclass(frozen=True)
class Config:
    devices: list[DeviceInfo]  # by worker
    build_options: list[tuple[str, ...]]  # by worker
    initializer: Task | None
    staging_bytes: int
    memory_limit: int
    stall_timeout: float | None
    start_timeout: float
    max_tasks: int | None
    debug: bool
    traced: bool
    environment: dict[str, str]


@dataclass(frozen=True)
class WorkerInfo:
    index: int
    device: DeviceInfo
    pid: int | None  # None once the device is retired
    restarts: int
    ready: bool  # false from the first sign of a loss until the next process has started


class Host(Protocol):
    """What the supervisor needs of the event loop."""

    scheduler: Scheduler
    threads: Threads
    relay: Relay
    record: Record

    def post(self, function: Callable[..., object], *args: Any) -> bool: ...
    def watch(self, fd: int, on_readable: Callable[[], bool]) -> None: ...
    def unwatch(self, fd: int) -> None: ...
    def receive(self) -> bool: ...
    def receive_express(self, link: Link) -> bool: ...


@dataclass
class _Process:
    link: Link
    listener: Listener
    watchdog: Watchdog
    deadline: float | None  # seconds left to start, or to go
    leaving: bool = False


@dataclass
class _Slot:
    """A worker's number, and what outlasts its present process."""

    index: int
    device: DeviceInfo
    process: _Process | None = None
    successor: Child | None = None
    pid: int | None = None
    unspawned: float | None = None  # seconds for which the system has refused a new process
    restarts: int = 0
    failed_starts: float = 0
    has_worked: bool = False

    def info(self) -> WorkerInfo:
        process = self.process  # the coordinator's thread may be replacing it
        ready = bool(process and process.link.ready and not process.leaving)
        return WorkerInfo(self.index, self.device, self.pid, self.restarts, ready)


class Supervisor:
    def __init__(self, host: Host, config: Config) -> None:
        self._host, self._config = host, config
        self.channel = messages.Channel(zmq.ROUTER)
        self._socket_fd = linux.bind_unnamed(lambda path: self.channel.socket.bind(f"ipc://{path}"))
        self._slots = [_Slot(index, device) for index, device in enumerate(config.devices)]
        self.links: dict[bytes, Link] = {}
        # Once every worker is ready or retired: None, or what the initializer raised.
        self.started: Future[Failure | None] = Future()
        self._warned: set[int] = set()
        # Kept, since a later change to a variable such as CUDA_VISIBLE_DEVICES renumbers devices.
        self._environment = os.environ | config.environment

    def start(self, children: dict[int, Child]) -> None:
        for slot in self._slots:
            slot.successor = children.pop(slot.index, None)
            self._spawn(slot)

    def link(self, index: int) -> Link:
        return self._process(index).link

    def workers(self) -> list[WorkerInfo]:
        return [slot.info() for slot in self._slots]

    @property
    def needs_ticks(self) -> bool:
        return any(slot.unspawned is not None for slot in self._slots) or any(
            process.deadline is not None or process.listener.waiters or process.link.spares
            for process in self._processes()
        )

    def handle(self, link: Link, message: Any) -> None:
        slot, initializer = self._slots[link.index], self._config.initializer
        match message:
            case messages.Hello():
                if initializer:
                    link.attach(ref.segment for ref in initializer.refs)
                    link.introduce(initializer)
                link.send(messages.Start(initializer.id if initializer else None))
            case messages.Ready(None):
                link.ready = slot.has_worked = True
                slot.failed_starts = 0
                if not (process := self._process(slot.index)).leaving:
                    process.deadline = None
                    self._host.scheduler.worker_ready(slot.index)
                self._check_started()
            case messages.Ready(tuple() as error):
                if not self.started.done():
                    self.started.set_result(error)
                slot.failed_starts = _RESTART_TRIES
                self.doom(link, "crash", f"failed in its initializer:\n{error[1]}")
            case messages.Broken(reason, stack):
                self.doom(link, "crash", reason, stack)

    def doom(self, link: Link, cause: Any, description: str, stack: str = "") -> None:
        """End a worker. Blame goes by what it is doing now, not by where the signal finds it."""
        process = self._process(link.index)
        link.doom = _loss(cause, description, stack, link.status())
        if cause == "hang":
            process.listener.ask_stack(functools.partial(_kill_with_stack, link))
            link.child.signal(signal.SIGCONT)  # a stopped process could not answer
        elif cause == "recycle":
            link.send(messages.Stop())
        else:
            link.child.kill()
        self._leave(link, STOP_SECONDS if cause == "recycle" else REAP_SECONDS)

    def ask_stack(self, index: int, waiter: Callable[[str], object]) -> None:
        if (process := self._slots[index].process) and process.link.ready:
            process.listener.ask_stack(waiter)
        else:
            waiter("")

    def tick(self, seconds: float, quiet: bool) -> None:
        for slot in self._slots:
            if slot.unspawned is not None:
                slot.unspawned += seconds
                self._spawn(slot)
        for process in self._processes():
            link = process.link
            if quiet and link.spares:
                self._host.threads.run(link.spares.copy().clear)  # unmapping takes a while
                link.spares.clear()
            process.listener.tick(seconds)
            if process.deadline is None:
                self._watch(process, seconds)
                continue
            process.deadline -= seconds
            if process.deadline < 0 and process.leaving:
                self._exited(link)
            elif process.deadline < 0 and not self._config.debug:
                timeout = self._config.start_timeout
                self.doom(link, "hang", f"did not start within start_timeout={timeout:g} s")

    def stop(self, gently: bool) -> None:
        processes = self._processes()
        for process in processes:
            link, process.leaving = process.link, True  # so that none gets a successor
            if gently and link.ready and not self._host.scheduler.workers[link.index].chunks:
                link.send(messages.Stop())
            else:
                link.child.kill()
        deadline = time.monotonic() + STOP_SECONDS
        for process in processes:
            while not process.link.child.exits_within(0.02) and time.monotonic() < deadline:
                for other in processes:
                    other.listener.read()  # a full pipe would keep it from leaving
        successors = [slot.successor for slot in self._slots if slot.successor]
        reap_all([process.link.child for process in processes] + successors)
        for process in processes:
            self._unlink(process)
            process.link.close()
        for slot in self._slots:
            slot.process = slot.pid = None
            if slot.successor:
                slot.successor.close()
        self.channel.close()
        os.close(self._socket_fd)

    def _process(self, index: int) -> _Process:
        process = self._slots[index].process
        assert process is not None
        return process

    def _processes(self) -> list[_Process]:
        return [slot.process for slot in self._slots if slot.process]

    def _spawn(self, slot: _Slot) -> None:
        host, config = self._host, self._config
        child, slot.successor = slot.successor, None
        try:
            child = child or Child(slot.device.driver, self._environment)
            link = Link(
                slot.index, slot.device, child, self.channel, config.staging_bytes, self._collected
            )
        except OSError as error:
            if child:
                child.reap()
                child.close()
            slot.unspawned = slot.unspawned or 0.0
            # The caller may be short of descriptors or memory only for a while.
            if not slot.has_worked or slot.unspawned > config.start_timeout:
                self._retire(slot, f"could not be spawned: {error}")
            return
        slot.pid, slot.unspawned = child.pid, None
        self.links[link.identity] = link
        listener = Listener(child, host.relay, functools.partial(self._leave, link))
        watchdog = Watchdog(config.stall_timeout, child.pid)
        slot.process = _Process(link, listener, watchdog, config.start_timeout)
        for fd, reader in listener.readers.items():
            host.watch(fd, reader)
        host.watch(link.express.fileno(), functools.partial(host.receive_express, link))
        host.watch(child.pidfd, functools.partial(self._exited, link))

        staging = link.staging
        assert staging is not None
        options = config.build_options[slot.index]
        modes = (config.debug, config.traced, _log_level())
        setup = messages.Setup(link.identity, slot.index, slot.device, options, staging.id, *modes)
        with contextlib.suppress(ConnectionError):
            fds = (self._socket_fd, link.express_far_end.fileno(), link.page.fd)
            messages.tell(child.control, setup, *fds)
        link.attach([staging])
        if slot.device.kind == "gpu" and not slot.device.simulator:
            # Pinning will touch every page; here that overlaps the making of the context.
            host.threads.run(lambda: staging.touch(0, staging.size))

    def _collected(self, link: Link, resident_id: int) -> None:
        self._host.post(self._drop, link, resident_id)

    def _drop(self, link: Link, resident_id: int) -> None:
        if link.identity in self.links:
            link.forget(resident_id)
            link.send(messages.Drop(resident_id))

    def _watch(self, process: _Process, seconds: float) -> None:
        link, watchdog = process.link, process.watchdog
        if linux.is_exiting(link.child.pid):
            self._leave(link)
            return
        chunks = self._host.scheduler.workers[link.index].chunks
        # An unsent chunk may be waiting for a frozen worker to take its descriptors.
        if not chunks or not (chunks[0].sent or link.attaching):
            watchdog.rest()
            return
        job = chunks[0].job
        if verdict := watchdog.verdict(link.status(), seconds, job.timeout):
            self.doom(link, "hang", verdict)
        elif watchdog.overlong and job.timeout is None and job.task.id not in self._warned:
            self._warned.add(job.task.id)
            message = (
                "%s has been running for %.0f s on %s. If it is stuck, press Ctrl-C, call "
                "abort(), or set task_timeout. The worker's stack:\n%s"
            )
            args = (job.task.name, watchdog.running, link.device)
            process.listener.ask_stack(functools.partial(self._host.relay.warn, message, *args))
        elif watchdog.running:
            link.ping()

    def _leave(self, link: Link, seconds: float = REAP_SECONDS) -> None:
        """The first sign that a process is going: give it no more work, and start the next."""
        slot, process = self._slots[link.index], self._process(link.index)
        if process.leaving:
            return
        process.leaving, process.deadline = True, seconds
        if link.ready:
            self._host.scheduler.worker_doomed(link.index)
            with contextlib.suppress(OSError):  # `_spawn` tries again
                slot.successor = Child(slot.device.driver, self._environment)

    def _exited(self, link: Link) -> bool:
        host, slot, process = self._host, self._slots[link.index], self._process(link.index)
        process.leaving = True
        host.receive()  # what it answered before it went still counts
        host.receive_express(link)
        code = link.child.reap(0.05)
        stack, last, slot.process = self._unlink(process), link.status(), None
        host.threads.run(link.close)  # unmapping its staging area would hold up the other workers

        loss = link.doom or _loss("crash", describe_exit(code), stack, last)
        if link.doom is None and code is not None and code < 0:
            loss = dataclasses.replace(loss, signal=-code)
        if all(chunk.id > loss.begun for chunk in host.scheduler.workers[slot.index].chunks):
            # No row is to blame, but since its doom it may have begun one that cannot run twice.
            loss = dataclasses.replace(loss, begun=last.chunk, idle=True)
        if link.ready:
            host.record.lost(slot.index, loss, time.monotonic())
            self._log(slot, loss)
            host.scheduler.worker_lost(slot.index, loss)
        else:
            slot.failed_starts += _OUTSIDE_KILL_WEIGHT if loss.signal == signal.SIGKILL else 1
            if slot.failed_starts >= (_RESTART_TRIES if slot.has_worked else 1):
                self._retire(slot, f"{loss.description}\n{loss.stack}".strip())
                return True
            self._log(slot, loss)
        slot.restarts += 1
        self._spawn(slot)
        return True

    def _log(self, slot: _Slot, loss: Loss) -> None:
        if loss.cause in ("crash", "hang"):
            chunks = self._host.scheduler.workers[slot.index].chunks
            doing = f" while running {chunks[0].job.task.name}" if chunks and not loss.idle else ""
            self._host.relay.warn(
                "Worker %d on %s %s%s, and is being replaced.%s",
                *(slot.index, slot.device, loss.description, doing, f"\n{loss.stack}".rstrip()),
            )

    def _retire(self, slot: _Slot, description: str) -> None:
        slot.pid = slot.unspawned = None
        reason = f"{slot.device} is retired: a fresh worker {description}"
        self._host.scheduler.worker_retired(slot.index, reason)
        if any(other.process or other.has_worked for other in self._slots) and not self._failed():
            self._host.relay.warn("%s", reason)
        self._check_started()

    def _failed(self) -> bool:
        return self.started.done() and self.started.result() is not None

    def _check_started(self) -> None:
        workers = self._host.scheduler.workers
        if not self.started.done() and all(
            slot.has_worked or worker.retirement
            for slot, worker in zip(self._slots, workers, strict=True)
        ):
            self.started.set_result(None)

    def _unlink(self, process: _Process) -> str:
        """Stop listening to a process that has gone. Gives its last stack."""
        link, listener = process.link, process.listener
        listener.read()
        for fd in (*listener.readers, link.express.fileno(), link.child.pidfd):
            self._host.unwatch(fd)
        listener.readers.clear()
        del self.links[link.identity]
        return listener.give_stack()


def _kill_with_stack(link: Link, stack: str) -> None:
    assert link.doom is not None
    link.doom = dataclasses.replace(link.doom, stack=stack)
    link.child.kill()


def _loss(cause: Any, description: str, stack: str, at: Status) -> Loss:
    return Loss(cause, description, stack, None, at.chunk, at.row, at.phase == Phase.IDLE)


def _log_level() -> int:
    """The lowest level that the caller might want. Its own loggers then filter each record."""
    loggers = [logging.root, *list(logging.root.manager.loggerDict.values())]
    return min(logging.INFO, *(getattr(logger, "level", 0) or logging.INFO for logger in loggers))
