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


@pytest.mark.parametrize(
    ("barred", "voted", "withdrawn", "result", "found"),
    [
        (False, True, False, [1, 2], 0),
        (False, False, True, None, 0),
        (False, True, True, None, 1),
        (False, False, False, None, 1),
        (False, True, False, None, 1),
        (False, False, True, [1, 2], 1),
        (True, True, False, [1, 2], 1),
    ],
)
def test_a_ballot_goes_to_the_last_vote_or_to_the_withdrawal(barred, voted, withdrawn, result, found):
    rivals = [did("last vote", accepted=voted), did("withdraw", accepted=withdrawn)]
    assert faults("ballot", [did("vote"), did("vote", accepted=barred), *rivals], result) == found


@pytest.mark.parametrize(
    ("heard", "found"),
    [([3, 4], 0), ([2, 3, 4], 0), ([1, 3, 4], 1), ([4], 1), ([3, 3, 4], 1), ([3, 2, 4], 1), ([3, 9, 4], 1)],
)
def test_a_subscriber_hears_later_broadcasts_once_and_in_order(heard, found):
    """The first was sent before it subscribed, and the second meanwhile."""
    sent = [did("broadcast", at, facts={"topic": "news"}) for at in (50, 105, 150)]
    sent.append(did("last broadcast", 200, facts={"topic": "news"}))
    assert faults("subscriber", sent, [{"number": 7, "turn": each} for each in heard]) == found


@pytest.mark.parametrize(
    ("saved", "result", "found"), [(130, "paid", 0), (145, None, 0), (130, None, 1), (130, "packed", 1)]
)
def test_a_watcher_goes_on_for_a_save_that_matches_and_is_in_time(saved, result, found):
    assert faults("watcher", [did("save", saved)], result) == found


@pytest.mark.parametrize(
    ("ttl", "first", "result", "unread", "found"),
    [
        (45, "pause", 3, [4], 0),
        (35, "pause", 4, [], 0),
        (35, "pause", 3, [4], 1),
        (45, "see it wait", 4, [], 1),
        (45, "pause", 3, [], 1),
    ],
)
def test_a_latecomer_misses_a_signal_only_if_it_expired_before_the_wait(ttl, first, result, unread, found):
    actions = [did("start"), did(first), did("signal with ttl", facts={"ttl": ttl}), did("signal")]
    assert faults("latecomer", actions, result, unread=unread) == found


@pytest.mark.parametrize(
    ("receipts", "unread", "found"), [([1, 2], [], 0), ([1], [2], 1), ([2, 1], [], 1), ([1, 2], [2], 1)]
)
def test_a_restarter_handles_each_signal_once(receipts, unread, found):
    assert faults("restarter", [did("signal with start"), did("signal")], receipts=receipts, unread=unread) == found


@pytest.mark.parametrize(
    ("before", "after", "found"),
    [
        ("", "a0 a1 a2 a3 a4", 0),
        ("b0 b1 reset a0", "a1 a2 a3 a4", 0),
        ("b0 b1", "a0 a1 a2 a3 a4", 1),
        ("b0 reset a0 b1", "a1 a2 a3 a4", 1),
        ("a0 a1", "a1 a2 a3 a4", 1),
        ("a0 a1", "a3 a4", 1),
        ("", "b0 b1 b2 b3 b4", 1),
    ],
)
def test_a_narrator_leaves_its_reader_with_the_recorded_executions_chunks(before, after, found):
    def chunk(word):
        return (
            {"step": 1, "kind": "reset"}
            if word == "reset"
            else {"step": 1, "kind": "data", "data": [word[0], int(word[1])]}
        )

    reads = [
        did(kind, facts=list(map(chunk, words.split()))) for kind, words in [("read", before), ("last read", after)]
    ]
    assert faults("narrator", reads, ["a"]) == found
