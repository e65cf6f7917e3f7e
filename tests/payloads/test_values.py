"""What is stored, and what comes back."""

import enum
import json
import uuid
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, date, datetime, timedelta, tzinfo
from decimal import Decimal
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import pydantic
import pytest
from django.db.models import QuerySet
from django.http import QueryDict
from hypothesis import given
from hypothesis import strategies as st

from django_durable import PayloadError, StepError, get_run, signal, start, step, workflow
from django_durable.models import Run
from django_durable.payloads import UNTYPED, codec_for
from tests.app.models import Mark


class Size(enum.Enum):
    LARGE = "l"


@dataclass
class Line:
    price: Decimal
    size: Size = Size.LARGE


class Address(TypedDict):
    since: date
    floor: NotRequired[int]


class Customer(pydantic.BaseModel):
    lines: list[Line]
    id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)


@dataclass
class Yes:
    id: int


@dataclass
class No:
    id: int


class Hidden(pydantic.BaseModel):
    secret: str = pydantic.Field("", exclude=True)


class Foreign(tzinfo):
    def utcoffset(self, moment):
        return timedelta(hours=1)


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


@pytest.fixture
def passes(durable):
    """Runs a step that returns a value, then replays. Gives the run, what each pass saw, and the step's calls."""

    def run(value, annotation=Any):
        seen, calls = [], []

        @step(retries=3)
        def produce() -> annotation:
            calls.append(1)
            return value

        @workflow(name=str(uuid.uuid4()))
        def twice(ctx):
            seen.append(ctx.step(produce))
            ctx.sleep("1s")
            return seen[-1]

        started = start(twice)
        durable.advance("1m")
        return get_run(started.id), seen, len(calls)

    return run


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        *((each, each) for each in [None, 0, "", False, [], {"b": 1, "a": 2}, 1.0, 1e16, -0.0, 10**30, nested(100)]),
        ("nul \0, half \ud800, é 🙂 %s", "nul \0, half \ud800, é 🙂 %s"),
        ((1, 2), [1, 2]),
        ({1: "x"}, {"1": "x"}),
        ({1: "a", "1": "b"}, {"1": "a", "1 (2)": "b"}),
        (Decimal("1.10"), "1.10"),
        (Line(Decimal(1)), {"price": "1", "size": "l"}),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_with_no_annotation_every_pass_gets_the_value_and_everyone_else_its_json(passes, value, stored):
    run, seen, calls = passes(value)
    assert [repr(each) for each in seen] == [repr(value)] * 3
    assert [repr(each) for each in [run.result, run.checkpoints.first().result]] == [repr(stored)] * 2
    assert calls == 1


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Decimal, Decimal("1.10")),
        (datetime, datetime(2030, 1, 2, 3, 4, 5, 6, tzinfo=UTC)),
        (timedelta, timedelta(days=400, microseconds=1)),
        (uuid.UUID, uuid.UUID(int=1)),
        (Size, Size.LARGE),
        (Line | None, Line(Decimal("2.50"))),
        (Address, {"since": date(2020, 2, 29)}),
        (Customer, Customer(lines=[Line(Decimal(1))])),
        (dict[int, tuple[str, Decimal]], {2: ("b", Decimal(1)), 1: ("\0\ud800", Decimal(2))}),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_an_annotation_gives_every_pass_that_type(passes, annotation, value):
    _, seen, _ = passes(value, annotation)
    assert seen == [value] * 3 and {type(each) for each in seen} == {type(value)}


def test_changing_a_result_does_not_change_its_replay(durable):
    @workflow
    def mutates(ctx):
        items = ctx.step(lambda: [1])
        items.append(2)
        ctx.sleep("1s")
        return items

    run = start(mutates)
    durable.advance("1s")
    assert run.wait().result == [1, 2]


UNSTORABLE = {
    "instance": (lambda: {"mark": Mark()}, "app.Mark instance that is not saved at ['mark']"),
    "queryset": (Mark.objects.all, "QuerySet"),
    "nan": (lambda: [float("nan")], "NaN"),
    "decimal nan": (lambda: Line(Decimal("NaN")), "NaN"),
    "set": (lambda: {"a"}, "sorted"),
    "generator": (lambda: iter([]), "list(...)"),
    "object": (object, "cannot be stored"),
    "large": (lambda: "x" * 50_000_000, "2 MiB"),
    "deep": (lambda: nested(101), "100 levels"),
    "path": (lambda: {"file": [Path("a")]}, "type PosixPath at ['file'][0] that would come back as str"),
    "subclass of dict": (lambda: [QueryDict("a=1")], "type QueryDict at [0]"),
    "joined surrogates": (lambda: {"text": "\ud83d\ude00"}, "at ['text']"),
    "foreign zone": (lambda: [datetime(2030, 1, 1, tzinfo=Foreign())], "at [0] that would lose its time zone"),
    "local class": (lambda: [make_dataclass("Local", ["id"])(1)], "Local at [0]"),
    "excluded field": (lambda: Hidden(secret="s"), "at ['secret']"),
}


@pytest.mark.parametrize("case", UNSTORABLE)
def test_what_cannot_be_stored_is_named_everywhere_and_is_not_retried(passes, case):
    make, words = UNSTORABLE[case]
    run, _, calls = passes(make())
    assert (run.status, calls) == ("failed", 1) and run.error.startswith("PayloadError") and words in run.error
    returns = workflow(name="returns")(lambda ctx, value=None: make())
    assert words in start(returns).wait().error
    for call in (lambda: signal("t", make()), lambda: start(returns, make())):
        with pytest.raises(PayloadError) as raised:
            call()
        assert words in str(raised.value)
    assert Run.objects.count() == 2


@pytest.mark.parametrize("annotation", [set[int], list[QuerySet], "Undefined"])
def test_an_annotation_that_could_never_be_stored_is_refused_before_the_step_runs(passes, annotation):
    run, _, calls = passes(None, annotation)
    assert (run.status, calls) == ("failed", 0) and "annotated" in run.error


@pytest.mark.parametrize(("annotation", "value"), [(int, "seven"), (Yes, No(1))])
def test_a_result_that_would_not_come_back_as_itself_fails_the_step(passes, annotation, value):
    run, seen, _ = passes(value, annotation)
    assert (run.status, seen) == ("failed", []) and "annotation" in run.error


@dataclass
class Cart:
    items: list[str] = field(init=False, default_factory=list)


def test_a_field_that_init_does_not_take_comes_back_too(passes):
    cart = Cart()
    cart.items.append("book")
    assert passes(cart, Cart)[1] == [cart] * 3


class Aliased(pydantic.BaseModel, extra="forbid"):
    user_id: int = pydantic.Field(alias="userId")
    id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize(("schema", "item"), [(Customer, {"lines": [{"price": 1}]}), (Aliased, {"userId": 1})])
def test_a_payloads_defaults_are_drawn_once(durable, schema, item, early):
    seen = []

    @workflow
    def reads(ctx):
        seen.append(ctx.wait_for_signal("t", schema=list[schema]))
        ctx.sleep("1h"), ctx.sleep("1h")

    run = start(reads)
    early or durable.drain()
    signal("t", [item])
    durable.advance("2h")
    assert run.wait().status == "completed" and seen == [seen[0]] * 4


def test_a_schema_must_be_a_type(durable):
    run = start(workflow(lambda ctx: ctx.wait_for_signal("t", schema={"a": int}))).wait()
    assert "it is a value, not a type" in run.error


def test_an_input_is_validated_at_the_start_and_its_defaults_are_drawn_once(durable):
    @dataclass
    class Job:
        price: Decimal
        id: uuid.UUID = field(default_factory=uuid.uuid4)

    seen = []

    @workflow
    def typed(ctx, job: Job):
        seen.append(job)
        ctx.sleep("1s")

    with pytest.raises(PayloadError, match="price"):
        start(typed, {"price": "free"})
    run = start(typed, {"price": "1.5"})
    durable.advance("1s")
    assert seen == [Job(Decimal("1.5"), uuid.UUID(run.input["id"]))] * 3
    assert Run.objects.count() == 1


def test_a_stored_value_that_no_longer_fits_blocks_the_run(durable):
    kinds = [str]

    @workflow
    def changes(ctx):
        def produce() -> kinds[0]:
            return "seven"

        ctx.step(produce)
        ctx.sleep("1s")

    run = start(changes)
    durable.drain()
    kinds[0] = int
    durable.advance("1s")
    assert run.wait().status == "blocked" and 'Step "produce" at position 1' in run.error


class Mute(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize("in_step", [True, False])
@pytest.mark.parametrize("error", [ValueError("nul \0 half \ud800"), ValueError("x" * 5_000_000), Mute()], ids=type)
def test_any_exception_fails_the_run_cleanly(durable, error, in_step):
    def fail():
        raise error

    run = start(workflow(name="fails")(lambda ctx: ctx.step(fail) if in_step else fail())).wait()
    assert run.status == "failed" and type(error).__name__ in run.error and len(run.error) < 50_000


def test_a_steps_error_keeps_its_text_exactly(durable):
    def fail():
        raise ValueError("nul \0 half \ud800")

    @workflow
    def catches(ctx):
        try:
            ctx.step(fail)
        except StepError as error:
            return error.message

    assert start(catches).wait().result == "nul \0 half \ud800"


TEXT = st.text(st.characters(exclude_categories=["Cs"]))
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
)


@given(JSON)
def test_any_json_value_comes_back_identical_from_ascii_text(value):
    text = UNTYPED.encode(value, "It")
    restored = UNTYPED.decode(text, "It")
    assert text.isascii() and repr(restored) == repr(json.loads(text)) == repr(value)


@given(st.lists(st.tuples(st.decimals(allow_nan=False, allow_infinity=False), st.datetimes(), st.uuids())))
def test_any_typed_value_comes_back_equal(value):
    codec = codec_for(list[tuple[Decimal, datetime, uuid.UUID]], "It")
    assert codec.decode(codec.encode(value, "It"), "It") == value
