"""Running one call under Oclgrind, a simulator that sees every access a kernel makes."""

from __future__ import annotations

import contextlib
import functools
import os
import pkgutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from gpupool.devices import drivers
from gpupool.devices.discovery import survey
from gpupool.devices.info import DeviceInfo
from gpupool.diagnostics.oclgrind import Finding, findings_in
from gpupool.diagnostics.report import Report
from gpupool.errors import NoDeviceError, WorkerLostError
from gpupool.pool import BuildOptions, Pool
from gpupool.tasks.task import explained, name_of, unwrap
from gpupool.transport.parcels import pack_call

MOST_BYTES = 2 << 20
MOST_WORK_ITEMS = 2 << 20
_LOAD_SECONDS = 60
_SETTINGS = {
    "OCLGRIND_DATA_RACES": "1",
    "OCLGRIND_UNIFORM_WRITES": "1",  # so that a race does not hide behind equal test values
    "OCLGRIND_BUILD_OPTIONS": "-cl-opt-disable",  # the optimiser removes racy accesses
    "OCLGRIND_MAX_ERRORS": "20000",
    "OCLGRIND_QUICK": "0",
    "PYOPENCL_NO_CACHE": "1",  # a cached binary has no source lines
}


def check(
    fn: Callable[..., object],
    /,
    *args: Any,
    task_timeout: float | None = 120,
    build_options: BuildOptions = (),
    **kwargs: Any,
) -> Report[Finding]:
    """Simulate one call, and report its data races, bad accesses and divergent barriers."""
    function, args, kwargs = unwrap(functools.partial(fn, *args, **kwargs))
    _require_small(name_of(function), args, kwargs)
    pool = Pool(
        [_simulator()],
        initializer=_prepare_worker,
        task_timeout=task_timeout,
        retries=0,
        build_options=build_options,
    )
    with _pipe() as (path, log):
        pool._environment = _SETTINGS | {"OCLGRIND_LOG": path}
        with pool:
            error = pool.submit(function, *args, **kwargs).exception()
    findings = findings_in(log.result())
    if error is not None:
        if not findings and not isinstance(error, WorkerLostError):
            raise error
        summary = str(error).partition("\n")[0]
        findings.append(Finding("incomplete", f"{type(error).__name__}: {summary}"))
    return Report(f"{name_of(function)} under Oclgrind", findings)


def _require_small(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    with explained("an argument"):
        parcel = pack_call(args, kwargs, any_order=True)
    nbytes = parcel.nbytes + sum(ref.nbytes for ref in parcel.refs)
    if nbytes > MOST_BYTES:
        raise ValueError(
            f"{name}: {nbytes:,} bytes of input are too many to simulate; the limit is "
            f"{MOST_BYTES:,}. A few work-groups show the same faults: pass a slice, like x[:1024]."
        )


def _simulator() -> DeviceInfo:
    known = dict.fromkeys([*drivers.bundled_with_pyopencl(), *drivers.find_drivers()])
    with survey(_LOAD_SECONDS, [d for d in known if "oclgrind" in os.path.basename(d)]) as found:
        if found.devices:
            return found.devices[0]
    raise NoDeviceError(
        "gpupool.check needs the Oclgrind simulator, which is gpupool's `check` extra. "
        'Run: pip install "pyopencl[oclgrind]"' + (f"\n{found}" if found.problems else "")
    )


def _prepare_worker() -> None:
    pkgutil.resolve_name("gpupool_worker.simulator:prepare")(MOST_WORK_ITEMS)


@contextlib.contextmanager
def _pipe() -> Iterator[tuple[str, Future[str]]]:
    """A path that a worker can write to, and all that it wrote once it has gone.

    Oclgrind opens its log anew for each context, which would empty a file.
    """
    ours, theirs = os.pipe()
    with open(ours, errors="replace") as file, ThreadPoolExecutor(1) as reader, open(theirs, "w"):
        yield f"/proc/{os.getpid()}/fd/{theirs}", reader.submit(file.read)
