"""The chaos campaign's judge of limits finds what is wrong, and excuses no more than it should. Times are in ms."""

from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest

from chaos import plans
from chaos.limit_checker import LimitChecker


class Record:
    def __init__(self, monkeypatch):
        self.notes, self.actions, self.options = defaultdict(list), defaultdict(list), {}
        monkeypatch.setattr(plans, "plan", lambda seed, number: {"options": self.options[number]})

    def act(self, number, kind, at, priority=0, **facts):
        self.options.setdefault(number, {"priority": priority, "delay": None})
        self.notes["committed"].append({"number": number, "turn": len(self.actions[number]), "at": (at + 1) * 1000})
        self.actions[number].append(SimpleNamespace(kind=kind, began_at=at * 1000, accepted=True, facts=facts))

    def step(self, number, at, until, limit=None, lap=0, asked=None, **leaving):
        """Each run has a worker of its own, whose process id is its number."""
        known = {"nonce": f"{number} {at}", "pid": number}
        run = {"run": plans.run_id(number), "number": number, "workflow": "throttled" if limit else "in_turn"}
        call = {"call": str(at), "limit": limit, "key": 0, "lap": lap, "asked": (asked or at) * 1000}
        self.notes["enter"].append({**known, **run, **call, "at": at * 1000})
        if until:
            self.notes["leave"].append({**known, "at": until * 1000, **leaving})

    def kinds(self):
        return {kind for kind, _ in LimitChecker(1, self.notes, self.actions, Counter()).violations()}


@pytest.fixture
def record(monkeypatch):
    return Record(monkeypatch)


@pytest.mark.parametrize(
    ("what", "fault", "is_excused"),
    [
        ("pause", {"paused": 1, "since": 150_000, "at": 900_000}, True),
        ("pause", {"paused": 3, "since": 150_000, "at": 900_000}, False),
        ("pause", {"paused": 1, "since": 10_000, "at": 90_000}, False),
        ("pause", {"paused": 1, "since": 250_000, "at": 900_000}, False),
        ("cut", {"since": 150_000, "at": 190_000}, True),
        ("cut", {"since": 10_000, "at": 90_000}, False),
        ("kill", {"killed": 1, "at": 150_000}, True),
        ("kill", {"killed": 1, "at": 250_000}, False),
        ("kill", {"killed": 3, "at": 150_000}, False),
    ],
)
def test_an_overlap_is_excused_only_by_a_fault_of_that_worker_then(record, what, fault, is_excused):
    record.step(1, 100, None if what == "kill" else 1000, "single"), record.step(2, 200, 300, "single")
    record.notes[what].append(fault)
    assert record.kinds() == (set() if is_excused else {"concurrency"})


@pytest.mark.parametrize(("asked", "third", "found"), [(1000, 1399, {"rate"}), (1000, 1400, set()), (800, 1300, set())])
def test_a_rate_holds_in_every_window_but_for_a_step_that_was_slow_to_begin(record, asked, third, found):
    record.step(1, 1000, 1001, "paced", asked=asked)
    for number, at in enumerate([1200, third], 2):
        record.step(number, at, at + 1, "paced")
    assert record.kinds() == found


@pytest.mark.parametrize("is_rewound", [False, True])
def test_a_run_holds_its_slot_between_its_steps(record, is_rewound):
    record.act(1, "start", 10), record.act(2, "start", 20)
    if is_rewound:
        record.act(1, "rewind", 115, had_ended=False)
    record.step(1, 100, 110), record.step(2, 120, 130), record.step(1, 140, 150)
    assert record.kinds() == {"overlap"}


@pytest.mark.parametrize(
    ("priority", "order", "found"),
    [(0, [2, 3], set()), (0, [3, 2], {"turn"}), (10, [3, 2], set()), (10, [2, 3], {"turn"})],
)
def test_a_line_goes_by_priority_and_then_first_come(record, priority, order, found):
    record.act(1, "start", 10), record.act(2, "start", 20), record.act(3, "start", 30, priority)
    for place, number in enumerate([1, *order], 1):
        record.step(number, 100 * place, 100 * place + 50)
    assert record.kinds() == found


@pytest.mark.parametrize("how", ["retry", "rewind", "continue"])
@pytest.mark.parametrize(("again", "found"), [(400, set()), (200, {"turn"})])
def test_a_run_that_begins_again_goes_to_the_back(record, how, again, found):
    record.act(1, "start", 10), record.act(2, "start", 20)
    if how != "continue":
        record.act(1, how, 160, had_ended=True)
    record.step(1, 100, 150), record.step(2, 300, 350), record.step(1, again, again + 50, lap=int(how == "continue"))
    assert record.kinds() == found


@pytest.mark.parametrize(("following", "found"), [(399, {"retry after"}), (400, set())])
def test_a_refusal_holds_back_its_key(record, following, found):
    record.step(1, 100, 150, "single", retry_after=250), record.step(2, following, 500, "single")
    assert record.kinds() == found
