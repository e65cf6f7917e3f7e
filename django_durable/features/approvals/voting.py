"""What an approval's page offers one person, and what comes of their answer. The admin and the site share it."""

from typing import Any

from django import forms
from django.core.exceptions import PermissionDenied, ValidationError
from django.http import QueryDict
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_durable import bounds, db
from django_durable.errors import AlreadyVotedError, ApprovalClosedError, DurableError, printable
from django_durable.features.approvals.api import closed_reason, decide
from django_durable.features.approvals.models import Approval


class CommentForm(forms.Form):
    # Keeps the field apart from those of an approval's own form.
    prefix = "decision"
    comment = forms.CharField(
        label=gettext_lazy("Comment"),
        required=False,
        max_length=bounds.COMMENT_LENGTH,
        widget=forms.Textarea({"class": "vLargeTextField", "rows": 3}),
    )


class TooLate(Exception):
    """An answer was not recorded, and sending it again will not help."""

    def __str__(self) -> str:
        return _("Your decision was not recorded. %(reason)s") % {"reason": self.args[0]}


class Ballot:
    """`form` is None if the user cannot vote now, and `notice` then says why."""

    def __init__(self, approval: Approval, user: Any, posted: QueryDict | None = None) -> None:
        self.approval, self._user, self._posted = approval, user, posted or QueryDict()
        self.now = db.now()
        self.is_addressed = Approval.objects.filter(pk=approval.pk).addressed_to(user).exists()
        self.vote = approval.vote_of(user)
        self.approves = "_approve" in self._posted
        self.form: forms.BaseForm | None = None
        self.comment_form = CommentForm(posted)
        self.notice = closed_reason(approval, self.now) or self._obstacle()
        if not self.notice:
            try:
                self.form = (approval.form_class or forms.Form)(posted)
            except DurableError as error:
                self.notice = str(error)

    def _obstacle(self) -> str:
        if self.vote:
            return _("You have approved this. It is waiting for others.")
        return "" if self.is_addressed else _("You may see this, but not decide it.")

    @property
    def is_repeat(self) -> bool:
        """The same answer was recorded before, as after a double click."""
        return self.vote is not None and self._has_chosen and self.vote.approved == self.approves

    @property
    def _has_chosen(self) -> bool:
        return self.approves != ("_reject" in self._posted)

    def submit(self) -> bool:
        """Whether the posted answer is on record. If not, the forms have the errors. Raises TooLate."""
        if not self.is_addressed:
            raise PermissionDenied
        if self.is_repeat:
            return True
        if self.form is None:
            raise TooLate(self.notice)
        if not self._has_chosen:
            self.form.add_error(None, _("Choose Approve or Reject."))
            return False
        return self.comment_form.is_valid() and self._decide(self.form)

    def _decide(self, form: forms.BaseForm) -> bool:
        comment, data = self.comment_form.cleaned_data["comment"], self._posted if self.approval.form_class else None
        try:
            decide(self.approval.pk, self._user, approved=self.approves, comment=comment, data=data)
        except ApprovalClosedError as closed:
            # Two clicks at once both find no vote at first.
            self.vote = self.approval.vote_of(self._user) if isinstance(closed, AlreadyVotedError) else None
            if not self.is_repeat:
                raise TooLate(closed) from None
        except (DurableError, ValidationError) as error:
            if form.is_valid():
                form.add_error(None, error if isinstance(error, ValidationError) else printable(str(error)))
            return False
        return True
