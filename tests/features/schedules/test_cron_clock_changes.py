"""Cron's occurrences around a change of the clocks, against a walk over every minute."""

import random
from bisect import bisect_right
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from django_durable import instants
from django_durable.definition.cron import Cron

MINUTE = 60 * instants.SECOND
CHANGES = [
    ("Europe/Paris", "2027-03-28T01:00Z"),
    ("Europe/Paris", "2027-10-31T01:00Z"),
    ("America/New_York", "2027-03-14T07:00Z"),
    ("America/New_York", "2027-11-07T06:00Z"),
    ("America/Santiago", "2027-04-04T03:00Z"),
    ("America/Santiago", "2027-09-05T04:00Z"),
    ("Australia/Lord_Howe", "2027-04-03T15:00Z"),
    ("Australia/Lord_Howe", "2027-10-02T15:30Z"),
]
SECONDS = {"": [0], "0": [0], "59": [59], "10,40": [10, 40], "*/20": [0, 20, 40], "*": range(60)}
MINUTES = {"0": [0], "30": [30], "59": [59], "15,45": [15, 45], "*/20": [0, 20, 40], "*": range(60)}
HOURS = {"0": [0], "1": [1], "2": [2], "23": [23], "1-3": [1, 2, 3], "*": range(24)}


def minutes_that_fire(zone, change, minute, hour):
    """A fixed time fires when the wall clock first reaches or passes it; any other whenever the clock shows it."""
    fixed, step, reached = "*" not in minute + hour, timedelta(minutes=1), None
    for instant in range(change - 3000 * MINUTE, change + 3000 * MINUTE, MINUTE):
        wall = instants.to_utc(instant).astimezone(zone).replace(tzinfo=None)
        reached = reached or wall
        shown = [reached + step * (count + 1) for count in range((wall - reached) // step)] if fixed else [wall]
        reached = max(reached, wall)
        if any(each.minute in MINUTES[minute] and each.hour in HOURS[hour] for each in shown):
            yield instant


@pytest.mark.parametrize(("zone", "when"), CHANGES)
def test_the_next_and_the_latest_occurrence_are_those_of_the_rule(zone, when):
    draw, change = random.Random(when), instants.from_datetime(datetime.fromisoformat(when))
    for _ in range(20):
        second, minute, hour = (draw.choice(list(field)) for field in (SECONDS, MINUTES, HOURS))
        cron = Cron(f"{second} {minute} {hour} * * *", zone)
        minutes = minutes_that_fire(ZoneInfo(zone), change, minute, hour)
        expected = [each + offset * instants.SECOND for each in minutes for offset in SECONDS[second]]
        nearest = bisect_right(expected, change)
        moments = [change + draw.randint(-180 * MINUTE, 180 * MINUTE) for _ in range(20)]
        moments += [each + nudge for each in (change, *expected[nearest - 1 : nearest + 1]) for nudge in (-1, 0, 1)]
        for moment in moments:
            if 0 < (index := bisect_right(expected, moment)) < len(expected):
                found = [cron.latest(moment), cron.after(moment)]
                assert found == expected[index - 1 : index + 1], f"{cron} at {instants.to_utc(moment)}"
