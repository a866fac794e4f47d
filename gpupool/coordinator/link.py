"""One worker process as the coordinator sees it: its memory, and what it has been sent."""

from __future__ import annotations

import contextlib
import socket
import threading
import weakref
from collections.abc import Callable, Iterable

import numpy as np

from gpupool.coordinator.model import Loss
from gpupool.devices.info import DeviceInfo
from gpupool.tasks.task import Task
from gpupool.transport import status
from gpupool.transport.messages import EXPRESS_BYTES, Attach, Channel, Ping, encode, tell
from gpupool.transport.process import Child
from gpupool.transport.segments import Array, Segment, next_id

_SPARE_SEGMENTS = 3


class Link:
    def __init__(
        self,
        index: int,
        device: DeviceInfo,
        child: Child,
        channel: Channel,
        staging_bytes: int,
        on_collected: Callable[[Link, int], None],
    ) -> None:
        self.index, self.device, self.child = index, device, child
        self.identity = b"w%d" % next_id()
        self.staging: Segment | None = Segment(staging_bytes)
        self.staging_memory: Array | None = np.asarray(self.staging)
        self.page = Segment(status.PAGE_BYTES)
        self.express, self.express_far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.express.setblocking(False)
        self.ready = False
        self.doom: Loss | None = None  # set once the coordinator has decided that it must go
        self.spares: list[Segment] = []  # of chunks too large for the staging area
        self._words = status.words(self.page)
        self._channel = channel
        self._on_collected = on_collected
        self._residents: dict[int, weakref.ref[Segment | Task]] = {}
        self._control_lock = threading.Lock()

    def status(self) -> status.Status:
        return status.Status(*self._words)

    def send(self, message: tuple[object, ...]) -> None:
        self._channel.send(self.identity, encode(message))

    def send_work(self, work: bytes, results_start: int) -> None:
        """The results were given their place after the work had been encoded."""
        self._channel.send(self.identity, work, b"%d" % results_start)

    def receive_express(self) -> bytes:
        # This side keeps the far end open too, so there is never an end of file.
        try:
            return self.express.recv(EXPRESS_BYTES)
        except BlockingIOError:
            return b""

    def ping(self, recall: bool = False) -> None:
        with contextlib.suppress(OSError):  # full or closed: the worker is not listening
            self.child.control.send(encode(Ping(recall)), socket.MSG_DONTWAIT)

    @property
    def attaching(self) -> bool:
        return self._control_lock.locked()

    def holds(self, resident_id: int) -> bool:
        return resident_id in self._residents

    def attach(self, segments: Iterable[Segment | None]) -> None:
        """Pass on descriptors. Blocks while a frozen worker leaves hundreds unread."""
        with self._control_lock, contextlib.suppress(ConnectionError):
            for segment in segments:
                if segment and self._adopt(segment) and self.child.control.fileno() >= 0:
                    try:
                        tell(self.child.control, Attach(segment.id, segment.size), segment.fd)
                    except OSError:
                        self.forget(segment.id)  # or the worker would wait for it for ever
                        raise

    def introduce(self, task: Task) -> None:
        if self._adopt(task):
            self.send(task.message)

    def forget(self, resident_id: int) -> None:
        self._residents.pop(resident_id, None)

    def take_segment(self, size: int) -> Segment:
        """A spare is used again if it can be: fresh shared memory is slow to touch and to pin."""
        for spare in self.spares:
            if size <= spare.size <= 2 * size:
                self.spares.remove(spare)
                return spare
        self.spares.clear()
        return Segment(size)

    def keep_spare(self, segment: Segment, limit: int) -> None:
        room = limit - sum(spare.size for spare in self.spares)
        if len(self.spares) < _SPARE_SEGMENTS and segment.size <= room:
            self.spares.append(segment)

    def close(self) -> None:
        with self._control_lock:
            self.child.close()
        self.express.close()
        self.express_far_end.close()
        self._residents.clear()
        self.spares.clear()
        self.staging = self.staging_memory = None
        del self.page, self._words

    def _adopt(self, resident: Segment | Task) -> bool:
        resident_id = resident.id
        if resident_id in self._residents:
            return False
        self._residents[resident_id] = weakref.ref(
            resident, lambda _: self._on_collected(self, resident_id)
        )
        return True
