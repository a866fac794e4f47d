"""What a worker holds between chunks: shared memory, and tasks with their bound arguments."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy as np

from gpupool.transport import by_value, messages
from gpupool.transport.parcels import unpack_call
from gpupool.transport.segments import Access, Array, Mapping, Ref
from gpupool.transport.tables import Writer
from gpupool_worker.transfers import Constant, Transfers


@dataclass
class _Segment:
    fd: int
    mapping: Mapping
    data: memoryview
    pinned: bool = False
    constant: Array | None = None


@dataclass
class Task:
    message: messages.Resident
    function: Any = None
    bound: list[Any] = field(default_factory=list)  # leaves
    classes: Sequence[tuple[type, Any]] = ()
    has_bound: bool = False
    prepared: Any = None  # a Kernel's build, or an actor's instance


class Residents:
    def __init__(self, transfers: Transfers) -> None:
        self._transfers = transfers
        self._segments: dict[int, _Segment] = {}
        self._arrived = threading.Condition()
        self._tasks: dict[int, Task] = {}

    def attach(self, segment_id: int, size: int, fd: int) -> None:
        """Called by the watcher."""
        with self._arrived:
            mapping = Mapping(fd, size)
            self._segments[segment_id] = _Segment(fd, mapping, np.asarray(mapping).data)
            self._arrived.notify()

    def add(self, message: messages.Resident) -> None:
        self._tasks[message.id] = Task(message)

    def drop(self, resident_id: int) -> None:
        constants = self._transfers.constants
        if task := self._tasks.pop(resident_id, None):
            for leaf in task.bound:
                if not self._transfers.is_broadcast(leaf):
                    constants.pop(id(leaf), None)
            return
        segment = self._segment(resident_id)
        del self._segments[resident_id]
        os.close(segment.fd)
        constants.pop(id(segment.constant), None)
        self._transfers.unpin(resident_id)

    def clear(self) -> None:
        self._tasks.clear()
        by_value.initialized.clear()

    def memory(self, region: messages.Region, pin: bool) -> Array:
        """A region as a new array, which every view made from it keeps alive."""
        segment_id, start, size = region
        return np.frombuffer(self._pinned(segment_id, pin).data, np.uint8, size, start)

    def writer(self, region: messages.Region, pin: bool) -> Writer:
        memory, mapping = self.memory(region, pin), self._unpinned(region[0])
        return Writer(memory, (mapping, region[1]) if mapping else None)

    def resolve(self, leaf: Any, pin: bool = False) -> Any:
        if type(leaf) is not Ref:
            return leaf
        if leaf.access < Access.BROADCAST:
            return leaf.view(self._pinned(leaf.segment_id, pin).mapping)
        segment = self._segment(leaf.segment_id)
        if leaf.access == Access.BROADCAST and segment.constant is not None:
            return segment.constant
        array = leaf.view(Mapping(segment.fd, segment.mapping.size, private=True))
        if leaf.access == Access.BROADCAST:
            segment.constant = array
            self._transfers.constants[id(array)] = Constant(array, broadcast=True)
        return array

    def targets(self, block: messages.Block, results: Sequence[Any]) -> list[Array]:
        """Where in a shared `out` these results go; nowhere unless they fit it exactly."""
        rows = block.span.stop - block.span.start
        wanted = [((rows, *ref.shape[1:]), ref.dtype) for ref in block.targets]
        if [(result.shape, result.dtype) for result in results] != wanted:
            return []
        targets = [self.resolve(ref, pin=True) for ref in block.targets]
        for ref in block.targets:
            if mapping := self._unpinned(ref.segment_id):
                mapping.touch(ref.offset, ref.nbytes)
        return targets

    def task(self, task_id: int) -> Task:
        return self._tasks[task_id]

    def load(self, task: Task) -> list[dict[str, Any]]:
        """Unpickle a task. Gives the globals of the functions that came by value."""
        skeleton, leaves = task.message.function
        assert isinstance(skeleton, bytes)
        sys.path += [folder for folder in task.message.path if folder not in sys.path]
        importlib.invalidate_caches()  # the caller may have written the module a moment ago
        unpickler = by_value.Unpickler(skeleton, [self.resolve(leaf) for leaf in leaves])
        function, task.classes = unpickler.load(), unpickler.classes
        skeleton, leaves = task.message.bound
        task.has_bound = bool(leaves) or isinstance(skeleton, bytes)
        task.bound = [self.resolve(leaf, pin=True) for leaf in leaves]
        for leaf, array in zip(leaves, task.bound, strict=True):
            if _is_snapshot(leaf) and task.message.kind != messages.Kind.PLAIN:
                array.flags.writeable = False  # every row gets this one, if it stays on the host
                self._transfers.constants[id(array)] = Constant(array, broadcast=False)
        task.function = function
        return list(unpickler.namespaces.values())

    def bound(self, task: Task, private: bool) -> tuple[Sequence[Any], dict[str, Any]]:
        """The arguments that `partial` bound; with `private`, copies that a task may change."""
        skeleton, leaves = task.message.bound
        if not private:
            return unpack_call(skeleton, task.bound)
        fresh = [x.copy() if type(x) is np.ndarray else self.resolve(x) for x in leaves]
        return unpack_call(skeleton, fresh)

    def initialize(self, task_id: int) -> None:
        """Run the initializer, and note the globals that it sets or changes for later tasks.

        A script's functions come by value, each with its own copy of the script's globals.
        """
        task = self.task(task_id)
        namespaces = self.load(task)
        before = [{name: (x, _bytes(x)) for name, x in each.items()} for each in namespaces]
        args, kwargs = self.bound(task, private=True)
        task.function(*args, **kwargs)
        for namespace, old in zip(namespaces, before, strict=True):
            by_value.initialized.setdefault(namespace["__name__"], {}).update(
                (name, value)
                for name, value in namespace.items()
                if name not in old or old[name][0] is not value or old[name][1] != _bytes(value)
            )

    def _pinned(self, segment_id: int, pin: bool) -> _Segment:
        segment = self._segment(segment_id)
        if pin and not segment.pinned:
            self._transfers.pin(segment_id, segment.mapping)
            segment.pinned = True
        return segment

    def _unpinned(self, segment_id: int) -> Mapping | None:
        """The segment's mapping, unless a GPU's driver has already touched all its pages."""
        segment = self._segments[segment_id]
        return None if segment.pinned and self._transfers.overlaps else segment.mapping

    def _segment(self, segment_id: int) -> _Segment:
        if segment_id not in self._segments:  # its descriptor comes by another route
            with self._arrived:
                self._arrived.wait_for(lambda: segment_id in self._segments)
        return self._segments[segment_id]


def _is_snapshot(leaf: Any) -> bool:
    return type(leaf) is np.ndarray or (type(leaf) is Ref and leaf.access == Access.BOUND)


def _bytes(value: object) -> bytes | None:
    if callable(value) and hasattr(value, "__globals__"):
        return None  # a helper's bytes change with any global that it uses
    with contextlib.suppress(Exception):
        return bytes(cloudpickle.dumps(value))
    return None
