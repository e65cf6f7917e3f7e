"""A filter on a time gives the right rows, or an error."""

import pickle
from datetime import date, datetime, timedelta

import pytest
from django.core.exceptions import FieldError
from django.db.models import F, OuterRef, Subquery, Value
from django.db.models.functions import Now
from django.utils import timezone

from django_durable import start
from django_durable.models import Run


@pytest.fixture
def run(db):
    return start("quick")


@pytest.mark.parametrize("past", [date(2000, 1, 1), "2000-01-01", "2000-01-01 10:00Z", datetime(2000, 1, 1)])
def test_a_date_or_its_text_is_compared_as_a_time(run, past):
    tomorrow = (timezone.now() + timedelta(days=2)).date()
    assert not Run.objects.filter(created_at__lt=past).exists()
    assert Run.objects.filter(created_at__gt=past, created_at__range=(past, tomorrow)).exists()


@pytest.mark.parametrize(
    "condition",
    [
        {"created_at__lt": Now()},
        {"created_at__lt": Now() - timedelta(days=30)},
        {"created_at__range": (Now(), Now())},
        {"created_at__lt": Value(date(2000, 1, 1))},
        {"created_at__lt": F("due_at") - timedelta(days=1)},
        {"created_at__lt": 946684800.5},
        {"created_at__lt": timedelta(days=1)},
        {"created_at__startswith": "17"},
        {"created_at__year": 2030},
    ],
    ids=str,
)
def test_what_cannot_be_compared_is_refused(run, condition):
    with pytest.raises((FieldError, TypeError)):
        list(Run.objects.filter(**condition))


def test_our_own_times_can_be_compared_with_each_other(run):
    own = Subquery(Run.objects.filter(pk=OuterRef("pk")).values("created_at")[:1])
    found = Run.objects.filter(created_at__lte=F("due_at"), created_at=own, created_at__in=[run.created_at])
    assert list(pickle.loads(pickle.dumps(found))) == [run]
