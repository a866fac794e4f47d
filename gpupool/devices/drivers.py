"""Where OpenCL drivers are installed. Nothing here loads one."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from pathlib import Path

INSTALL_ADVICE = (
    "For a GPU, install its vendor's OpenCL driver. To use the CPU, run "
    "`pip install intel-opencl-rt intel-cmplr-lib-rt` (x86-64) or `apt install pocl-opencl-icd`. "
    "`gpupool doctor` tests each driver."
)


def find_drivers() -> list[str]:
    """The driver libraries to try: what the user's settings name, or else all that are found."""
    drivers = [name for name in os.environ.get("OCL_ICD_FILENAMES", "").split(":") if name]
    system = Path(os.environ.get("OPENCL_VENDOR_PATH") or "/etc/OpenCL/vendors")
    if chosen := os.environ.get("OCL_ICD_VENDORS"):
        if Path(chosen).is_dir():
            drivers += _listed_in(Path(chosen))
        else:
            drivers.append(_named_by(system / chosen) if chosen.endswith(".icd") else chosen)
    else:
        drivers += _listed_in(system) + _intel_from_pip() + bundled_with_pyopencl()
        # conda's drivers; the file of Intel's wheel is here too, but holds a wrong path
        drivers += filter(os.path.exists, _listed_in(Path(sys.prefix, "etc/OpenCL/vendors")))
    return list(dict.fromkeys(drivers))


def without_simulator(drivers: list[str]) -> list[str]:
    return [driver for driver in drivers if "oclgrind" not in Path(driver).name] or drivers


def _listed_in(folder: Path) -> list[str]:
    return [_named_by(file) for file in sorted(folder.glob("*.icd"))]


def _named_by(icd: Path) -> str:
    with contextlib.suppress(OSError):
        if library := icd.read_text(errors="replace").strip():
            return str(icd.parent / library) if (icd.parent / library).exists() else library
    return str(icd)  # fails to load, and is reported under this name


def _intel_from_pip() -> list[str]:
    # The wheel puts its libraries in the `lib` that holds `pythonX.Y/site-packages`.
    candidates = (Path(folder).parent.parent / "libintelocl.so" for folder in sys.path if folder)
    return [str(library) for library in candidates if library.exists()][:1]


def bundled_with_pyopencl() -> list[str]:
    spec = importlib.util.find_spec("pyopencl")
    return _listed_in(Path(spec.origin).parent / ".libs") if spec and spec.origin else []
