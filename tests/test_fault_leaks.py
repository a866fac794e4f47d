"""The fixture that every test relies on really catches each kind of leak."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

LEAKY = """
import os, subprocess, tempfile, threading, time
import conftest
from gpupool import linux

conftest.eventually = lambda condition, timeout: condition()  # these will not go with time
kept = []

def test_process():
    kept.append(subprocess.Popen(["cat"], stdin=subprocess.PIPE))

def test_thread():
    threading.Thread(target=time.sleep, args=[1000], daemon=True).start()

def test_descriptor():
    os.eventfd(0)

def test_mapping():
    fd = linux.memfd("leak")
    linux.map_memory(fd, 4096)
    os.close(fd)

def test_file():
    tempfile.mkdtemp()

def test_nothing():
    tempfile.TemporaryFile().close()
"""


def test_each_kind_of_leak_fails_its_test(tmp_path):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    (tmp_path / "test_leaky.py").write_text(LEAKY)
    command = [sys.executable, "-m", "pytest", "--tb=short", "--basetemp", tmp_path / "base"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    caught = dict(
        re.findall(r"teardown of test_(\w+).*?Error: left behind: ([^\n]*)", output, re.S)
    )
    assert list(caught) == ["process", "thread", "descriptor", "mapping", "file"], output
    assert all(f"'{kind} " in leaks for kind, leaks in caught.items())
