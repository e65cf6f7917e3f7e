"""Runs workflows in the test's own thread and transaction, on a clock that the test moves."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from inspect import ismethod
from typing import Any, Self
from unittest.mock import Mock

from django.db import connections

from django_durable import db, instants, simulation
from django_durable.db import claim_sql
from django_durable.definition.steps import unwrapped
from django_durable.durations import Duration, fixed_duration
from django_durable.engine import schedules
from django_durable.errors import ConfigError
from django_durable.worker import inline

# More passes than this without the clock moving is a workflow that never waits.
_ENDLESS = 100_000


class Harness:
    """Time stands still inside `with Harness() as durable:`, except as `advance()` moves it."""

    def __init__(self) -> None:
        self._stubs: list[tuple[Callable[..., Any], Mock]] = []
        self._exit = ExitStack()

    def __enter__(self) -> Self:
        try:
            import time_machine
        except ImportError:
            raise ConfigError("The test kit needs time-machine. Install this package's `testing` extra.") from None
        self._clock = self._exit.enter_context(time_machine.travel(timedelta(), tick=False))
        self._exit.callback(setattr, simulation, "active", simulation.active)
        simulation.active = self
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._exit.close()

    def drain(self) -> int:
        """Run until nothing is due. Returns the number of passes."""
        if simulation.active is not self:
            raise ConfigError("This Harness is not active. Use it inside `with Harness() as durable:`.")
        count = 0
        for count, claim in enumerate(inline.passes(), 1):
            if count > _ENDLESS:
                raise ConfigError(f"Run {claim.run_id!r} is still due after {_ENDLESS:,} passes. Make its loop wait.")
        return count

    def advance(self, duration: Duration) -> int:
        """Move time on, firing each timer and schedule at its own moment. Returns the number of passes."""
        span = instants.span(fixed_duration(duration))
        count = self.drain()
        target = db.now() + span
        while (now := db.now()) < target:
            moments = (claim_sql.outlook()[0][1], schedules.upcoming(now), target)
            self._clock.shift(timedelta(microseconds=min(each for each in moments if each is not None) - now))
            count += self.drain()
        return count

    def stub(self, fn: Callable[..., Any], *, returns: Any = None, raises: Any = None) -> Mock:
        """Replace a step. It keeps its options and annotations; the Mock that is returned records the calls."""
        if returns is not None and raises is not None:
            raise ConfigError("A stub either returns or raises. Give only one of the two.")
        if isinstance(raises, str):
            raise ConfigError(f"raises={raises!r} is not an exception. Write raises=RuntimeError({raises!r}).")
        if not callable(fn):
            raise ConfigError(f"{fn!r} is not a step. Pass the function itself: durable.stub(charge, returns=...).")
        stub = Mock(return_value=returns, side_effect=raises)
        self._stubs.insert(0, (unwrapped(fn), stub))
        return stub

    def _stand_in(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """A stub also stands in for partials, bound methods and decorated forms, or the real step would run."""
        for original, stub in self._stubs:
            if original == fn:
                return stub
        if isinstance(fn, partial):
            inner = self._stand_in(fn.func)
            return fn if inner is fn.func else partial(inner, *fn.args, **fn.keywords)
        behind = fn.__func__ if ismethod(fn) else getattr(fn, "__wrapped__", None)
        return fn if behind is None or (inner := self._stand_in(behind)) is behind else inner

    @contextmanager
    def _committing(self) -> Iterator[None]:
        """Run the on_commit callbacks that the block registers, which the test's transaction would hold back."""
        marks = [(each, len(each.run_on_commit)) for each in connections.all() if each.in_atomic_block]
        try:
            yield
        finally:
            for each, mark in marks:
                while len(each.run_on_commit) > mark:
                    _, callback, robust = each.run_on_commit.pop(mark)
                    try:
                        callback()
                    except Exception:
                        if not robust:
                            del each.run_on_commit[mark:]
                            raise
                        logging.getLogger("django_durable").exception("A robust on_commit callback raised.")
