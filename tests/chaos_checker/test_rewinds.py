"""The chaos campaign's judge of rewinds finds what is wrong, and excuses no more than it should."""

from collections import Counter
from types import SimpleNamespace

import pytest

from chaos.rewind_checker import Rewinds


def rewound(to="2", kept=("1",), in_a_row=True, set_aside=()):
    """Once, between the times 100 and 110."""
    facts = {"status": "running", "to": to, "kept": list(kept), "in_a_row": in_a_row, "generation": "old"}
    rewind = SimpleNamespace(kind="rewind", began_at=100, committed_at=110, facts=facts)
    return Rewinds([rewind], [SimpleNamespace(status="completed", set_aside_at=105, **each) for each in set_aside])


def saw(paths, generation="old"):
    return [{"generation": generation, "at": 50, "outcome": [each, None]} for each in paths]


def kinds(violations):
    return [kind for kind, _ in violations]


@pytest.mark.parametrize(
    ("to", "kept", "found"),
    [("3", "12", []), ("3", "1", ["rewind"]), ("3", "123", ["rewind"]), (None, "", []), (None, "1", ["rewind"])],
)
def test_a_rewind_keeps_what_came_before_its_target(to, kept, found):
    assert kinds(rewound(to, kept).violations([], [], Counter())) == found


@pytest.mark.parametrize(("kept", "found"), [("c", []), ("", ["rewind"]), ("ca", ["rewind"])])
def test_among_branches_before_means_seen_before(kept, found):
    assert kinds(rewound("b", kept, in_a_row=False).violations([], saw("cba"), Counter())) == found


@pytest.mark.parametrize(
    "start", [{"kind": "child", "result": "child"}, {"kind": "map", "detail": '{"prefix": "old-2"}'}]
)
@pytest.mark.parametrize(("ended_at", "found"), [(105, []), (111, ["rewind"]), (None, ["rewind"])])
def test_a_child_ends_with_the_rewind_that_sets_its_start_aside(start, ended_at, found):
    child = SimpleNamespace(id="child", parent_token="old-2:map:0", ended_at=ended_at)
    other = SimpleNamespace(id="other", parent_token="new-2:map:0", ended_at=500)
    rewinds = rewound(set_aside=[start])
    assert kinds(rewinds.violations([child, other], [], Counter())) == found
    assert rewinds.own([child, other]) == [other]


@pytest.mark.parametrize(
    ("cancelled_at", "cancelling", "status", "found"),
    [
        (90, True, "cancelled", []),
        (120, True, "cancelled", ["rewind"]),
        (90, False, "cancelled", ["rewind"]),
        (90, True, "completed", ["rewind"]),
    ],
)
def test_only_a_child_that_was_already_being_cancelled_may_end_later(cancelled_at, cancelling, status, found):
    child = SimpleNamespace(id="child", ended_at=130, cancelling=cancelling, status=status)
    rewinds = rewound(set_aside=[{"kind": "child", "result": "child"}])
    rewinds.cancels = [SimpleNamespace(began_at=cancelled_at)]
    assert kinds(rewinds.violations([child], [], Counter())) == found


def test_only_a_pass_from_before_a_rewind_is_excused_what_that_took_back():
    assert [len(rewound().standing(saw("123", each))) for each in ("old", "new")] == [1, 3]


@pytest.mark.parametrize(
    ("uses", "frozen", "found"),
    [
        ({50: "a", 150: "b"}, None, []),
        ({50: "a", 60: "b"}, None, ["key"]),
        ({50: "a", 150: "b", 160: "c"}, None, ["key"]),
        ({50: "a", 150: "a"}, None, ["key"]),
        ({50: "a", 150: "a"}, 1, []),
        ({50: "a", 150: "a"}, 2, ["key"]),
    ],
)
def test_a_step_gets_a_new_key_by_a_rewind_and_in_no_other_way(uses, frozen, found):
    notes = [{"call": 0, "pid": 1, "at": at, "key": key, "nonce": str(at)} for at, key in uses.items()]
    rewinds = rewound(set_aside=[{"kind": "step", "result": "50"}])
    assert kinds(rewinds.keys(notes, [{"paused": frozen, "since": 90, "at": 140}])) == found
