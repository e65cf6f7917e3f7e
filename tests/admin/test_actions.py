"""What the admin's actions ask first, refuse, and write to the log."""

import re
from functools import partial
from html import unescape

import pytest
from pydantic import BaseModel

from django_durable import ChildError, cancel, get_run, mint_webhook, revoke_webhook, signal, start, step, workflow
from django_durable.features.repairs.admin import bulk_progress
from django_durable.models import BufferedSignal, Run, Webhook
from tests.helpers.admin import ADMIN, hidden, listed, log, page_of, reasons


class Verdict(BaseModel):
    approved: bool
    reviewer: str


@pytest.mark.parametrize(
    ("action", "fields"),
    [("mint", {"token": "t"}), ("signal", {"token": "t", "payload": "1"}), ("cancel", {"compensate": "on"})],
)
def test_going_back_to_a_form_and_sending_it_again_does_nothing(durable, admin_client, action, fields):
    start("collects", "t", run_id="r")
    durable.drain()
    link = unescape(re.search(f'href="({page_of("r", action)}[^"]*)"', admin_client.get(page_of("r")).text)[1])
    for is_again in (False, True):
        form = admin_client.get(link)
        answer = admin_client.post(link, {**hidden(form), **fields}, follow=True)
        assert ("already sent" in form.text, "already sent" in answer.text) == (is_again, is_again)
    assert len(log()) == 1 and Webhook.objects.count() <= 1 and not BufferedSignal.objects.exists()


def test_a_form_that_was_refused_can_be_corrected_and_sent(durable, admin_client):
    limited = workflow(name="limited")(lambda ctx: ctx.on_update("limit"))
    limited.validator("limit")(lambda run, payload: payload > 0)
    run = start(limited, run_id="r")
    send = partial(admin_client.post, page_of("r", "update"))
    assert "The validator refused it. Nothing was changed." in send({"name": "limit", "payload": "0", "key": "k"}).text
    send({"name": "limit", "payload": "5", "key": "k"})
    assert (run.wait().result, len(log())) == (5, 1)


def test_with_no_worker_a_run_is_woken_or_cancelled_once_even_from_two_pages(durable, admin_client):
    start(workflow(name="books")(lambda ctx: (ctx.compensate(print), ctx.sleep("1h"))), run_id="r")
    durable.drain()
    for action, fields, why in [
        ("wake", {"position": 1}, "already due"),
        ("cancel", {}, "already being"),
    ]:
        answers = [admin_client.post(page_of("r", action), {**fields, "key": key}, follow=True) for key in "ab"]
        assert why in answers[1].text and "Nothing was changed" in answers[1].text
    assert log() == [("r", "Woken."), ("r", "Asked it to run its undo steps, and then to be cancelled.")]


@pytest.mark.parametrize("action", ["signal", "update", "mint", "cancel", "retry", "wake", "approve"])
def test_a_form_sent_after_its_run_ended_says_so_and_changes_nothing(durable, admin_client, action):
    cancel(start("awaits", "t", run_id="r").id)
    fields = {"token": "t", "name": "n", "payload": "1", "position": 1, "index": 0}
    answer = admin_client.post(page_of("r", action), fields, follow=True)
    why = "To do a part of it again, rewind it." if action == "retry" else "The run has ended (cancelled)."
    assert f"{why} Nothing was changed." in answer.text
    assert not (log() or BufferedSignal.objects.exists() or Webhook.objects.exists())


def test_a_runs_page_says_why_each_missing_action_is_missing(durable, client, staff):
    start("naps", "1h", run_id="asleep"), start("quick", run_id="done")
    durable.drain()
    client.force_login(staff("operator", "view_run", "change_run"))
    assert reasons(client.get(page_of("asleep"))) == {
        "Retry": "It is suspended, and has nothing to retry. To do a part of it again, rewind it.",
        "Rewind": "You lack the permission rewind_run.",
        "Dismiss": "The run has not failed.",
        "Forget subject": "The run has no subject.",
        "Send signal, Send update": "You lack the permission send_signal.",
        "Mint webhook": "You lack the permission add_webhook.",
    }
    assert reasons(client.get(page_of("done"))) == {
        "Retry": "It is completed, and has nothing to retry. To do a part of it again, rewind it.",
        "Rewind": "You lack the permission rewind_run.",
        "Dismiss, Send signal, Send update, Mint webhook, Cancel run": "The run has ended (completed).",
        "Forget subject": "The run has no subject.",
    }


@pytest.mark.parametrize(("how", "words"), [("undoes", "with undo steps: refund"), ("catches", "may have acted")])
def test_retrying_a_child_whose_parent_has_acted_must_be_confirmed(durable, admin_client, how, words):
    @workflow
    def orders(ctx):
        ctx.compensate(step(name="refund")(int))
        try:
            ctx.start_child("fails_at_first").wait()
        except ChildError:
            if how == "undoes":
                raise

    parent = start(orders)
    durable.drain()
    child = parent.children.get()
    form = admin_client.post(f"{ADMIN}/run/", {"action": "retry_selected", "_selected_action": child.pk})
    assert "1 run was left alone" in admin_client.post(f"{ADMIN}/run/", hidden(form), follow=True).text
    question = admin_client.post(page_of(child.pk, "retry"))
    assert words in question.text and get_run(child.pk).status == "failed" and not log()
    admin_client.post(page_of(child.pk, "retry"), hidden(question))
    assert child.wait().status == "completed" and log() == [(child.pk, "Retried.")]


@pytest.mark.parametrize("shape", ["alone", "branch", "async"])
def test_a_waits_schema_is_shown_and_checked_before_anything_is_sent(durable, admin_client, shape):
    ran = []

    def alone(ctx):
        ctx.step(step(name="first")(lambda: ran.append(1)))
        return ctx.wait_for_signal("approve", schema=Verdict).reviewer

    def branch(ctx):
        return ctx.race({"late": partial(ctx.sleep, "1h"), "verdict": partial(alone, ctx)})[1]

    async def awaits_it(ctx):
        await ctx.step(step(name="first")(lambda: ran.append(1)))
        return (await ctx.wait_for_signal("approve", schema=Verdict)).reviewer

    run = start(workflow({"alone": alone, "branch": branch, "async": awaits_it}[shape]), run_id="r")
    durable.drain()
    form = admin_client.get(page_of("r", "signal")).text
    assert "must fit Verdict" in form and "reviewer" in form
    misfit = admin_client.post(page_of("r", "signal"), {"token": "approve", "payload": "null"})
    assert "does not fit Verdict" in misfit.text and "must fit Verdict" in misfit.text
    position = run.checkpoints.get(kind="signal").position
    click = admin_client.post(page_of("r", "approve"), {"position": position, "index": 0}, follow=True)
    assert "reviewer: Field required" in click.text and not log()
    admin_client.post(page_of("r", "signal"), {"token": "approve", "payload": '{"approved": true, "reviewer": "Al"}'})
    assert (run.wait().result, ran) == ("Al", [1])


def test_a_signal_can_be_sent_where_the_workflows_code_is_missing(durable, admin_client, redeploy):
    typed = workflow(name="typed")(lambda ctx: ctx.wait_for_signal("t", schema=int))
    start(typed, run_id="r")
    durable.drain()
    redeploy(typed)
    admin_client.post(page_of("r", "signal"), {"token": "t", "payload": "null"})
    assert get_run("r").checkpoints.get().status == "completed"


def test_an_update_is_checked_against_its_schema_and_an_unknown_name_must_be_confirmed(durable, admin_client):
    start(workflow(name="limited")(lambda ctx: ctx.on_update("limit", schema=int)), run_id="r")
    durable.drain()
    send = partial(admin_client.post, page_of("r", "update"))
    assert "does not fit int" in send({"name": "limit", "payload": '"many"'}).text
    question = send({"name": "limt", "payload": "1"})
    assert "Nothing in this run waits for an update named “limt”" in question.text
    assert "“lmit”" in send({**hidden(question), "name": "lmit", "payload": "1"}).text and not log()
    send({**hidden(question), "name": "limt", "payload": "1"})
    assert BufferedSignal.objects.get().run_id == "r"


def test_an_action_on_a_token_is_logged_on_the_run_that_waits_on_it(durable, admin_client):
    start("awaits", "mine", run_id="here"), start("awaits", "theirs", run_id="there")
    durable.drain()
    admin_client.post(page_of("here", "mint"), {"token": "theirs"})
    admin_client.post(f"{ADMIN}/webhook/add/", {"token": "theirs"})
    for _ in range(2):
        admin_client.post(f"{ADMIN}/webhook/{Webhook.objects.first().pk}/revoke/")
    admin_client.post(page_of("here", "signal"), {"token": "theirs", "payload": "1"})
    assert [(run_id, text.split()[0]) for run_id, text in log()] == [
        ("there", verb) for verb in ("Minted", "Minted", "Revoked", "Sent")
    ]


def test_a_hook_stays_on_the_page_that_it_was_minted_from(durable, admin_client):
    run = start("awaits", "t", run_id="r")
    durable.drain()
    admin_client.post(page_of("r", "mint"), {"token": "t"})
    signal("t")
    run.wait()
    hook = Webhook.objects.get()
    assert hook.token in admin_client.get(page_of("r")).text
    admin_client.post(f"{ADMIN}/webhook/{hook.pk}/revoke/")
    assert log()[-1] == ("r", "Revoked a webhook for “t”. Its URL now answers 410.")


def test_a_run_needs_attention_while_every_hook_that_it_waits_on_is_revoked(durable, admin_client):
    revoke_webhook(mint_webhook("t").token)
    durable.advance("1s")
    start("awaits", "t", run_id="minted"), start(workflow(name="own")(lambda ctx: ctx.webhook().wait()), run_id="own")
    durable.drain()
    first, second = mint_webhook("t"), mint_webhook("t")
    flagged = partial(listed, admin_client, attention="needed")
    assert flagged() == set()
    for hook, expected in [(first, set()), (second, {"minted"}), (Webhook.objects.get(run="own"), {"minted", "own"})]:
        revoke_webhook(hook.token)
        assert flagged() == expected
    assert "The webhook that it waits on was revoked" in admin_client.get(page_of("own")).text
    mint_webhook("t"), cancel("own")
    assert flagged() == set()


@pytest.mark.parametrize(
    ("name", "status", "becomes"), [("retry", "blocked", "pending"), ("cancel", "pending", "cancelled")]
)
def test_a_bulk_action_asks_with_the_true_count_and_acts_on_those_once(
    durable, admin_client, monkeypatch, name, status, becomes
):
    monkeypatch.setattr(bulk_progress, "SECONDS", 600)

    def add(prefix, count, **fields):
        Run.objects.bulk_create(
            Run(id=f"{prefix}{n}", **{"workflow": "w", "created_at": 0, **fields}) for n in range(count)
        )

    (
        add("done", 560, status="completed", ended_at=0),
        add("r", 60, status=status),
        add("other", 1, workflow="x", status=status),
    )
    address = f"{ADMIN}/run/?workflow=w"
    assert "Select all 620 runs" in admin_client.get(address).text
    chosen = {"action": f"{name}_selected", "select_across": 1, "index": 0, "_selected_action": "r0"}
    question = admin_client.post(address, chosen)
    assert f"{name.title()} 620 runs" in question.text and not log()
    add("later", 1, status=status, created_at=2**55)
    first, again = (admin_client.post(address, hidden(question), follow=True).text for _ in range(2))
    assert re.search(">60 runs were (retried|told to cancel)", first)
    assert re.search("560 runs were left alone. It (is completed|has already ended)", first)
    assert "already sent" in again
    assert Run.objects.filter(status=becomes).count() == len(log()) == 60
