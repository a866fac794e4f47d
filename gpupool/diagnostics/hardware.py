"""The GPUs that Linux knows of, and why OpenCL might not see one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gpupool.devices.info import DeviceInfo

ROOT = Path("/")
_GPU_CLASSES = ("0x03", "0x12")  # display controllers and accelerators


class _Vendor(NamedTuple):
    name: str
    opencl_name: str
    modules: tuple[str, ...]  # the kernel drivers that its OpenCL works with
    nodes: tuple[str, ...]  # patterns in /dev that it opens, besides the card's render node
    install: str
    docker: str


_VENDORS = {
    "0x10de": _Vendor(
        "NVIDIA",
        "NVIDIA",
        ("nvidia",),
        ("nvidiactl", "nvidia[0-9]*"),
        "Install NVIDIA's driver with its OpenCL part (Debian: nvidia-opencl-icd). If "
        "libnvidia-opencl.so.1 is there, write that name into /etc/OpenCL/vendors/nvidia.icd.",
        "--gpus all",
    ),
    "0x1002": _Vendor(
        "AMD",
        "Advanced Micro Devices",
        ("amdgpu", "radeon"),
        ("kfd",),
        "Install ROCm's OpenCL runtime (rocm-opencl-icd) or Mesa's (mesa-opencl-icd).",
        "--device /dev/kfd --device /dev/dri",
    ),
    "0x8086": _Vendor(
        "Intel",
        "Intel",
        ("i915", "xe"),
        (),
        "Install Intel's compute runtime (intel-opencl-icd).",
        "--device /dev/dri",
    ),
}


def missing_gpus(found: Sequence[DeviceInfo]) -> Iterator[tuple[str, str]]:
    """Each vendor's card that OpenCL does not list, with what to do about it."""
    served = " ".join(device.vendor for device in found if device.kind == "gpu")
    for vendor, card in _cards().items():
        if vendor.name not in served and vendor.opencl_name not in served:
            yield f"{vendor.name} GPU at {card.name}", _advice(vendor, card)


def _cards() -> dict[_Vendor, Path]:
    """One card of each vendor: a container sees all of its host's, and may be given only one."""
    cards: dict[_Vendor, Path] = {}
    for card in sorted(ROOT.glob("sys/bus/pci/devices/*")):
        with contextlib.suppress(OSError, KeyError):
            if (card / "class").read_text().startswith(_GPU_CLASSES):
                cards.setdefault(_VENDORS[(card / "vendor").read_text().strip()], card)
    return cards


def _advice(vendor: _Vendor, card: Path) -> str:
    driver = card / "driver"
    if (module := driver.resolve().name if driver.exists() else "none") not in vendor.modules:
        return (
            f"Its kernel driver is {module}, and OpenCL needs {' or '.join(vendor.modules)}. "
            "Install or enable that, and reboot."
        )
    patterns = [*vendor.nodes]
    if vendor.name != "NVIDIA":
        patterns += [f"dri/{node.name}" for node in card.glob("drm/renderD*")]
    nodes = [node for pattern in patterns for node in sorted(ROOT.glob(f"dev/{pattern}"))]
    if not nodes:
        return (
            "It has no device file in /dev. Start a container with "
            f"`{vendor.docker}`; on a cluster, ask the scheduler for a GPU."
        )
    for node in nodes:
        if not os.access(node, os.R_OK | os.W_OK):
            return f"This login cannot open {node}. {_how_to_open(node)}"
    if vendor.name == "NVIDIA" and (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA_VISIBLE_DEVICES={visible!r} may hide it. If not: {vendor.install}"
    return vendor.install


def _how_to_open(node: Path) -> str:
    status = node.stat()
    if status.st_gid in (0, os.getegid(), *os.getgroups()):
        return "Ask its administrator, or the cluster's scheduler, for access to the GPU."
    group = str(status.st_gid)
    with contextlib.suppress(KeyError):
        group = node.group()
    # A desktop session is granted the GPU, so this often shows only over ssh.
    return f"Run `sudo usermod -aG {group} $USER`, and log in again."
