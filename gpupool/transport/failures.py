"""Exceptions on their way from a worker to the caller."""

from __future__ import annotations

import contextlib
import pickle
import traceback
from typing import TypeAlias, cast

import cloudpickle
from tblib import pickling_support

from gpupool.errors import RemoteError
from gpupool.transport.parcels import unpack_result

Failure: TypeAlias = tuple[bytes, str]  # the pickled exception, if it pickles; its traceback


def pack_failure(error: BaseException) -> Failure:
    text = "".join(traceback.format_exception(error))
    # A task's sys.exit() must not end the caller.
    if isinstance(error, Exception):
        with contextlib.suppress(Exception):
            pickling_support.install(error)
            return cloudpickle.dumps(error, pickle.HIGHEST_PROTOCOL), text
    return b"", text


def unpack_failure(failure: Failure) -> Exception:
    data, text = failure
    with contextlib.suppress(Exception):
        # Its traceback will keep the frames that made it, and their callers'. A generator has none.
        return cast(Exception, next(unpack_result(each, ()) for each in [data]))
    return RemoteError(f"the task raised an exception that cannot be sent back as it is:\n{text}")
