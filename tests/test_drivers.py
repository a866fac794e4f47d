"""A driver that goes wrong while it loads costs only its own devices."""

import dataclasses
import os
import signal
from pathlib import Path

import pytest
from conftest import all_devices
from faulty_driver import FaultyDriver, reports

import gpupool
from gpupool.devices import discovery


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes these libraries the only drivers."""

    def install(*libraries):
        folder = tmp_path / "vendors"
        folder.mkdir()
        for number, library in enumerate(libraries):
            (folder / f"{number}.icd").write_text(library)
        monkeypatch.setenv("OCL_ICD_VENDORS", str(folder))
        monkeypatch.delenv("OCL_ICD_FILENAMES", raising=False)
        monkeypatch.delenv("GPUPOOL_DEVICES", raising=False)

    return install


@pytest.fixture
def bad(tmp_path, cpu):
    return FaultyDriver(tmp_path / "bad", cpu)


@pytest.mark.parametrize(
    ("kind", "words"),
    [("exit", "exited with status 3"), ("segfault", "SIGSEGV"), ("sigkill", "SIGKILL")],
)
def test_a_driver_that_crashes_is_named(install, bad, cpu, caplog, kind, words):
    install(bad.library, cpu.driver)
    bad.arm("load", kind, times=5)
    with gpupool.Pool("cpu") as pool:
        assert pool.submit(lambda: gpupool.current().device.driver).result() == cpu.driver
    (report,) = reports(caplog)
    assert bad.library in report
    assert words in report
    assert bad.faults_left("load") == 4


def test_drivers_that_hang_are_named(install, tmp_path, cpu, caplog):
    drivers = {kind: FaultyDriver(tmp_path / kind, cpu) for kind in ("hang", "freeze")}
    for kind, driver in drivers.items():
        driver.arm("load", kind)
    install(*(driver.library for driver in drivers.values()), cpu.driver)
    assert {device.driver for device in gpupool.devices(timeout=8)} == {cpu.driver}
    for driver, report in zip(drivers.values(), reports(caplog), strict=True):
        assert f"{driver.library} hung" in report


def test_with_only_bad_drivers_the_error_names_each(install, bad, tmp_path):
    install(bad.library, "libmissing.so")
    bad.arm("load", "segfault")
    with pytest.raises(gpupool.NoDeviceError, match=r"(?s)libfaulty.so crashed") as caught:
        gpupool.Pool().start()
    assert "libmissing.so cannot be loaded" in str(caught.value)


def test_a_driver_that_lists_a_device_it_cannot_use_gives_way_to_another(install, bad, cpu, caplog):
    others = [d for d in all_devices() if d.kind == "cpu" and d.driver != cpu.driver]
    if not others:
        pytest.skip("needs two drivers for the CPU")
    install(bad.library, others[0].driver)
    bad.arm("build", "error", times=10)
    with gpupool.Pool("cpu") as pool:
        assert pool.workers[0].device.driver == others[0].driver
    assert any("could not build" in report for report in reports(caplog))


def test_a_worker_loads_only_its_own_driver_and_the_caller_none(script, install, bad, cpu):
    install(cpu.driver, bad.library)
    done = script("""
        import sys
        from pathlib import Path
        import gpupool

        def libraries():
            return Path("/proc/self/maps").read_text()

        gpupool.devices()
        with gpupool.Pool([0]) as pool:
            assert "libfaulty" not in pool.submit(libraries).result()
            pool.submit(gpupool.Kernel("kernel void k(global int *y) { oops }")).exception()
        assert "pyopencl" not in sys.modules
        print(libraries())
    """)
    for library in ("libOpenCL", "libfaulty", Path(cpu.driver).name):
        assert library not in done.stdout


def test_a_caller_that_has_used_opencl_itself(script):
    script("""
        import numpy as np, pyopencl as cl, pyopencl.array
        import gpupool

        queue = cl.CommandQueue(cl.create_some_context(interactive=False))
        x = np.arange(8, dtype=np.float32)
        with gpupool.Pool("cpu") as pool:
            y = pool.submit(gpupool.on_device(lambda x: x + x), x).result()
        assert (y == (2 * cl.array.to_device(queue, x)).get()).all()
    """)


def test_identical_devices_each_get_their_own_back(install, monkeypatch):
    pocl = [device for device in all_devices() if "Portable" in device.platform]
    if not pocl:
        pytest.skip("needs PoCL, which can offer one CPU twice")
    install(pocl[0].driver)
    monkeypatch.setenv("POCL_DEVICES", "pthread pthread")

    def position():
        (device,) = gpupool.current().context.devices
        return device.platform.get_devices().index(device)

    with gpupool.Pool("cpu") as pool:
        assert len({worker.device.name for worker in pool.workers}) == 1
        assert pool.run_everywhere(position) == [0, 1]
        for worker in pool.workers:
            os.kill(worker.pid, signal.SIGKILL)
        assert pool.run_everywhere(position) == [0, 1]


def test_one_library_under_two_names_is_listed_once_whatever_memory_each_saw(cpu, monkeypatch):
    twin = dataclasses.replace(cpu, driver="libother.so", memory=cpu.memory - 4096)
    monkeypatch.setattr(discovery, "_collect", lambda *args: [cpu, twin])
    with discovery.survey(1, drivers=[]) as found:
        assert found.devices == [dataclasses.replace(cpu, index=0)]
