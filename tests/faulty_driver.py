"""Ways to make a worker go wrong. Workers import this module, so it imports little."""

import ctypes
import dataclasses
import os
import subprocess
import time
from pathlib import Path

import gpupool

# "hang" waits for ever without the GIL, and "freeze" with it. "break" fails every later call.
LETTERS = dict(
    zip(["error", "exit", "segfault", "sigkill", "hang", "freeze", "break"], "exskhfb", strict=True)
)

# Each item's value says what it does: -1 writes to address zero, and -2 never ends.
TRICKY = gpupool.Kernel("""
kernel void tricky(global const int *x, global int *y) {
    size_t i = get_global_id(0);
    if (x[i] == -1) *(volatile global int *)(size_t)(x[i] + 9) = 1;
    while (x[i] == -2) ((volatile global int *)y)[i]++;
    y[i] = 2 * x[i];
}""")


@gpupool.on_device
def launch_tricky(x):
    worker, y = gpupool.current(), x.copy()
    kernel = worker.build(TRICKY.source).tricky
    kernel(worker.queue, x.shape, None, x.data, y.data)
    return y


def launch_and_leave(x):
    """Returns while its kernel is still queued."""
    import pyopencl.array

    worker = gpupool.current()
    worker.state["y"] = launch_tricky(pyopencl.array.to_device(worker.queue, x))
    return 2 * x


class FaultyDriver:
    """The driver in faulty_driver.c, in front of a real device's own."""

    def __init__(self, folder, real, **changes):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        self.library = str(self.folder / "libfaulty.so")
        source, define = Path(__file__).with_suffix(".c"), f'-DFOLDER="{folder}"'
        subprocess.run(
            ["cc", "-shared", "-fPIC", define, "-o", self.library, source, "-ldl"], check=True
        )
        (self.folder / "real").write_text(real.driver)
        self.device = dataclasses.replace(real, driver=self.library, **changes)

    def arm(self, stage, kind, times=1):
        (self.folder / stage).write_text(LETTERS[kind] * times)

    def faults_left(self, stage):
        return (self.folder / stage).stat().st_size

    def limit_memory(self, nbytes):
        (self.folder / "memory").write_text(str(nbytes))

    def strike(self, stage):
        """Go wrong in Python code, if this stage is armed."""
        if ctypes.CDLL(self.library).strike(stage.encode()):
            raise ValueError(f"a fault in {stage}")


class Tally:
    """Counts attempts in files, which outlive the workers that make them."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def add(self, name):
        with open(self.folder / f"tally-{name}", "a") as file:
            print(os.getpid(), file=file)
        return self[name]

    def __getitem__(self, name):
        path = self.folder / f"tally-{name}"
        return len(path.read_text().split()) if path.exists() else 0


def segfault():
    ctypes.string_at(0)


def freeze():
    """Wait for ever, holding the GIL."""
    while True:
        ctypes.PyDLL(None).pause()


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


def reports(caplog, slow=False):
    """What the pool has logged. A loaded machine can make any task slow, so that is left out."""
    logged = [record.getMessage() for record in caplog.records if record.name == "gpupool"]
    return [message for message in logged if slow or "has been running" not in message]


def alive(process):
    """An orphan may stay a zombie, in a container whose first process reaps nothing."""
    import psutil

    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
