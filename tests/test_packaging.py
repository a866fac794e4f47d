"""gpupool as a user gets it: built, installed, type-checked, and on the wrong system."""

import os
import shutil
import subprocess
import sys
import textwrap
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
CLEAN = {name: x for name, x in os.environ.items() if name not in ("PYTHONPATH", "MYPYPATH")}

pytestmark = pytest.mark.timeout(900)


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=CLEAN, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The work tree as a new repository, so that what is not yet committed is tested too."""
    if not any(metadata.distributions(name="gpupool")):
        pytest.skip("gpupool was not installed by pip, so there may be no package index")
    folder = tmp_path_factory.mktemp("repository")
    for name in ("gpupool", "workers", "examples"):
        shutil.copytree(ROOT / name, folder / name)
    for name in (".gitignore", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "test"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", repository, cwd=folder)
    [path] = folder.glob("gpupool-*.whl")
    return path


@pytest.fixture
def install(tmp_path):
    """Installs into a clean environment, and gives its `bin` folder."""

    def into_new_environment(*arguments):
        venv.create(tmp_path / "env", symlinks=True)
        pip = (sys.executable, "-m", "pip", "--python", tmp_path / "env/bin/python")
        run(*pip, "install", "--no-compile", *arguments, cwd=tmp_path)
        return tmp_path / "env/bin"

    yield into_new_environment
    shutil.rmtree(tmp_path / "env")  # pytest would keep it, and it is large


def test_the_wheel_holds_both_packages_whole_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    sources = {
        str(path.relative_to(package.parent))
        for package in (ROOT / "gpupool", ROOT / "workers/gpupool_worker")
        for path in package.rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }
    assert held == sources
    assert {"gpupool/py.typed", "gpupool/include/gpupool/complex.h"} <= held


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_a_clean_install_runs_the_quick_start(route, wheel, repository, install, tmp_path):
    # Older versions of pip refuse a git URL that has no host.
    url = wheel.as_uri() if route == "wheel" else f"git+file://localhost{repository}"
    programs = install(f"gpupool[cpu] @ {url}")
    shutil.copy(ROOT / "examples/quick_start.py", tmp_path)
    run(programs / "python", "quick_start.py", cwd=tmp_path)
    assert "usage" in run(programs / "gpupool", "--help", cwd=tmp_path)
    found = run(programs / "python", "-c", "import gpupool; print(gpupool.__file__)", cwd=tmp_path)
    assert found.startswith(str(tmp_path))


def test_a_type_checker_sees_result_types(wheel, install, tmp_path):
    programs = install(f"gpupool[dask] @ {wheel.as_uri()}", "mypy")
    source = """
        from concurrent.futures import Future
        from typing import assert_type

        from distributed import Client

        import gpupool
        from gpupool.dask import ClusterPool

        def name(number: int) -> str:
            return str(number)

        def join(a: str, b: str) -> str:
            return a + b

        @gpupool.fuse
        def half(x: float) -> float:
            return x / 2

        def use(client: Client) -> None:
            with gpupool.Pool() as pool, ClusterPool(client) as cluster, pool.batch() as batch:
                assert_type(pool.map(name, [1]), list[str])
                assert_type(pool.map(half, [1.0]), list[float])
                assert_type(pool.starmap(name, [(1,)]), list[str])
                assert_type(next(pool.imap(name, [1])), str)
                assert_type(pool.submit(name, 1), gpupool.TaskFuture[str])
                assert_type(pool.options(retries=0).run_everywhere(name, 1), list[str])
                assert_type(pool.map_reduce(name, [1], combine=join), str)
                assert_type(pool.executor.submit(name, 1).result(), str)
                assert_type(batch.submit(name, 1).result(), str)
                assert_type(cluster.options(retries=0).map(name, [1]), list[str])
                fits: Future[str] = cluster.submit(name, 1)
                # --strict reports this comment unless the mistake is found.
                pool.map(name, [1])[0] - 1  # type: ignore[operator]
        """
    (tmp_path / "user.py").write_text(textwrap.dedent(source))
    assert "Success" in run(programs / "mypy", "--strict", "user.py", cwd=tmp_path)


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_another_system_is_told_so(script, platform):
    done = script(f"""
        import os, select, signal, socket, sys

        # The dependencies look at the system as they load, so they see the real one.
        import cloudpickle, multiprocess.spawn, numpy, platformdirs, psutil, tblib, xxhash, zmq
        import asyncio, concurrent.futures, multiprocess.reduction, subprocess, tempfile

        sys.platform = {platform!r}
        sys.modules["fcntl"] = sys.modules["resource"] = None
        for module, names in {{
            os: "memfd_create eventfd pidfd_open sched_getaffinity register_at_fork O_PATH sysconf",
            signal: "SIGRTMIN SIGKILL pidfd_send_signal",
            select: "poll POLLIN",
            socket: "AF_UNIX SOCK_SEQPACKET",
        }}.items():
            for name in names.split():
                delattr(module, name)

        import gpupool

        pool = gpupool.Pool()
        for call in gpupool.devices, pool.start, lambda: pool.map(abs, [1]), lambda: pool.zeros(1):
            try:
                call()
            except gpupool.GpuPoolError as error:
                print(error)
        """)
    assert done.stdout.count(f"Linux only, and this system is {platform}") == 4
