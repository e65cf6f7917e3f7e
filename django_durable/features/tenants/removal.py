"""Deleting all that is stored for one tenant."""

from django.db.models.functions import Substr
from django.db.models.lookups import Exact

from django_durable import db, hooks, tenancy, tenant_names
from django_durable.db.connections import in_turns
from django_durable.features.audit import store as audit
from django_durable.features.audit.models import AuditEntry
from django_durable.features.broadcasts.models import Broadcast
from django_durable.features.broadcasts.tokens import TOPIC_PREFIX, topic_token
from django_durable.features.children.store import lock_with_descendants
from django_durable.features.retention import forgetting, logs, messages
from django_durable.features.schedules.models import Schedule
from django_durable.features.webhooks.models import Webhook
from django_durable.presentation.terminal import count_runs
from django_durable.runs.batches import batches
from django_durable.runs.hooks import RunHooks
from django_durable.runs.run_model import Run
from django_durable.signals.models import BufferedSignal, SignalReceipt

_BATCH_SIZE = 100
# In the order of their deletion. The first two could otherwise add runs and signals meanwhile.
_MODELS = (Schedule, Webhook, Run, BufferedSignal, SignalReceipt, Broadcast, AuditEntry)


def has_rows(tenant: str) -> bool:
    """Return whether anything is stored for the tenant."""
    with tenancy.within(tenancy.only(tenant)):
        return any(model.objects.exists() for model in _MODELS)


def forget_tenant(tenant: str) -> int:
    """Cancel and delete the tenant's runs, with no undo step, and delete its other rows. Return the number of runs."""
    with tenancy.within(tenancy.only(tenant)):
        count = Run.objects.count()
        messages.links_in_scope().delete()
        for model in _MODELS:
            if model is Run:
                in_turns(_delete_some_runs)
                continue
            for batch in batches(list(model.objects.values_list("pk", flat=True))):
                with db.transaction():
                    model.unscoped.filter(pk__in=batch).delete()
    _forget_broadcasts_keys(tenant)
    for each in hooks.of(RunHooks):
        each.after_deleting()
    with tenancy.within(tenancy.only(None)):
        audit.record("forget-tenant", [None], f"Forgot one tenant, and deleted {count_runs(count)}.")
    return count


def _forget_broadcasts_keys(tenant: str) -> None:
    """Delete the idempotency keys of the tenant's topics. Their tokens have the topic after a digest."""
    prefix = tenant_names.prefix_of(tenant)
    topic_start = Substr("token", len(topic_token(TOPIC_PREFIX, "")) + 1, len(prefix))
    SignalReceipt.unscoped.filter(Exact(topic_start, prefix), token__startswith=TOPIC_PREFIX).delete()


def _delete_some_runs() -> bool:
    """Delete the oldest runs with their descendants, and return whether there were any."""
    oldest = list(Run.objects.order_by("created_at", "id").values_list("pk", flat=True)[:_BATCH_SIZE])
    locked = lock_with_descendants(Run.unscoped.filter(pk__in=oldest))
    for batch in batches(list(reversed(locked))):
        logs.forget_runs(batch)
        forgetting.cancel_and_delete(batch)
    return bool(oldest)
