"""Keeping one process alive for each worker: starting, watching, replacing and stopping them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

import psutil
import zmq

from gpupool import linux
from gpupool.coordinator.link import Link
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
from gpupool.transport.process import REAP_SECONDS, Child, describe_exit, tidy_stack
from gpupool.transport.status import Phase, Status

STOP_SECONDS = 2.0
_STACK_SECONDS = 0.5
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
    environment: dict[str, str]


@dataclass(frozen=True)
class WorkerInfo:
    index: int
    device: DeviceInfo
    pid: int | None  # None once the device is retired
    restarts: int
    ready: bool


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


@dataclass
class _Slot:
    """A worker's number, and what outlasts or accompanies its present process."""

    index: int
    device: DeviceInfo
    link: Link | None = None
    watchdog: Watchdog | None = None
    readers: dict[int, Callable[[], bool]] = field(default_factory=dict)
    restarts: int = 0
    failed_starts: float = 0
    has_worked: bool = False
    deadline: float | None = None  # seconds left to start, or to go
    stack: str = ""
    stack_deadline: float = 0
    stack_waiters: list[Callable[[str], object]] = field(default_factory=list)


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

    def start(self, children: dict[int, Child]) -> None:
        for slot in self._slots:
            self._spawn(slot, children.pop(slot.index, None))

    def link(self, index: int) -> Link:
        link = self._slots[index].link
        assert link is not None
        return link

    def workers(self) -> list[WorkerInfo]:
        pairs = [(slot, slot.link) for slot in self._slots]
        return [
            WorkerInfo(
                s.index,
                s.device,
                link.child.pid if link else None,
                s.restarts,
                bool(link and link.ready),
            )
            for s, link in pairs
        ]

    @property
    def needs_ticks(self) -> bool:
        return any(
            slot.deadline is not None or slot.stack_waiters or (slot.link and slot.link.spares)
            for slot in self._slots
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
                slot.deadline, slot.failed_starts = None, 0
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
        slot = self._slots[link.index]
        link.doom = _loss(cause, description, stack, link.status())
        if link.ready:
            self._host.scheduler.worker_doomed(link.index)
        slot.deadline = REAP_SECONDS
        if cause == "hang":
            self.ask_stack(link.index, functools.partial(self._kill_with_stack, link))
            link.child.signal(signal.SIGCONT)  # a stopped process could not answer
        elif cause == "recycle":
            link.send(messages.Stop())
            slot.deadline = STOP_SECONDS
        else:
            link.child.kill()

    def ask_stack(self, index: int, waiter: Callable[[str], object]) -> None:
        slot = self._slots[index]
        if slot.link is None or not (slot.link.ready or slot.link.doom):
            waiter("")
            return
        if not slot.stack_waiters:
            slot.link.child.signal(linux.stack_signal())
            slot.stack, slot.stack_deadline = "", _STACK_SECONDS
        slot.stack_waiters.append(waiter)

    def tick(self, seconds: float, quiet: bool) -> None:
        for slot in self._slots:
            if (link := slot.link) is None:
                continue
            if quiet and link.spares:
                self._host.threads.run(link.spares.copy().clear)  # unmapping takes a while
                link.spares.clear()
            if slot.stack_waiters:
                more = link.child.read_stack()
                slot.stack_deadline -= seconds
                if (slot.stack and not more) or slot.stack_deadline < 0:
                    self._give_stack(slot)
                slot.stack += more
            if slot.deadline is None:
                self._watch(slot, link, seconds)
                continue
            slot.deadline -= seconds
            if slot.deadline < 0 and link.doom:
                self._exited(link)
            elif slot.deadline < 0 and not self._config.debug:
                timeout = self._config.start_timeout
                self.doom(link, "hang", f"did not start within start_timeout={timeout:g} s")

    def stop(self, gently: bool) -> None:
        links = list(self.links.values())
        exits = select.poll()
        leaving = 0
        for link in links:
            if gently and link.ready and not self._host.scheduler.workers[link.index].chunks:
                link.send(messages.Stop())
                exits.register(link.child.pidfd, select.POLLIN)
                leaving += 1
            else:
                link.child.kill()
        deadline = time.monotonic() + STOP_SECONDS
        while leaving and time.monotonic() < deadline:
            for fd, _ in exits.poll(20):
                exits.unregister(fd)
                leaving -= 1
            for link in links:
                self._read_output(self._slots[link.index])
        for link in links:
            link.child.kill()
        deadline = time.monotonic() + REAP_SECONDS
        for link in links:
            link.child.reap(deadline - time.monotonic())
            self._unlink(self._slots[link.index])
            link.close()
        self.channel.close()
        os.close(self._socket_fd)

    def _spawn(self, slot: _Slot, child: Child | None = None) -> None:
        host, config = self._host, self._config
        try:
            child = child or Child(slot.device.driver, config.environment)
            link = Link(
                slot.index, slot.device, child, self.channel, config.staging_bytes, self._collected
            )
        except OSError as error:
            if child:
                child.reap()
                child.close()
            self._retire(slot, f"could not be spawned: {error}")
            return
        slot.link = self.links[link.identity] = link
        slot.deadline = config.start_timeout
        slot.watchdog = Watchdog(config.stall_timeout, functools.partial(_cpu_seconds, child.pid))
        slot.readers = {
            child.stdout: host.relay.reader(child.stdout, "stdout"),
            child.stderr: host.relay.reader(child.stderr, "stderr"),
            child.control.fileno(): functools.partial(self._read_notices, child),
        }
        for fd, reader in slot.readers.items():
            host.watch(fd, reader)
        host.watch(child.pidfd, functools.partial(self._exited, link))

        staging = link.staging
        assert staging is not None
        options = config.build_options[slot.index]
        setup = messages.Setup(
            link.identity, slot.index, slot.device, options, staging.id, config.debug, _log_level()
        )
        with contextlib.suppress(ConnectionError):
            messages.tell(child.control, setup, self._socket_fd, link.page.fd)
        link.attach([staging])
        if slot.device.kind == "gpu" and not slot.device.simulator:
            # Pinning will touch every page; here that overlaps the making of the context.
            host.threads.run(lambda: linux.prefault(staging.address, staging.size))

    def _collected(self, link: Link, resident_id: int) -> None:
        self._host.post(self._drop, link, resident_id)

    def _drop(self, link: Link, resident_id: int) -> None:
        if link.identity in self.links:
            link.forget(resident_id)
            link.send(messages.Drop(resident_id))

    def _read_notices(self, child: Child) -> bool:
        while True:
            try:
                data = child.control.recv(messages.CONTROL_BYTES, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return True
            except ConnectionError:
                continue  # it died with pings unread; what it sent is still there
            if not data:
                return False
            if isinstance(message := messages.decode(data), messages.Notice):
                self._host.relay.notice(message)

    def _watch(self, slot: _Slot, link: Link, seconds: float) -> None:
        chunks, watchdog = self._host.scheduler.workers[slot.index].chunks, slot.watchdog
        assert watchdog is not None
        # An unsent chunk may be waiting for a frozen worker to take its descriptors.
        if not chunks or not (chunks[0].sent or link.attaching):
            watchdog.rest()
            return
        job, patience = chunks[0].job, self._config.stall_timeout
        if verdict := watchdog.verdict(link.status(), seconds, job.timeout):
            self.doom(link, "hang", verdict)
        elif watchdog.running:
            link.ping()
            # A moment later than a stall would be found, so that one fault gets one message.
            slow = patience and job.timeout is None and watchdog.running > 1.25 * patience + 0.25
            if slow and job.task.id not in self._warned:
                self._warned.add(job.task.id)
                message = (
                    "%s has been running for %.0f s on %s. If it is stuck, press Ctrl-C, call "
                    "abort(), or set task_timeout. The worker's stack:\n%s"
                )
                warn = self._host.relay.warn
                args = (job.task.name, watchdog.running, slot.device)
                self.ask_stack(slot.index, functools.partial(warn, message, *args))

    def _give_stack(self, slot: _Slot) -> None:
        waiters, slot.stack_waiters = slot.stack_waiters, []
        for waiter in waiters:
            waiter(tidy_stack(slot.stack))

    @staticmethod
    def _kill_with_stack(link: Link, stack: str) -> None:
        assert link.doom is not None
        link.doom = dataclasses.replace(link.doom, stack=stack)
        link.child.kill()

    def _exited(self, link: Link) -> bool:
        host, slot = self._host, self._slots[link.index]
        host.receive()  # what it answered before it went still counts
        code = link.child.reap(0.05)
        slot.stack += link.child.read_stack()
        loss = link.doom or _loss(
            "crash", describe_exit(code), tidy_stack(slot.stack), link.status()
        )
        if link.doom is None and code is not None and code < 0:
            loss = dataclasses.replace(loss, signal=-code)
        self._unlink(slot)
        host.threads.run(link.close)  # unmapping its staging area would hold up the other workers

        if link.ready:
            host.record.lost(slot.index, loss, time.monotonic())
            self._log(slot, loss)
            host.scheduler.worker_lost(slot.index, loss)
        else:
            slot.failed_starts += _OUTSIDE_KILL_WEIGHT if loss.signal == signal.SIGKILL else 1
            if slot.failed_starts >= (_RESTART_TRIES if slot.has_worked else 1):
                self._retire(slot, f"{loss.description}\n{loss.stack}".strip())
                return True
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
        reason = f"{slot.device} is retired: a fresh worker {description}"
        self._host.scheduler.worker_retired(slot.index, reason)
        if any(other.link or other.has_worked for other in self._slots) and not self._failed():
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

    def _read_output(self, slot: _Slot) -> None:
        for reader in slot.readers.values():
            reader()

    def _unlink(self, slot: _Slot) -> None:
        link = self.link(slot.index)
        self._read_output(slot)
        self._give_stack(slot)
        for fd in (*slot.readers, link.child.pidfd):
            self._host.unwatch(fd)
        del self.links[link.identity]
        slot.link, slot.readers, slot.deadline, slot.stack = None, {}, None, ""


def _loss(cause: Any, description: str, stack: str, at: Status) -> Loss:
    return Loss(cause, description, stack, None, at.chunk, at.row, at.phase == Phase.IDLE)


def _cpu_seconds(pid: int) -> float:
    with contextlib.suppress(psutil.Error):
        return sum(psutil.Process(pid).cpu_times()[:4])
    return 0.0


def _log_level() -> int:
    """The lowest level that the caller might want. Its own loggers then filter each record."""
    loggers = [logging.root, *list(logging.root.manager.loggerDict.values())]
    return min(logging.INFO, *(getattr(logger, "level", 0) or logging.INFO for logger in loggers))
