"""Finding drivers, listing their devices and choosing among them."""

import dataclasses
import logging
import re
import sys

import numpy as np
import pytest
from conftest import all_devices

import gpupool
from gpupool import DeviceInfo, NoDeviceError, Pool
from gpupool.devices.drivers import find_drivers
from gpupool.devices.selection import for_pool, from_environment


def record(index, name, platform, kind, **others):
    sizes = {"memory": 1 << 30, "max_allocation": 1 << 28, "compute_units": 1}
    texts = {"vendor": "", "version": "OpenCL 3.0", "driver_version": "", "driver": platform}
    fields = sizes | texts | {"fp64": True, "address": (0, index)} | others
    return DeviceInfo(index=index, name=name, platform=platform, kind=kind, **fields)


POCL = "Portable Computing Language"
MACHINE = [
    record(0, "NVIDIA H200", "NVIDIA CUDA", "gpu", bus="0000:01"),
    record(1, "NVIDIA H200", "NVIDIA CUDA", "gpu", bus="0000:02"),
    record(2, "NVIDIA H200", POCL, "gpu"),
    record(3, "gfx90a", "AMD APP", "gpu", fp64=False),
    record(4, "pthread-EPYC", POCL, "cpu", version="OpenCL 3.0 PoCL"),
    record(5, "EPYC", "Intel(R) OpenCL", "cpu"),
    record(6, "Oclgrind Simulator", "Oclgrind", "cpu", simulator=True),
]


@pytest.mark.parametrize(
    ("selection", "indexes"),
    [
        (None, [0, 1, 3]),
        ("gpu", [0, 1, 3]),
        ("CPU", [5]),
        ("all", [0, 1, 3, 5]),
        ("h200", [0, 1]),
        ("pocl", [4]),
        ("oclgrind", []),
        ("abacus", []),
        (lambda device: not device.fp64, [3]),
        ([6, 4, 5, 5], [6, 4, 5, 5]),
        (range(2), [0, 1]),
        (np.array([2]), [2]),
        (MACHINE[2], [2]),
        ((MACHINE[1], 0), [1, 0]),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_what_a_pool_opens(selection, indexes):
    assert [device.index for device in for_pool(selection, MACHINE)] == indexes


def test_only_the_default_falls_back_to_the_cpu():
    assert for_pool(None, MACHINE[4:]) == [MACHINE[5]]
    assert for_pool("gpu", MACHINE[4:]) == for_pool(None, MACHINE[6:]) == []


def test_one_bus_address_under_two_names_is_one_gpu():
    other = dataclasses.replace(MACHINE[0], index=7, name="Hopper", driver="other")
    assert for_pool("gpu", [MACHINE[0], other]) == [MACHINE[0]]
    elsewhere = dataclasses.replace(other, name=MACHINE[0].name, bus="0000:09")
    assert for_pool("gpu", [MACHINE[0], elsewhere]) == [MACHINE[0], elsewhere]


@pytest.mark.parametrize(
    "selection",
    [["gpu"], [1.0], [True], 2.5, [[0]]],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_wrong_selection_shows_the_right_forms(selection):
    with pytest.raises(TypeError, match="list of indexes"):
        for_pool(selection, MACHINE)


@pytest.mark.parametrize(
    ("text", "selection"),
    [("", None), (" gpu ", "gpu"), ("1", [1]), ("0, 2", [0, 2]), ("0 2,", [0, 2]), ("H2", "H2")],
)
def test_the_environment_variable(monkeypatch, text, selection):
    monkeypatch.setenv("GPUPOOL_DEVICES", text)
    assert from_environment() == selection


def test_devices_lists_records_in_a_stable_order():
    found = gpupool.devices()
    assert [device.index for device in found] == list(range(len(found)))
    assert found[: len(all_devices())] == all_devices()
    for device in found:
        assert device.name and device.platform and device.vendor
        assert device.kind in ("gpu", "cpu")
        assert 0 < device.max_allocation <= device.memory
    assert gpupool.devices("cpu") == [device for device in found if device.kind == "cpu"]


def opened(*selection):
    with Pool(*selection) as pool:
        return pool.run_everywhere(lambda: gpupool.current().device)


def test_a_pool_opens_what_is_selected(monkeypatch, cpu):
    assert opened("all") == for_pool("all", all_devices())
    monkeypatch.setenv("GPUPOOL_DEVICES", f"{cpu.index},{cpu.index}")
    assert opened() == [cpu, cpu]
    assert opened(index for index in [0]) == all_devices()[:1]


def test_an_unknown_device_is_answered_with_the_known_ones(monkeypatch, cpu):
    for selection in ("abacus", [99], []):
        with pytest.raises(NoDeviceError, match=re.escape(str(cpu))):
            opened(selection)
    monkeypatch.setenv("GPUPOOL_DEVICES", "abacus")
    with pytest.raises(NoDeviceError, match="GPUPOOL_DEVICES"):
        opened()
    with pytest.raises(TypeError, match=r"Pool\(\[4\]\).*workers_per_device=4"):
        Pool(4)


@pytest.fixture
def vendors(tmp_path, monkeypatch):
    """An empty folder of drivers, the only one that is read."""
    for name in ("OCL_ICD_FILENAMES", "GPUPOOL_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OCL_ICD_VENDORS", str(folder := tmp_path / "vendors"))
    folder.mkdir()
    return folder


def test_with_no_driver_the_error_says_what_to_install(vendors):
    assert gpupool.devices() == []
    with pytest.raises(NoDeviceError, match=r"(?s)No OpenCL driver.*pip install.*apt install"):
        opened()


def test_a_missing_library_is_named_and_costs_nothing_else(vendors, cpu, caplog):
    (vendors / "gone.icd").write_text("libgone.so\n")
    with pytest.raises(NoDeviceError, match=r"libgone\.so cannot be loaded"):
        opened()
    (vendors / "cpu.icd").write_text(f"{cpu.driver}\r\n")
    (vendors / "same.icd").write_text(cpu.driver)
    with caplog.at_level(logging.ERROR):
        assert [device.name for device in opened("all")] == [cpu.name]


def test_with_no_gpu_the_default_says_so_once_and_gpu_raises(vendors, cpu, script):
    (vendors / "cpu.icd").write_text(cpu.driver)
    done = script("""
        import sys, gpupool

        gpupool.Pool("cpu").start().close()
        print("then the default", file=sys.stderr)
        for _ in range(2):
            gpupool.Pool().start().close()
    """)
    assert done.stderr.startswith("then the default")
    assert done.stderr.count("no GPU") == 1
    with pytest.raises(NoDeviceError, match=f"(?s)'gpu'.*{re.escape(cpu.name)}"):
        opened("gpu")


def test_the_users_driver_settings_are_respected(vendors, monkeypatch):
    (vendors / "a.icd").write_text("liba.so\n")
    (vendors / "notes.txt").write_text("libnotes.so")
    assert find_drivers() == ["liba.so"]
    for setting, drivers in [(vendors / "a.icd", ["liba.so"]), ("/opt/b.so", ["/opt/b.so"])]:
        monkeypatch.setenv("OCL_ICD_VENDORS", str(setting))
        assert find_drivers() == drivers
    monkeypatch.setenv("OCL_ICD_FILENAMES", "libc1.so:libc2.so")
    assert find_drivers() == ["libc1.so", "libc2.so", "/opt/b.so"]


def test_intels_runtime_from_pip_is_found(vendors, monkeypatch, tmp_path):
    (packages := tmp_path / "lib/python3/site-packages").mkdir(parents=True)
    (tmp_path / "lib/libintelocl.so").touch()
    monkeypatch.setattr(sys, "path", [str(packages), *sys.path])
    assert find_drivers() == []
    monkeypatch.delenv("OCL_ICD_VENDORS")
    assert str(tmp_path / "lib/libintelocl.so") in find_drivers()


def test_two_devices_of_one_name_get_a_worker_each(vendors, monkeypatch):
    pocl = [device for device in all_devices() if device.platform == POCL]
    if not pocl:
        pytest.skip("needs PoCL")
    (vendors / "pocl.icd").write_text(pocl[0].driver)
    driver = "pthread" if pocl[0].name.startswith("pthread") else "cpu"
    monkeypatch.setenv("POCL_DEVICES", f"{driver} {driver}")

    def position():
        import pyopencl as cl

        (device,) = gpupool.current().context.devices
        assert cl.create_some_context().devices == [device]
        return device.platform.get_devices().index(device)

    with Pool("cpu") as pool:
        assert pool.run_everywhere(position) == [0, 1]
        assert len({worker.device.name for worker in pool.workers}) == 1
