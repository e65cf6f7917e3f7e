"""How the test kit runs a pass: in the test's thread and transaction, with its stubs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from inspect import ismethod
from typing import Any
from unittest.mock import Mock

from django.db import connections

from django_durable.definition import registry
from django_durable.errors import ConfigError
from django_durable.log import logger
from django_durable.replay.runner import Runner, StepCall
from django_durable.store.claims import Claim
from django_durable.testing.arguments import Arguments


class KitRunner(Runner):
    # Another thread or process would have another connection, outside the test's transaction.
    keeps_steps_here = True

    def __init__(self) -> None:
        self.stubs: list[tuple[Callable[..., Any], Mock]] = []
        self._reports: list[str] = []

    @contextmanager
    def around_pass(self, claim: Claim) -> Iterator[None]:
        with self._committing():
            yield
        # Raised only now, where no workflow can catch it.
        if reports := self._reports:
            self._reports = []
            raise ConfigError("\n".join(reports))

    @contextmanager
    def around_attempt(self, claim: Claim, call: StepCall) -> Iterator[None]:
        arguments = Arguments(call, registry.workflows[claim.run.workflow, claim.run.version].fn)
        try:
            with self._committing():
                yield
        finally:
            self._reports += [
                f'Step "{call.name}" of run {claim.run.run_id!r} changed its argument {label} in place. A replay does '
                "not run the step, so the workflow would go on without that change. Return the new value instead."
                for label in arguments.changed()
            ]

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
