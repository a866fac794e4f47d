"""Listing devices: one child process per driver, so a bad driver costs only its own devices."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import os
import select
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from gpupool import linux
from gpupool.devices.drivers import find_drivers
from gpupool.devices.info import DeviceInfo
from gpupool.transport.messages import hear
from gpupool.transport.process import Child, describe_exit, reap_all, tidy_stack

log = logging.getLogger("gpupool")


@dataclass
class Survey:
    devices: list[DeviceInfo] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)  # by driver
    # Each has loaded its driver. Taking one as a worker saves starting another process.
    children: dict[str, Child] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"  {device}: {device.kind}" for device in self.devices]
        lines += [f"  driver {driver} {problem}" for driver, problem in self.problems.items()]
        return "\n".join(["Found:", *lines]) if lines else "No OpenCL driver is installed."

    def dismiss(self) -> None:
        """End the children that no one has taken."""
        reap_all(self.children.values())
        while self.children:
            self.children.popitem()[1].close()


@contextlib.contextmanager
def survey(timeout: float, drivers: list[str] | None = None) -> Iterator[Survey]:
    linux.require()
    found = Survey()
    try:
        for driver in find_drivers() if drivers is None else drivers:
            found.children[driver] = Child(driver, os.environ)
        offers = _collect(found, timeout)
        # One library may be installed under two names, and read the memory at two moments.
        anonymous = functools.partial(dataclasses.replace, driver="", memory=0, max_allocation=0)
        distinct = {anonymous(device): device for device in reversed(offers)}.values()
        ordered = sorted(distinct, key=lambda d: (d.simulator, d.kind != "gpu", offers.index(d)))
        found.devices = [dataclasses.replace(d, index=i) for i, d in enumerate(ordered)]
        yield found
    finally:
        found.dismiss()


def _collect(found: Survey, timeout: float) -> list[DeviceInfo]:
    offers: dict[str, list[DeviceInfo]] = {driver: [] for driver in found.children}
    waiting = {child.control.fileno(): driver for driver, child in found.children.items()}
    poll = select.poll()
    for fd in waiting:
        poll.register(fd, select.POLLIN)
    while waiting and timeout > 0:
        began = time.monotonic()
        for fd, _ in poll.poll(100):
            poll.unregister(fd)
            driver = waiting.pop(fd)
            child = found.children[driver]
            if message := hear(child.control)[0]:
                offers[driver] = message.devices
                if message.problem:
                    found.problems[driver] = message.problem
            else:
                _report(found, driver, f"crashed while loading: it {_last_words(child)}")
        timeout -= min(time.monotonic() - began, 1)  # time spent suspended does not count
    for driver in waiting.values():
        _report(found, driver, "hung while loading")
    return [device for devices in offers.values() for device in devices]


def _last_words(child: Child) -> str:
    child.exits_within(1)
    words = describe_exit(child.reap())
    with contextlib.suppress(BlockingIOError):
        words += "\n" + os.read(child.stderr, 1 << 16).decode(errors="replace")[-2000:]
    return f"{words}\n{tidy_stack(child.read_stack())}".strip()


def _report(found: Survey, driver: str, problem: str) -> None:
    found.problems[driver] = problem
    log.warning("The OpenCL driver %s %s. Its devices are left out.", driver, problem)
