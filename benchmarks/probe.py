"""Timestamps passed from a worker to the harness through shared memory.

A mark makes no system call and keeps the GIL, so it does not change how threads are scheduled.
"""

import itertools
import mmap
import os
import struct
import time
from collections import defaultdict
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

VARIABLE = "BENCHMARK_PROBE"
# The kind is written last, so a reader that sees it sees the whole record.
RECORD = struct.Struct("=dii")
KIND_OFFSET = 12
# Each process that may mark has a lane of its own.
LANES, CAPACITY = 4, 2_000_000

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


def _map(folder: Path, lane: int) -> mmap.mmap:
    with (folder / str(lane)).open("r+b") as file:
        return mmap.mmap(file.fileno(), 0)


def _take_lane(folder: Path) -> mmap.mmap:
    for lane in range(LANES):
        with suppress(FileExistsError):
            (folder / f"{lane}.taken").touch(exist_ok=False)
            return _map(folder, lane)
    raise RuntimeError(f"The probe has room for {LANES} processes.")


_own_lane = _take_lane(Path(os.environ[VARIABLE])) if VARIABLE in os.environ else bytearray()


def mark(kind: Kind, key: int) -> None:
    RECORD.pack_into(_own_lane, next(_slots) * RECORD.size, time.time(), key, kind)


class Probe:
    """The reading end, for one command and the processes that it starts."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        for lane in range(LANES):
            with (folder / str(lane)).open("wb") as file:
                file.truncate(CAPACITY * RECORD.size)
        self.path = folder
        self._lanes = [_map(folder, lane) for lane in range(LANES)]
        self._offsets = [0] * LANES
        self._marks: dict[int, list[Mark]] = defaultdict(list)

    def marks(self, kind: Kind) -> list[Mark]:
        """Those of one process are in order."""
        self._catch_up()
        return self._marks[kind]

    def bytes_written(self) -> int:
        self._catch_up()
        return sum(self._offsets)

    def _catch_up(self) -> None:
        for lane, memory in enumerate(self._lanes):
            offset = self._offsets[lane]
            while any(memory[offset + KIND_OFFSET : offset + RECORD.size]):
                moment, key, kind = RECORD.unpack_from(memory, offset)
                self._marks[kind].append(Mark(moment, key))
                offset += RECORD.size
            self._offsets[lane] = offset
