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
    """The test kit's Runner. It applies stubs, runs on_commit callbacks, and checks each pass's outcome."""

    # Another thread or process would have another connection, outside the test's transaction.
    keeps_steps_here = True

    def __init__(self) -> None:
        self.stubs: list[tuple[Callable[..., Any], Mock]] = []

    def around_pass(self, claim: Claim) -> AbstractContextManager[object]:
        return self._running_on_commit_callbacks()

    def around_attempt(self, claim: Claim, call: StepCall) -> AbstractContextManager[object]:
        return self._running_on_commit_callbacks()

    def after_pass(self, claim: Claim, outcome: Outcome) -> None:
        """Raise ConfigError if the outcome should fail the test, or a replay gives a different one.

        The error is raised after the pass, where no workflow code can catch it.
        """
        if outcome.fails_tests:
            raise ConfigError(f"Run {claim.run.run_id!r} is blocked. {outcome.error}")
        if outcome.is_replayable and claim.run.has_format_3_rules:
            final_replay.check(claim, outcome)

    def step_function(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Return the stub for `fn`, or `fn` itself if it has none.

        A stub also replaces partials, bound methods and decorated forms of its step, or else the real step would run.
        """
        for original, stub in self.stubs:
            if original == fn:
                return stub
        if isinstance(fn, partial):
            inner = self.step_function(fn.func)
            return fn if inner is fn.func else partial(inner, *fn.args, **fn.keywords)
        wrapped = fn.__func__ if ismethod(fn) else getattr(fn, "__wrapped__", None)
        if wrapped is None:
            return fn
        inner = self.step_function(wrapped)
        return fn if inner is wrapped else inner

    @contextmanager
    def _running_on_commit_callbacks(self) -> Iterator[None]:
        """Run the on_commit callbacks that the block registers, which the test's transaction would hold back."""
        counts_before = [(each, len(each.run_on_commit)) for each in connections.all() if each.in_atomic_block]
        try:
            yield
        finally:
            for each, count_before in counts_before:
                while len(each.run_on_commit) > count_before:
                    _, callback, robust = each.run_on_commit.pop(count_before)
                    try:
                        callback()
                    except Exception:
                        if not robust:
                            del each.run_on_commit[count_before:]
                            raise
                        logger.exception("A robust on_commit callback raised.")
