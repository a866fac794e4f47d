"""pyopencl's compiler cache, made safe against workers that are killed.

Its lock is a file that only its maker removes. This one is held by the kernel, and goes with the
process. The two cannot exclude each other, so the pool's entries have a folder of their own.
"""

from __future__ import annotations

import fcntl
import os
import time
from typing import Any

import platformdirs
import pyopencl.cache

_PATIENCE = 2.0  # a frozen worker may hold the lock; building afresh is quicker than waiting


class _LockBusy(BaseException):
    """Not an Exception, which pyopencl would answer with a warning."""


class _Lock:
    def __init__(self, cleanup: Any, folder: str) -> None:
        self._fd = os.open(folder, os.O_RDONLY)
        cleanup.register(self)
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise _LockBusy from None
                time.sleep(0.002)
            except OSError:  # a file system without locks
                raise _LockBusy from None

    def clean_up(self) -> None:
        os.close(self._fd)

    def error_clean_up(self) -> None:
        pass


def install() -> None:
    cache: Any = pyopencl.cache
    build = cache.create_built_program_from_source_cached
    folder = os.path.join(platformdirs.user_cache_dir("gpupool"), "programs")

    def build_cached(*args: Any, cache_dir: Any = None, **kwargs: Any) -> Any:
        try:
            return build(*args, cache_dir=folder if cache_dir is None else cache_dir, **kwargs)
        except _LockBusy:
            return build(*args, cache_dir=False, **kwargs)

    cache.CacheLockManager = _Lock
    cache.create_built_program_from_source_cached = build_cached
    # pyopencl reads this when an entry is damaged, and raises KeyError if it is unset.
    os.environ.setdefault("PYOPENCL_CACHE_FAILURE_FATAL", "")
