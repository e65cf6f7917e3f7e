"""How broadcasts join the kernel."""

from collections.abc import Collection, Mapping
from typing import Any

from django.contrib.admin import AdminSite
from django.db.models import QuerySet
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext_lazy

from django_durable.features.broadcasts import store
from django_durable.features.broadcasts.models import Broadcast, Subscriber
from django_durable.features.broadcasts.tokens import FEED_PREFIX, SUBSCRIBER_PREFIX, TOPIC_PREFIX, topic_in
from django_durable.presentation.hooks import PageHooks
from django_durable.runs.checkpoint_kinds import CheckpointKind
from django_durable.runs.hooks import RunHooks
from django_durable.signals.token_prefixes import TokenPrefix


class BroadcastHooks(RunHooks):
    def prunable(self, cutoff: int) -> Mapping[str, QuerySet[Any]]:
        return {"broadcasts": Broadcast.objects.handed_out().filter(sent_at__lte=cutoff)}


class TopicTokens(TokenPrefix):
    """The tokens that give the router work: new broadcasts, and reminders that some subscribers are behind."""

    prefixes = (TOPIC_PREFIX, FEED_PREFIX)
    is_relayed = True

    def relay(self, signals: Mapping[int, str]) -> bool:
        return store.route(list(signals))


class SubscriberTokens(TokenPrefix):
    """Each subscription has a token, to which its topic's broadcasts are copied."""

    prefixes = (SUBSCRIBER_PREFIX,)
    is_users_message = True
    is_filled_on_demand = True

    def fill(self, tokens: Collection[str]) -> None:
        store.catch_up(tokens)

    def describe(self, token: str, name: str, title: str | None) -> str:
        return _("a broadcast on “%(topic)s”") % {"topic": topic_in(token)}


class BroadcastPages(PageHooks):
    def register(self, site: AdminSite) -> None:
        from django_durable.features.broadcasts.admin import BroadcastAdmin, SubscriberAdmin

        site.register(Broadcast, BroadcastAdmin)
        site.register(Subscriber, SubscriberAdmin)


HOOKS = (
    CheckpointKind("subscription", gettext_lazy("Subscribed"), shows_result=False),
    CheckpointKind(
        "broadcast",
        gettext_lazy("Wait for a broadcast"),
        takes_signal=True,
        log_phrase="a broadcast on {name!r}",
        plural=ngettext_lazy("%(count)s broadcast", "%(count)s broadcasts", "number"),
    ),
    BroadcastHooks(),
    TopicTokens(),
    SubscriberTokens(),
    BroadcastPages(),
)
