"""How updates and events join the kernel."""

from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext_lazy

from django_durable.features.updates import events
from django_durable.features.updates.models import EarlierEvent
from django_durable.features.updates.tokens import UPDATE_PREFIX
from django_durable.runs.checkpoint_kinds import CheckpointKind
from django_durable.runs.hooks import RunHooks
from django_durable.runs.leases import Snapshot
from django_durable.runs.truncation import Truncation
from django_durable.signals.token_prefixes import TokenPrefix


class EventHooks(RunHooks):
    run_columns = ("durable_earlier_events.run_id",)

    def on_continue_as_new(self, run: Snapshot) -> None:
        EarlierEvent.objects.filter(run=run.run_id).delete()

    def on_truncate(self, truncation: Truncation, now: int) -> None:
        events.take_back(truncation)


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
