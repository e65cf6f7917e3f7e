"""The chaos campaign's judge of scenes passes a right outcome, and finds each wrong one. Times are in ms."""

from collections import Counter
from types import SimpleNamespace

import pytest

from chaos.scene_checker import Scene


def did(kind, at=0, accepted=True, facts=None):
    """It is committed 10 ms after it began."""
    return SimpleNamespace(kind=kind, began_at=at * 1000, committed_at=(at + 10) * 1000, accepted=accepted, facts=facts)


def faults(workflow, actions, result=None, *, marks=(), heir=None, receipts=(), unread=(), twist=False):
    """The actions have the turns 1, 2 and so on. A run with no marks of its own got to its point at 100 ms."""
    for turn, action in enumerate(actions, 1):
        action.number, action.turn = 7, turn
    plan = {"workflow": workflow, "number": 7, "topic": "news", "size": 50, "twist": twist}
    marks = marks or [{"point": "before", "at": 100_000}, {"point": "after", "at": 120_000}]
    scene = Scene(plan, {7: actions}, marks, result, heir, list(receipts), list(unread), Counter())
    return len(list(scene.violations()))


@pytest.mark.parametrize(
    ("both_new", "result", "unread", "found"),
    [(False, ["event", 3], [], 0), (True, ["event", 3], [], 1), (False, ["event", "event"], [3], 1)],
)
def test_two_copies_of_a_delivery_count_once(both_new, result, unread, found):
    actions = [did("deliver"), did("deliver", accepted=both_new), did("signal")]
    assert faults("receiver", actions, result, unread=unread) == found


@pytest.mark.parametrize(("own", "heir", "unread", "found"), [(1, 2, [], 0), (2, 1, [], 1), (1, 2, [1], 1)])
def test_a_signal_is_offered_again_to_its_run_alone(own, heir, unread, found):
    assert faults("holder", [did("signal"), did("signal")], own, heir=heir, unread=unread) == found


@pytest.mark.parametrize(
    ("forced", "receipts", "keys", "found"),
    [
        (False, [0, 1], "aa", 0),
        (True, [0, 1, 2, 2], "aa", 0),
        (False, [0, 1, 1], "aa", 1),
        (True, [0, 1, 2], "aa", 1),
        (False, [0, 1], "ab", 1),
    ],
)
def test_a_retry_resumes_a_child_with_its_key(forced, receipts, keys, found):
    assert faults("patient", [], marks=[{"key": each} for each in keys], receipts=receipts, twist=forced) == found
