"""Fixtures for the tests of approvals."""

import pytest

from django_durable import ApprovalClosedError, start, tick, workflow
from django_durable.models import Approval


@pytest.fixture
def ask(db):
    """Starts a run that asks for an approval and returns the decision. Gives the run and the approval."""

    def begin(**options):
        @workflow(name=f"asks-{Approval.objects.count()}")
        def asks(ctx):
            try:
                return ctx.request_approval("Go?", **options).wait()
            except ApprovalClosedError:
                return "closed"

        run = start(asks)
        tick()
        return run, run.approvals.first()

    return begin


@pytest.fixture
def board(staff):
    return [staff(name, "decide_approval") for name in ("ann", "bob", "cy")]
