"""Gives a tenant to the rows that were stored before the site set TENANCY.

A run keeps its id, since its history and the site's own tables may hold that. Tokens, topics and schedule ids move to
their tenant's stored form. Each run is adopted with its descendants in one transaction, so adoption can be interrupted
and run again.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from django.db.models import Max, Q, QuerySet, Value
from django.db.models.functions import Concat

from django_durable import db, tenancy, tenant_names
from django_durable.errors import FAILURES, ConfigError, type_and_message
from django_durable.features.broadcasts import store as broadcast_store
from django_durable.features.broadcasts.models import Broadcast, Subscriber
from django_durable.features.broadcasts.tokens import TOPIC_PREFIX, topic_token
from django_durable.features.children.store import lock_with_descendants
from django_durable.features.repairs.models import SetAside
from django_durable.features.rows.store import tenant_suffix
from django_durable.features.schedules.models import Schedule
from django_durable.features.tenants import old_messages
from django_durable.features.webhooks import store as webhook_store
from django_durable.features.webhooks.models import Webhook
from django_durable.names import ENGINE_PREFIX
from django_durable.runs import subjects
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.past_tokens import WAITS, PastToken
from django_durable.runs.restarts import Start
from django_durable.runs.run_model import Run
from django_durable.runs.subject_model import SubjectLink, linked_subjects
from django_durable.runs.subjects import SubjectKey
from django_durable.signals.models import BufferedSignal, SignalReceipt, SignalWaiter

_PAGE_SIZE = 200
_UNFINISHED = ("pending", "running", "suspended", "blocked")
_HAS_PLAIN_TOKEN = ~Q(token__startswith=ENGINE_PREFIX) & ~Q(token__startswith=tenant_names.MARK)


@dataclass
class Adoption:
    """One use of `durable adopt`. `tenant_of` is the site's function, which is given a row and returns its tenant."""

    tenant_of: Callable[[Any], object]
    dry_run: bool = False
    # How many rows of each kind have been given a tenant.
    adopted: Counter[str] = field(default_factory=Counter)
    # Why each row that should have been adopted was not.
    problems: list[str] = field(default_factory=list)

    def adopt_all(self) -> None:
        """Offer every row that has no tenant to the site's function."""
        self._offer("runs", Run.unscoped.filter(tenant=None, parent=None), _adopt_run)
        self._offer("schedules", Schedule.unscoped.filter(tenant=None, in_code=False), _adopt_schedule)
        self._offer("webhooks", Webhook.unscoped.filter(tenant=None, run=None), _adopt_webhook)
        unowned = BufferedSignal.unscoped.filter(_HAS_PLAIN_TOKEN, addressee=None)
        self._offer("signals", unowned, _adopt_signal)
        if not (self.dry_run or self.problems):
            webhook_store.note_adoption(None)

    def _offer(self, kind: str, rows: QuerySet[Any], adopt: Callable[[Any, str], int]) -> None:
        for row in _in_pages(rows):
            try:
                answer = self.tenant_of(row)
                if answer is None:
                    continue
                tenant = tenancy.check_tenant(answer)
                # This raises if there is no such tenant.
                with tenancy.activated(tenant):
                    pass
            except FAILURES as error:
                self._note(row, type_and_message(error))
                continue
            try:
                with db.transaction():
                    self.adopted[kind] += 1 if self.dry_run else adopt(row, tenant)
                    if not self.dry_run:
                        webhook_store.note_adoption(tenant)
            except ConfigError as error:
                self._note(row, str(error))

    def _note(self, row: Any, problem: str) -> None:
        self.problems.append(f"{row._meta.verbose_name} {str(row)!r}: {problem}")


def _in_pages(rows: QuerySet[Any]) -> Iterator[Any]:
    ordered = rows.order_by("pk")
    page = list(ordered[:_PAGE_SIZE])
    while page:
        after = page[-1].pk
        yield from page
        page = list(ordered.filter(pk__gt=after)[:_PAGE_SIZE])


def _adopt_run(root: Run, tenant: str) -> int:
    """Adopt a run and its descendants, and return their number."""
    run_ids = list(lock_with_descendants(Run.unscoped.filter(pk=root.pk, tenant=None)))
    if Run.unscoped.filter(pk=tenant_names.with_prefix(root.pk, tenant)).exclude(pk=root.pk).exists():
        raise ConfigError(f"Tenant {tenant!r} has since started a run with this id. Delete one of the two.")
    for run_id in run_ids:
        _adopt_one_run(run_id, tenant)
    return len(run_ids)


def _adopt_one_run(run_id: str, tenant: str) -> None:
    """Adopt one locked run, with what it waits for."""
    run = Run.unscoped.filter(pk=run_id)
    status, restart_token, *subject = run.values_list("status", "restart_token", *SubjectKey._fields).get()
    if status == "running":
        raise ConfigError(f"A worker is running {run_id!r}. Adopt it again in a moment.")
    # Clearing `suspended_by` keeps a cached pass, which has no tenant, from going on.
    run.update(tenant=tenant, suspended_by=None, restart_token=restart_token and _moved(restart_token, tenant))
    Webhook.unscoped.filter(run=run_id).update(tenant=tenant)
    old_messages.adopt_about([SubjectKey(*subject), *linked_subjects(run=run_id)], tenant)
    _move_waiters(run_id, tenant)
    for token in _move_history(run_id, tenant) | _move_past_tokens(run_id, tenant):
        _take_over_receipts(token, tenant)
        # The run may wait on the token again, unless another run does so now.
        if status in _UNFINISHED and not SignalWaiter.unscoped.holder_of(token):
            _move_messages(token, tenant)
    _move_subscriptions(run_id, tenant)
    for signal in BufferedSignal.unscoped.filter(_HAS_PLAIN_TOKEN, addressee=run_id).defer("payload"):
        _adopt_signal(signal, tenant)


def _moved(token: str, tenant: str) -> str:
    """Return a token's stored form under the tenant. The engine's tokens are the same under any."""
    return token if token.startswith(ENGINE_PREFIX) else tenant_names.with_prefix(tenant_names.local(token), tenant)


def _move_history(run_id: str, tenant: str) -> set[str]:
    """Rename the tokens in the run's waits, and return the old names."""
    old_tokens: set[str] = set()
    for model in (Checkpoint, SetAside):
        waits = model.unscoped.filter(run=run_id, kind__in=WAITS)
        for pk, token, detail in waits.values_list("pk", "token", "detail"):
            tokens = (detail or {}).get("tokens")
            if tokens:
                old_tokens.update(each for each in tokens if not each.startswith(ENGINE_PREFIX))
                detail["tokens"] = [_moved(each, tenant) for each in tokens]
            waits.filter(pk=pk).update(token=token and _moved(token, tenant), detail=detail)
    return old_tokens


def _move_past_tokens(run_id: str, tenant: str) -> set[str]:
    """Rename the tokens that the run waited on before a continue_as_new, and return the old names."""
    past = PastToken.objects.filter(run=run_id)
    old_tokens = set(past.values_list("token", flat=True))
    for token in old_tokens:
        past.filter(token=token).update(token=_moved(token, tenant))
    return old_tokens


def _move_waiters(run_id: str, tenant: str) -> None:
    waiters = SignalWaiter.unscoped.filter(run=run_id)
    waiters.exclude(watches=None).update(watches=Concat("watches", Value(tenant_suffix(tenant))))
    for token in waiters.exclude(token__startswith=ENGINE_PREFIX).values_list("token", flat=True):
        moved = _moved(token, tenant)
        holder = SignalWaiter.unscoped.holder_of(moved)
        if holder:
            raise ConfigError(f"Run {holder!r} of tenant {tenant!r} waits on {token!r} too. Cancel one of the two.")
        waiters.filter(token=token).update(token=moved)
        _move_messages(token, tenant)


def _move_messages(token: str, tenant: str) -> None:
    """Move the signals and the webhooks on a token. Have the router look again, also at what the tenant has sent."""
    moved = _moved(token, tenant)
    _take_over_receipts(token, tenant)
    BufferedSignal.unscoped.filter(token__in=[token, moved]).update(token=moved, routed=False)
    SubjectLink.objects.filter(token=token, adopted_by=None).update(token=moved)
    Webhook.unscoped.filter(signal_token=token, tenant=None).update(signal_token=moved, tenant=tenant)
    db.notify()


def _move_subscriptions(run_id: str, tenant: str) -> None:
    """Move the run's subscriptions to the tenant's topics. The run keeps what was broadcast before."""
    subscribers = Subscriber.unscoped.filter(run=run_id)
    for token, topic in subscribers.values_list("token", "topic"):
        broadcast_store.catch_up([token])
        moved = tenant_names.with_prefix(tenant_names.local(topic), tenant)
        _copy_receipts(topic_token(TOPIC_PREFIX, topic), topic_token(TOPIC_PREFIX, moved))
        # The tenant's own broadcasts so far were meant for this run too.
        pending = Broadcast.unscoped.filter(topic=moved).aggregate(newest=Max("id"))["newest"]
        subscribers.filter(token=token).update(topic=moved, heard=0)
        if pending:
            broadcast_store.remind_router(moved)


def _take_over_receipts(token: str, tenant: str) -> None:
    """Make the idempotency keys of an old token count for the tenant, and let the tenant erase them."""
    if SignalReceipt.unscoped.filter(token=token).exists():
        _copy_receipts(token, _moved(token, tenant))
        old_messages.adopt_keys_on(token, tenant)


def _copy_receipts(old: str, new: str) -> None:
    """Make the idempotency keys that were used on the old token count on the new one."""
    used = SignalReceipt.unscoped.filter(token=old).values_list("idempotency_key", "created_at")
    copies = (SignalReceipt(token=new, idempotency_key=key, created_at=moment) for key, moment in used)
    SignalReceipt.unscoped.bulk_create(copies, ignore_conflicts=True, batch_size=_PAGE_SIZE)


def _adopt_schedule(schedule: Schedule, tenant: str) -> int:
    moved = tenant_names.with_prefix(schedule.name, tenant)
    if Schedule.unscoped.filter(pk=moved).exists():
        raise ConfigError(f"Tenant {tenant!r} has since made a schedule with this id. Remove one of the two.")
    first = SubjectKey(schedule.subject_type, schedule.subject_id, schedule.subject_db)
    old_messages.adopt_about([first, *subjects.others_in(schedule.other_subjects)], tenant)
    return Schedule.unscoped.filter(pk=schedule.pk, tenant=None).update(id=moved, tenant=tenant)


def _adopt_webhook(hook: Webhook, tenant: str) -> int:
    moved = _moved(hook.signal_token, tenant)
    _take_over_receipts(hook.signal_token, tenant)
    old_messages.adopt_about(linked_subjects(webhook_id=hook.pk), tenant)
    SubjectLink.objects.filter(webhook_id=hook.pk).update(token=moved)
    return Webhook.unscoped.filter(pk=hook.pk, tenant=None).update(signal_token=moved, tenant=tenant)


def _adopt_signal(signal: BufferedSignal, tenant: str) -> int:
    restart_with = signal.restart_with
    if restart_with:
        planned = Start.loads(str(signal.addressee), restart_with)
        restart_with = planned._replace(shared_columns={**planned.shared_columns, "tenant": tenant}).dumps()
    same = BufferedSignal.unscoped.filter(pk=signal.pk, token=signal.token)
    links = SubjectLink.objects.filter(signal_id=signal.pk, token=signal.token, adopted_by=None)
    keys = [SubjectKey(*each) for each in links.values_list(*SubjectKey._fields)]
    links.update(token=_moved(signal.token, tenant))
    old_messages.adopt_about(keys, tenant)
    moved = same.update(token=_moved(signal.token, tenant), restart_with=restart_with, routed=False)
    db.notify()
    return moved


def unfinished_without_tenant() -> int:
    """Count the unfinished runs that were stored before the site set TENANCY, and have not been adopted."""
    return Run.unscoped.filter(status__in=_UNFINISHED, tenant=None, began_with_tenancy=None).count()


def messages_without_tenant() -> int:
    """Count the webhooks and the unread signals that have no tenant."""
    hooks = Webhook.unscoped.filter(tenant=None, run=None, revoked_at=None)
    return hooks.count() + BufferedSignal.unscoped.filter(_HAS_PLAIN_TOKEN).count()
