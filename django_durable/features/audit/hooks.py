"""How the audit trail joins the kernel and the admin."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from django.contrib.admin import AdminSite
from django.db.models import Model, QuerySet

from django_durable.features.audit import store
from django_durable.features.audit.models import AuditEntry
from django_durable.presentation.hooks import AdminLog, PageHooks
from django_durable.runs.actors import AuditTrail


class Trail(AuditTrail, AdminLog):
    def record(self, action: str, run_ids: Sequence[str]) -> list[int]:
        return store.record(action, run_ids)

    def copy(self, entry_id: int, run_ids: Sequence[str]) -> None:
        store.copy(entry_id, run_ids)

    def kept_across_restart(self, run_id: str) -> AbstractContextManager[None]:
        return store.kept_across_restart(run_id)

    def describe(self, action: str, targets: Sequence[Any], text: str) -> None:
        store.describe(action, targets, text)

    def entries_about(self, target: Model) -> QuerySet[Any]:
        return store.entries_about(target)


class AuditPages(PageHooks):
    def register(self, site: AdminSite) -> None:
        from django_durable.features.audit.admin import AuditAdmin

        site.register(AuditEntry, AuditAdmin)


HOOKS = (Trail(), AuditPages())
