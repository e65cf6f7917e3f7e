"""What many tests say again and again."""

from django_durable import start, workflow
from tests.app.models import Mark


def job(fn, input=None):
    return start(workflow(name="job")(fn), input)


def marks():
    return list(Mark.objects.order_by("pk").values_list("key", flat=True))
