"""A subject is one object: told apart from another database's, and found through any of its classes."""

import pytest

from django_durable import forget, get_run, schedule, signal_with_start, start
from django_durable.models import BufferedSignal, Run, Schedule
from tests.app.models import Mark, Place, Restaurant

pytestmark = pytest.mark.django_db(databases=["default", "other"])


def begin(subject, id):
    signal_with_start("quick", run_id=id, token=id, subject=subject, restart=True)
    schedule(id, "quick", every="1h", subject=subject)


def left():
    rows = (
        Run.objects.values_list("pk"),
        Schedule.objects.values_list("pk"),
        BufferedSignal.objects.values_list("token"),
    )
    return [[key for (key,) in each] for each in rows]


@pytest.mark.parametrize("by", ["function", "command"])
def test_an_object_with_the_same_key_in_another_database_is_another_subject(run_it, by):
    ada, bob = Mark.objects.create(pk=7, key="ada"), Mark.objects.using("other").create(pk=7, key="bob")
    begin(ada, "ada"), begin(bob, "bob")
    assert (get_run("ada").subject.key, get_run("bob").subject.key) == ("ada", "bob")
    forget(bob) if by == "function" else run_it("forget app.Mark 7 --database other --noinput")
    assert left() == [["ada"]] * 3


class Replica:
    def db_for_write(self, model, **hints):
        return "default"


def test_an_object_that_was_read_from_a_replica_is_the_same_subject(settings):
    copy = Mark.objects.using("other").create(pk=7)
    settings.DATABASE_ROUTERS = [Replica()]
    start("quick", subject=copy)
    assert forget(Mark.objects.create(pk=7)) == 1


def test_a_run_that_was_stored_with_no_database_is_still_found():
    bob = Mark.objects.using("other").create()
    start("quick", subject=bob)
    Run.objects.update(subject_db=None)
    assert forget(bob) == 1


@pytest.mark.parametrize(("started_with", "forgotten_as"), [(Restaurant, Place), (Place, Restaurant)])
def test_an_object_is_found_through_its_parent_class_and_its_subclass(started_with, forgotten_as):
    pk = Restaurant.objects.create().pk
    begin(started_with.objects.get(pk=pk), "own"), begin(Restaurant.objects.create(), "another")
    assert type(get_run("own").subject) is started_with
    assert (forget(forgotten_as.objects.get(pk=pk)), left()) == (1, [["another"]] * 3)
