"""Real pools on every device found, and a check that no test leaves anything behind."""

import contextlib
import dataclasses
import functools
import gc
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, settings

import gpupool
from gpupool.devices.selection import for_pool

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure():
    # A shell starts a background job with Ctrl-C ignored, and tests press it.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@functools.cache
def all_devices():
    return [device for device in gpupool.devices() if not device.simulator]


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        devices = {f"{d.kind}-{d.platform.split()[0]}-{d.index}": d for d in all_devices()}
        if all(device.kind == "cpu" for device in all_devices()):
            # A GPU's uploads, downloads and queues would otherwise never run on this machine.
            devices["cpu-as-gpu"] = dataclasses.replace(all_devices()[-1], kind="gpu")
        metafunc.parametrize("device", devices.values(), ids=list(devices), scope="session")


@pytest.fixture(scope="session")
def pool(device):
    """A shared pool with one worker, once for each device. Tests must not harm it."""
    with gpupool.Pool([device]) as pool:
        yield pool


@pytest.fixture(scope="session")
def cpu():
    """The CPU device, the only one on which tests provoke faults."""
    return for_pool("cpu", all_devices())[0]


@pytest.fixture(scope="session")
def every():
    """A shared pool with one worker on each device, and at least two workers."""
    with gpupool.Pool(all_devices() * (1 if len(all_devices()) > 1 else 2)) as pool:
        yield pool


@pytest.fixture
def script(tmp_path):
    """Runs source as a user's script, and gives the finished process."""

    def run(source, *, env=None, check=True, timeout=120):
        path = tmp_path / "script.py"
        path.write_text(textwrap.dedent(source))
        done = subprocess.run(
            [sys.executable, path],
            env=os.environ | (env or {}),
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    return run


def eventually(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return value


def _holdings(private_tmp, pools_open):
    """What this process holds. A shared pool adds threads and cached tasks as it goes."""
    held = {f"file {path}" for path in Path(private_tmp).iterdir()}
    if pools_open:
        coordinators = [t for t in threading.enumerate() if t.name == "gpupool-coordinator"]
        others = [
            t for t in threading.enumerate() if t.name in ("gpupool-feed", "gpupool-progress")
        ]
        held |= {f"child number {n}" for n in range(len(psutil.Process().children()))}
        return held | {f"thread {t.name} {t.ident}" for t in coordinators + others}
    held |= {f"process {child.pid}" for child in psutil.Process().children(recursive=True)}
    held |= {f"thread {thread.name} {thread.ident}" for thread in threading.enumerate()}
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # closed since it was listed
            held.add(f"descriptor {os.readlink(f'/proc/self/fd/{fd}')} {fd}")
    maps = Path("/proc/self/maps").read_text().splitlines()
    return held | {f"mapping {line}" for line in maps if "memfd:" in line or "/dev/shm" in line}


@pytest.fixture(scope="session", autouse=True)
def private_tmp(tmp_path_factory):
    """Keeps temporary files, the workers' too, where the leak check can see them."""
    folder = str(tmp_path_factory.mktemp("tmp"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", folder)
        patch.setattr(tempfile, "tempdir", folder)
        yield folder


@pytest.fixture(autouse=True)
def nothing_left_behind(request, private_tmp):
    """Fails a test that leaves a process, thread, descriptor, mapping or file."""
    pools_open = bool({"pool", "every"} & set(request.fixturenames))
    before = _holdings(private_tmp, pools_open)
    yield
    if request.node.get_closest_marker("third_party_leaks"):
        return

    def clean():
        if _holdings(private_tmp, pools_open) - before:
            gc.collect()
        return not _holdings(private_tmp, pools_open) - before

    assert eventually(clean, 5), f"left behind: {_holdings(private_tmp, pools_open) - before}"
