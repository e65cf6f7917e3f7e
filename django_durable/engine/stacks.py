"""Workflow code runs on stacks of its own, in the pass's thread, so that it can be left and come back to."""

import contextvars
import decimal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from asgiref.sync import _restore_context
from greenlet import getcurrent, greenlet

_SPARES = 32
# A stack begins as deep in Python's count of recursion as the one that made it. If those made by spares were kept in
# their turn, without end, a thread would come to have no room left.
_DESCENT = 3

# They are kept, since freeing one would raise in it, and so set it going again.
_stranded: list[Any] = []


class Stack:
    """It calls `work` with the given context, or with a copy of the caller's."""

    __slots__ = ("_greenlet", "_job")

    def __init__(self, work: Callable[[], object], context: contextvars.Context | None = None) -> None:
        self._job = [work], contextvars.copy_context() if context is None else context
        self._greenlet: greenlet | None = None

    def resume(self) -> None:
        """Run it until it calls `leave()`, returns or raises."""
        job, context = self._job
        if job:
            spares = _spares()
            self._greenlet = spares.pop() if spares else _new()
            self._greenlet.parent, self._greenlet.gr_context = getcurrent(), context
        if self._greenlet is not None and self._greenlet.switch(job):
            spent, self._greenlet, spares = self._greenlet, None, _spares()
            if spares is None or len(spares) >= _SPARES or vars(spent)["durable_descent"] > _DESCENT:
                spent.throw()
            else:
                # So that it keeps nothing alive, and can be given to any other stack.
                spent.parent, spent.gr_context = _main(), None
                spares.append(spent)


def _new() -> greenlet:
    made = greenlet(_serve)
    vars(made)["durable_descent"] = vars(getcurrent()).get("durable_descent", 0) + 1
    return made


def _serve(job: list[Callable[[], object]]) -> NoReturn:
    while True:
        # The one part of a context that is changed in place.
        decimal.setcontext(decimal.getcontext().copy())
        job.pop()()
        job = _home().switch(True)


def leave() -> None:
    """Go back to whoever resumed this stack, until it is resumed again."""
    _home().switch(False)


def strand() -> NoReturn:
    """Leave this stack for good."""
    keep(getcurrent())
    while True:
        leave()


def keep(unfinished: object) -> None:
    _stranded.append(unfinished)


def _home() -> greenlet:
    home = getcurrent().parent
    assert home is not None
    return home


def _main() -> greenlet:
    found = getcurrent()
    while found.parent is not None:
        found = found.parent
    return found


def _spares() -> list[greenlet] | None:
    return vars(_main()).get("durable_spares")


@contextmanager
def reused() -> Iterator[None]:
    """Around many short uses of a stack. A new one for each would add a third to the cost of a quick pass."""
    if _spares() is not None:
        yield
        return
    spares: list[greenlet] = vars(_main()).setdefault("durable_spares", [])
    try:
        yield
    finally:
        del vars(_main())["durable_spares"]
        for each in spares:
            each.parent = getcurrent()
            each.throw()


def adopt(context: contextvars.Context) -> None:
    """Make what another thread had in its context visible in this one.

    asgiref shows a Local, such as Django's language, only in the thread that set it, unless it is told so.
    """
    _restore_context(context)
