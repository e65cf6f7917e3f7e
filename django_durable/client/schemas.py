"""What a waiting run expects to be sent. Only its code knows, so the run is replayed, with no step run."""

from typing import Any

from django_durable.calls.entry import call_workflow
from django_durable.definition import registry
from django_durable.definition.definitions import Definition
from django_durable.definition.parameters import Arguments
from django_durable.models import SignalWaiter
from django_durable.payloads import UNTYPED, Codec
from django_durable.replay import execution
from django_durable.replay.passes import Pass
from django_durable.store import claims


def expected_on(token: str) -> Codec:
    """The `schema=` of the wait on `token`. UNTYPED if there is none, or this process cannot replay that far."""
    run_id = SignalWaiter.objects.holder_of(token)
    run = claims.snapshot(run_id) if run_id else None
    if run is None or (run.workflow, run.version) not in registry.workflows:
        return UNTYPED
    schemas: dict[str, Codec] = {}

    def front(current: Pass, workflow: Definition, arguments: Arguments) -> Any:
        current.schemas = schemas
        return call_workflow(current, workflow, arguments)

    execution.replay(run, front)
    return schemas.get(token, UNTYPED)
