"""Months and weekdays as people write them."""

from datetime import UTC, datetime

import pytest

from django_durable import ConfigError, instants
from django_durable.definition.cron import Cron


def occurrences(expression):
    cron, moment = Cron(expression, "UTC"), instants.from_datetime(datetime(2030, 1, 1, tzinfo=UTC))
    return [moment := cron.after(moment) for _ in range(30)]


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        ("* * MON-SUN", "* * *"),
        ("* * mon-sun", "* * *"),
        ("* * 1-0", "* * *"),
        ("* * SAT-SUN", "* * 0,6"),
        ("* * Fri-Mon", "* * 0,1,5,6"),
        ("* * 7-2", "* * 0,1,2"),
        ("* * WED,SAT-0", "* * 0,3,6"),
        ("* * FRI-TUE/2", "* * 0,2,5"),
        ("* * SUN-SUN", "* * 0"),
        ("* * Monday-Friday", "* * 1-5"),
        ("* * friday#2", "* * 5#2"),
        ("1 NOV-FEB *", "1 1,2,11,12 *"),
        ("1 october-3/2 *", "1 2,10,12 *"),
    ],
)
@pytest.mark.parametrize("time", ["0 9", "30 0 9"])
def test_names_and_ranges_that_wrap_round_are_read(time, written, plain):
    assert occurrences(f"{time} {written}") == occurrences(f"{time} {plain}")


@pytest.mark.parametrize("days", ["* 8-1", "* FRI-MON/0", "* FRI-", "* MONSUN", "* NOV-FEB", "13-2 *", "11-0 *"])
def test_a_range_that_names_no_days_is_refused(days):
    with pytest.raises(ConfigError, match="is not valid"):
        Cron(f"0 9 * {days}", "UTC")


def test_a_schedule_is_known_by_its_expression_as_written():
    assert str(Cron("0 9 * * mon-fri", "UTC")) == "0 9 * * mon-fri UTC"
