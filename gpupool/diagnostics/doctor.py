"""Testing each driver in processes of its own, and saying what to fix."""

from __future__ import annotations

import textwrap
import time

import numpy as np

from gpupool.devices.discovery import survey
from gpupool.devices.drivers import INSTALL_ADVICE, find_drivers
from gpupool.devices.info import DeviceInfo
from gpupool.devices.selection import for_pool
from gpupool.diagnostics.hardware import missing_gpus
from gpupool.errors import GpuPoolError
from gpupool.pool import Pool
from gpupool.tasks.kernel import Kernel

_KERNEL = Kernel("""
kernel void twice(global const int *x, global int *y) {
    y[get_global_id(0)] = 2 * x[get_global_id(0)];
}""")
_ARRAY_BYTES = 8 << 20
_ARRAYS = 16

_INSTALL = INSTALL_ADVICE.removesuffix(" `gpupool doctor` tests each driver.")
_REINSTALL = (
    "Reinstall this driver, or remove the .icd file (see /etc/OpenCL/vendors) or the OCL_ICD_* "
    "setting that names it."
)
# By a phrase in the problem; the first that matches.
_ADVICE = {
    "unknown target CPU": f"This build of PoCL is older than the CPU. {_INSTALL}",
    "cannot be loaded": f"The library, or one that it needs, is missing or damaged. {_REINSTALL}",
    "hung": "Look for a stuck GPU in `dmesg`; a reboot may clear it. Until then every new pool "
    f"waits for this driver, unless OCL_ICD_VENDORS names another. {_REINSTALL}",
    "_timeout=": "Look for a stuck GPU in `dmesg`; a reboot may clear it. If the machine is only "
    "busy, try a longer --timeout.",
    "": f"If the driver was updated since the last boot, reboot. {_REINSTALL}",
}


def examine(timeout: float) -> bool:
    """Print a report. True if a pool can start, and nothing is broken."""
    with survey(timeout) as found:
        pass
    working: list[DeviceInfo] = []
    problems = 0
    for driver in find_drivers():
        _say(f"driver {driver}")
        problem = found.problems.get(driver, "")
        devices = [device for device in found.devices if device.driver == driver]
        if problem == "offers no device":
            _say("  load      ok, but it offers no device")
        elif problem:
            _fail("load", problem)
            problems += 1
        else:
            _say("  load      ok" + ("" if devices else ", and its devices are another driver's"))
        working += filter(lambda device: _works(device, timeout), devices)
    problems += len(found.devices) - len(working)

    for card, advice in missing_gpus(found.devices):
        _say(f"{card}: no OpenCL driver offers it\n  Fix: {advice}")
        problems += 1
    if chosen := for_pool(None, sorted(working, key=lambda device: device.index)):
        _say(f"\nReady for a pool: {', '.join(map(str, chosen))}.")
    else:
        missing = "device works" if found.devices or found.problems else "driver is installed"
        _say(f"\nNo OpenCL {missing}.\nFix: {_INSTALL}")
    return bool(chosen) and not problems


def _works(device: DeviceInfo, timeout: float) -> bool:
    _say(f"  {device}: {'simulator' if device.simulator else device.kind}")
    pool = Pool([device], retries=0, task_timeout=timeout, start_timeout=timeout)
    step = "start"
    try:
        for step, test in _TESTS.items():
            _say(f"  {step:9} {test(pool, device)}")
    except GpuPoolError as error:
        _fail(step, str(error).removesuffix(INSTALL_ADVICE).split(" is retired: ")[-1])
        return False
    finally:
        pool.terminate()
    return True


def _start(pool: Pool, device: DeviceInfo) -> str:
    pool.start()
    return "ok"


def _build(pool: Pool, device: DeviceInfo) -> str:
    pool.submit(_KERNEL, np.zeros(0, np.int32)).result()  # an empty grid launches nothing
    return "ok"


def _launch(pool: Pool, device: DeviceInfo) -> str:
    _run(pool, np.arange(1024, dtype=np.int32), 1)
    return "ok"


def _transfer(pool: Pool, device: DeviceInfo) -> str:
    if device.simulator:
        return "not measured"
    x = np.arange(_ARRAY_BYTES // 4, dtype=np.int32)
    _run(pool, x, _ARRAYS)  # touches the staging area for the first time
    before = pool.stats()
    seconds = _run(pool, x, _ARRAYS)
    spent = pool.stats() - before
    ways = {"up": spent.upload, "down": spent.download, "from array to result": seconds}
    gigabytes = x.nbytes * _ARRAYS / 1e9
    return ", ".join(f"{gigabytes / took:.1f} GB/s {way}" for way, took in ways.items() if took)


_TESTS = {"start": _start, "build": _build, "launch": _launch, "transfer": _transfer}


def _run(pool: Pool, x: np.typing.NDArray[np.int32], times: int) -> float:
    began = time.monotonic()
    results = pool.map(_KERNEL, [x] * times)
    seconds, expected = time.monotonic() - began, 2 * x
    if not all(np.array_equal(result, expected) for result in results):
        raise GpuPoolError("the kernel gave a wrong result.")
    return seconds


def _fail(step: str, problem: str) -> None:
    advice = next(advice for phrase, advice in _ADVICE.items() if phrase in problem)
    _say(f"  {step:9} FAILED: {textwrap.indent(problem, ' ' * 12).strip()}\n  Fix: {advice}")


def _say(text: str) -> None:
    print(text, flush=True)  # the next step may take until its timeout
