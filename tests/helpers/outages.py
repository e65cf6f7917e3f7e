"""Time that passes under the test kit while nothing runs."""

from django_durable import db, instants, parse_duration


def without_a_worker(durable, duration):
    durable._clock.move_to(db.now() + instants.span(parse_duration(duration)))
