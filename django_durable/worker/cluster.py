"""The django-q2 task. Tasks in a broker name it by its dotted path, so it must not move."""

from django_q.exceptions import TimeoutException

from django_durable.runs import claims
from django_durable.worker.tick import InlineRunner


class ClusterRunner(InlineRunner):
    # Q_CLUSTER["timeout"] is up, and django-q2 will end this process. That counts as a crash.
    interruptions = (TimeoutException,)

    def __init__(self, dispatch_id: str) -> None:
        super().__init__()
        self.dispatch_id = dispatch_id


def run_step(run_id: str, position: int, dispatch_id: str) -> None:
    """Claim the run of a dispatched step, and run one pass. Do nothing if the run cannot be claimed for that step."""
    for claim in claims.claim_dispatched(run_id, position, dispatch_id):
        ClusterRunner(dispatch_id).run(claim)
