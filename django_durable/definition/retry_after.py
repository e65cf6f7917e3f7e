"""`RetryAfter`, the exception with which a step says when to retry it."""

import re
import time
from datetime import UTC, datetime
from decimal import Decimal

from django.utils.http import parse_http_date_safe

from django_durable import bounds, instants
from django_durable.durations import Delay, Duration, delay_of
from django_durable.errors import ConfigError, DurableError

_SECONDS = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
# For a header that is empty.
_DEFAULT_DELAY = "1s"


class RetryAfter(DurableError):
    """Raise this in a step to retry the step at the given time, without using up an attempt.

    `when` is a duration, a datetime, or the unparsed value of a Retry-After header.
    """

    def __init__(self, when: Duration | datetime) -> None:
        super().__init__(when)
        try:
            self._delay = _delay_until(when)
        except ConfigError as error:
            # A header is the provider's to get wrong, so it costs one attempt. A ConfigError is never retried.
            if when is None or isinstance(when, str):
                raise ValueError(str(error)) from None
            raise

    def __str__(self) -> str:
        return f"The step asked to be tried again after {self.args[0]}."


def _delay_until(when: Duration | datetime | None) -> Delay:
    if when is None:
        raise ConfigError('RetryAfter was given None. Give a default, as in headers.get("Retry-After", "30s").')
    delay = delay_of(_from_header(when) if isinstance(when, str) else when)
    now = time.time_ns() // 1000
    if delay.end(now) - now > bounds.RETRY_AFTER_DAYS * 86_400 * instants.SECOND:
        raise ConfigError(
            f"RetryAfter({when!r}) is over {bounds.RETRY_AFTER_DAYS} days away. "
            "If the provider sent a timestamp, pass it as a datetime."
        )
    return delay


def _from_header(text: str) -> Duration | datetime:
    """Convert a Retry-After header to a datetime or a duration. Return any other text unchanged."""
    # A step that passes f"{header}s" appends the "s" even when the header is a date.
    bare = text.strip().removesuffix("s")
    date = parse_http_date_safe(bare)
    if date is not None:
        return datetime.fromtimestamp(date, UTC)
    if not bare:
        return _DEFAULT_DELAY
    if _SECONDS.fullmatch(bare):
        return "0s" if bare.startswith("-") else f"{Decimal(bare):f}s"
    return text


def delays_asked_by(error: BaseException) -> list[Delay]:
    """Return the delays that a RetryAfter, or a group made only of RetryAfters, asks for. Otherwise return []."""
    if isinstance(error, BaseExceptionGroup):
        asked = list(map(delays_asked_by, error.exceptions))
        return [each for delays in asked for each in delays] if all(asked) else []
    return [error._delay] if isinstance(error, RetryAfter) else []
