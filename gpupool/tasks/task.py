"""A function as the pool sends it: pickled at each call, and known again by its bytes."""

from __future__ import annotations

import copy
import functools
import pickle
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xxhash

from gpupool.tasks.kernel import Kernel
from gpupool.tasks.on_device import wants_device_arrays
from gpupool.transport.messages import Kind, Resident
from gpupool.transport.parcels import ALIGN, SCALARS, TUPLE, Parcel, Pickler, pack_call
from gpupool.transport.segments import (
    Access,
    Ref,
    Segment,
    next_id,
)
from gpupool.transport.tables import DENSE, is_native, round_up

_INLINE_BYTES = 256 << 10
_CACHED_TASKS = 64
_CACHED_BYTES = 256 << 20
_NOTHING = Parcel.of(TUPLE, ())
_kernels: weakref.WeakKeyDictionary[Kernel, tuple[dict[str, Any], tuple[Parcel, bytes]]]
_kernels = weakref.WeakKeyDictionary()


class Task:
    """A snapshot of a function and of the arguments bound to it."""

    def __init__(self, function: Any, kind: Kind, code: Parcel, bound: Parcel) -> None:
        self.id = next_id()
        self.name = name_of(function)
        self.kind = kind
        self.nbytes = code.nbytes + bound.nbytes
        self.on_device = kind in (Kind.ON_DEVICE, Kind.KERNEL)
        self.needs_fp64 = kind is Kind.KERNEL and function.needs_fp64
        has_arrays = any(isinstance(leaf, np.ndarray | Ref) for leaf in bound.leaves)
        merges = kind is Kind.KERNEL and function.elementwise and not has_arrays
        self.align = DENSE if merges else ALIGN
        code_leaves, bound_leaves = _freeze(code.leaves), _freeze(bound.leaves)
        self.refs = tuple(leaf for leaf in code_leaves + bound_leaves if type(leaf) is Ref)
        self.message = Resident(
            self.id,
            int(kind),
            (code.skeleton, code_leaves),
            (bound.skeleton, bound_leaves),
            sys.path[:],
        )
        self.paces: dict[Any, Any] = {}  # what the scheduler has measured
        self.suspect = False  # a worker was lost while it ran


class TaskCache:
    """Recent tasks. Using the same Task again keeps it built, and resident in the workers."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = min(max_bytes, _CACHED_BYTES)
        self._tasks: OrderedDict[bytes, Task] = OrderedDict()
        self._in_use: weakref.WeakValueDictionary[bytes, Task] = weakref.WeakValueDictionary()
        self._nbytes = 0
        self._lock = threading.Lock()

    def get(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Task, bool]:
        """The task for this function and bound arguments, and whether it is new."""
        (code, key), bound = _pickled(function), _NOTHING
        if args or kwargs:
            with explained(f"the function {name_of(function)}"):
                bound = pack_call(args, kwargs, _kind_of(function) is not Kind.PLAIN)
                key += fingerprint(bound)
        with self._lock:
            if task := self._in_use.get(key):
                if key in self._tasks:
                    self._tasks.move_to_end(key)
                return task, False
            task = self._in_use[key] = Task(function, _kind_of(function), code, bound)
            if code.refs or bound.refs:  # keeping it would keep the caller's shared memory
                return task, True
            self._tasks[key] = task
            self._nbytes += task.nbytes
            while len(self._tasks) > 1 and (
                len(self._tasks) > _CACHED_TASKS or self._nbytes > self._max_bytes
            ):
                self._nbytes -= self._tasks.popitem(last=False)[1].nbytes
            return task, True

    def clear(self) -> None:
        with self._lock:
            self._tasks.clear()
            self._nbytes = 0


def actor_task(cls: type) -> Task:
    with explained(f"the class {name_of(cls)}"):
        return Task(cls, Kind.ACTOR, Pickler().parcel(cls), _NOTHING)


def _kind_of(function: Any) -> Kind:
    if isinstance(function, Kernel):
        return Kind.KERNEL
    return Kind.ON_DEVICE if wants_device_arrays(function) else Kind.PLAIN


def _pickled(function: Any) -> tuple[Parcel, bytes]:
    """The function's parcel, and its fingerprint."""
    # Pickling takes longer than a small launch, and a kernel's settings seldom change.
    settings = function._settings() if isinstance(function, Kernel) else None
    if settings and (known := _kernels.get(function)) and known[0] == settings:
        return known[1]
    with explained(f"the function {name_of(function)}"):
        parcel = Pickler().parcel(function)
        pickled = parcel, fingerprint(parcel)
    if settings and all(map(_is_fixed, settings.values())):
        _kernels[function] = (copy.deepcopy(settings), pickled)
    return pickled


def _is_fixed(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_fixed, value))
    return type(value) in (str, int, type(None)) or (type(value) is dict and not value)


def unwrap(function: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The function inside any `functools.partial`s, and the arguments that they bind."""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    while type(function) is functools.partial:
        args, kwargs = function.args + args, function.keywords | kwargs
        function = function.func
    if not callable(function):
        raise TypeError(f"a task must be callable, but this is a {type(function).__name__}.")
    return function, args, kwargs


def unwrap_scalars(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """One call, with the scalars that `partial` binds as its own: new ones would be a new task."""
    inner, bound, named = unwrap(function)
    if inner is not function and SCALARS.issuperset(map(type, (*bound, *named.values()))):
        return inner, bound + args, named | kwargs
    return function, args, kwargs


def name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, Kernel):
        return function.label
    return str(getattr(function, "__qualname__", type(function).__qualname__))


class explained:
    """Adds the cause and the fix to an error from pickling."""

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, TypeError | pickle.PicklingError):
            raise TypeError(
                f"{self._what} cannot be pickled: {error}. Only data travels between processes. "
                "Make contexts, queues, locks and open files inside the task, and keep them in "
                "gpupool.current().state."
            ) from error


def fingerprint(parcel: Parcel) -> bytes:
    digest = xxhash.xxh3_128(parcel.skeleton if isinstance(parcel.skeleton, bytes) else b"")
    for leaf in parcel.leaves:
        if type(leaf) is np.ndarray:
            digest.update(pickle.dumps((leaf.shape, leaf.dtype)))
            digest.update(np.ascontiguousarray(leaf))  # type: ignore[arg-type]
        else:
            digest.update(pickle.dumps(leaf))
    return digest.digest()


def _freeze(leaves: Sequence[Any]) -> list[Any]:
    """Snapshots of the arrays. The large ones share one segment, and so one descriptor."""
    frozen = list(leaves)
    offsets, size = {}, 0
    for position, leaf in enumerate(leaves):
        if type(leaf) is not np.ndarray:
            continue
        if leaf.nbytes < _INLINE_BYTES and is_native(leaf.dtype):  # pickling would swap the bytes
            frozen[position] = leaf.copy()
        else:
            offsets[position], size = size, size + round_up(leaf.nbytes)
    if offsets:
        segment = Segment(size)
        for position, offset in offsets.items():
            leaf = leaves[position]
            snapshot = np.ndarray(leaf.shape, leaf.dtype, np.asarray(segment), offset)
            snapshot[...] = leaf
            frozen[position] = Ref.to(snapshot, segment, Access.BOUND)
    return frozen
