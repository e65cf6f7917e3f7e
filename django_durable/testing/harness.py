"""Runs workflows in the test's own thread and transaction, on a clock that the test moves."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import date, datetime, time
from typing import Any, Self
from unittest.mock import Mock

from django_durable import db, hooks, instants
from django_durable.db import clock
from django_durable.definition.steps import unwrapped
from django_durable.durations import Duration, fixed_duration
from django_durable.errors import ConfigError
from django_durable.runs import claim_sql
from django_durable.runs.periodic_jobs import PeriodicJob
from django_durable.testing.runner import KitRunner
from django_durable.worker import tick

# More passes than this without the clock moving is a workflow that never waits.
_ENDLESS = 100_000
# From the epoch, and with room for the longest duration before datetime's own limit.
_YEARS = range(1970, 9800)


class Harness:
    """Time stands still inside `with Harness() as durable:`, at `at` or else now, except as `advance()` moves it."""

    def __init__(self, at: datetime | date | str | None = None) -> None:
        self._at = None if at is None else _moment(at)
        self._runner = KitRunner()
        self._exit = ExitStack()

    def __enter__(self) -> Self:
        try:
            from django_durable.testing.kit_clock import KitClock
        except ImportError:
            raise ConfigError("The test kit needs time-machine. Install this package's `testing` extra.") from None
        self._clock = KitClock(None if self._at is None else instants.from_datetime(self._at))
        self._exit.callback(self._clock.stop)
        self._exit.callback(setattr, clock, "override", clock.override)
        clock.override = self
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._exit.close()

    def drain(self) -> int:
        """Run until nothing is due. Returns the number of passes."""
        self._check_active()
        count = 0
        for count, claim in enumerate(tick.passes(self._runner), 1):
            if count > _ENDLESS:
                run_id = claim.run.run_id
                raise ConfigError(f"Run {run_id!r} is still due after {_ENDLESS:,} passes. Make its loop wait.")
        return count

    def advance(self, duration: Duration) -> int:
        """Move time on, firing each timer and schedule at its own moment. Returns the number of passes."""
        span = instants.span(fixed_duration(duration))
        self._check_active()
        with self._clock.standing_still():
            count = self.drain()
            target = db.now() + span
            while (now := db.now()) < target:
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
        """Replace a step. It keeps its options and annotations; the Mock that is returned records the calls."""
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
        if clock.override is not self:
            raise ConfigError("This Harness is not active. Use it inside `with Harness() as durable:`.")
        self._clock.check_hidden_travellers()


def _moment(at: object) -> datetime:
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
