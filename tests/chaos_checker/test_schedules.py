"""The chaos campaign's judge of schedules made at run time finds what is wrong. Times are in ms."""

from collections import Counter
from types import SimpleNamespace

import pytest

from chaos import schedule_checker


def kinds(overlap, occurrences, status="completed"):
    """The schedule lasts from 0 to 5,000. An occurrence is when it was due and when it began, and lasts 1,200."""
    actions = [SimpleNamespace(began_at=at, committed_at=at, accepted=True) for at in (0, 5_000_000)]
    runs, marks = [], {}
    for name, (due, at) in enumerate(occurrences):
        runs.append(SimpleNamespace(id=name, status=status, created_at=at * 1000))
        marks[name] = [
            {"point": "before", "due": due * 1000, "at": at * 1000},
            {"point": "after", "at": (at + 1200) * 1000},
        ]
    return [kind for kind, _ in schedule_checker.violations(overlap, actions, runs, marks, Counter())]


@pytest.mark.parametrize(
    ("overlap", "occurrences", "found"),
    [
        ("allow", [(1000, 1000), (2000, 2010), (4000, 4900)], []),
        ("skip", [(1000, 1000), (3000, 3000)], []),
        ("skip", [(1000, 1000), (2000, 2010)], ["schedule"]),
        ("allow", [(1000, 1000), (1000, 1010)], ["schedule"]),
        ("allow", [(1000, 1000), (2500, 2500)], ["schedule"]),
        ("allow", [(4000, 5001)], ["schedule"]),
        ("allow", [(999, 1000)], ["early"]),
        ("allow", [(2000, 1999)], ["early"]),
    ],
)
def test_each_occurrence_starts_once_on_its_beat_while_the_schedule_lasts(overlap, occurrences, found):
    assert kinds(overlap, occurrences) == found


def test_each_of_its_runs_ends():
    assert kinds("allow", [(1000, 1000)], "suspended") == ["unfinished"]
