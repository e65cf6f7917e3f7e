"""Judges the limits from the ledger and the senders' actions. It reads none of the engine's tables."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

from chaos import executions, ledger, plans
from chaos.branch_checker import Violation
from chaos.executions import Execution, Notes
from chaos.limit_plans import RUN_LIMITS, STEP_LIMITS, Plan, Terms

# A start counts against a rate from this long after it. It is the time that a step has for its first line.
_MARGIN = 100_000


@dataclass
class Stay:
    """A run's time in a slot, from its first step to its last. It has another each time that it joins the line."""

    run: str
    at: float
    held_until: float
    priority: int
    # It joined the line between these two.
    joined_after: float
    joined_by: float

    def __str__(self) -> str:
        return self.run


class LimitChecker:
    def __init__(self, seed: int, notes: Notes, actions: Mapping[int, list[Any]], figures: Counter[str]) -> None:
        self.seed, self.actions, self.figures = seed, actions, figures
        self.executions = executions.read(notes)
        self.jumps = notes["jump"]
        self.committed = {(each["number"], each["turn"]): each["at"] for each in notes["committed"]}
        self.by_number: dict[int, list[Execution]] = defaultdict(list)
        for each in self.executions:
            self.by_number[each.number].append(each)

    def outcome(self, plan: Plan, run: Any) -> Iterator[Violation]:
        """Of one run that has ended as it should."""
        self.figures["limited runs"] += 1
        own = self.by_number[plan["number"]]
        for each in (each for each in own if each.trouble == "refused" and each.attempt > 1):
            yield "retry after", f"{each.call} used up an attempt"
        if run.status == "cancelled":
            return
        owed = [work for lap in plan["laps"] for each in lap if each["kind"] != "race" for work in each["works"]]
        done = {each.call for each in own if each.returned or each.trouble == "bad"}
        if missed := [work["call"] for work in owed if work["call"] not in done]:
            yield "ending", f"its steps {missed} never ran to their end"
        if run.status == "completed":
            maps = [each["works"] for each in plan["laps"][-1] if each["kind"] == "map"]
            expected = [[None if work["trouble"] == "bad" else work["call"] for work in works] for works in maps]
            calls = {each.nonce: each.call for each in own if each.returned}
            self.figures["failures that a map collected"] += sum(each.count(None) for each in expected)
            if (found := [[calls.get(nonce, nonce) for nonce in each] for each in run.result]) != expected:
                yield "record", f"its maps gave the results of {found}, not of {expected}"

    def violations(self) -> Iterator[Violation]:
        lines = defaultdict(list)
        for each in self.executions:
            self.figures["limited runs' steps that a fault struck"] += each.struck < each.left
            for name in {each.limit, each.workflow} & {*STEP_LIMITS, *RUN_LIMITS}:
                lines[name, each.key].append(each)
        for (name, key), line in lines.items():
            judge = self._steps if name in STEP_LIMITS else self._runs
            for kind, case in judge((STEP_LIMITS | RUN_LIMITS)[name], line):
                yield kind, f"limit {name}, key {key}: {case}"
        yield from self._refusals()

    def _steps(self, terms: Terms, line: list[Execution]) -> Iterator[Violation]:
        self.figures["steps under a limit"] += len(line)
        if terms.concurrency:
            yield from _crowds("concurrency", terms.concurrency, line)
        if terms.rate:
            yield from _bursts(terms.rate, terms.period * 1000, line)

    def _runs(self, terms: Terms, line: list[Execution]) -> Iterator[Violation]:
        stays = self._stays(line)
        self.figures["turns of runs under a limit"] += len(stays)
        yield from _crowds("overlap", terms.concurrency or 0, stays)
        if terms.concurrency == 1:
            yield from self._order(stays)

    def _stays(self, line: list[Execution]) -> list[Stay]:
        stays: dict[tuple[str, int, int], Stay] = {}
        latest: dict[str, float] = {}
        for each in (each for each in line if each.at < each.held_until):
            actions = self.actions[each.number]
            # A child is not sent to the back of its line with its parent.
            is_child = each.run != plans.run_id(each.number)
            again = [one for one in actions if _rejoins(one) and one.began_at < each.asked and not is_child]
            if (stay := stays.get(name := (each.run, each.lap, len(again)))) is None:
                options = plans.plan(self.seed, each.number)["options"]
                # Otherwise a pass joins the line for it, at a time that no one notes.
                is_at_start = not (again or each.lap or options["delay"])
                after = max([actions[0].began_at, latest.get(each.run, 0), *(one.began_at for one in again)])
                by = self.committed.get((each.number, 0), inf) if is_at_start else inf
                stay = stays[name] = Stay(each.run, each.at, 0, options["priority"], after, by)
            latest[each.run] = stay.held_until = max(stay.held_until, each.held_until)
        return list(stays.values())

    def _order(self, stays: list[Stay]) -> Iterator[Violation]:
        for index, went in enumerate(stays):
            chosen_after = max(went.joined_after, stays[index - 1].held_until if index else 0)
            for waited in (each for each in stays[index + 1 :] if each.joined_by < chosen_after):
                self.figures["times that a run was seen to wait while another went"] += 1
                is_older = waited.joined_by < went.joined_after
                if waited.priority > went.priority or (waited.priority == went.priority and is_older):
                    yield "turn", f"{went} (priority {went.priority}) went before {waited} ({waited.priority})"

    def _refusals(self) -> Iterator[Violation]:
        """After a RetryAfter. Only with one slot is it certain that the next step had not been let in already."""
        for refused in (each for each in self.executions if each.retry_after):
            self.figures["RetryAfters"] += 1
            # A pass that has lost its run records nothing more.
            if any(each.kind in ("cancel", "rewind") and each.accepted for each in self.actions[refused.number]):
                continue
            is_alone = STEP_LIMITS.get(refused.limit) == Terms(1)
            until = min(ledger.timer_start(refused.left, self.jumps) + refused.retry_after * 1000, refused.struck)
            for each in (each for each in self.executions if refused.left < each.at < min(until, each.struck)):
                is_same = (each.run, each.call) == (refused.run, refused.call)
                if is_same or (is_alone and (each.limit, each.key) == (refused.limit, refused.key)):
                    yield "retry after", f"{each} began {each.at - refused.left} µs after {refused} was refused"


def _rejoins(action: Any) -> bool:
    """Whether its run stands at the back of its line again afterwards."""
    return action.kind == "retry" or (action.kind == "rewind" and action.facts["had_ended"])


def _crowds(kind: str, most: int, holders: Sequence[Execution | Stay]) -> Iterator[Violation]:
    inside: list[Execution | Stay] = []
    for each in (each for each in holders if each.at < each.held_until):
        inside = [*(other for other in inside if other.held_until > each.at), each]
        if len(inside) > most:
            yield kind, f"{', '.join(map(str, inside))} were in it together at {each.at}"


def _bursts(most: int, period: int, line: list[Execution]) -> Iterator[Violation]:
    """No fault excuses one. A step that was slow to reach its first line counts from the end of its margin."""
    for index, last in enumerate(line):
        inside = [each for each in line[: index + 1] if min(each.at, each.asked + _MARGIN) > last.at - period]
        if len(inside) > most:
            yield "rate", f"{', '.join(map(str, inside))} began within {last.at - inside[0].at} µs"
