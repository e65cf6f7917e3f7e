"""How the test kit runs a pass: in the test's thread and transaction, with its stubs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from inspect import ismethod
from typing import Any
from unittest.mock import Mock

from django.db import connections

from django_durable.engine.outcomes import Outcome
from django_durable.engine.runner import Runner, StepCall
from django_durable.errors import ConfigError
from django_durable.log import logger
from django_durable.runs.leases import Claim
from django_durable.testing import final_replay


class KitRunner(Runner):
    # Another thread or process would have another connection, outside the test's transaction.
    keeps_steps_here = True

    def __init__(self) -> None:
        self.stubs: list[tuple[Callable[..., Any], Mock]] = []

    def around_pass(self, claim: Claim) -> AbstractContextManager[object]:
        return self._committing()

    def around_attempt(self, claim: Claim, call: StepCall) -> AbstractContextManager[object]:
        return self._committing()

    def after_pass(self, claim: Claim, outcome: Outcome) -> None:
        """Raise what the test must not miss. No workflow can catch it here."""
        if outcome.fails_tests:
            raise ConfigError(f"Run {claim.run.run_id!r} is blocked. {outcome.error}")
        if outcome.is_replayable and claim.run.has_format_3_rules:
            final_replay.check(claim, outcome)

    def stand_in(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """A stub also stands in for partials, bound methods and decorated forms, or the real step would run."""
        for original, stub in self.stubs:
            if original == fn:
                return stub
        if isinstance(fn, partial):
            inner = self.stand_in(fn.func)
            return fn if inner is fn.func else partial(inner, *fn.args, **fn.keywords)
        behind = fn.__func__ if ismethod(fn) else getattr(fn, "__wrapped__", None)
        return fn if behind is None or (inner := self.stand_in(behind)) is behind else inner

    @contextmanager
    def _committing(self) -> Iterator[None]:
        """Run the on_commit callbacks that the block registers, which the test's transaction would hold back."""
        marks = [(each, len(each.run_on_commit)) for each in connections.all() if each.in_atomic_block]
        try:
            yield
        finally:
            for each, mark in marks:
                while len(each.run_on_commit) > mark:
                    _, callback, robust = each.run_on_commit.pop(mark)
                    try:
                        callback()
                    except Exception:
                        if not robust:
                            del each.run_on_commit[mark:]
                            raise
                        logger.exception("A robust on_commit callback raised.")
