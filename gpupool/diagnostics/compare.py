"""Running one call on each device, and finding where the results differ."""

from __future__ import annotations

import numbers
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpupool.calls import Calls
from gpupool.coordinator.supervisor import WorkerInfo
from gpupool.devices.info import DeviceInfo
from gpupool.diagnostics.report import Report
from gpupool.errors import NoDeviceError
from gpupool.tasks.task import name_of, unwrap
from gpupool.transport.segments import Array, segment_of


@dataclass(frozen=True)
class Difference:
    device: DeviceInfo
    reference: DeviceInfo
    path: str  # the part of the result, such as "result[1]['mean']"
    message: str
    count: int = 0  # the elements that differ, if they could be compared one by one
    index: tuple[int, ...] | None = None  # of the one that differs most
    absolute: float | None = None  # the largest errors among them
    relative: float | None = None

    def __str__(self) -> str:
        return f"{self.path} on {self.device}, against {self.reference}:\n  {self.message}"


def compare(
    pool: Calls, workers: Sequence[WorkerInfo], call: Callable[[], object], rtol: float, atol: float
) -> Report[Difference]:
    if not (rtol >= 0 and atol >= 0):
        raise ValueError(f"rtol and atol must be 0 or more, not {rtol!r} and {atol!r}.")
    if len(workers) < 2:
        raise NoDeviceError(
            f"compare needs two devices, and this pool has only {workers[0].device}. Use "
            'Pool("all") for the GPUs and the CPU, or list devices by index: Pool([0, 1]).'
        )
    function, args, kwargs = unwrap(call)
    args, kwargs = tuple(map(_unshared, args)), {key: _unshared(x) for key, x in kwargs.items()}
    futures = [pool.options(device=w).submit(function, *args, **kwargs) for w in workers]
    try:
        errors = [future.exception() for future in futures]
    finally:
        for future in futures:  # after Ctrl-C
            future.abort()
    first = errors.index(None) if None in errors else 0
    expected, reference = futures[first].result(), workers[first].device

    findings: list[Difference] = []
    for worker, future, error in zip(workers, futures, errors, strict=True):
        if error is not None:
            findings.append(Difference(worker.device, reference, "result", f"raised {error!r}"))
        elif worker is not workers[first]:
            comparison = _Comparison(worker.device, reference, rtol, atol)
            findings += comparison.of("result", future.result(), expected)
    return Report(f"{name_of(function)} on {len(workers)} devices", findings)


def _unshared(value: Any) -> Any:
    """A task may write to a shared array, and the next device would then get other input."""
    return value.copy() if isinstance(value, np.ndarray) and segment_of(value) else value


@dataclass
class _Comparison:
    device: DeviceInfo
    reference: DeviceInfo
    rtol: float
    atol: float

    def of(self, path: str, got: Any, expected: Any) -> Iterator[Difference]:
        if (form := _form(got)) != (wanted := _form(expected)):
            yield Difference(self.device, self.reference, path, f"is {form}, not {wanted}")
        elif (parts := _parts(got)) is not None:
            expected_parts = _parts(expected) or {}
            for step in parts | expected_parts:
                pair = parts.get(step, _MISSING), expected_parts.get(step, _MISSING)
                yield from self.of(path + step, *pair)
        elif _is_array(got):
            yield from self._of_arrays(path, np.asarray(got), np.asarray(expected))
        elif got != expected:
            message = f"is {reprlib.repr(got)}, not {reprlib.repr(expected)}"
            yield Difference(self.device, self.reference, path, message)

    def _of_arrays(self, path: str, got: Array, expected: Array) -> Iterator[Difference]:
        with np.errstate(all="ignore"):
            if got.dtype.kind in "fc":
                wrong = ~np.isclose(got, expected, self.rtol, self.atol, equal_nan=True)
            else:
                wrong = (got != expected) & ((got == got) | (expected == expected))  # for NaT
            if not (places := np.flatnonzero(wrong)).size:
                return
            worst, absolute, relative, sizes = 0, None, None, ""
            if got.dtype.kind in "iufc":
                errors = _distances(got.flat[places], expected.flat[places])
                worst, absolute = int(errors.argmax()), float(errors.max())
                ratios = errors / _distances(expected.flat[places], np.zeros(1, expected.dtype))
                relative = float(np.where(np.isnan(ratios), np.inf, ratios).max())
                sizes = f", by up to {absolute:.3g} (relative {relative:.3g})"

        def index(which: int) -> tuple[int, ...]:
            return tuple(map(int, np.unravel_index(places[which], got.shape)))

        at = index(worst)
        message = f"is {got[at]}, not {expected[at]}"
        if got.ndim:
            message = (
                f"{places.size:,} of {got.size:,} elements differ{sizes}, between "
                f"{list(index(0))} and {list(index(-1))}. The worst, {list(at)}, {message}"
            )
        facts = (places.size, at, absolute, relative)
        yield Difference(self.device, self.reference, path, message, *facts)


_MISSING = object()


def _is_array(value: object) -> bool:
    return isinstance(value, numbers.Number) or hasattr(value, "__array__")


def _form(value: Any) -> str:
    """What must match before two values can be compared."""
    if value is _MISSING:
        return "missing"
    name = type(value).__name__
    if isinstance(value, np.ndarray):
        return f"{name} {value.dtype}{list(value.shape)}"
    if _is_array(value) and np.ndim(value):
        return f"{name}{list(np.shape(value))}"
    return f"a {name} of {len(value)}" if isinstance(value, list | tuple) else name


def _parts(value: Any) -> dict[str, Any] | None:
    """What a container holds, by the text that selects it; None for anything else."""
    if isinstance(value, np.ma.MaskedArray):
        zero: Any = np.zeros((), value.dtype)
        return {".mask": np.ma.getmaskarray(value), "": value.filled(zero)}
    if isinstance(value, Mapping):
        return {f"[{key!r}]": part for key, part in value.items()}
    if isinstance(value, list | tuple):
        return {f"[{position}]": part for position, part in enumerate(value)}
    if _is_array(value):
        array = np.asarray(value)
        if array.dtype.names:
            return {f"[{name!r}]": array[name] for name in array.dtype.names}
        if array.dtype.hasobject and not isinstance(value, numbers.Number):
            return {str(list(index)): part for index, part in np.ndenumerate(array)}
    elif hasattr(value, "__dataclass_fields__"):
        return {f".{name}": getattr(value, name) for name in value.__dataclass_fields__}
    elif not callable(value) and (attributes := getattr(value, "__dict__", None)):
        return {f".{name}": part for name, part in attributes.items() if name[:1] != "_"} or None
    return None


def _distances(a: Array, b: Array) -> Array:
    """|a - b| without overflow, and infinite where either is NaN."""
    if a.dtype.kind in "iu":
        return (np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)) * 1.0
    distances = np.abs(a.astype(np.result_type(a, np.float64)) - b)
    return np.where(np.isnan(distances), np.inf, distances)
