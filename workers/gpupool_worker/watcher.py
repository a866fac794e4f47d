"""The worker's second thread. It hears the coordinator while a task has the first."""

from __future__ import annotations

import contextlib
import functools
import gc
import operator
import os
import signal
import socket
import threading
import traceback
from collections.abc import Callable
from typing import Any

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
            # A collection here could release the driver's objects from the wrong thread. So the
            # collector is on only while this thread waits, and no bytecode runs in that time.
            peek = functools.partial(control.recv, 1, socket.MSG_PEEK)
            resume: Callable[[], object] = int
            while True:
                steps: tuple[Any, ...] = (resume, peek, gc.isenabled, gc.disable)
                _, heard, collecting, _ = list(map(operator.call, steps))
                resume = gc.enable if collecting else int
                if not heard:
                    break
                handle()
        except ConnectionError:
            pass
        except Exception:
            with contextlib.suppress(OSError):
                traceback.print_exc()
        os.killpg(0, signal.SIGKILL)  # the caller has gone, or this worker is of no more use

    threading.Thread(target=run, name="gpupool-watcher", daemon=True).start()
