"""`durable_worker --processes N`. Each worker is the same command line, run again."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from queue import Empty, SimpleQueue

from django.utils import autoreload

from django_durable.log import logger

_SUPERVISOR = "DJANGO_DURABLE_SUPERVISOR"
# A worker that dies within this many seconds of its start is replaced after a pause, which doubles up to as long.
_SETTLED = 30.0
_FIRST_PAUSE = 0.5
# The kernel may give a signal to another thread, and Python runs its handler only when this one wakes.
_ROUND = 1.0


def is_supervised() -> bool:
    return _SUPERVISOR in os.environ


def stop_if_orphaned(stop: Callable[[], None]) -> None:
    """A supervisor that is killed cannot stop its workers, and its successor would start as many again."""

    def watch() -> None:
        while str(os.getppid()) == os.environ.get(_SUPERVISOR):
            time.sleep(1)
        logger.warning("Worker %d has lost its supervisor, and is stopping.", os.getpid())
        stop()

    threading.Thread(target=watch, name="durable-orphan", daemon=True).start()


class Supervisor:
    def __init__(self, count: int, *, once: bool) -> None:
        self._count = count
        self._once = once
        self._arguments = autoreload.get_child_arguments()
        self._stopping = False
        # When each worker began, and the pause that came before it.
        self._workers: dict[subprocess.Popen[bytes], tuple[float, float]] = {}
        # When each of the others is to start, and after what pause.
        self._coming = [(0.0, 0.0)] * count
        # A worker that has exited, or None for "look around". Safe to use in a signal handler.
        self._inbox: SimpleQueue[subprocess.Popen[bytes] | None] = SimpleQueue()

    def stop(self) -> None:
        self._stopping = True
        self._inbox.put(None)

    def run(self) -> bool:
        """Until every worker has stopped. False if one failed, and was not replaced."""
        logger.info("Supervisor %d started: %d workers.", os.getpid(), self._count)
        is_well = True
        try:
            while not self._stopping and (self._workers or self._coming):
                with suppress(Empty):
                    if worker := self._inbox.get(timeout=min(self._start_those_due(), _ROUND)):
                        is_well &= self._note_exit(worker)
        finally:
            self._stopping = True
            for worker in self._workers:
                worker.terminate()
            for worker in list(self._workers):
                is_well &= self._note_exit(worker)
        logger.info("Supervisor %d stopped.", os.getpid())
        return is_well

    def _start_those_due(self) -> float:
        """Returns the seconds until the next is."""
        self._coming.sort()
        while self._coming:
            if (left := self._coming[0][0] - time.monotonic()) > 0:
                return left
            worker = subprocess.Popen(self._arguments, env={**os.environ, _SUPERVISOR: str(os.getpid())})
            self._workers[worker] = time.monotonic(), self._coming.pop(0)[1]
            threading.Thread(target=self._wait_for, args=[worker], daemon=True).start()
        return inf

    def _wait_for(self, worker: "subprocess.Popen[bytes]") -> None:
        worker.wait()
        self._inbox.put(worker)

    def _note_exit(self, worker: "subprocess.Popen[bytes]") -> bool:
        status, (began, pause), now = worker.wait(), self._workers.pop(worker), time.monotonic()
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        if self._stopping or self._once:
            # One that is still starting has no handler yet, and nothing to finish.
            if status and not (self._stopping and -status in (signal.SIGTERM, signal.SIGINT)):
                logger.error("Worker %d %s.", worker.pid, how)
                return False
            return True
        pause = min(max(2 * pause, _FIRST_PAUSE), _SETTLED) if now - began < _SETTLED else 0
        logger.error("Worker %d %s. Another starts in %g s.", worker.pid, how, pause)
        self._coming.append((now + pause, pause))
        return True
