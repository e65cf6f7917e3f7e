"""Workflow code runs on a stack of its own, in the pass's thread, so that it can be left without being unwound."""

import contextvars
import decimal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

from greenlet import getcurrent, greenlet

T = TypeVar("T")

# They are kept, since freeing one would raise in it, and so set it going again.
_stranded: list[greenlet] = []


def call(work: Callable[[], T]) -> T | None:
    """Call `work` with a copy of the caller's context. Returns None if it was stranded."""
    spares: list[greenlet] | None = vars(getcurrent()).get("durable_spares")
    stack = spares.pop() if spares else greenlet(_serve)
    stack.gr_context = contextvars.copy_context()
    answer: tuple[T] | None = stack.switch([work])
    if answer is None:
        return None
    stack.throw() if spares is None else spares.append(stack)
    return answer[0]


def _serve(job: list[Callable[[], Any]]) -> NoReturn:
    while True:
        # The one part of a context that is changed in place.
        decimal.setcontext(decimal.getcontext().copy())
        # Popped, so that a stack which is kept for later holds on to nothing.
        job = _home().switch((job.pop()(),))


def strand() -> NoReturn:
    """Leave this stack for good."""
    _stranded.append(getcurrent())
    while True:
        _home().switch(None)


def _home() -> greenlet:
    home = getcurrent().parent
    assert home is not None
    return home


@contextmanager
def reused() -> Iterator[None]:
    """For a thread that runs many passes. A new stack for each would add a third to the cost of a quick one."""
    spares: list[greenlet] = vars(getcurrent()).setdefault("durable_spares", [])
    try:
        yield
    finally:
        while spares:
            spares.pop().throw()
