"""The worker's end of its two routes for work: ZeroMQ, and the express socket."""

from __future__ import annotations

import select
import socket
from collections import deque
from collections.abc import Sequence
from typing import Any

from gpupool.transport.messages import EXPRESS_BYTES, ID_BYTES, Channel, Work, decode, encode


class Mail:
    def __init__(self, channel: Channel, express_fd: int) -> None:
        self.inbox: deque[Any] = deque()
        self._channel, self._express = channel, socket.socket(fileno=express_fd)
        self._express.setblocking(True)  # whatever default timeout a task may set
        self._arrivals, self._express_arrivals = select.poll(), select.poll()
        self._arrivals.register(channel.fd, select.POLLIN)
        for poll in (self._arrivals, self._express_arrivals):
            poll.register(express_fd, select.POLLIN)
        self._only_express = [(express_fd, select.POLLIN)]
        self._last: tuple[bytes, tuple[Any, ...]] = (b"", ())
        self._drained = False  # only then does ZeroMQ's descriptor tell of the next message

    def fetch(self) -> bool:
        """Move the next messages into the inbox. False if there are none."""
        frames, express = None, self._arrivals.poll(0)
        if not self._drained or (express and express != self._only_express):
            frames = self._channel.receive()
            self._drained = not frames
            # Looked at last and taken first: any work that ZeroMQ has just given was sent after it.
            express = self._express_arrivals.poll(0)
        if express:
            self.inbox.append(self._receive_express())
        if frames:
            message = decode(frames[0])
            if type(message) is Work:
                segment, _, size = message.results
                message = message._replace(results=(segment, int(frames[1]), size))
            self.inbox.append(message)
        return bool(frames or express)

    def _receive_express(self) -> Work:
        """A repeated call shares the last one's `runs`, by which the launcher knows it."""
        data = self._express.recv(EXPRESS_BYTES)
        if (work := data[:-ID_BYTES]) != self._last[0]:
            self._last = (work, decode(work)[1:])
        return Work(int.from_bytes(data[-ID_BYTES:]), *self._last[1])

    def wait(self, seconds: float | None) -> None:
        """Sleep until there may be a message, once `fetch` has found none."""
        select.select([self._channel.fd, self._express.fileno()], [], [], seconds)

    def send(
        self, message: tuple[Any, ...], frames: Sequence[Any] = (), express: bool = False
    ) -> None:
        data = encode(message)
        if express and not frames and len(data) <= EXPRESS_BYTES:
            self._express.send(data)
        else:
            self._drained = False
            self._channel.send(data, *frames)
