"""The command line, on machines that are well, bare and broken."""

import json
import os
import subprocess
import sys

import pytest
from faulty_driver import FaultyDriver

import gpupool
from gpupool.diagnostics import hardware
from gpupool.diagnostics.cli import main


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """A /sys and a /dev with no card in them."""
    monkeypatch.setattr(hardware, "ROOT", tmp_path / "root")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return hardware.ROOT


@pytest.fixture
def install(tmp_path, monkeypatch, cpu):
    """Makes the given libraries the only drivers."""

    def install(*libraries):
        (folder := tmp_path / "vendors").mkdir()
        for number, library in enumerate(libraries):
            (folder / f"{number}.icd").write_text(library)
        monkeypatch.setenv("OCL_ICD_VENDORS", str(folder))
        monkeypatch.delenv("OCL_ICD_FILENAMES", raising=False)

    return install


@pytest.fixture
def run(capfd):
    return lambda *argv: (main(argv), *capfd.readouterr())


def test_devices_as_json_from_python_dash_m():
    command = [sys.executable, "-m", "gpupool", "devices", "--json"]
    records = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    fields = ("index", "name", "kind", "driver", "fp64")
    assert [[r[f] for f in fields] for r in records] == [
        [getattr(device, f) for f in fields] for device in gpupool.devices()
    ]


def test_devices_as_a_table(run, cpu, monkeypatch):
    monkeypatch.setenv("GPUPOOL_DEVICES", str(cpu.index))
    status, out, _ = run("devices")
    heading, *rows = out.splitlines()
    assert status == 0 and heading.endswith("in Pool()") and cpu.name in rows[cpu.index]
    assert [n for n, row in enumerate(rows) if row.endswith("yes")] == [cpu.index]


def test_doctor_on_a_good_driver(run, install, device):
    install(device.driver)
    status, out, err = run("doctor")
    assert (status, err) == (0, ""), out
    assert all(f"  {step:9} ok" in out for step in ("load", "start", "build", "launch"))
    assert "GB/s from array to result" in out and "Ready for a pool" in out
    assert f"{device.platform}): cpu" in out or ("GB/s up" in out and "GB/s down" in out)


def test_a_machine_with_no_driver(run, install):
    install()
    status, out, _ = run("doctor")
    assert status == 1 and "No OpenCL driver is installed" in out and "pocl-opencl-icd" in out
    status, out, err = run("devices", "--json")
    assert (status, json.loads(out)) == (0, []) and "pocl-opencl-icd" in err


def test_a_missing_library_costs_only_its_own_devices(run, install, cpu):
    install("libgone.so", cpu.driver)
    status, out, _ = run("doctor")
    assert status == 1 and "driver libgone.so\n  load      FAILED: cannot be loaded" in out
    assert "remove the .icd file" in out and "Ready for a pool" in out
    status, out, err = run("devices")
    assert status == 0 and cpu.name in out and "libgone.so cannot be loaded" in err


@pytest.mark.parametrize(
    ("stage", "fault", "words"),
    [
        ("load", "segfault", ["load      FAILED: crashed while loading", "SIGSEGV", "Reinstall"]),
        ("load", "hang", ["load      FAILED: hung while loading", "dmesg"]),
        ("build", "segfault", ["load      ok", "start     FAILED", "SIGSEGV", "Reinstall"]),
        ("build", "error", ["start     FAILED", "could not build a test kernel"]),
        ("launch", "hang", ["start     FAILED", "did not start within", "dmesg"]),
        ("upload", "error", ["build     ok", "launch    FAILED", "INVALID_VALUE"]),
    ],
)
def test_doctor_on_a_broken_driver(run, install, cpu, tmp_path, stage, fault, words):
    driver = FaultyDriver(tmp_path / "driver", cpu)
    driver.arm(stage, fault, times=100)
    install(driver.library)
    timeout = "60" if fault != "hang" else "2" if stage == "load" else "8"
    status, out, err = run("doctor", "--timeout", timeout)
    assert (status, err) == (1, "")
    assert all(word in out for word in [driver.library, "No OpenCL device works", *words]), out


def add_card(machine, vendor, module, nodes):
    card = machine / "sys/bus/pci/devices/0000:03:00.0"
    (card / "drm/renderD128").mkdir(parents=True)
    (card / "class").write_text("0x030000\n")
    (card / "vendor").write_text(f"{vendor}\n")
    (machine / module).mkdir()
    (card / "driver").symlink_to(machine / module)
    (machine / "dev/dri").mkdir(parents=True)
    for node in nodes:
        (machine / "dev" / node).touch()


@pytest.mark.parametrize(
    ("vendor", "module", "nodes", "advice"),
    [
        ("0x10de", "nouveau", [], "kernel driver is nouveau, and OpenCL needs nvidia"),
        ("0x10de", "nvidia", [], "--gpus all"),
        ("0x10de", "nvidia", ["nvidiactl", "nvidia0"], "nvidia-opencl-icd"),
        ("0x1002", "amdgpu", ["kfd", "dri/renderD128"], "rocm-opencl-icd"),
        ("0x8086", "i915", ["dri/renderD128"], "intel-opencl-icd"),
    ],
)
def test_a_card_that_no_driver_offers(run, install, machine, vendor, module, nodes, advice):
    install()
    add_card(machine, vendor, module, nodes)
    _, out, _ = run("doctor")
    assert "GPU at 0000:03:00.0" in out and advice in out


def test_a_card_that_this_login_cannot_open(run, install, machine, monkeypatch):
    install()
    add_card(machine, "0x1002", "amdgpu", ["kfd", "dri/renderD128"])
    node = machine / "dev/dri/renderD128"
    node.chmod(0)
    if os.geteuid() == 0:  # whom no mode keeps out
        os.chown(node, 0, 54321)
        monkeypatch.setattr(os, "access", lambda path, mode: bool(os.stat(path).st_mode & mode))
        (machine / "dev/kfd").chmod(0o666)
    _, out, _ = run("doctor")
    assert f"This login cannot open {node}" in out
    assert ("usermod -aG 54321" if os.geteuid() == 0 else "administrator") in out


def test_a_card_that_works_needs_no_advice(machine):
    add_card(machine, "0x1002", "amdgpu", [])
    gpu = type("Gpu", (), {"kind": "gpu", "vendor": "Advanced Micro Devices, Inc."})
    assert list(hardware.missing_gpus([])) and not list(hardware.missing_gpus([gpu]))


@pytest.mark.parametrize("argv", [[], ["mend"], ["doctor", "--timeout", "0"]])
def test_a_wrong_command_gives_the_usage(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert "usage: gpupool" in capsys.readouterr().err


def test_importing_gpupool_leaves_out_what_workers_do_not_need(script):
    script("""
        import sys, gpupool
        assert not {"gpupool.pool", "gpupool.diagnostics", "pyopencl"} & set(sys.modules)
        assert all(getattr(gpupool, name) and name in dir(gpupool) for name in gpupool.__all__)
        assert callable(gpupool.devices) and not hasattr(gpupool, "nothing")
    """)
