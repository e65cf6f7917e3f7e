"""Repairs of runs that the released code itself has stored."""

from django_durable import get_run, retry, rewind, tick
from django_durable.models import Approval
from tests.app.flows.worker import mark
from tests.helpers.releases import migrate

CODE = """
from django_durable import current_step, workflow
from tests.app.models import Mark

def send(what):
    first = Mark.objects.get_or_create(key=f"{what} {current_step().idempotency_key}")[1]
    if what != "fine" and (first or not Mark.objects.filter(key="mended").exists()):
        raise ConnectionError
    return what

@workflow
def letter(ctx, what):
    return ctx.step(send, what)

@workflow
def old(ctx, kind):
    if kind == "child":
        return ctx.start_child(letter, kind).wait()
    if kind == "map":
        return ctx.map(letter, ["fine", kind, "fine"], concurrency=1)
    if kind == "withdrawn":
        return ctx.request_approval("Go?").close()
    try:
        return ctx.step(send, kind)
    finally:
        ctx.step(send, "fine")
"""
KINDS = ["child", "map", "finally", "withdrawn"]


def test_they_are_retried_with_their_keys_and_rewound(released):
    # A step succeeds only under a key that it has had before.
    released(f"exec({CODE!r}, {{}})", f"for each in {KINDS}: durable.start('old', each, run_id=each)", "durable.tick()")
    migrate(), exec(CODE, {}), mark("mended")
    assert retry("child") and retry("map") and retry("finally", force=True)
    rewind("withdrawn", 2)
    assert Approval.objects.get().status == "open"
    tick()
    assert [get_run(each).result for each in KINDS] == ["child", ["fine", "map", "fine"], "finally", None]
