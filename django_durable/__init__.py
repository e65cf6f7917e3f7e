"""Workflows that wait, for Django.

The public interface is these names, `django_durable.models`, `.testing`, `.lifecycle`, `.verifiers`, `.urls`,
`.middleware`, `.contrib.*` and `.admin.RunInline`. Every other module is the package's own, and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from django_durable.calls.approvals import ApprovalRequest, Decision
    from django_durable.calls.async_context import AsyncContext
    from django_durable.calls.attempts import current_step
    from django_durable.calls.builder import State, WorkflowBuilder, create_workflow
    from django_durable.calls.children import Child
    from django_durable.calls.context import Context
    from django_durable.calls.entry import current_context
    from django_durable.calls.subscriptions import Subscription
    from django_durable.calls.webhooks import Hook
    from django_durable.client.approvals import decide, withdraw
    from django_durable.client.failures import dismiss
    from django_durable.client.repairs import forget, rewind
    from django_durable.client.runs import cancel, get_run, retry, start
    from django_durable.client.schedules import schedule, unschedule
    from django_durable.client.signals import broadcast, signal, signal_with_start
    from django_durable.client.streams import read_stream
    from django_durable.client.twins import (
        abroadcast,
        acancel,
        adecide,
        adismiss,
        aforget,
        aget_event,
        aget_run,
        amint_webhook,
        aread_stream,
        aretry,
        arevoke_webhook,
        arewind,
        aschedule,
        asignal,
        asignal_with_start,
        astart,
        astats,
        aunschedule,
        aupdate,
        awithdraw,
    )
    from django_durable.client.updates import UpdateResult, get_event, update
    from django_durable.client.upkeep import stats
    from django_durable.client.webhooks import mint_webhook, revoke_webhook
    from django_durable.definition.limit import Limit
    from django_durable.definition.retry_after import RetryAfter
    from django_durable.definition.steps import step
    from django_durable.definition.workflows import Workflow, workflow
    from django_durable.durations import parse_duration
    from django_durable.errors import (
        AlreadyVotedError,
        ApprovalClosedError,
        ApprovalNotFoundError,
        ChildError,
        ConfigError,
        DurableError,
        PayloadError,
        RewindError,
        RunConflictError,
        RunNotFoundError,
        SignalTimeoutError,
        StepError,
        WorkflowNotFoundError,
    )
    from django_durable.payloads.callback import Callback
    from django_durable.replay.outcomes import BranchCancelled, WorkflowSuspended
    from django_durable.store.signals import SignalResult
    from django_durable.store.streams import Chunk
    from django_durable.views.endpoints import webhook_endpoint
    from django_durable.worker.tick import tick

__all__ = [
    "AlreadyVotedError",
    "ApprovalClosedError",
    "ApprovalNotFoundError",
    "ApprovalRequest",
    "AsyncContext",
    "BranchCancelled",
    "Callback",
    "Child",
    "ChildError",
    "Chunk",
    "ConfigError",
    "Context",
    "Decision",
    "DurableError",
    "Hook",
    "Limit",
    "PayloadError",
    "RetryAfter",
    "RewindError",
    "RunConflictError",
    "RunNotFoundError",
    "SignalResult",
    "SignalTimeoutError",
    "State",
    "StepError",
    "Subscription",
    "UpdateResult",
    "Workflow",
    "WorkflowBuilder",
    "WorkflowNotFoundError",
    "WorkflowSuspended",
    "abroadcast",
    "acancel",
    "adecide",
    "adismiss",
    "aforget",
    "aget_event",
    "aget_run",
    "amint_webhook",
    "aread_stream",
    "aretry",
    "arevoke_webhook",
    "arewind",
    "aschedule",
    "asignal",
    "asignal_with_start",
    "astart",
    "astats",
    "aunschedule",
    "aupdate",
    "awithdraw",
    "broadcast",
    "cancel",
    "create_workflow",
    "current_context",
    "current_step",
    "decide",
    "dismiss",
    "forget",
    "get_event",
    "get_run",
    "mint_webhook",
    "parse_duration",
    "read_stream",
    "retry",
    "revoke_webhook",
    "rewind",
    "schedule",
    "signal",
    "signal_with_start",
    "start",
    "stats",
    "step",
    "tick",
    "unschedule",
    "update",
    "webhook_endpoint",
    "withdraw",
    "workflow",
]

# Imported on first use: INSTALLED_APPS imports this package before models may be defined.
_HOMES = {
    "client.approvals": "decide withdraw",
    "client.failures": "dismiss",
    "client.repairs": "forget rewind",
    "client.runs": "cancel get_run retry start",
    "client.schedules": "schedule unschedule",
    "client.signals": "broadcast signal signal_with_start",
    "client.streams": "read_stream",
    "store.streams": "Chunk",
    "client.twins": (
        "abroadcast acancel adecide aget_event aget_run amint_webhook aretry arevoke_webhook "
        "aschedule asignal asignal_with_start astart aunschedule aupdate aforget arewind adismiss astats "
        "aread_stream awithdraw"
    ),
    "client.updates": "UpdateResult get_event update",
    "client.upkeep": "stats",
    "client.webhooks": "mint_webhook revoke_webhook",
    "calls.builder": "State WorkflowBuilder create_workflow",
    "definition.limit": "Limit",
    "definition.retry_after": "RetryAfter",
    "definition.steps": "step",
    "definition.workflows": "Workflow workflow",
    "durations": "parse_duration",
    "calls.approvals": "ApprovalRequest Decision",
    "calls.async_context": "AsyncContext",
    "calls.entry": "current_context",
    "calls.attempts": "current_step",
    "calls.children": "Child",
    "calls.context": "Context",
    "replay.outcomes": "BranchCancelled WorkflowSuspended",
    "store.signals": "SignalResult",
    "calls.subscriptions": "Subscription",
    "calls.webhooks": "Hook",
    "payloads.callback": "Callback",
    "views.endpoints": "webhook_endpoint",
    "errors": (
        "AlreadyVotedError ApprovalClosedError ApprovalNotFoundError ChildError ConfigError RewindError "
        "DurableError PayloadError RunConflictError RunNotFoundError SignalTimeoutError StepError WorkflowNotFoundError"
    ),
    "worker.tick": "tick",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names.split():
                found = globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
                return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__all__)
