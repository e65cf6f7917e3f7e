"""Remembers the tokens that a run waited on before a continue_as_new, which deletes the waits themselves."""

import json
from contextlib import suppress
from typing import Any

from django.db import models

from django_durable import db
from django_durable.db import columns
from django_durable.db.base_models import PinnedModel, PinnedQuerySet
from django_durable.db.encryption import UnreadableValueError
from django_durable.db.fields import InstantField, raw_text
from django_durable.names import ENGINE_PREFIX

# The kinds of checkpoint that can wait on an ordinary token.
WAITS = ("signal", "any")


class PastToken(PinnedModel):
    """An ordinary token that a run has waited on. `forget()` uses it to find the signals that go with the run."""

    run = models.ForeignKey("Run", models.CASCADE, related_name="+", db_constraint=False, db_index=False)
    token = models.CharField(max_length=255)
    # When a wait on the token was first deleted.
    left_at = InstantField()

    objects = PinnedQuerySet.as_manager()

    class Meta(PinnedModel.Meta):
        db_table = "durable_past_tokens"
        default_permissions = ()
        indexes = [models.Index(name="durable_past_token", fields=["token"])]
        constraints = [models.UniqueConstraint(name="durable_past_token_key", fields=["run", "token"])]

    def __str__(self) -> str:
        return self.token


def tokens_in(checkpoints: models.QuerySet[Any]) -> set[str]:
    """Return the ordinary tokens of the waits among these checkpoints."""
    tokens = set()
    for token, detail in checkpoints.filter(kind__in=WAITS).order_by().values_list("token", raw_text("detail")):
        tokens.add(token)
        # Skip a detail whose encryption key is lost, so that its run can still be forgotten.
        with suppress(UnreadableValueError):
            tokens.update(json.loads(columns.from_column(detail) or "{}").get("tokens", ()))
    return {each for each in tokens if each and not each.startswith(ENGINE_PREFIX)}


def keep(run_id: str, checkpoints: models.QuerySet[Any]) -> None:
    """Remember the tokens of these checkpoints of the run, which are about to be deleted."""
    tokens = tokens_in(checkpoints)
    if tokens:
        now = db.now()
        rows = [PastToken(run_id=run_id, token=each, left_at=now) for each in tokens]
        PastToken.objects.bulk_create(rows, ignore_conflicts=True, batch_size=500)
