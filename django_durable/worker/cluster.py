"""The django-q2 task. Tasks in a broker name it by its dotted path, so it must not move."""

from django_durable.engine import claims
from django_durable.engine.journal import Runner
from django_durable.worker.inline import run_here


def run_step(run_id: str, position: int, ticket: str) -> None:
    runner = Runner()
    runner.ticket = ticket
    for claim in claims.claim_dispatched(run_id, position, ticket):
        run_here(claim, runner)
