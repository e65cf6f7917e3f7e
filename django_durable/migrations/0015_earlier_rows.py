"""Brings rows that formats 1 and 2 stored into the present form. It takes no long lock, and can be run again."""

from collections.abc import Iterator
from math import inf
from typing import Any

from django.db import migrations
from django.db.models import Exists, OuterRef, Q
from django.db.models.functions import Substr

from django_durable.errors import printable

CHILD_PREFIX = "durable:child:"
FORM_MARK = "needs-a-later-django_durable:"
BATCH = 500


def upgrade(apps: Any, schema_editor: Any) -> None:
    def rows(model: str) -> Any:
        return apps.get_model("django_durable", model)._base_manager.using(schema_editor.connection.alias)

    rows("Approval").filter(form__startswith=FORM_MARK).update(form=Substr("form", len(FORM_MARK) + 1))
    delete_orphans(rows)
    add_votes(rows)
    record_failed_checkpoints(rows)


def in_batches(queryset: Any) -> Iterator[list[Any]]:
    """Yield the rows in the order of their keys, with no cursor left open between batches."""
    ordered = queryset.order_by("pk")
    batch = list(ordered[:BATCH])
    while batch:
        yield batch
        batch = list(ordered.filter(pk__gt=batch[-1].pk)[:BATCH])


def delete_orphans(rows: Any) -> None:
    """Delete what was left when a process of 0.1, which lacked these tables, deleted a run."""
    run = rows("Run").filter(pk=OuterRef("run"))
    approval = rows("Approval").filter(pk=OuterRef("approval"))
    owners = {
        "SetAside": run.filter(rewind_state__isnull=False),
        "ChunkBatch": run.filter(created_at=OuterRef("run_began")),
        "Subscriber": run,
        "Vote": approval,
        "Exclusion": approval,
    }
    for model, owner in owners.items():
        rows(model).filter(~Exists(owner)).delete()


def add_votes(rows: Any) -> None:
    """Give a vote to each approval that 0.1 decided. It recorded the decision in the approval's row alone."""
    votes = rows("Vote")
    has_vote = Exists(votes.filter(approval=OuterRef("pk")))
    for batch in in_batches(rows("Approval").filter(~has_vote, decided_at__isnull=False).defer("details")):
        votes.bulk_create(
            votes.model(
                approval_id=each.pk,
                user_key=str(each.user_id),
                approved=each.status == "approved",
                user_id=each.user_id,
                username=each.username,
                comment=each.comment,
                data=each.data or {},
                decided_at=each.decided_at,
            )
            for each in batch
        )


def record_failed_checkpoints(rows: Any) -> None:
    """Find the checkpoint behind each failed run that does not name one. Only the run's error tells which it was."""
    runs = rows("Run").filter(status="failed", failed_position=None, cause_position=None)
    for batch in in_batches(runs.only("error")):
        for run in batch:
            history = rows("Checkpoint").filter(run=run.pk).defer("result")
            failed = named_in_error(history, run.error)
            if failed is None:
                continue
            is_last_call = not any(follows(each, failed) for each in history.only("position", "seen", "began_after"))
            was_not_caught = run.error.startswith(("ChildError:", "ConfigError:")) or "the direct cause of" in run.error
            is_about_children = failed.kind in ("child", "map") or failed_child(failed)
            column = "failed_position" if is_about_children and is_last_call and was_not_caught else "cause_position"
            runs.filter(pk=run.pk, error=run.error).update(**{column: failed.position})


def named_in_error(history: Any, error: str) -> Any:
    """Of failures in turn, return the last that the error tells of. Of failures side by side, return the first."""
    has_failed = Q(status__in=["failed", "timed_out"]) | Q(status="completed", token__startswith=CHILD_PREFIX)
    found = None
    for each in history.filter(has_failed).order_by("-position"):
        if not any(printable(words) in error for words in words_for(each)):
            continue
        if found is None or follows(each, found):
            found = each
        elif not follows(found, each):
            found = min(found, each, key=lambda checkpoint: checkpoint.seen or inf)
    return found


def follows(checkpoint: Any, other: Any) -> bool:
    if checkpoint.began_after is None or other.seen is None:
        return bool(checkpoint.position > other.position)
    return bool(0 < other.seen <= checkpoint.began_after)


def failed_child(checkpoint: Any) -> str | None:
    if checkpoint.kind == "map":
        report = (checkpoint.detail or {}).get("failure")
        return report["run_id"] if report else None
    token = checkpoint.token or ""
    return token.removeprefix(CHILD_PREFIX) if token.startswith(CHILD_PREFIX) else None


def words_for(checkpoint: Any) -> list[str]:
    """Return the ways in which a run's error would tell of this checkpoint's failure."""
    child = failed_child(checkpoint)
    if child:
        return [f"Child run {child!r} "]
    if checkpoint.status == "timed_out":
        tokens = [token.removeprefix(CHILD_PREFIX) for token in checkpoint.detail["tokens"]]
        return [f"Nothing arrived for {label!r} " for label in [checkpoint.name, *tokens]]
    if checkpoint.kind == "until" or (checkpoint.kind in ("child", "map") and not checkpoint.detail):
        return [checkpoint.error["message"]]
    if checkpoint.kind == "step":
        error_class = checkpoint.error["types"][0].rpartition(".")[2]
        first_line = checkpoint.error["message"].partition("\n")[0][:200].rstrip()
        return [f'Step "{checkpoint.name}" failed with {error_class}: {first_line}']
    return []


class Migration(migrations.Migration):
    atomic = False

    dependencies = [
        ("django_durable", "0014_python_names"),
    ]

    operations = [migrations.RunPython(upgrade, migrations.RunPython.noop, hints={"model_name": "run"})]
