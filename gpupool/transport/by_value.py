"""Functions and classes of a script or notebook, which cloudpickle sends by value.

Left to itself, it gives each pickle its own copy of the script's globals, and keeps one object
for each class, whose methods the latest pickle overwrites.
"""

from __future__ import annotations

import functools
import io
import pickle
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from cloudpickle import cloudpickle

# In a worker: the globals that the initializer set, by module. Every later function sees them.
initialized: dict[str, dict[str, Any]] = {}

_CACHED_FUNCTION = type(functools.cache(print))
_sent: weakref.WeakSet[type] = weakref.WeakSet()
_received: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()  # id of its state


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is types.CodeType:  # tracebacks need the file name, which cloudpickle drops
            return _code, (obj.co_filename, *self.dispatch_table[types.CodeType](obj)[1])
        if type(obj) is _CACHED_FUNCTION and not _importable(obj):
            # The function is set after its wrapper is memoized: a recursive one refers to it.
            return _cached, (obj.cache_parameters(),), obj.__wrapped__, None, None, _wrap
        reduction = super().reducer_override(obj)
        if reduction is not NotImplemented and isinstance(obj, type):
            _sent.add(obj)
        return reduction


class Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, leaves: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(data), buffers=leaves)
        self.namespaces: dict[int, dict[str, Any]] = {}  # the functions' globals
        self.classes: list[tuple[type, Any]] = []  # each with its state

    def find_class(self, module: str, name: str) -> Any:
        # Not methods: the unpickler's memo would hold itself, and the leaves, in a cycle.
        if (module, name) == (cloudpickle.__name__, "_class_setstate"):
            return functools.partial(_set_class, self.classes)
        if (module, name) == (cloudpickle.__name__, "_function_setstate"):
            return functools.partial(_set_function, self.namespaces)
        return super().find_class(module, name)


def loads(data: bytes, leaves: Sequence[Any]) -> Any:
    if b"_setstate" in data:
        return Unpickler(data, leaves).load()
    return pickle.loads(data, buffers=leaves)


def reinstate(classes: Sequence[tuple[type, Any]]) -> None:
    """Give a task's classes back the state that they came with, if another has replaced it."""
    for cls, state in classes:
        if _received[cls] != id(state):
            _set_class([], cls, state)


def _set_class(log: list[tuple[type, Any]], cls: type, state: Any) -> type:
    # The original stays as it is when an instance comes back: copies would not see its globals.
    if cls in _received or cls not in _sent:
        cloudpickle._class_setstate(cls, state)
        _received[cls] = id(state)
        log.append((cls, state))
    return cls


def _set_function(log: dict[int, dict[str, Any]], function: types.FunctionType, state: Any) -> None:
    cloudpickle._function_setstate(function, state)
    namespace = log[id(function.__globals__)] = function.__globals__
    namespace.update(initialized.get(namespace.get("__name__", ""), {}))


def _importable(obj: Any) -> bool:
    return cloudpickle._lookup_module_and_qualname(obj, obj.__qualname__) is not None


def _code(filename: str, *args: Any) -> types.CodeType:
    return types.CodeType(*args).replace(co_filename=filename)


def _cached(parameters: dict[str, Any]) -> Any:
    wrapper: Any = functools.lru_cache(**parameters)(lambda *a, **k: wrapper.__wrapped__(*a, **k))
    return wrapper


def _wrap(wrapper: Any, function: Callable[..., Any]) -> None:
    functools.update_wrapper(wrapper, function)
