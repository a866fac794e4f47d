"""Describing the devices of the one driver that this process has loaded."""

from __future__ import annotations

import contextlib
import ctypes
from typing import Any

import pyopencl as cl

from gpupool.devices.info import DeviceInfo
from gpupool.transport.messages import Found


def probe(driver: str) -> Found:
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    devices = []
    for p, platform in enumerate(platforms):
        with contextlib.suppress(cl.Error):
            devices += [_describe(d, driver, (p, i)) for i, d in enumerate(platform.get_devices())]
    return Found(devices, "" if devices else _why_none(driver))


def _describe(device: Any, driver: str, address: tuple[int, int]) -> DeviceInfo:
    simulator = "Oclgrind" in device.platform.name or "Emulation" in device.platform.name
    return DeviceInfo(
        index=0,
        name=device.name.strip(),
        platform=device.platform.name.strip(),
        vendor=device.vendor.strip(),
        kind="cpu" if simulator or device.type & cl.device_type.CPU else "gpu",
        memory=device.global_mem_size,
        max_allocation=device.max_mem_alloc_size,
        fp64="cl_khr_fp64" in device.extensions,
        compute_units=device.max_compute_units,
        version=device.version.strip(),
        driver_version=device.driver_version.strip(),
        driver=driver,
        address=address,
        bus=_bus(device),
        simulator=simulator,
    )


def _bus(device: Any) -> str:
    with contextlib.suppress(cl.Error, AttributeError):
        if "cl_nv_device_attribute_query" in device.extensions:
            return f"{device.pci_domain_id_nv:04x}:{device.pci_bus_id_nv:02x}"
        if "cl_amd_device_attribute_query" in device.extensions:
            return f"0000:{device.topology_amd.bus & 0xFF:02x}"
    return ""


def _why_none(driver: str) -> str:
    try:
        ctypes.CDLL(driver)
    except OSError as error:
        return f"cannot be loaded: {error}"
    return "offers no device"
