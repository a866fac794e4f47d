"""What a worker says besides its answers: output, log records, warnings and stack dumps."""

from __future__ import annotations

import select
import socket
from collections.abc import Callable

from gpupool import linux
from gpupool.coordinator.relay import Relay
from gpupool.transport import messages
from gpupool.transport.process import Child, tidy_stack

_STACK_SECONDS = 2.0


class Listener:
    def __init__(self, child: Child, relay: Relay, on_hang_up: Callable[[], None]) -> None:
        self._child, self._relay, self._on_hang_up = child, relay, on_hang_up
        # By descriptor. Each says whether there may be more to read.
        self.readers: dict[int, Callable[[], bool]] = {
            child.stdout: relay.reader(child.stdout, "stdout"),
            child.stderr: relay.reader(child.stderr, "stderr"),
            child.control.fileno(): self._read_notices,
        }
        self.waiters: list[Callable[[str], object]] = []  # for a stack
        self._hung_up = select.poll()
        self._hung_up.register(child.control, select.POLLHUP)
        self._stack = ""
        self._patience = 0.0

    def read(self) -> None:
        for reader in self.readers.values():
            reader()

    def ask_stack(self, waiter: Callable[[str], object]) -> None:
        """A signal handler in C writes the stack, so the worker need not have the GIL."""
        if not self.waiters:
            self._child.read_stack()  # an answer that came too late
            self._child.signal(linux.stack_signal())
            self._patience = _STACK_SECONDS
        self.waiters.append(waiter)

    def tick(self, seconds: float) -> None:
        if self.waiters:
            more = self._child.read_stack()
            self._stack += more
            self._patience -= seconds
            if (self._stack and not more) or self._patience < 0:
                self.give_stack()

    def give_stack(self) -> str:
        """Stop waiting: what the worker has written so far is its stack."""
        stack, self._stack = tidy_stack(self._stack + self._child.read_stack()), ""
        waiters, self.waiters = self.waiters, []
        for waiter in waiters:
            waiter(stack)
        return stack

    def _read_notices(self) -> bool:
        while True:
            if self._relay.full and not self._hung_up.poll(1):
                return True  # the task waits for a slow handler, as it would in the caller
            try:
                data = self._child.control.recv(messages.CONTROL_BYTES, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return True
            except ConnectionError:
                continue  # it died with pings unread; what it sent is still there
            if not data:
                self._on_hang_up()
                return False
            if isinstance(message := messages.decode(data), messages.Notice):
                self._relay.notice(message, len(data))
