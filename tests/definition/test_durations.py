"""Durations as people type them."""

from contextlib import suppress
from datetime import timedelta

import pytest
from django.utils.duration import duration_iso_string, duration_string
from hypothesis import given
from hypothesis import strategies as st

from django_durable import ConfigError, SignalTimeoutError, create_workflow, parse_duration, start, step, workflow

SPELLINGS = {
    "weeks": ["w", "wk", "wks", "week", "weeks"],
    "days": ["d", "day", "days"],
    "hours": ["h", "hr", "hrs", "hour", "hours"],
    "minutes": ["min", "mins", "minute", "minutes"],
    "seconds": ["s", "sec", "secs", "second", "seconds"],
    "milliseconds": ["ms", "msec", "millisecond", "milliseconds"],
}


@pytest.mark.parametrize(
    ("written", "seconds"),
    [
        ("500ms", 0.5),
        ("30s", 30),
        ("15m", 900),
        ("2h", 7200),
        ("7d", 604_800),
        ("7 days", 604_800),
        ("2 weeks", 1_209_600),
        ("1.5h", 5400),
        (".5h", 1800),
        ("1h 30m", 5400),
        ("1h30m", 5400),
        ("1H 30M", 5400),
        ("1D 30M", 88_200),
        ("5M 30S", 330),
        ("1 hour, 30 minutes", 5400),
        ("1 Hour AND 30 Mins", 5400),
        ("  2 \t HOURS\n", 7200),
        ("2\N{NO-BREAK SPACE}h", 7200),
        ("PT30M", 1800),
        (" pt1h30m ", 5400),
        ("P1DT2H", 93_600),
        ("PT0,5S", 0.5),
        ("PT0S", 0),
        ("P2W", 1_209_600),
        ("P1W1DT1S", 691_201),
        ("01:30:00", 5400),
        ("0:00:01.5", 1.5),
        ("36:00:00", 129_600),
        ("1 02:00:00", 93_600),
        ("1 day, 2:00:00", 93_600),
        ("2  Days 02:00:00", 180_000),
        ("0s", 0),
        ("36525d", 3_155_760_000),
        (timedelta(minutes=5), 300),
        (1500, 1.5),
        (0.5, 0.0005),
        (0, 0),
    ],
)
def test_a_duration_is_read_as_written(written, seconds):
    assert parse_duration(written) == timedelta(seconds=seconds)


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("", "is empty"),
        ("  ", "is empty"),
        ("5", "has no unit"),
        ("1.5", "has no unit"),
        ("1h30", "has no unit after 30"),
        ("1,5h", "has a comma inside a number"),
        ("1,000ms", "has a comma inside a number"),
        ("1M", "minutes or months"),
        ("1M 2h", "minutes or months"),
        ("1M 2d 3h", "minutes or months"),
        ("1 month", "months or years"),
        ("3mo", "months or years"),
        ("1y", "months or years"),
        ("2 Years", "months or years"),
        *[(text, "months or years") for text in ("P1M", "P1Y", "p1y2m3dt4h", "P1MT1M")],
        *[(text, "is ambiguous") for text in ("01:30", "1:30", "1 02:00", "1 day, 2:00", "01:30.5")],
        *[(text, "negative") for text in ("-PT1H", "-01:30:00", "-1 day, 23:00:00", "1 -02:00:00")],
        *[(text, "over 100 years") for text in ("P36526D", "P5000W5000D", f"P{'9' * 99}W", f"{'9' * 99}:00:00")],
        *[(text, "is not a duration") for text in ("P", "PT", "P1", "P1H", "PT-1H", "1 30", "1:2:3:4", "1h 2:00:00")],
        ("1 fortnight", "unknown unit 'fortnight'"),
        ("2 business days", "unknown unit 'business'"),
        ("1h 2h", "same unit twice"),
        ("-1s", "is negative"),
        (-1, "is negative"),
        (timedelta(seconds=-1), "is negative"),
        ("36526d", "over 100 years"),
        ("9" * 150 + "w", "over 100 years"),
        (timedelta.max, "over 100 years"),
        (10**400, "over 100 years"),
        *[(text, "is not a duration") for text in ("h", "1h -30m", "2d ago", "1.5.5h", "inf", "nan s")],
        *[(value, "is not a duration") for value in (float("nan"), float("inf"), True, False, None, b"1h", [1])],
        ("9" * 5000 + "s", "is not a duration"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_what_could_be_misread_is_refused_with_its_cause_and_the_valid_forms(written, cause):
    with pytest.raises(ConfigError, match=f'{cause}.*"7 days" or "1h 30m"'):
        parse_duration(written)


@given(st.dictionaries(st.sampled_from(list(SPELLINGS)), st.integers(0, 4000), min_size=1), st.data())
def test_any_spelling_of_any_units_adds_up_exactly(amounts, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    parts = [f"{amount}{draw('', ' ', '  ')}{draw(*SPELLINGS[unit])}" for unit, amount in amounts.items()]
    text = draw("", " ") + draw("", " ", ", ", " and ").join(parts) + draw("", " ", "\n")
    assert parse_duration(draw(str.lower, str.upper, str.title)(text)) == timedelta(**amounts)


@given(st.integers(0, 3_155_760_000 * 10**6))
def test_a_fraction_is_exact_to_the_microsecond(microseconds):
    whole, fraction = divmod(microseconds, 10**6)
    assert parse_duration(f"{whole}.{fraction:06}s") == timedelta(microseconds=microseconds)


@given(st.timedeltas(timedelta(), timedelta(days=36525)), st.sampled_from([str, duration_string, duration_iso_string]))
def test_what_python_and_django_write_is_read_back_exactly(duration, write):
    assert parse_duration(write(duration)) == duration


@given(st.text() | st.text("0123456789.,-: hmsMdwePTDW") | st.floats() | st.integers() | st.timedeltas())
def test_anything_is_either_a_duration_within_the_limits_or_a_config_error(value):
    with suppress(ConfigError):
        assert timedelta() <= parse_duration(value) <= timedelta(days=36525)


def test_a_number_is_refused_in_a_definition_unless_it_is_zero():
    for define in (lambda n: step(backoff=n), lambda n: create_workflow(f"w{n}").wait_for_signal("a", "t", timeout=n)):
        define(0)
        with pytest.raises(ConfigError, match="seconds or as milliseconds"):
            define(30)


def test_a_number_is_refused_as_a_timeout(durable):
    run = start(workflow(lambda ctx: ctx.wait_for_signal("token", timeout=30))).wait()
    assert run.error.startswith("ConfigError: The duration 30 has no unit")
    assert not run.checkpoints.exists()
    with pytest.raises(ConfigError, match="has no unit"):
        run.wait(30)


@pytest.mark.parametrize("past", [-5, -0.5, timedelta(hours=-1)])
def test_a_computed_negative_duration_has_elapsed(durable, past):
    @workflow
    def flow(ctx):
        ctx.sleep(past)
        try:
            ctx.wait_for_signal("token", timeout=past)
        except SignalTimeoutError:
            return "elapsed"

    run = start(flow)
    assert durable.drain() == 1
    assert run.wait().result == "elapsed"


@pytest.mark.parametrize("written", ["soon", "-1s", "5", "101 years"])
def test_a_bad_duration_fails_the_run_and_records_no_sleep(durable, written):
    run = start(workflow(lambda ctx: ctx.sleep(written))).wait()
    assert run.error.startswith(f"ConfigError: The duration {written!r}")
    assert not run.checkpoints.exists()
