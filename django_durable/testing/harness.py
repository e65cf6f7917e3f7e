"""Runs workflows in the test's own thread and transaction, on a clock that the test moves."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import date, datetime, time
from functools import partial
from typing import Any, Self
from unittest.mock import Mock

from django_durable import db, hooks, instants
from django_durable.db import clock
from django_durable.definition.steps import unwrapped
from django_durable.durations import Duration, fixed_duration
from django_durable.engine.execution import run_pass
from django_durable.errors import ConfigError
from django_durable.runs import claim_sql
from django_durable.runs.periodic_jobs import PeriodicJob
from django_durable.testing.runner import KitRunner
from django_durable.worker import tick

# `drain()` gives up after this many passes, which suggest a workflow that never waits.
_MAX_PASSES = 100_000
# The years in which the clock may start: from the epoch, leaving room for the longest duration before datetime's limit.
_YEARS = range(1970, 9800)


class Harness:
    """Runs workflows in a test, on a frozen clock. Use it as `with Harness() as durable:`.

    The clock starts at `at`, or else at the current time, and `advance()` moves it.
    """

    def __init__(self, at: datetime | date | str | None = None) -> None:
        self._at = None if at is None else _to_datetime(at)
        self._runner = KitRunner()
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        try:
            from django_durable.testing.kit_clock import KitClock
        except ImportError:
            raise ConfigError("The test kit needs time-machine. Install this package's `testing` extra.") from None
        self._clock = KitClock(None if self._at is None else instants.from_datetime(self._at))
        self._exit_stack.callback(self._clock.stop)
        self._exit_stack.callback(setattr, clock, "override", clock.override)
        clock.override = self
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._exit_stack.close()

    def drain(self) -> int:
        """Run passes until nothing is due, and return how many ran."""
        self._check_active()
        count = 0
        for count, claim in enumerate(tick.passes(partial(run_pass, runner=self._runner)), 1):
            if count > _MAX_PASSES:
                run_id = claim.run.run_id
                raise ConfigError(f"Run {run_id!r} is still due after {_MAX_PASSES:,} passes. Make its loop wait.")
        return count

    def advance(self, duration: Duration) -> int:
        """Move the clock forward, firing each timer and schedule at its own time. Return how many passes ran."""
        span = instants.span(fixed_duration(duration))
        self._check_active()
        with self._clock.frozen():
            count = self.drain()
            target = db.now() + span
            while True:
                now = db.now()
                if now >= target:
                    break
                ((next_due,),) = claim_sql.next_due()
                moments = [next_due, target, *(job.next_time_after(now) for job in hooks.of(PeriodicJob))]
                self._clock.move_to(min(each for each in moments if each is not None and each > now))
                count += self.drain()
                if db.now() <= now:
                    raise ConfigError(
                        "advance() cannot move the clock: a step turns it back, or another library holds it. "
                        "Pin the date with Harness(at=...), and move it with advance() alone."
                    )
        return count

    def stub(self, fn: Callable[..., Any], *, returns: Any = None, raises: Any = None) -> Mock:
        """Replace a step with a Mock, and return the Mock. The step keeps its options and annotations."""
        if returns is not None and raises is not None:
            raise ConfigError("A stub either returns or raises. Give only one of the two.")
        if isinstance(raises, str):
            raise ConfigError(f"raises={raises!r} is not an exception. Write raises=RuntimeError({raises!r}).")
        if not callable(fn):
            raise ConfigError(f"{fn!r} is not a step. Pass the function itself: durable.stub(charge, returns=...).")
        stub = Mock(return_value=returns, side_effect=raises)
        self._runner.stubs.insert(0, (unwrapped(fn), stub))
        return stub

    def _check_active(self) -> None:
        """Raise ConfigError unless this Harness controls the clock."""
        if clock.override is not self:
            raise ConfigError("This Harness is not active. Use it inside `with Harness() as durable:`.")
        self._clock.check_hidden_travellers()


def _to_datetime(at: object) -> datetime:
    """Convert `at` to a datetime. Raise ConfigError if it is not a time in the supported years."""
    moment = at
    if isinstance(at, str):
        with suppress(ValueError):
            moment = datetime.fromisoformat(at.strip())
    elif isinstance(at, date) and not isinstance(at, datetime):
        moment = datetime.combine(at, time())
    if not isinstance(moment, datetime) or moment.year not in _YEARS:
        raise ConfigError(
            f"at={at!r} is not a moment in the years {_YEARS[0]} to {_YEARS[-1]}. "
            'Use a datetime, a date, or ISO 8601 text such as "2030-01-31" or "2030-01-31T09:00Z".'
        )
    return moment
