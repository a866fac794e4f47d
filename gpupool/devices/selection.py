"""Choosing devices."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from gpupool.devices.discovery import survey
from gpupool.devices.info import DeviceInfo
from gpupool.errors import NoDeviceError

Selection: TypeAlias = (
    str | int | DeviceInfo | Callable[[DeviceInfo], bool] | Sequence[int | DeviceInfo]
)


def devices(select: Selection | None = None, *, timeout: float = 60) -> list[DeviceInfo]:
    """The devices that match `select`, by default every one. No driver is loaded in the caller."""
    with survey(timeout) as found:
        return matching("all" if select is None else select, found.devices)


def from_environment() -> Selection | None:
    text = os.environ.get("GPUPOOL_DEVICES", "").strip()
    if re.fullmatch(r"\d[\d\s,]*", text):
        return [int(index) for index in re.findall(r"\d+", text)]
    return text or None


def listed(selection: Selection | None) -> Sequence[int | DeviceInfo] | None:
    """The selection as a list, if it names its devices one by one."""
    if selection is None or isinstance(selection, str) or callable(selection):
        return None
    items: Any = selection
    return list(items) if isinstance(items, Iterable) else [items]


def matching(selection: Selection, among: Sequence[DeviceInfo]) -> list[DeviceInfo]:
    if callable(selection):
        return [device for device in among if selection(device)]
    if isinstance(selection, str):
        text = selection.lower()
        if text in ("gpu", "cpu", "all"):
            return [device for device in among if text in (device.kind, "all")]
        return [d for d in among if text in f"{d.name}\n{d.platform}\n{d.version}".lower()]
    return [_named(item, among) for item in listed(selection) or ()]


def _named(item: int | DeviceInfo, among: Sequence[DeviceInfo]) -> DeviceInfo:
    if isinstance(item, DeviceInfo):
        return item
    if isinstance(item, bool) or not hasattr(item, "__index__"):
        raise TypeError(
            'devices are selected by "gpu", "cpu", "all", part of a name, a predicate, or a list '
            f"of indexes or DeviceInfo records, not by {item!r}."
        )
    for device in among:
        if device.index == operator.index(item):
            return device
    known = "".join(f"\n  {device}" for device in dict.fromkeys(among))
    raise NoDeviceError(f"there is no device {item}. Choose from:{known or ' none'}")


def for_pool(selection: Selection | None, among: Sequence[DeviceInfo]) -> list[DeviceInfo]:
    """The devices that a pool opens: unless listed, no simulator, and no hardware twice."""
    if selection is None:
        return for_pool("gpu", among) or for_pool("cpu", among)
    chosen = matching(selection, among)
    if listed(selection) is not None:
        return chosen
    real = [device for device in chosen if not device.simulator]
    opened: list[DeviceInfo] = []
    # Intel's CPU runtime vectorises the maths library, and PoCL's does not.
    for device in sorted(real, key=lambda device: "Portable" in device.platform):
        if not any(_same_hardware(device, other) for other in opened):
            opened.append(device)
    return [device for device in real if device in opened]


def _same_hardware(a: DeviceInfo, b: DeviceInfo) -> bool:
    if a.driver == b.driver or a.kind != b.kind:
        return False
    return a.kind == "cpu" or (a.bus == b.bus if a.bus and b.bus else a.name == b.name)
