"""How a step says when to try it again."""

import time
from datetime import UTC, datetime

from django.utils.http import parse_http_date_safe

from django_durable import bounds, instants
from django_durable.durations import Delay, Duration, delay_of
from django_durable.errors import ConfigError, DurableError


class RetryAfter(DurableError):
    """Raised in a step: try it again then, without using an attempt. It also reads a Retry-After header as it comes."""

    def __init__(self, when: Duration | datetime) -> None:
        super().__init__(when)
        if when is None:
            raise ConfigError('RetryAfter was given None. Give a default, as in headers.get("Retry-After", "30s").')
        self._delay, now = delay_of(_header(when) if isinstance(when, str) else when), time.time_ns() // 1000
        if self._delay.end(now) - now > bounds.RETRY_AFTER_DAYS * 86_400 * instants.SECOND:
            raise ConfigError(
                f"RetryAfter({when!r}) is over {bounds.RETRY_AFTER_DAYS} days away. "
                "If the provider sent a timestamp, pass it as a datetime."
            )

    def __str__(self) -> str:
        return f"The step asked to be tried again after {self.args[0]}."


def _header(text: str) -> str | datetime:
    # A step that writes f"{header}s" does so to a date too.
    if (date := parse_http_date_safe(text.strip().removesuffix("s"))) is not None:
        return datetime.fromtimestamp(date, UTC)
    return f"{text}s" if text.strip().isdecimal() else text


def delays_asked_by(error: BaseException) -> list[Delay]:
    """None, unless it is a RetryAfter or a group of nothing else."""
    if isinstance(error, BaseExceptionGroup):
        asked = list(map(delays_asked_by, error.exceptions))
        return [each for delays in asked for each in delays] if all(asked) else []
    return [error._delay] if isinstance(error, RetryAfter) else []
