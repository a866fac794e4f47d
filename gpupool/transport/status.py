"""The status page: a few words of shared memory that say what a worker is doing, even dead."""

from __future__ import annotations

import enum
from typing import NamedTuple

import numpy as np

from gpupool.transport.segments import Mapping


class Phase(enum.IntEnum):
    IDLE = 0
    UNPICKLE = 1
    BUILD = 2
    UPLOAD = 3
    RUN = 4
    WAIT = 5
    DOWNLOAD = 6
    PICKLE = 7
    RELEASE = 8
    LOAD = 9  # a task's first use: its imports, and a Kernel's build


class Status(NamedTuple):
    chunk: int  # the last one begun
    row: int  # the position in it of the only row in flight, or -1
    phase: int
    step: int  # rises whenever the running time of an attempt starts anew
    beat: int  # rises whenever the worker's second thread gets the GIL to answer a ping


CHUNK, ROW, PHASE, STEP, BEAT = range(len(Status._fields))
PAGE_BYTES = 8 * len(Status._fields)


def words(mapping: Mapping) -> memoryview:
    return np.asarray(mapping).data.cast("q")
