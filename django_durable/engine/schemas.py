"""What a waiting run expects to be sent. Only its code knows, so the run is replayed, with no step run."""

from django_durable.definition import registry
from django_durable.engine import execution
from django_durable.engine.passes import Pass
from django_durable.payloads import UNTYPED, Codec
from django_durable.runs import claims
from django_durable.signals.models import SignalWaiter


def expected_on(token: str) -> Codec:
    """The `schema=` of the wait on `token`. UNTYPED if there is none, or this process cannot replay that far."""
    run_id = SignalWaiter.objects.holder_of(token)
    run = claims.snapshot(run_id) if run_id else None
    if run is None or (run.workflow, run.version) not in registry.workflows:
        return UNTYPED
    schemas: dict[str, Codec] = {}

    def collect_schemas(current: Pass) -> None:
        current.schemas = schemas

    execution.replay(run, collect_schemas)
    return schemas.get(token, UNTYPED)
