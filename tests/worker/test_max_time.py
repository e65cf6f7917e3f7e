"""`durable_worker --max-time`."""

from io import StringIO

import pytest
from django.core.management import CommandError, call_command
from hypothesis import given
from hypothesis import strategies as st

from django_durable import get_run, start, workflow
from django_durable.worker.max_time import MaxTime
from tests.app.flows.worker import mark
from tests.helpers.shorthand import marks


def test_a_worker_with_endless_work_stops_and_hands_its_run_back(transactional_db):
    @workflow
    def endless(ctx):
        for number in range(40_000):
            ctx.step(mark, str(number))

    run = endless.start()
    call_command("durable_worker", "--once", "--max-time", "2s", stdout=StringIO())
    left = get_run(run.id)
    assert (left.status, left.crashes) == ("pending", 0)
    assert 0 < len(marks()) == left.checkpoints.count()


def test_once_still_exits_as_soon_as_nothing_is_due(transactional_db):
    run = start("quick")
    call_command("durable_worker", "--once", "--max-time", "1 day", stdout=StringIO())
    assert get_run(run.id).status == "completed"


@pytest.mark.parametrize("arguments", [["0s"], ["50"], ["soon"], ["5s", "--reload"]])
def test_a_time_that_cannot_be_kept_is_refused(db, arguments):
    with pytest.raises(CommandError):
        call_command("durable_worker", "--max-time", *arguments)


@given(st.floats(0.01, 1e5), st.floats(0, 100), st.floats(0, 1e5))
def test_some_time_is_left_for_work_and_enough_for_the_longest_step(seconds, start_up, longest):
    limit = MaxTime(0, seconds, start_up)
    assert seconds / 4.001 < limit.stop_at(longest) < limit.ends_at <= seconds
    if longest < 0.4 * limit.ends_at:
        assert limit.stop_at(longest) + longest < limit.ends_at
