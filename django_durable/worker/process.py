"""The worker as a process: the signals that stop it, the children that it forks, and its exit."""

import atexit
import ctypes
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django_durable.engine.steps import abandoned_attempts
from django_durable.log import logger

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ALLOCATIONS_PER_COLLECTION = 20_000
_M_ARENA_MAX = -8

# The signal handlers that the worker's own have replaced, to be restored afterwards.
_previous_handlers: dict[int, Any] = {}
_forking = threading.local()


@contextmanager
def stopped_by_signals(stop: Callable[[], None]) -> Iterator[None]:
    """Call `stop` on SIGINT or SIGTERM during the block. Outside the main thread this does nothing."""

    def handle(number: int, frame: object) -> None:
        # Only a second Ctrl-C ends the process at once, since supervisors may well send SIGTERM twice.
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)
        stop()

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _previous_handlers.update({number: signal.signal(number, handle) for number in _STOP_SIGNALS})
    try:
        yield
    finally:
        _put_back_handlers()


def _put_back_handlers() -> None:
    while _previous_handlers:
        signal.signal(*_previous_handlers.popitem())


def _before_fork() -> None:
    # Block the stop signals until the child has restored its handlers. Otherwise an early signal would go to the
    # worker's handler, and be lost.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    """Restore the signal handlers in a step's forked child, which has no worker to stop and must end on SIGTERM."""
    _put_back_handlers()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)


def exit_past_abandoned_threads() -> None:
    """Exit the process at once if an abandoned attempt is still running.

    At exit Python waits for the threads of executors, and would wait for ever if such an attempt is in one.
    """
    abandoned = abandoned_attempts.still_running()
    if abandoned:
        logger.warning("Exiting with abandoned attempts still running: %s", dict(abandoned))
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


def tune_memory() -> None:
    """Set up the garbage collector and the allocator for a process that is only a worker."""
    # Otherwise glibc gives each thread a heap of its own, and what one thread frees is of no use to the next.
    with suppress(AttributeError, TypeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    # The collector need not scan the project's modules at all, or the passes in flight very often.
    gc.collect()
    gc.freeze()
    youngest, *others = gc.get_threshold()
    # Zero means that the project has turned the collector off.
    gc.set_threshold(youngest and max(youngest, _ALLOCATIONS_PER_COLLECTION), *others)


def has_green_threads() -> bool:
    """Return whether gevent or eventlet has replaced Python's threads with its own."""
    gevent = sys.modules.get("gevent.monkey")
    eventlet = sys.modules.get("eventlet.patcher")
    return bool(
        (gevent and gevent.is_module_patched("threading")) or (eventlet and eventlet.is_monkey_patched("thread"))
    )
