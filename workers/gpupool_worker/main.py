"""A worker's life: load one driver, report its devices, open one, and serve until told to stop."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import io
import os
import resource
import socket
import sys
import traceback

import zmq

from gpupool import linux
from gpupool.tasks.current import set_current
from gpupool.transport import status
from gpupool.transport.messages import Broken, Channel, Hello, Setup, encode, hear, tell
from gpupool.transport.segments import Mapping
from gpupool_worker import notices
from gpupool_worker.device import Device
from gpupool_worker.faults import DeviceLost
from gpupool_worker.mail import Mail
from gpupool_worker.pipeline import Pipeline
from gpupool_worker.probe import probe

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def main(driver: str, control_fd: int, stacks_fd: int) -> None:
    for fd in (control_fd, stacks_fd):
        os.set_inheritable(fd, False)
    control = socket.socket(fileno=control_fd)
    _dump_stacks_to(stacks_fd)
    with contextlib.suppress(ConnectionError):
        tell(control, probe(driver))
    setup, fds = hear(control)
    if setup:
        _serve(control, setup, stacks_fd, *fds)
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    os._exit(0)  # drivers crash and hang in their exit handlers


def _serve(
    control: socket.socket, setup: Setup, stacks: int, socket_fd: int, express_fd: int, page_fd: int
) -> None:
    if not setup.debug:  # dumping gigabytes of core would delay the retry
        resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")
        stream.reconfigure(line_buffering=True, write_through=False)  # so that lines stay whole
    _keep_freed_memory()
    notices.forward(control, setup.log_level)
    channel = Channel(zmq.DEALER)
    channel.socket.identity = setup.identity
    channel.socket.connect(f"ipc://{linux.fd_path(socket_fd)}")
    try:
        device = Device(setup, status.words(Mapping(page_fd, status.PAGE_BYTES)))
        set_current(device)
        pipeline = Pipeline(device, Mail(channel, express_fd), control, setup.staging)
        _dump_stacks_to(stacks)  # a driver's compiler puts in handlers of its own
        gc.freeze()  # collections need never look at the imported modules again
        channel.send(encode(Hello()))
        pipeline.serve()
    except Exception as error:
        reason = str(error) if isinstance(error, DeviceLost) else f"failed with {error!r}"
        channel.send(encode(Broken(reason, traceback.format_exc())))
        channel.close(linger_ms=2000)
        while control.recv(1 << 16):  # until it is killed; exiting might outrun the message
            pass
    else:
        # Let what tasks kept, such as open files, finish properly.
        pipeline.residents.clear()
        device.state.clear()
        gc.collect()


def _keep_freed_memory() -> None:
    """By default glibc gives each task's temporaries back, and the next pays to touch them anew."""
    with contextlib.suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 96 << 20)


def _dump_stacks_to(fd: int) -> None:
    faulthandler.disable()
    faulthandler.enable(fd)
    faulthandler.register(linux.stack_signal(), fd)
