"""Failed runs and workers' rows, for the statistics and the Overview to report."""

from django_durable import db, start, step, workflow
from django_durable.features.monitoring.attention import needing_attention
from django_durable.models import Run
from django_durable.worker.registration import Registration


def charge(message):
    raise ValueError(message)


def fail(*messages, name="pay", at="charge"):
    pay = workflow(name=name)(lambda ctx, given: ctx.step(step(name=given[1])(charge), given[0]))
    return pay, [start(pay, [each, at]) for each in messages]


def attention():
    return set(needing_attention(Run.objects.all(), db.now()).values_list("workflow", flat=True))


def enlist(*queues, stopping=False):
    """A worker's row, with the code that this process has now."""
    Registration(queues, 8).beat([], stopping=stopping)
