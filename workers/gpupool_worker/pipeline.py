"""The worker's main thread: unpack, place, run, fetch and pack, for one chunk after another.

It is the only thread that calls the driver.
"""

from __future__ import annotations

import gc
import os
import socket
import time
from typing import Any

from gpupool.transport import by_value, messages
from gpupool.transport.failures import pack_failure
from gpupool.transport.messages import Answer, Kind, Work
from gpupool.transport.status import CHUNK, PHASE, ROW, STEP, Phase
from gpupool.transport.tables import read_columns
from gpupool_worker import faults
from gpupool_worker.device import Device
from gpupool_worker.flight import Flight
from gpupool_worker.flights import Flights, flush_output
from gpupool_worker.functions import Functions
from gpupool_worker.launcher import Launcher
from gpupool_worker.mail import Mail
from gpupool_worker.residents import Residents, Task
from gpupool_worker.timing import Timesheet
from gpupool_worker.transfers import Transfers
from gpupool_worker.watcher import watch

# After activity the worker polls this long before it blocks: a core that has slept runs cold.
_SPIN_SECONDS = 500e-6
_LONGEST_NAP = 0.001


class Pipeline:
    def __init__(self, device: Device, mail: Mail, control: socket.socket, staging: int) -> None:
        self._device, self._page, self._mail = device, device.page, mail
        self._transfers = Transfers(device)
        self.residents = Residents(self._transfers)
        self._flights = Flights(device, self._transfers, mail)
        self._functions = Functions(device, self._transfers, self.residents, self._flights)
        self._launcher = Launcher(device, self._transfers, self.residents, self._flights)
        self._inbox = mail.inbox
        watch(control, self._page, self.residents, self._recall)
        self.residents.memory((staging, 0, 0), pin=True)

    def serve(self) -> None:
        self._page[ROW] = -1
        while type(message := self._next()) is not messages.Stop:
            if type(message) is Work:
                self._begin(message)
                if message.careful or not self._transfers.overlaps:
                    self._flights.land_all()
            elif isinstance(message, messages.Resident):
                self.residents.add(message)
            elif isinstance(message, messages.Drop):
                self._flights.land_all()
                with self._device.phase(Phase.RELEASE):
                    self._page[ROW], self._launcher.lone = -1, None
                    self.residents.drop(message.id)
            elif isinstance(message, messages.Start):
                self._initialize(message.initializer)

    def _next(self) -> Any:
        """The next message. Meanwhile, flights are answered as the device finishes them."""
        flights, since = self._flights, time.monotonic()
        while True:
            while flights and flights[0].done():
                flights.land()
                since = time.monotonic()
            if self._inbox or self._mail.fetch():
                return self._inbox.popleft()
            waited = time.monotonic() - since
            if waited < _SPIN_SECONDS:
                os.sched_yield()
            else:
                nap = min(waited / 16, _LONGEST_NAP) if flights else None
                self._mail.wait(nap)

    def _initialize(self, task_id: int | None) -> None:
        failure = None
        try:
            if task_id is not None:
                self.residents.initialize(task_id)
        except BaseException as error:
            failure = pack_failure(faults.translate(error))
        flush_output()
        self._mail.send(messages.Ready(failure))

    def _begin(self, work: Work) -> None:
        task, page, flights = self.residents.task(work.task), self._page, self._flights
        kind = task.message.kind
        if flights and not self._may_overlap(work, kind):
            self._inbox.appendleft(work)  # where the watcher can hand it back meanwhile
            flights.land_all()
            return
        if work.starved:
            gc.collect()
            self._transfers.free_caches()
            self._launcher.slabs.free()

        first, *others = work.runs
        alone = not flights and (kind == Kind.PLAIN or (len(first[0]) == 1 and not others))
        page[CHUNK], page[ROW], page[PHASE] = work.chunk, 0 if alone else -1, Phase.UNPICKLE
        page[STEP] += 1
        pin, residents = kind != Kind.PLAIN, self.residents
        lone, times = self._launcher.lone, Timesheet(self._device.sampler)
        if lone and lone.runs is work.runs:
            flights.append(flight := Flight(work, lone.inputs, lone.writer, times))
            self._launcher.launch_lone(flight, lone)
        else:
            self._launcher.lone = None
            inputs, writer = residents.memory(work.inputs, pin), residents.writer(work.results, pin)
            flights.append(flight := Flight(work, inputs, writer, times))
            if self._prepare(flight, task):
                self._run(flight, task, pin)
        if len(flights) > 1 or flight.limit > 1:
            page[ROW] = -1
        page[PHASE] = Phase.WAIT
        for queue in flight.last_events:
            queue.flush()

    def _may_overlap(self, work: Work, kind: int) -> bool:
        same = self._flights[-1].work.task == work.task and not work.careful
        return same and (kind == Kind.KERNEL or self._functions.brief is not None)

    def _prepare(self, flight: Flight, task: Task) -> bool:
        """Unpickle and build a task at its first use. Neither counts as its running time."""
        is_kernel = task.message.kind == Kind.KERNEL
        if task.function is not None and (task.prepared or not is_kernel):
            by_value.reinstate(task.classes)
            return True
        self._page[PHASE] = Phase.LOAD
        try:
            if task.function is None:
                self.residents.load(task)
                self._page[STEP] += 1
            if is_kernel:
                self._launcher.prepare(task)
                self._page[STEP] += 1
        except BaseException as error:
            if task.function is None:
                error.add_note("gpupool: the worker could not unpickle the function")
            while flight.begun < flight.limit:
                flight.begun += 1
                self._flights.fail(flight, flight.begun - 1, error)
            return False
        flight.since = time.monotonic()
        return True

    def _run(self, flight: Flight, task: Task, pin: bool) -> None:
        runner = self._launcher if task.message.kind == Kind.KERNEL else self._functions
        assert flight.inputs is not None
        for run in flight.work.runs:
            if flight.begun >= flight.limit:
                return
            columns: list[Any] = read_columns(run, [flight.inputs])
            if flight.work.has_refs:
                resolve = self.residents.resolve
                columns = [[resolve(x, pin) for x in c] if type(c) is list else c for c in columns]
            runner.run(flight, task, run[0], columns)

    def _recall(self) -> None:
        """On the watcher's thread: answer what is finished, and hand back what has not begun."""
        if not self._flights.lock.acquire(timeout=0.005):
            return  # the coordinator will ask again
        try:
            while self._mail.fetch():
                pass
            # From the last, since each goes back to the front of the queue.
            for work in reversed([message for message in self._inbox if type(message) is Work]):
                if not work.ordered:
                    self._inbox.remove(work)
                    self._mail.send(Answer(work.chunk, 0, 0, [], {}, 0.0, 0, []))
            if self._flights:
                flight = self._flights[-1]
                limit = flight.limit if flight.work.ordered else min(flight.begun, flight.limit)
                is_news = limit < flight.limit or flight.answered < flight.settled
                if is_news and flight.settled < limit:  # the last answer is the main thread's
                    flight.limit = limit
                    self._flights.answer(flight)
        finally:
            self._flights.lock.release()
