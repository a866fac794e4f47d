"""The record of one device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class DeviceInfo:
    index: int  # in `gpupool.devices()`
    name: str
    platform: str
    vendor: str
    kind: Literal["gpu", "cpu"]
    memory: int
    max_allocation: int
    fp64: bool
    compute_units: int
    version: str
    driver_version: str
    driver: str  # the library that a worker loads
    address: tuple[int, int]  # platform and device, in a process that loads only `driver`
    bus: str = ""  # the PCI address, where the driver gives it
    simulator: bool = False

    def __str__(self) -> str:
        return f"device {self.index} ({self.name}, {self.platform})"
