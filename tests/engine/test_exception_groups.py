"""Retrying a step that raises an exception group."""

import asyncio

import pytest

from django_durable import ConfigError, PayloadError, current_step, start, step, workflow


def group(*members):
    return ExceptionGroup("several", members)


def test_an_error_inside_a_task_group_is_retried(durable):
    async def fetch():
        if current_step().attempt == 1:
            raise ConnectionError

    @step(retries=1, retry_on=ConnectionError)
    async def fetch_all():
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(fetch())
        return current_step().attempt

    run = start(workflow(lambda ctx: ctx.step(fetch_all)))
    durable.advance("1m")
    assert run.wait().result == 2


@pytest.mark.parametrize(
    ("retry_on", "error", "attempts"),
    [
        (ConnectionError, group(ConnectionResetError(), group(group(ConnectionError()))), 2),
        ((ConnectionError, KeyError), group(ConnectionError(), KeyError()), 2),
        (ConnectionError, group(ConnectionError(), KeyError()), 1),
        (ConnectionError, group(ConnectionError(), group(ConnectionError(), KeyError())), 1),
        (ExceptionGroup, group(KeyError()), 2),
        (Exception, group(KeyError()), 2),
        (Exception, group(KeyError(), PayloadError()), 1),
        (ExceptionGroup, group(KeyError(), group(ConfigError())), 1),
    ],
)
def test_a_group_is_retried_if_it_or_every_member_matches_and_none_is_hopeless(durable, retry_on, error, attempts):
    @step(retries=1, retry_on=retry_on)
    def fail():
        raise error

    run = start(workflow(lambda ctx: ctx.step(fail)))
    durable.advance("1m")
    assert (run.wait().status, run.checkpoints.get().attempts) == ("failed", attempts)
