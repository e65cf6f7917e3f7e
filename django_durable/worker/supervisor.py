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

from django_durable.log import handled_in_background, logger

_SUPERVISOR = "DJANGO_DURABLE_SUPERVISOR"
# A worker that dies within this many seconds of its start is replaced after a pause, which doubles up to as long.
_STABLE_SECONDS = 30.0
_ON_STDIN = "stdin"
_FIRST_PAUSE = 0.5
# The kernel may give a signal to another thread, and Python runs its handler only when this one wakes.
_ROUND = 1.0


def is_supervised() -> bool:
    return _SUPERVISOR in os.environ


def stop_with_supervisor(stop: Callable[[], None]) -> None:
    """Call `stop` when this worker's supervisor asks for that, or dies.

    The supervisor holds the other end of this worker's standard input. A process id would not do, since a launcher,
    such as that of a virtual environment on Windows, may stand between the two.
    """
    if os.environ[_SUPERVISOR] == _ON_STDIN:
        # Move the pipe, so that a step's subprocess does not wait on it. It has to outlast a reload.
        moved = os.dup(0)
        os.set_inheritable(moved, True)
        os.environ[_SUPERVISOR] = str(moved)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
    pipe = int(os.environ[_SUPERVISOR])

    @handled_in_background()
    def watch() -> None:
        if not os.read(pipe, 1):
            logger.warning("Worker %d has lost its supervisor, and is stopping.", os.getpid())
        stop()

    threading.Thread(target=watch, name="durable-supervised", daemon=True).start()


def _ask_to_stop(worker: "subprocess.Popen[bytes]") -> None:
    assert worker.stdin
    with suppress(OSError, ValueError), worker.stdin:
        worker.stdin.write(b".")


class Supervisor:
    """Runs several worker processes, and replaces any that exits."""

    def __init__(self, count: int, *, once: bool) -> None:
        self._count = count
        self._once = once
        self._arguments = autoreload.get_child_arguments()
        self._stopping = False
        # When each worker began, and the pause that came before it.
        self._workers: dict[subprocess.Popen[bytes], tuple[float, float]] = {}
        # For each worker that has yet to start: when it is to start, and after what pause.
        self._scheduled = [(0.0, 0.0)] * count
        # Holds a worker that has exited, or None to wake the main thread. Safe to use in a signal handler.
        self._inbox: SimpleQueue[subprocess.Popen[bytes] | None] = SimpleQueue()

    def stop(self) -> None:
        self._stopping = True
        self._inbox.put(None)

    def run(self) -> bool:
        """Run the workers until all have stopped. Return False if one failed and was not replaced."""
        logger.info("Supervisor %d started: %d workers.", os.getpid(), self._count)
        succeeded = True
        try:
            while not self._stopping and (self._workers or self._scheduled):
                with suppress(Empty):
                    worker = self._inbox.get(timeout=min(self._start_due_workers(), _ROUND))
                    if worker:
                        succeeded &= self._note_exit(worker)
        finally:
            self._stopping = True
            for worker in self._workers:
                _ask_to_stop(worker)
            for worker in list(self._workers):
                succeeded &= self._note_exit(worker)
        logger.info("Supervisor %d stopped.", os.getpid())
        return succeeded

    def _start_due_workers(self) -> float:
        """Start the workers that are due, and return the seconds until the next one is."""
        self._scheduled.sort()
        while self._scheduled:
            left = self._scheduled[0][0] - time.monotonic()
            if left > 0:
                return left
            worker = subprocess.Popen(
                self._arguments, stdin=subprocess.PIPE, env={**os.environ, _SUPERVISOR: _ON_STDIN}
            )
            self._workers[worker] = time.monotonic(), self._scheduled.pop(0)[1]
            threading.Thread(target=self._wait_for, args=[worker], daemon=True).start()
        return inf

    def _wait_for(self, worker: "subprocess.Popen[bytes]") -> None:
        worker.wait()
        self._inbox.put(worker)

    def _note_exit(self, worker: "subprocess.Popen[bytes]") -> bool:
        """Wait for a worker to exit, and schedule a replacement if one is wanted.

        Return False for an unreplaced failure.
        """
        status = worker.wait()
        # If that was only a launcher, its worker now stops too.
        _ask_to_stop(worker)
        began, pause = self._workers.pop(worker)
        now = time.monotonic()
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        if self._stopping or self._once:
            # Death by a stop signal is no failure here: a worker that is still starting has no handler, and nothing to
            # finish.
            if status and not (self._stopping and -status in (signal.SIGTERM, signal.SIGINT)):
                logger.error("Worker %d %s.", worker.pid, how)
                return False
            return True
        pause = min(max(2 * pause, _FIRST_PAUSE), _STABLE_SECONDS) if now - began < _STABLE_SECONDS else 0
        logger.error("Worker %d %s. Another starts in %g s.", worker.pid, how, pause)
        self._scheduled.append((now + pause, pause))
        return True
