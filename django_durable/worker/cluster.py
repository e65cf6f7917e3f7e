"""The django-q2 task. Tasks in a broker name it by its dotted path, so it must not move."""

from django_q.exceptions import TimeoutException

from django_durable.calls.entry import call_workflow
from django_durable.replay.execution import run_pass
from django_durable.store import claims
from django_durable.worker.tick import InlineRunner


class ClusterRunner(InlineRunner):
    # Q_CLUSTER["timeout"] is up, and django-q2 will end this process. That counts as a crash.
    interruptions = (TimeoutException,)

    def __init__(self, ticket: str) -> None:
        self.ticket = ticket


def run_step(run_id: str, position: int, ticket: str) -> None:
    for claim in claims.claim_dispatched(run_id, position, ticket):
        run_pass(claim, ClusterRunner(ticket), call_workflow)
