"""Timestamps passed from a worker to the harness through shared memory.

A mark makes no system call and keeps the GIL, so it does not change how threads are scheduled.
"""

import functools
import itertools
import mmap
import os
import struct
import time
from collections import defaultdict
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

VARIABLE = "BENCHMARK_PROBE"
# The kind is written last, so a reader that sees it sees the whole record.
RECORD = struct.Struct("=dii")
KIND_OFFSET = 12
CAPACITY = 2_000_000

_slots = itertools.count()


class Kind(IntEnum):
    STEP = 1
    RECEIVED = 2
    ASLEEP = 3
    AWAKE = 4
    REPLAYED = 5


class Mark(NamedTuple):
    time: float
    key: int


@functools.cache
def _own_memory() -> mmap.mmap:
    return _map(Path(os.environ[VARIABLE]))


def _map(path: Path) -> mmap.mmap:
    with path.open("r+b") as file:
        return mmap.mmap(file.fileno(), 0)


def mark(kind: Kind, key: int) -> None:
    RECORD.pack_into(_own_memory(), next(_slots) * RECORD.size, time.time(), key, kind)


class Probe:
    """The reading end, for one worker process."""

    def __init__(self, path: Path) -> None:
        with path.open("wb") as file:
            file.truncate(CAPACITY * RECORD.size)
        self.path = path
        self._memory = _map(path)
        self._offset = 0
        self._marks: dict[int, list[Mark]] = defaultdict(list)

    def marks(self, kind: Kind) -> list[Mark]:
        self._catch_up()
        return self._marks[kind]

    def bytes_written(self) -> int:
        self._catch_up()
        return self._offset

    def _catch_up(self) -> None:
        while any(self._memory[self._offset + KIND_OFFSET : self._offset + RECORD.size]):
            moment, key, kind = RECORD.unpack_from(self._memory, self._offset)
            self._marks[kind].append(Mark(moment, key))
            self._offset += RECORD.size
