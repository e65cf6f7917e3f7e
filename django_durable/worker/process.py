"""The worker as a process: the signals that stop it, the children that it forks, and its exit."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django_durable.engine.steps import overruns
from django_durable.log import logger

_STOPS = (signal.SIGINT, signal.SIGTERM)

# While the worker's handlers are in place: those that it found.
_found: dict[int, Any] = {}
_forking = threading.local()


@contextmanager
def stopped_by_signals(stop: Callable[[], None]) -> Iterator[None]:
    def handle(number: int, frame: object) -> None:
        # Only a second Ctrl-C ends it at once: supervisors may well send SIGTERM twice.
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)
        stop()

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _found.update({number: signal.signal(number, handle) for number in _STOPS})
    try:
        yield
    finally:
        _put_back_handlers()


def _put_back_handlers() -> None:
    while _found:
        signal.signal(*_found.popitem())


def _before_fork() -> None:
    # Held back until the child has the right handlers, or a signal that came at once would be lost on ours.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    """A step's child, such as multiprocessing's, has no worker to stop, and SIGTERM must end it."""
    _put_back_handlers()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)


def exit_past_abandoned_threads() -> None:
    """Python waits at exit for the threads of executors, and so for ever if an abandoned attempt is in one."""
    if abandoned := overruns.still_running():
        logger.warning("Exiting with abandoned attempts still running: %s", dict(abandoned))
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)
