"""Clocks that disagree, and time zone settings."""

import time
from datetime import UTC, datetime, timedelta

import pytest
import time_machine
from django.utils import timezone

from django_durable import get_run, start, tick, workflow
from django_durable.models import Run
from django_durable.testing import Harness
from tests.helpers.processes import PATIENCE, in_thread


def off_by(minutes):
    return time_machine.travel(time.time() + minutes * 60)


@pytest.mark.django_db(transaction=True)
def test_fast_clock_wakes_nothing_early_and_steals_no_lease(postgres_only, gate):
    sleeper = start("naps", "2m")
    tick()
    start("gated", gate.path)
    holder = in_thread(tick)
    gate.reached()
    with off_by(5):
        assert tick() == 0
        # Not even when something else makes the run due.
        Run.objects.filter(pk=sleeper.id).update(due_at=0)
        assert tick() == 1
    gate.open()
    assert (holder.result(PATIENCE), get_run(sleeper.id).status) == (1, "suspended")


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("minutes", [-5, 5])
def test_wake_time_is_by_the_databases_clock(postgres_only, minutes):
    before = timezone.now()
    with off_by(minutes):
        run = start("naps", "2m")
        assert tick() == 1
    assert before <= run.checkpoints.get().wake_at - timedelta(minutes=2) <= timezone.now()


@pytest.mark.parametrize("use_tz", [True, False])
@pytest.mark.parametrize("night", [datetime(2030, 3, 31, 0, 30, tzinfo=UTC), datetime(2030, 10, 27, 0, 30, tzinfo=UTC)])
def test_sleep_across_a_daylight_saving_change_lasts_its_duration(db, settings, use_tz, night):
    settings.TIME_ZONE, settings.USE_TZ = "Europe/Paris", use_tz

    @workflow
    def overnight(ctx):
        began = ctx.now()
        ctx.sleep("1h")
        ctx.sleep_until(ctx.now())
        return timezone.is_aware(began), ctx.step(time.time)

    with time_machine.travel(night.timestamp(), tick=False), Harness() as durable:
        run = start(overnight)
        assert durable.advance("59m 59s") == 1
        assert durable.advance("1s") == 1
    assert get_run(run.id).result == [use_tz, night.timestamp() + 3600]
    assert timezone.is_aware(run.checkpoints.all()[1].wake_at) == use_tz
