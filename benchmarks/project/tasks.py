"""The task of the `tasks` workload. It needs Django 6."""

from django.tasks import task

from benchmarks.steps import advance


@task
def one_task(value: int) -> int:
    return advance(value)
