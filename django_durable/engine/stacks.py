"""Runs workflow code in greenlets within the pass's thread, so that the code can be paused and resumed."""

import contextvars
import decimal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from asgiref.sync import _restore_context
from greenlet import getcurrent, greenlet

# How many finished greenlets a thread keeps for reuse.
_MAX_SPARES = 192
# A greenlet starts at the recursion depth of the greenlet that created it. If spares that were created by spares were
# kept without limit, the thread would reach Python's recursion limit. So a spare is kept only up to this depth.
_MAX_SPARE_DEPTH = 3

# Abandoned greenlets and event loops. They are kept alive, because freeing one would raise in its code and so resume
# it.
_stranded: list[Any] = []


class Stack:
    """A greenlet that calls `work` in the given context, or in a copy of the caller's."""

    __slots__ = ("_greenlet", "_job")

    def __init__(self, work: Callable[[], object], context: contextvars.Context | None = None) -> None:
        # `_serve` pops `work`, so an empty list means that the stack has been started.
        self._job = [work], contextvars.copy_context() if context is None else context
        self._greenlet: greenlet | None = None

    def resume(self) -> None:
        """Run the work until it calls `leave()`, returns or raises. Keep a finished greenlet for reuse if possible."""
        job, context = self._job
        if job:
            spares = _spares()
            self._greenlet = spares.pop() if spares else _new_greenlet()
            self._greenlet.parent = getcurrent()
            self._greenlet.gr_context = context
        if self._greenlet is not None and self._greenlet.switch(job):
            finished = self._greenlet
            self._greenlet = None
            spares = _spares()
            if spares is None or len(spares) >= _MAX_SPARES or vars(finished)["durable_depth"] > _MAX_SPARE_DEPTH:
                finished.throw()
            else:
                # Clear its parent and context, so that the spare keeps nothing alive and any other stack can use it.
                finished.parent = _main_greenlet()
                finished.gr_context = None
                spares.append(finished)


def _new_greenlet() -> greenlet:
    """Create a greenlet, and record its depth: one more than that of the current greenlet."""
    made = greenlet(_serve)
    vars(made)["durable_depth"] = vars(getcurrent()).get("durable_depth", 0) + 1
    return made


def _serve(job: list[Callable[[], object]]) -> NoReturn:
    """Run one job after another in a greenlet, switching to the parent with True after each."""
    while True:
        # Copy the decimal context, which is the one part of a context that is changed in place.
        decimal.setcontext(decimal.getcontext().copy())
        job.pop()()
        job = _parent().switch(True)


def leave() -> None:
    """Switch back to the code that resumed this stack. Return when the stack is resumed again."""
    _parent().switch(False)


def strand() -> NoReturn:
    """Abandon the current stack for good, without unwinding it."""
    keep(getcurrent())
    while True:
        leave()


def keep(unfinished: object) -> None:
    """Keep unfinished workflow code alive for the life of the process, so that it is never finalized."""
    _stranded.append(unfinished)


def _parent() -> greenlet:
    parent = getcurrent().parent
    assert parent is not None
    return parent


def _main_greenlet() -> greenlet:
    """Return the thread's main greenlet."""
    found = getcurrent()
    while found.parent is not None:
        found = found.parent
    return found


def _spares() -> list[greenlet] | None:
    """Return the thread's spare greenlets, or None outside `reused()`."""
    return vars(_main_greenlet()).get("durable_spares")


@contextmanager
def reused() -> Iterator[None]:
    """Reuse finished greenlets within the block. A new one for each stack adds a third to the cost of a quick pass."""
    if _spares() is not None:
        yield
        return
    spares: list[greenlet] = vars(_main_greenlet()).setdefault("durable_spares", [])
    try:
        yield
    finally:
        del vars(_main_greenlet())["durable_spares"]
        for each in spares:
            each.parent = getcurrent()
            each.throw()


def adopt(context: contextvars.Context) -> None:
    """Copy the values of another thread's context into the current context.

    asgiref shows a Local, such as Django's language, only in the thread that set it, unless it is restored this way.
    """
    _restore_context(context)
