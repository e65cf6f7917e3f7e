"""Workflows for the tests of repairs."""

from django_durable import workflow
from tests.app.models import Mark


def needs_mark():
    return Mark.objects.get(key="mended").key


@workflow
def fails_until_marked(ctx):
    return ctx.step(needs_mark)
