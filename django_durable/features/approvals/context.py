"""This feature's methods of `ctx`."""

from collections.abc import Iterable
from typing import Any

from django.forms import BaseForm

from django_durable.durations import Duration, timeout_span
from django_durable.engine import waits
from django_durable.engine.context import CoreContext
from django_durable.features.approvals import calls
from django_durable.features.approvals.calls import ApprovalRequest, Decision
from django_durable.features.branches.async_context import AsyncCoreContext, Awaited, awaitable
from django_durable.features.branches.event_loop import Loop


class ApprovalContext(CoreContext):
    """`ctx.request_approval()`."""

    def request_approval(
        self,
        title: str,
        *,
        details: Any = None,
        form: type[BaseForm] | None = None,
        users: Iterable[Any] = calls.NOT_GIVEN,
        groups: Iterable[str] = calls.NOT_GIVEN,
        permission: str | None = None,
        timeout: Duration | None = None,
        quorum: int = 1,
        exclude: Iterable[Any] = (),
    ) -> ApprovalRequest:
        """Open a request in the admin's inbox."""
        current = self._pass.check_call()
        approvers = calls.approvers_from(self._pass, users, groups, permission)
        return calls.request(current, title, details, form, approvers, timeout_span(timeout), quorum, exclude)


class AsyncApprovalRequest(waits.Handle):
    """The async version of `ApprovalRequest`."""

    def __init__(self, loop: Loop, approval: ApprovalRequest) -> None:
        self._copy_from(approval)
        self._loop = loop
        self._approval = approval
        self.id = approval.id

    @property
    def url(self) -> str:
        """The absolute URL of the approval's page in the admin."""
        return self._approval.url

    @property
    def site_url(self) -> str:
        """The absolute URL of the approval's page outside the admin, for approvers who are not staff."""
        return self._approval.site_url

    def escalate(self, *, users: Iterable[Any] = (), groups: Iterable[str] = ()) -> Awaited[None]:
        """Add approvers. The earlier approvers, their votes, the quorum, the exclusions and the deadline stay."""
        return awaitable(self._loop, self._approval.escalate, users=users, groups=groups)

    def wait(self, timeout: Duration | None = None) -> Awaited[Decision]:
        """Wait for the decision, and return it."""
        return awaitable(self._loop, self._approval.wait, timeout)

    def close(self) -> Awaited[Decision | None]:
        """Withdraw the request. Return the decision if one came first."""
        return awaitable(self._loop, self._approval.close)


class AsyncApprovalContext(AsyncCoreContext):
    """`ctx.request_approval()`, in an async workflow."""

    _ctx: ApprovalContext

    def request_approval(
        self,
        title: str,
        *,
        details: Any = None,
        form: type[BaseForm] | None = None,
        users: Iterable[Any] = calls.NOT_GIVEN,
        groups: Iterable[str] = calls.NOT_GIVEN,
        permission: str | None = None,
        timeout: Duration | None = None,
        quorum: int = 1,
        exclude: Iterable[Any] = (),
    ) -> Awaited[AsyncApprovalRequest]:
        """Open a request in the admin's inbox."""
        voters = {"users": users, "groups": groups, "permission": permission, "quorum": quorum, "exclude": exclude}
        request = self._ctx.request_approval
        return self._handle(AsyncApprovalRequest, request, title, details=details, form=form, timeout=timeout, **voters)
