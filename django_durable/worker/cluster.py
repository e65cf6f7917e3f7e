"""The django-q2 task. Tasks in a broker name it by its dotted path, so it must not move."""

from django_durable.calls.context import Context
from django_durable.replay.execution import run_pass
from django_durable.store import claims
from django_durable.worker.tick import InlineRunner


def run_step(run_id: str, position: int, ticket: str) -> None:
    runner = InlineRunner()
    runner.ticket = ticket
    for claim in claims.claim_dispatched(run_id, position, ticket):
        run_pass(claim, runner, Context)
