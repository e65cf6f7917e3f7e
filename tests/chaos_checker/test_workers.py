"""The chaos campaign's judge of slow async steps and hangs passes what is right, and finds what is wrong."""

from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest

import chaos
from chaos.worker_checker import WorkerChecker

SECOND = 1_000_000
SOURCE = (Path(chaos.__file__).parent / "project" / "hanging.py").read_text().splitlines()
HANGING_LINE = SOURCE.index("    _replies.get()") + 1


def note(seconds, pid=1, **facts):
    return {"at": seconds * SECOND, "pid": pid, "run": "run-1", "call": "1", "key": "key", "thread": "any", **facts}


def checker(*, has_one_writer=False, **notes):
    return WorkerChecker(defaultdict(list, notes), Counter(), has_one_writer=has_one_writer)


def count(violations):
    return len(list(violations))


@pytest.mark.parametrize(
    ("has_one_writer", "takeover", "found"),
    [(True, note(11), 0), (False, note(11), 1), (True, note(13), 1), (True, note(11, run="run-2"), 1)],
)
def test_on_sqlite_a_takeover_of_the_run_excuses_a_repeat(has_one_writer, takeover, found):
    judge = checker(has_one_writer=has_one_writer, step=[note(10), note(12, pid=2)], takeover=[takeover])
    assert count(judge.repeats({"run-1"}, {})) == found


@pytest.mark.parametrize(
    ("faults", "found"),
    [
        ({}, 1),
        ({"kill": [note(11, killed=1)]}, 0),
        ({"kill": [note(11, killed=3)]}, 1),
        ({"kill": [note(13, killed=1)]}, 1),
        ({"pause": [note(13, paused=1, since=11 * SECOND)]}, 0),
        ({"pause": [note(13, paused=3, since=11 * SECOND)]}, 1),
        ({"pause": [note(13, paused=3, since=11 * SECOND)], "has_one_writer": True}, 0),
        ({"cut": [note(11, since=11 * SECOND)]}, 0),
        ({"cut": [note(5, since=4 * SECOND)]}, 1),
    ],
)
def test_a_slow_step_is_repeated_only_after_a_fault_of_its_worker(faults, found):
    judge = checker(step=[note(10), note(12, pid=2)], **faults)
    assert count(judge.repeats({"run-1"}, {})) == found


@pytest.mark.parametrize(("hang", "found"), [(note(11), 1), (note(11, pid=3), 0), (note(20), 0)])
def test_a_hang_does_not_excuse_a_repeat_in_its_worker(hang, found):
    judge = checker(step=[note(10), note(12, pid=2)], hang=[hang])
    assert count(judge.repeats(set(), {})) == found


@pytest.mark.parametrize(
    ("line", "hangs", "kills", "found"),
    [
        (HANGING_LINE, [10], [], 0),
        (HANGING_LINE - 1, [10], [], 1),
        (HANGING_LINE, [19], [], 1),
        (HANGING_LINE, [10, 15], [], 1),
        (HANGING_LINE, [10, 15], [11], 0),
    ],
)
def test_a_hang_blocks_its_run_at_its_line(line, hangs, kills, found):
    judge = checker(hang=[note(each) for each in hangs], kill=[note(each, killed=1) for each in kills])
    error = f"chaos/project/hanging.py:{line} has run for 2 s outside any step, and may never end."
    run = SimpleNamespace(id="run-1", workflow="sleeper")
    assert count(judge.hang(run, SimpleNamespace(facts=error, began_at=20 * SECOND))) == found


@pytest.mark.parametrize(
    ("rows", "found"),
    [([("run-1", "key")], 0), ([], 1), ([("run-1", "")], 1), ([("run-2", "key")], 1), ([("run-1", "key")] * 2, 1)],
)
def test_a_recorded_async_step_has_written_before_and_after_its_await(rows, found):
    judge = checker(step=[note(10, nonce="a", queries=True)])
    drafts = [SimpleNamespace(nonce="a", begun_by=run_id, finished_by=key) for run_id, key in rows]
    assert count(judge.drafts({"a": "run-1"}, drafts)) == found


@pytest.mark.parametrize(
    ("notes", "found"), [({"cancelled": [note(11, nonce="a")]}, 0), ({"kill": [note(11, killed=1)]}, 0), ({}, 1)]
)
def test_an_async_step_is_cancelled_at_its_timeout(notes, found):
    judge = checker(failure=[note(10, nonce="a")], step=[note(12)], **notes)
    assert count(judge.timeouts()) == found
