"""What the coordinator and a worker say to each other.

ZeroMQ carries the work. A socket pair carries descriptors, which ZeroMQ cannot, and the messages
that a busy worker must still hear. Another, the express socket, carries a lone small call.
"""

from __future__ import annotations

import enum
import os
import pickle
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import zmq

from gpupool.transport.parcels import Skeleton
from gpupool.transport.segments import Ref
from gpupool.transport.tables import Run

CONTROL_BYTES = 128 << 10  # the longest message on the socket pair
EXPRESS_BYTES = 16 << 10  # and on the express socket
ID_BYTES = 8  # there a chunk's id follows its work, so that a repeated call has the same bytes


class Kind(enum.IntEnum):
    PLAIN = 0
    ON_DEVICE = 1
    KERNEL = 2
    ACTOR = 3


# An actor's row begins with a method's name, or with one of these.
CREATE, SAVE, RESTORE, RELEASE = "<create>", "<save>", "<restore>", "<release>"


class Resident(NamedTuple):
    """A task, sent before its first chunk."""

    id: int
    kind: int
    function: tuple[Skeleton, Sequence[Any]]
    bound: tuple[Skeleton, Sequence[Any]]
    path: list[str]  # the caller's sys.path, which may have grown since the worker started


class Block(NamedTuple):
    """Where a row of `map_blocks` or `map_reduce` lies."""

    span: slice  # of the split axis, halo included
    skip: int = 0  # leading rows of the result that are halo
    targets: Sequence[Ref] = ()  # where in a shared `out` the worker may put the trimmed results


Region: TypeAlias = tuple[int, int, int]  # segment id, start, size
Span: TypeAlias = tuple[str, float, float]  # "upload", "compute" or "download"; start; end


class Work(NamedTuple):
    chunk: int
    task: int
    runs: list[Run]
    inputs: Region
    results: Region
    has_refs: bool
    blocks: list[Block] | None
    careful: bool  # nothing else may be in flight, so that a loss has one suspect
    ordered: bool  # an actor's calls, which are never handed back
    starved: bool  # it ran out of device memory before, so caches are freed first
    last_try: bool  # running out of device memory is an error, not a reason to run again
    suspect: bool  # its task has lost a worker, so the driver is given nothing unusual
    express: bool  # it came by the express socket, and a short answer may go back that way


class Answer(NamedTuple):
    """The results of a chunk's next rows. Results that did not fit follow as further frames."""

    chunk: int
    answered: int  # rows answered so far, these included
    limit: int  # rows from here on will not be run, and are handed back
    runs: list[Run]
    errors: dict[int, tuple[bytes, str]]  # by position in the chunk
    seconds: float
    result_bytes: int
    spans: list[Span]
    starved: bool = False  # the row at `limit` ran out of device memory
    kept: bool = False  # a task still refers to the chunk's inputs


class Freed(NamedTuple):
    chunk: int  # whose kept inputs are no longer referred to


class Drop(NamedTuple):
    id: int


class Hello(NamedTuple):
    """The device passed its test launch."""


class Start(NamedTuple):
    initializer: int | None


class Ready(NamedTuple):
    error: tuple[bytes, str] | None  # what the initializer raised


class Broken(NamedTuple):
    reason: str  # why the device does not pass its test launch
    stack: str


class Notice(NamedTuple):
    """On the socket pair, since any of a task's threads may send one."""

    kind: str  # "log" or "warning"
    fields: dict[str, Any]


class Stop(NamedTuple):
    pass


class Setup(NamedTuple):
    """On the socket pair, with descriptors: ZeroMQ's socket, the express one, the status page."""

    identity: bytes
    worker: int
    device: Any
    build_options: tuple[str, ...]
    staging: int
    debug: bool
    traced: bool
    log_level: int


class Attach(NamedTuple):
    """On the socket pair, with a segment's descriptor."""

    id: int
    size: int


class Ping(NamedTuple):
    """On the socket pair. With `recall`: answer what is finished, hand back what has not begun."""

    recall: bool


class Found(NamedTuple):
    """On the socket pair: what the driver offers, or why it offers nothing."""

    devices: list[Any]
    problem: str


_TYPES: list[Any] = [
    *(Resident, Work, Answer, Freed, Drop, Hello, Start, Ready, Broken, Notice, Stop),
    *(Setup, Attach, Ping, Found),
]
_CODES = {kind: code for code, kind in enumerate(_TYPES)}


def encode(message: tuple[Any, ...]) -> bytes:
    # As a plain tuple: pickling the class's name would cost more than the rest.
    return pickle.dumps((_CODES[type(message)], *message), 5)


def decode(data: bytes) -> Any:
    fields = pickle.loads(data)
    return tuple.__new__(_TYPES[fields[0]], fields[1:])


def tell(control: socket.socket, message: tuple[Any, ...], *fds: int) -> None:
    socket.send_fds(control, [encode(message)], fds)


def hear(control: socket.socket) -> tuple[Any, list[int]]:
    """The next message and its descriptors; None once the other side has gone."""
    try:
        data, fds, _, _ = socket.recv_fds(control, CONTROL_BYTES, 3)
    except ConnectionResetError:
        return None, []
    for fd in fds:
        os.set_inheritable(fd, False)
    return decode(data) if data else None, fds


_EVENTS, _MORE, _READABLE, _SNDMORE = (
    flag.value for flag in (zmq.EVENTS, zmq.RCVMORE, zmq.POLLIN, zmq.SNDMORE)
)


class Channel:
    """A ZeroMQ socket that drops nothing while its peer lives, and never lingers."""

    def __init__(self, kind: int) -> None:
        self._context = zmq.Context()
        self.socket = self._context.socket(kind)
        self.socket.linger = self.socket.sndhwm = self.socket.rcvhwm = 0
        self.fd = int(self.socket.fileno())  # edge-triggered: call `receive` before waiting on it
        # The backend's methods skip several microseconds of enum handling per call.
        backend: Any = zmq.backend.Socket
        self._get, self._send, self._recv = (
            method.__get__(self.socket) for method in (backend.get, backend.send, backend.recv)
        )

    def send(self, *frames: Any) -> None:
        for frame in frames[:-1]:
            self._send(frame, _SNDMORE)
        self._send(frames[-1])

    def receive(self) -> list[bytes] | None:
        if not self._get(_EVENTS) & _READABLE:
            return None
        frames = [self._recv()]
        while self._get(_MORE):
            frames.append(self._recv())
        return frames

    def close(self, linger_ms: int = 0) -> None:
        self.socket.close(linger_ms)
        self._context.term()
