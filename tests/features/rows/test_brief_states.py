"""A condition on a watched row is judged against each committed save."""

import uuid
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest
import time_machine
from django.db import transaction
from django.db.models import F, Q
from django.db.models.functions import Now
from django.utils import timezone
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from django_durable import SignalTimeoutError, bounds, get_run
from django_durable.features.rows import snapshots
from django_durable.models import BufferedSignal, Run
from django_durable.payloads import stored
from tests.app.models import Mark, Restaurant
from tests.helpers.shorthand import job

NOON = datetime(2030, 1, 1, 12, 0, 0, 123456, UTC)


@pytest.fixture
def row(durable, settings):
    settings.DURABLE = {**settings.DURABLE, "WATCH": ["app.Place"]}
    return Restaurant.objects.create(name="new")


def waits_for(row, condition):
    model, pk = type(row), row.pk

    def waits(ctx):
        try:
            ctx.wait_until(model, pk, condition, timeout="1d")
        except SignalTimeoutError:
            return "missed"
        return "seen"

    return job(waits)


def save(row, **values):
    for name, value in values.items():
        setattr(row, name, value)
    row.save()


@pytest.mark.parametrize("afterwards", ["changed", "deleted"])
def test_a_state_that_has_passed_before_a_worker_looks_is_seen(durable, row, afterwards):
    run = waits_for(row, Q(name="paid", cuisine=""))
    durable.drain()
    save(row, name="paid")
    row.delete() if afterwards == "deleted" else save(row, name="shipped")
    assert run.wait().result == "seen"
    durable.drain()
    assert not BufferedSignal.objects.exists()


@pytest.mark.parametrize(("paid_after", "result"), [(23, "seen"), (25, "missed")])
def test_while_workers_are_down_only_a_save_before_the_deadline_counts(durable, row, paid_after, result):
    run = waits_for(row, Q(name="paid"))
    durable.drain()
    with time_machine.travel(timezone.now() + timedelta(hours=paid_after)):
        save(row, name="paid"), save(row, name="shipped")
    with time_machine.travel(timezone.now() + timedelta(days=2)):
        assert run.wait().result == result


def test_a_state_from_before_the_wait_does_not_count(durable, row):
    save(row, name="paid"), save(row, name="refunded")
    run = waits_for(row, Q(name="paid"))
    durable.advance("1d")
    assert run.wait().result == "missed"


def test_a_state_that_was_never_committed_or_never_in_the_row_does_not_count(durable, row):
    run = waits_for(row, Q(name="paid"))
    durable.drain()
    with transaction.atomic():
        save(row, name="paid")
        transaction.set_rollback(True)
    row.save(update_fields=["seats"])
    durable.advance("1d")
    assert run.wait().result == "missed"


@pytest.mark.parametrize("condition", [Q(name="paid", mark__key="later"), Q(name="paid", opened_at__lt=Now())])
def test_a_past_state_is_not_combined_with_other_rows_or_with_the_time(durable, row, condition):
    save(row, mark=Mark.objects.create(key="earlier"), opened_at=datetime(2000, 1, 1, tzinfo=UTC))
    run = waits_for(row, condition)
    durable.drain()
    save(row, name="paid"), save(row, name="shipped")
    Mark.objects.update(key="later")
    durable.drain()
    assert get_run(run.pk).status == "suspended"


def test_a_long_column_is_left_out_and_the_admin_shows_no_snapshot(durable, row, admin_client):
    run = waits_for(row, Q(name="paid"))
    durable.drain()
    save(row, name="paid", notes="x" * (bounds.WATCHED_COLUMN_LENGTH + 1)), save(row, name="shipped")
    assert BufferedSignal.objects.first().payload["app_place.notes"] is False
    assert "shipped" not in admin_client.get("/admin/django_durable/bufferedsignal/").text
    assert run.wait().result == "seen"


class ToOther:
    def db_for_write(self, model, **hints):
        return "other" if model is Mark else None


@pytest.mark.django_db(databases=["default", "other"])
def test_a_row_in_another_database_is_judged_too(durable, settings):
    settings.DATABASE_ROUTERS = [ToOther()]
    settings.DURABLE = {**settings.DURABLE, "WATCH": ["app.Mark"]}
    row = Mark.objects.create()
    run = waits_for(row, Q(key="paid"))
    durable.drain()
    save(row, key="paid"), save(row, key="shipped")
    assert run.wait().result == "seen"


@pytest.mark.parametrize(("format", "status"), [(3, "failed"), (2, "suspended")])
def test_a_model_that_is_not_watched_needs_a_recheck(durable, format, status):
    run = waits_for(Mark.objects.create(), Q(key="paid"))
    Run.objects.update(format=format)
    durable.drain()
    assert get_run(run.pk).status == status
    assert ('Add "app.Mark" to DURABLE["WATCH"]' in get_run(run.pk).error) == (format == 3)


VALUES = {
    "name": ["", "paid", "it's", "10", 'Zoë \\ " %s', "NULL"],
    "seats": [None, 0, -3, 10, 9],
    "rating": [0.0, 0.1 + 0.2, 0.3, -1e300, 2.0],
    "price": [Decimal("0"), Decimal("9.50"), Decimal("10.00")],
    "is_open": [False, True],
    "opened_at": [None, NOON, NOON + timedelta(microseconds=1)],
    "opened_on": [None, date(2030, 1, 1), date(2029, 12, 31)],
    "wait": [None, timedelta(0), timedelta(days=1, microseconds=1)],
    "code": [None, uuid.UUID(int=1), uuid.UUID(int=2**127)],
    "logo": [None, b"", b"\x00\xff"],
    "cuisine": ["", "thai"],
}
comparisons = st.one_of(
    *(
        st.builds(
            lambda value, lookup, name=name: Q(**{name if value is None else f"{name}__{lookup}": value}),
            st.sampled_from(values),
            st.sampled_from(["exact", "gt", "lte"]),
        )
        for name, values in VALUES.items()
    ),
    st.sampled_from(
        [
            Q(seats__gt=F("price")),
            Q(name__icontains="AI"),
            Q(seats__in=[9, 10]),
            Q(opened_at__date=date(2030, 1, 1)),
            Q(extras__size__gte=2),
            Q(extras__has_key="size"),
            Q(mark=None),
        ]
    ),
)


@hypothesis_settings(max_examples=250)
@given(
    values=st.fixed_dictionaries({name: st.sampled_from(values) for name, values in VALUES.items()}),
    extras=st.sampled_from([{}, {"size": 1}, {"size": 3}]),
    condition=st.one_of(
        comparisons, comparisons.map(lambda each: ~each), st.builds(Q.__or__, comparisons, comparisons)
    ),
)
def test_a_condition_says_of_a_snapshot_what_it_says_of_the_row(db, values, extras, condition):
    pk = Restaurant.objects.create(**values, extras=extras).pk
    snapshot = stored.loads(snapshots.query_for(Restaurant, pk, "default").get())
    expected = Restaurant.objects.filter(condition, pk=pk).exists()
    assert snapshots.Condition(Restaurant, condition, "default").matches(snapshot) == expected
