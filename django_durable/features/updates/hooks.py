"""How updates and events join the kernel."""

from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext_lazy

from django_durable.features.updates.models import Event
from django_durable.features.updates.tokens import UPDATE_PREFIX
from django_durable.runs.batches import batches
from django_durable.runs.checkpoint_kinds import CheckpointKind
from django_durable.runs.hooks import RunHooks
from django_durable.runs.truncation import Truncation
from django_durable.signals.token_prefixes import TokenPrefix


class EventHooks(RunHooks):
    def on_truncate(self, truncation: Truncation, now: int) -> None:
        """Delete the events that only the removed calls had set."""
        removed = {each.name for each in truncation.removed if each.kind == "event"}
        kept = {each.name for each in truncation.kept if each.kind == "event"}
        for keys in batches(list(removed - kept)):
            Event.objects.filter(run=truncation.run.pk, key__in=keys).delete()


class UpdateTokens(TokenPrefix):
    """A run has a token for each name of an update."""

    prefixes = (UPDATE_PREFIX,)
    is_users_message = True

    def describe(self, token: str, name: str, title: str | None) -> str:
        return _("update “%(name)s”") % {"name": name}


HOOKS = (
    CheckpointKind(
        "update",
        gettext_lazy("Wait for an update"),
        takes_signal=True,
        plural=ngettext_lazy("%(count)s update", "%(count)s updates", "number"),
    ),
    CheckpointKind("event", gettext_lazy("Event")),
    EventHooks(),
    UpdateTokens(),
)
