"""The calls particular to Linux."""

from __future__ import annotations

import array
import contextlib
import ctypes
import functools
import mmap
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gpupool.errors import GpuPoolError

HUGE_PAGE = 2 << 20

_MADV_HUGEPAGE, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 14, 23, 25
_MAP_FIXED = 0x10
_MFD_CLOEXEC = 1
_SYS_PIDFD_OPEN = 434
_PF_EXITING = 4


def require() -> None:
    if sys.platform != "linux":
        raise GpuPoolError(
            f"gpupool runs on Linux only, and this system is {sys.platform}. "
            "Use a Linux machine, virtual machine or container."
        )


def stack_signal() -> int:
    """The signal that asks a worker for its stack. LLVM, inside many drivers, takes SIGUSR1/2."""
    return signal.SIGRTMIN + 5


def cores() -> int:
    return len(os.sched_getaffinity(0))


def is_exiting(pid: int) -> bool:
    """Whether a process has begun to die. Its descriptors close only after its memory is freed."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb", buffering=0) as stat:
        flags = stat.read(1024).rpartition(b")")[2].split()[6]
        return bool(int(flags) & _PF_EXITING)
    return False


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    span: list[Any] = [ctypes.c_void_p, ctypes.c_size_t]
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = [*span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.munmap.argtypes = span
    libc.madvise.argtypes = [*span, ctypes.c_int]
    libc.process_vm_readv.restype = ctypes.c_ssize_t
    libc.process_vm_readv.argtypes = [ctypes.c_int, *span, *span, ctypes.c_ulong]
    return libc


@functools.cache
def indivisible_socket_calls() -> tuple[Callable[..., int], Callable[..., int]]:
    """libc's send and recv. They keep the GIL, so they are for sockets that never block."""
    libc = ctypes.PyDLL(None)
    for call in (libc.send, libc.recv):
        call.restype = ctypes.c_ssize_t
        call.argtypes = [ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int]
    return libc.send, libc.recv


def _checked(result: int, action: str) -> int:
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot {action}: {os.strerror(code)}")
    return result


# conda's Python is built without os.memfd_create and os.pidfd_open.
def memfd(name: str) -> int:
    return _checked(_libc().memfd_create(name.encode(), _MFD_CLOEXEC), "make shared memory")


def pidfd(pid: int) -> int:
    return _checked(_libc().syscall(_SYS_PIDFD_OPEN, pid, 0), "watch a process (needs Linux 5.3)")


def map_memory(fd: int, size: int, *, private: bool = False) -> int:
    """Map a descriptor and give the address. Python's `mmap` would hold a second descriptor."""
    libc, action = _libc(), f"map {size} bytes of shared memory"
    access, flags = (
        mmap.PROT_READ | mmap.PROT_WRITE,
        mmap.MAP_PRIVATE if private else mmap.MAP_SHARED,
    )
    if size < HUGE_PAGE:
        return _checked(libc.mmap(None, size, access, flags, fd, 0), action)
    # A huge page is mapped whole only at an aligned address.
    size += -size % mmap.PAGESIZE
    vacant = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    room = _checked(libc.mmap(None, size + HUGE_PAGE, 0, vacant, -1, 0), action)
    skip = -room % HUGE_PAGE
    try:
        address = _checked(libc.mmap(room + skip, size, access, flags | _MAP_FIXED, fd, 0), action)
    except OSError:
        unmap_memory(room, size + HUGE_PAGE)
        raise
    unmap_memory(room, skip)
    unmap_memory(address + size, HUGE_PAGE - skip)
    return address


def unmap_memory(address: int, size: int) -> None:
    _libc().munmap(address, size)


def prefault(address: int, size: int) -> None:
    """Fault in at most one huge page of shared memory, keeping its content.

    From Linux 6.1 it becomes a huge page, even where shared memory gets none by default.
    """
    for length, advice in (
        (1, _MADV_POPULATE_WRITE),  # a hole cannot be collapsed
        (size, _MADV_COLLAPSE),
        (size, _MADV_POPULATE_WRITE),
    ):
        _libc().madvise(address, length, advice)


def prefer_huge_pages(address: int, size: int) -> None:
    # mmap's own method would hold the GIL while it waits for other threads' page faults.
    _libc().madvise(address, size, _MADV_HUGEPAGE)


def copy_spans(spans: Sequence[tuple[int, int, int]]) -> bool:
    """Copy each (to, from, size) in this process. False if some must be copied another way."""
    count = len(spans)
    targets = array.array("L", [word for to, _, size in spans for word in (to, size)])
    sources = array.array("L", [word for _, source, size in spans for word in (source, size)])
    copied: int = _libc().process_vm_readv(
        os.getpid(), targets.buffer_info()[0], count, sources.buffer_info()[0], count, 0
    )
    return copied == sum(targets[1::2])


def memory_allowed() -> int:
    """The machine's memory, or the tightest cgroup limit above this process."""
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for group in (Path(path), *Path(path).parents):
            with contextlib.suppress(OSError, ValueError):
                limits.append(int(Path(f"/sys/fs/cgroup/{controllers}{group}", name).read_text()))
    return min(limits)


def fd_path(fd: int) -> str:
    return f"/proc/self/fd/{fd}"


def bind_unnamed(bind: Callable[[str], object]) -> int:
    """Bind a Unix socket that only holders of the returned descriptor can reach, at `fd_path`.

    Its file is removed at once, so a killed caller leaves none.
    """
    with tempfile.TemporaryDirectory(prefix="gpupool-") as folder:
        folder_fd = os.open(folder, os.O_PATH)
        try:
            bind(f"{fd_path(folder_fd)}/socket")  # fits the 107-byte limit whatever TMPDIR is
            return os.open("socket", os.O_PATH, dir_fd=folder_fd)
        finally:
            os.close(folder_fd)


class Lifeline:
    """A pipe whose closing makes the kernel SIGKILL a child's whole process group.

    Unlike PR_SET_PDEATHSIG, it outlasts the spawning thread and reaches grandchildren.
    """

    def __init__(self) -> None:
        self.child_end, self._end = os.pipe()
        _lifelines.add(self._end)

    def tie(self, process_group: int) -> None:
        import fcntl  # absent on other systems, where importing gpupool must still work

        fcntl.fcntl(self.child_end, fcntl.F_SETOWN, -process_group)
        fcntl.fcntl(self.child_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(self.child_end, fcntl.F_SETFL, os.O_ASYNC)

    def cut(self) -> None:
        _lifelines.remove(self._end)
        os.close(self._end)


_lifelines: set[int] = set()


def _forget_lifelines() -> None:
    # A forked copy of the caller would keep the workers alive after the caller's death.
    while _lifelines:
        os.close(_lifelines.pop())


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_forget_lifelines)
