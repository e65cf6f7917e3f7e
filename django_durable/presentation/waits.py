"""What an open checkpoint waits for, in words."""

from collections.abc import Iterable, Mapping

from django.utils.text import get_text_list
from django.utils.translation import gettext as _

from django_durable import hooks, tenant_names
from django_durable.db.columns import Placeholder
from django_durable.names import ENGINE_PREFIX
from django_durable.presentation.formatting import TimeFormatter
from django_durable.presentation.hooks import PageHooks
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.signals import token_prefixes
from django_durable.signals.token_prefixes import TokenPrefix

STEP_KINDS = ("step", "undo")


def activity(checkpoint: Checkpoint, now: int, when: TimeFormatter, titles: Mapping[str, str]) -> str:
    """Return a sentence that says what an open checkpoint waits for, and until when.

    `titles` is the result of `titles_of`.
    """
    params = _message_params(checkpoint, now, when)
    if checkpoint.status == "sleeping":
        return _("Sleeps until %(when)s") % params
    if checkpoint.status == "retrying":
        return _("Tries step “%(name)s” again at %(when)s") % params
    text = _("Waits for %(what)s") % {"what": awaited(checkpoint, now, when, titles)}
    return replaced(checkpoint.replaced_by, text) if checkpoint.replaced_by else text


def awaited(checkpoint: Checkpoint, now: int, when: TimeFormatter, titles: Mapping[str, str]) -> str:
    """Return what an open checkpoint waits for as a phrase, which can follow "Waits for" in a list."""
    params = _message_params(checkpoint, now, when)
    if checkpoint.status == "sleeping":
        return _("a sleep until %(when)s") % params
    if checkpoint.status == "retrying":
        return _("another try of step “%(name)s” at %(when)s") % params
    if isinstance(checkpoint.detail, Placeholder):
        return f"“{checkpoint.name}” {checkpoint.detail}"
    for each in hooks.of(PageHooks):
        phrase = each.awaited(checkpoint, now, when)
        if phrase:
            return phrase
    if checkpoint.kind in STEP_KINDS:
        return _("cluster “%(cluster)s” to run step “%(name)s”") % params
    what = get_text_list([_describe_token(token, checkpoint.name, titles) for token in tokens_of(checkpoint)])
    return _("%(what)s until %(when)s") % {**params, "what": what} if checkpoint.wake_at else str(what)


def replaced(run_id: str, waits: str) -> str:
    """Prefix the sentence `waits` with a note that the run `run_id` has taken over the token."""
    return _("Replaced as the waiter by run “%(run)s”. %(waits)s") % {"run": run_id, "waits": waits}


def _message_params(checkpoint: Checkpoint, now: int, when: TimeFormatter) -> dict[str, object]:
    """Return the values for the placeholders in this module's messages."""
    moment = checkpoint.wake_at and when(checkpoint.wake_at, now)
    return {**(checkpoint.detail or {}), "name": checkpoint.name, "when": moment}


def _describe_token(token: str, name: str, titles: Mapping[str, str]) -> str:
    """Describe what a token stands for: a plain signal, or whatever the feature that owns its prefix says."""
    rules = token_prefixes.of_token(token)
    if rules is None:
        return _("signal “%(token)s”") % {"token": tenant_names.local(token)}
    return rules.describe(token, name, titles.get(token))


def titles_of(checkpoints: Iterable[Checkpoint]) -> dict[str, str]:
    """Return, by token, the titles of what the checkpoints wait for, such as approvals."""
    tokens = [token for each in checkpoints for token in tokens_of(each)]
    titles: dict[str, str] = {}
    for rules in hooks.of(TokenPrefix):
        own = [token for token in tokens if token.startswith(rules.prefixes)]
        if own:
            titles.update(rules.titles(own))
    return titles


def tokens_of(checkpoint: Checkpoint) -> list[str]:
    """Return the tokens that the checkpoint waits on."""
    return list((checkpoint.detail or {}).get("tokens", ()))


def ordinary_tokens(checkpoint: Checkpoint) -> list[str]:
    """Return the tokens that the checkpoint waits on, except the engine's own, as the workflow gave them."""
    return [tenant_names.local(each) for each in tokens_of(checkpoint) if not each.startswith(ENGINE_PREFIX)]
