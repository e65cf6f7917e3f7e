"""Any order of starts, signals, cancels, retries, time and crashes, against a small model of the rules."""

import itertools
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from datetime import timedelta

import time_machine
from django.db import connection, transaction
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from django_durable import SignalTimeoutError, cancel, retry, signal, start, workflow
from django_durable.models import BufferedSignal, Run
from tests.app.flows.worker import mark_once
from tests.app.models import Mark

NAMES = st.sampled_from("ab")
TIMEOUT, NAP, ROUNDS = 10, 5, 3


def program(ctx):
    got = []
    for number in range(ROUNDS):
        ctx.step(mark_once, f"{ctx.run_id}{number}")
        try:
            got.append(ctx.wait_for_signal(ctx.run_id, timeout=f"{TIMEOUT}m"))
        except SignalTimeoutError:
            if number:
                raise
            got.append("timeout")
        ctx.sleep(f"{NAP}m")
    return got


@dataclass
class Model:
    """`program`, by the rules alone. `until` is the deadline while it waits, and the wake time while it sleeps."""

    state: str = "absent"
    until: int = 0
    marks: int = 0
    got: list = field(default_factory=list)
    buffer: list = field(default_factory=list)

    def signal(self, payload, now):
        if self.state == "waiting" and now < self.until:
            self.state = "answered"
            self.got.append(payload)
            return True
        self.buffer.append(payload)
        return False

    def work(self, now):
        if self.state == "sleeping" and now >= self.until:
            self.state = "ready" if len(self.got) < ROUNDS else "completed"
        if self.state == "ready":
            self.state, self.until, self.marks = "waiting", now + TIMEOUT, len(self.got) + 1
            if self.buffer:
                self.signal(self.buffer.pop(0), now)
        if self.state == "waiting" and now >= self.until:
            self.state = "failed" if self.got else "answered"
            self.got = self.got or ["timeout"]
        if self.state == "answered":
            self.state, self.until = "sleeping", now + NAP


class Crash(BaseException):
    pass


def test_the_engine_follows_the_model(durable):
    definition, crashes, endings = workflow(program), [], set()

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.exit = ExitStack()
            self.exit.enter_context(transaction.atomic())
            self.clock = self.exit.enter_context(time_machine.travel(timedelta(), tick=False))
            self.models, self.now, self.payloads = {"a": Model(), "b": Model()}, 0, itertools.count()

        def teardown(self):
            endings.update(model.state for model in self.models.values())
            transaction.set_rollback(True)
            self.exit.close()

        @initialize()
        def begin(self):
            self.start("a")

        @rule(name=NAMES)
        def start(self, name):
            start(definition, run_id=name)
            if self.models[name].state == "absent":
                self.models[name].state = "ready"

        @rule(name=NAMES, count=st.integers(1, 2))
        def signal(self, name, count):
            for payload in itertools.islice(self.payloads, count):
                assert signal(name, payload).delivered == self.models[name].signal(payload, self.now)

        @rule()
        def cancel(self):
            model = self.models["b"]
            if model.state != "absent":
                assert cancel("b") == (model.state not in ("completed", "failed", "cancelled"))
                model.state = model.state if model.state in ("completed", "failed") else "cancelled"

        @rule(name=NAMES)
        def retry(self, name):
            model = self.models[name]
            if model.state != "absent":
                assert retry(name) == (model.state == "failed")
                model.state = "ready" if model.state == "failed" else model.state

        @rule(minutes=st.sampled_from([1, 4, 5, 9, 10]))
        def pass_time_with_no_worker(self, minutes):
            self.clock.shift(timedelta(minutes=minutes))
            self.now += minutes

        @rule(minutes=st.sampled_from([0, 5, 10]), fatal=st.integers(0, 12), after=st.booleans())
        def work_and_crash_at_a_write(self, minutes, fatal, after):
            self.pass_time_with_no_worker(minutes)
            writes = itertools.count()

            def die(execute, sql, *rest):
                if sql.startswith(("INSERT", "UPDATE", "DELETE", "WITH")) and next(writes) == fatal:
                    if after:
                        execute(sql, *rest)
                    crashes.append(sql)
                    raise Crash
                return execute(sql, *rest)

            with suppress(Crash), connection.execute_wrapper(die):
                durable.drain()
            # The dead process's leases run out.
            Run.objects.filter(status="running").update(due_at=0)
            durable.drain()
            for model in self.models.values():
                model.work(self.now)

        @invariant()
        def the_tables_agree(self):
            runs = {run.id: run for run in Run.objects.all()}
            statuses = {"ready": "pending", **dict.fromkeys(["waiting", "sleeping", "answered"], "suspended")}
            for name, model in self.models.items():
                assert (runs[name].status if name in runs else "absent") == statuses.get(model.state, model.state)
                assert [each.payload for each in BufferedSignal.objects.filter(token=name)] == model.buffer
                marks = sorted(Mark.objects.filter(key__startswith=name).values_list("key", flat=True))
                assert marks == [f"{name}{number}" for number in range(model.marks)]
                if model.state == "completed":
                    assert runs[name].result == model.got

    run_state_machine_as_test(Machine, settings=settings(max_examples=80, stateful_step_count=40))
    assert len(set(crashes)) > 5 and endings >= {"completed", "failed", "cancelled"}
