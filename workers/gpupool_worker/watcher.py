"""The worker's second thread. It hears the coordinator while a task has the first."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import socket
import threading
import traceback
from collections.abc import Callable

from gpupool.transport.messages import Attach, hear
from gpupool.transport.status import BEAT
from gpupool_worker.residents import Residents


def watch(
    control: socket.socket, page: memoryview, residents: Residents, recall: Callable[[], None]
) -> None:
    def handle() -> None:
        message, fds = hear(control)
        page[BEAT] += 1
        if isinstance(message, Attach):
            if not fds:
                raise OSError("a worker has too many open files. Raise `ulimit -n`.")
            residents.attach(message.id, message.size, fds[0])
        elif message and message.recall:
            recall()

    def run() -> None:
        try:
            while control.recv(1, socket.MSG_PEEK):
                # A collection here could release the driver's objects from the wrong thread.
                collecting = gc.isenabled()
                gc.disable()
                handle()
                if collecting:
                    gc.enable()
        except ConnectionError:
            pass
        except Exception:
            with contextlib.suppress(OSError):
                traceback.print_exc()
        os.killpg(0, signal.SIGKILL)  # the caller has gone, or this worker is of no more use

    threading.Thread(target=run, name="gpupool-watcher", daemon=True).start()
