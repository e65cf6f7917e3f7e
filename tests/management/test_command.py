"""`manage.py durable`."""

import io

import pytest
import time_machine
from django.core.management import CommandError

from django_durable import get_run, mint_webhook, parse_duration, signal, start, update, workflow
from django_durable.models import BufferedSignal, Checkpoint, Run, Webhook


def test_a_run_is_started_listed_signalled_and_shown(durable, run_it):
    assert run_it("list") == "No runs.\n"
    assert run_it("""start awaits '"go"' --run-id r""") == "Started run r.\n"
    assert "already exists" in run_it("""start awaits '"go"' --run-id r""")
    durable.drain()
    assert "Waits for signal “go”" in run_it("list --status Suspended") and "Waits for signal" in run_it("show r")
    assert run_it("""signal go '{"a": 1}' --json""") == {"delivered": True, "run_id": "r", "duplicate": False}
    durable.drain()
    shown = run_it("show r --json")
    assert (shown["status"], shown["result"], shown["checkpoints"][0]["name"]) == ("completed", {"a": 1}, "go")
    assert [each["id"] for each in run_it("list --workflow awaits --json")] == ["r"]
    assert run_it("list --workflow quick --json") == []


def test_a_run_is_retried_and_cancelled(run_it):
    start("naps", "no duration", run_id="r").wait()
    assert "ConfigError" in run_it("show r")
    assert [run_it("retry r --json")["retried"] for _ in range(2)] == [True, False]
    assert [run_it("cancel r --json")["cancelled"] for _ in range(2)] == [True, False]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_read_from_a_file_however_it_was_saved(run_it, monkeypatch, encoding):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO('{"é": 1}\r\n'.encode(encoding))))
    run_it("signal t -")
    assert BufferedSignal.objects.get().payload == {"é": 1}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("start quack", "Did you mean 'quick'"),
        ("start quick {oops", "not valid JSON"),
        ("start quick [1]", "does not fit str"),
        ("signal t NaN", "not valid JSON"),
        ("signal durable:x", "reserved"),
        ("show nobody", "no run 'nobody'"),
        ("list --limit 0", "1 or more"),
        ("prune --older-than 30", "no unit"),
    ],
)
def test_bad_input_names_its_cause_and_writes_nothing(run_it, line, message):
    with pytest.raises(CommandError, match=message):
        run_it(line)
    assert not Run.objects.exists() and not BufferedSignal.objects.exists()


def test_users_text_cannot_steer_the_terminal(durable, run_it):
    start("awaits", "\x1b[2J", run_id="a\nb\x1b[0m")
    durable.drain()
    assert "\x1b" not in run_it("list") + run_it("show 'a\nb\x1b[0m'") and len(run_it("list").splitlines()) == 2


def test_stats_fails_once_work_has_been_due_for_too_long(run_it):
    start("quick")
    with time_machine.travel(parse_duration("90s"), tick=False):
        stats = run_it("stats --max-age 2m --json")
        assert (stats["runs"]["pending"], stats["oldest_due_seconds"], stats["healthy"]) == (1, 90, True)
        with pytest.raises(CommandError, match="due for 90 s"):
            run_it("stats")


def test_prune_deletes_old_ended_runs_and_unclaimed_signals_only_when_asked(durable, run_it):
    @workflow
    def rich(ctx):
        ctx.set_event("key", 1), ctx.request_approval("Go?"), ctx.webhook(), ctx.start_child("naps", "100d")

    update(start(rich).id, "never taken")
    for _ in range(205):
        start("heavy")
    parked = start("awaits", "never")
    signal("unclaimed"), mint_webhook("kept")
    durable.advance("31d")
    start("heavy", run_id="recent").wait()
    assert run_it("prune --older-than 30d --signals --dry-run --json").items() >= {"runs": 206, "signals": 1}.items()
    assert run_it("prune --older-than '30 days' --json")["runs"] == 205
    # It has left an update unread.
    assert sorted(each.workflow for each in Run.objects.all()) == ["awaits", "heavy", "naps", "rich"]
    assert BufferedSignal.objects.filter(run=None).get().token == "unclaimed"
    assert run_it("prune --older-than 30d --signals --json").items() >= {"runs": 1, "signals": 1}.items()
    assert sorted(each.workflow for each in Run.objects.all()) == ["awaits", "heavy", "naps"]
    assert (Checkpoint.objects.count(), Webhook.objects.get().signal_token) == (2, "kept")
    signal("never")
    durable.advance("100d")
    assert get_run(parked.id).status == Run.objects.get(workflow="naps").status == "completed"


def test_prune_keeps_the_children_of_a_fan_out_that_is_still_going(durable, run_it):
    run = start(workflow(name="fans")(lambda ctx: len(ctx.map("naps", ["1h", "9d"]))))
    durable.advance("8d")
    assert run_it("prune --older-than 1d --json")["runs"] == 0
    durable.advance("1d")
    assert run.wait().result == 2


@pytest.mark.parametrize("command", ["durable list", "durable start quick", "durable signal t", "durable_worker"])
def test_missing_tables_are_explained(spawn, tmp_path, command):
    process = spawn(*command.split(), env={"DATABASE_URL": ""}, database={"NAME": str(tmp_path / "empty")})
    assert process.wait() == 1 and "Run `manage.py migrate`" in process.output and "Traceback" not in process.output
