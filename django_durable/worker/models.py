"""The table in which workers describe themselves."""

from collections.abc import Sequence
from typing import Literal, Protocol, Self

from django.db import models

from django_durable import instants
from django_durable.db.base_models import PinnedModel, PinnedQuerySet
from django_durable.db.fields import InstantField, JSONTextField


class Requirements(Protocol):
    """What a worker must serve in order to take a run, or a lane of runs."""

    @property
    def queue(self) -> str: ...
    @property
    def workflow(self) -> str: ...
    @property
    def version(self) -> int: ...
    @property
    def format(self) -> int: ...


class WorkerQuerySet(PinnedQuerySet["Worker"]):
    def listed(self, now: int) -> Self:
        """Return the workers that are live, and those that have gone silent lately."""
        return self.filter(expires_at__gt=now)

    def live(self, now: int) -> Self:
        """Return the workers whose heartbeat is not late."""
        return self.listed(now).exclude(late_at__lt=now)


class Worker(PinnedModel):
    """A `durable_worker` process, as it last described itself."""

    id = models.CharField(primary_key=True, max_length=32)
    host = models.TextField()
    pid = models.BigIntegerField()
    # Empty if the worker serves every queue.
    queues = JSONTextField()
    # The workflows that the worker has code for, each as "name:version".
    workflows = JSONTextField()
    # The latest format of runs that the worker knows.
    format = models.SmallIntegerField()
    concurrency = models.BigIntegerField()
    # How many of its `concurrency` step slots are in use. An async step takes none.
    busy = models.IntegerField()
    # How many passes are in flight.
    passes = models.IntegerField(db_default=0)
    # The oldest of those passes: each run's "id", "workflow" and running "steps", and the step "slots" that it holds.
    # "attempts" has the name, path and start of each step that has been running for a while.
    running = JSONTextField()
    # The worker is finishing the steps in flight, and claims no more runs.
    stopping = models.BooleanField()
    started_at = InstantField()
    beat_at = InstantField()
    # When the worker counts as silent, unless it has written again.
    late_at = InstantField(db_default=0)
    # The last heartbeat plus twice the worker's lease length.
    expires_at = InstantField()

    objects = WorkerQuerySet.as_manager()

    class Meta(PinnedModel.Meta):
        db_table = "durable_workers"
        ordering = ["started_at", "id"]
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.host}:{self.pid}"

    def is_late(self, now: int) -> bool:
        return instants.from_datetime(self.late_at) < now

    def serves(self, queue: str) -> bool:
        return not self.stopping and (not self.queues or queue in self.queues)

    def can_take(self, work: Requirements) -> bool:
        has_code = f"{work.workflow}:{work.version}" in self.workflows and work.format <= self.format
        return has_code and self.serves(work.queue)


def missing_requirement(workers: Sequence[Worker], work: Requirements) -> Literal["worker", "queue", "code"] | None:
    """Return what is missing for one of these workers to take `work`, or None if one can.

    "worker" means that none is claiming, "queue" that none serves the queue, and "code" that none of those that do has
    the code.
    """
    if any(each.can_take(work) for each in workers):
        return None
    if all(each.stopping for each in workers):
        return "worker"
    return "code" if any(each.serves(work.queue) for each in workers) else "queue"
