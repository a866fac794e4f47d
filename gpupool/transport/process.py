"""A child process that loads one driver, and everything the caller holds of it."""

from __future__ import annotations

import contextlib
import os
import pkgutil
import re
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Collection, Mapping
from typing import Any

from multiprocess import context, process, reduction, spawn

from gpupool import linux

_ENTRY_POINT = "gpupool_worker.main:main"
REAP_SECONDS = 5.0


class Child:
    """A spawned worker. It has a session of its own, so Ctrl-C reaches only the caller."""

    def __init__(self, driver: str, environment: Mapping[str, str]) -> None:
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            self.control, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
            ours.enter_context(self.control)
            theirs.enter_context(far_end)
            lifeline = linux.Lifeline()
            ours.callback(lifeline.cut)
            theirs.callback(os.close, lifeline.child_end)
            self._stacks = linux.memfd("gpupool-stacks")
            ours.callback(os.close, self._stacks)

            self._popen = _Process(_ENTRY_POINT, driver, far_end.fileno(), self._stacks).launch(
                {**environment, "OCL_ICD_VENDORS": driver},
                [far_end.fileno(), self._stacks, lifeline.child_end],
            )
            self.pid = self._popen.pid
            lifeline.tie(self.pid)
            assert self._popen.stdout and self._popen.stderr
            self.stdout = ours.enter_context(self._popen.stdout).fileno()
            self.stderr = ours.enter_context(self._popen.stderr).fileno()
            os.set_blocking(self.stdout, False)
            os.set_blocking(self.stderr, False)
            self.pidfd = linux.pidfd(self.pid)
            ours.callback(os.close, self.pidfd)
            self._resources = ours.pop_all()
        self._stacks_read = 0

    def read_stack(self) -> str:
        """What the worker's fault handler has written since the last read."""
        text = os.pread(self._stacks, 1 << 20, self._stacks_read)
        self._stacks_read += len(text)
        return text.decode(errors="replace")

    def exits_within(self, seconds: float) -> bool:
        poll = select.poll()
        poll.register(self.pidfd, select.POLLIN)
        return bool(poll.poll(max(seconds, 0) * 1000))

    def signal(self, number: int) -> None:
        if self._popen.returncode is None:  # once reaped, the id may be someone else's
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        if self._popen.returncode is None:  # once reaped, the id may be someone else's
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def reap(self, timeout: float = REAP_SECONDS) -> int | None:
        """Kill the process group and give the exit code: None if the kernel will not let go."""
        self.kill()
        self.exits_within(timeout)
        return self._popen.poll()

    def close(self) -> None:
        self._resources.close()


def reap_all(children: Collection[Child]) -> None:
    """Kill them all before waiting for any, since a driver may take long to let go."""
    for child in children:
        child.kill()
    deadline = time.monotonic() + REAP_SECONDS
    for child in children:
        child.reap(deadline - time.monotonic())


def tidy_stack(dump: str) -> str:
    """A fault handler's dump, less the watcher's thread and the frames that started the process."""
    threads = [part for part in dump.split("\n\n") if "gpupool_worker/watcher.py" not in part]
    noise = r'.*(/multiprocess/|/transport/process\.py|"<string>", line 1 in).*\n?|Extension mod.*'
    return re.sub(noise, "", "\n".join(threads)).strip()


def describe_exit(code: int | None) -> str:
    if code is None:
        return "could not be reaped"
    if code >= 0:
        return f"exited with status {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"was killed by {name}"


class _Process(context.SpawnProcess):  # type: ignore[misc]
    """multiprocess's spawn, less what a pool must not have.

    `start()` would run the user's `__main__` again, leave a resource tracker running, and join
    the child at exit with no deadline.
    """

    def __init__(self, entry_point: str, *args: Any) -> None:
        super().__init__(name="gpupool-worker")
        self._call = (entry_point, args)

    def run(self) -> None:
        entry_point, args = self._call
        pkgutil.resolve_name(entry_point)(*args)

    def launch(self, environment: dict[str, str], fds: list[int]) -> subprocess.Popen[bytes]:
        paths = [path or process.ORIGINAL_DIR for path in sys.path]
        # It would load other drivers too, and set to "" it makes the ICD loader corrupt the heap.
        environment.pop("OCL_ICD_FILENAMES", None)
        with open(linux.memfd("gpupool-spawn"), "w+b") as boot:
            context.set_spawning_popen(self)
            try:
                reduction.dump({"sys_path": paths, "sys_argv": sys.argv}, boot)
                reduction.dump(self, boot)
            finally:
                context.set_spawning_popen(None)
            boot.seek(0)
            return subprocess.Popen(
                spawn.get_command_line(pipe_handle=boot.fileno()),
                env=environment,
                pass_fds=[boot.fileno(), *fds],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
