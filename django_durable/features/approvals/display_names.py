"""The labels and names for what an approval stores as keys: a form's choices, chosen rows, and users.

They are looked up when a page is shown, so they follow its language, and a name is gone once its row is deleted.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from django import forms
from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from django.utils.choices import flatten_choices
from django.utils.formats import localize
from django.utils.timezone import template_localtime  # type: ignore[attr-defined]
from django.utils.translation import gettext as _

from django_durable import tenancy
from django_durable.errors import printable
from django_durable.features.approvals import wording
from django_durable.features.approvals.api import to_primary_keys
from django_durable.features.approvals.models import Approval, Vote
from django_durable.log import logger
from django_durable.payloads import stored, to_plain_json

T = TypeVar("T")


def _look_up(approval: Approval, find: Callable[[], T]) -> T | None:
    """Call `find` as the approval's tenant, since a key means another row in any other.

    Return None if that fails. The tenant or the form may be gone, and the page must still open.
    """
    try:
        with tenancy.activated(approval.tenant):
            return find()
    except Exception as error:
        logger.warning("The labels of approval %s cannot be looked up: %s", approval.pk, type(error).__name__)
        return None


def approvers(approval: Approval) -> str:
    """List the approvers. Groups and permissions are as the workflow named them, so that a misspelling shows."""
    named = list(approval.approvers.order_by("pk"))
    users = _usernames(approval, [each.name for each in named if each.kind == "user"])
    words = {"group": _("group “%(name)s”"), "permission": _("holders of %(name)s")}
    return ", ".join(
        users[each.name] if each.kind == "user" else words[each.kind] % {"name": each.name} for each in named
    )


def excluded(approval: Approval) -> str:
    """List the users who may not decide the approval."""
    keys = list(approval.exclusions.order_by("user_key").values_list("user_key", flat=True))
    return ", ".join(_usernames(approval, keys).values())


def _usernames(approval: Approval, keys: Collection[str]) -> dict[str, str]:
    """Return the username for each primary key, or "user 7" if there is no such user."""
    users = _look_up(approval, lambda: get_user_model()._base_manager.in_bulk(keys)) or {}
    found = {str(key): printable(str(user.get_username())) for key, user in users.items()}
    return {key: found.get(key) or _("user %(name)s") % {"name": key} for key in keys}


def answers(approval: Approval, vote: Vote) -> list[tuple[str, str]]:
    """Return the label and the text of each field that the voter filled in."""
    rows = _look_up(approval, lambda: _labelled_answers(approval, vote)) if vote.data else []
    return wording.rows(vote.data, _("Data")) if rows is None else rows


def _labelled_answers(approval: Approval, vote: Vote) -> list[tuple[str, str]]:
    form = (approval.form_class or forms.Form)()
    return [row for name, value in vote.data.items() for row in _answer(form, name, value, vote.approved)]


def _answer(form: forms.BaseForm, name: str, value: Any, is_approved: bool) -> list[tuple[str, str]]:
    """Return the row for one stored value, or no row if it says nothing."""
    if value in forms.Field.empty_values:
        return []
    if name not in form.fields:
        return wording.rows({name: value}, "")
    # A browser sends the defaults with a rejection too, though nobody chose them.
    if not is_approved and value == _default(form[name]):
        return []
    return [(str(form[name].label), wording.plain(_labelled(form.fields[name], value)))]


def _default(bound: forms.BoundField) -> Any:
    """Return what is stored for a field that is sent as it was shown, or None if that is not valid."""
    sent = bound.value()
    widget = bound.field.widget
    if sent is None and isinstance(widget, forms.Select) and not widget.allow_multiple_selected:
        sent = next((key for key, _label in _choices(widget)), None)
    with suppress(ValidationError):
        return stored.loads(to_plain_json(to_primary_keys(bound.field.clean(sent)), "The field's default"))
    return None


def _labelled(field: forms.Field, value: Any) -> Any:
    """Return a stored value as its field showed it: a choice as its label, and a date in the local format."""
    if isinstance(value, list):
        return [_labelled(field, each) for each in value]
    if isinstance(field, forms.ModelChoiceField):
        return _name_of_row(field, value)
    if isinstance(field, forms.DateField | forms.DateTimeField):
        return localize(template_localtime(field.to_python(value)))
    return next((label for key, label in _choices(field.widget) if key == str(value)), value)


def _choices(widget: forms.Widget) -> Iterator[tuple[str, str]]:
    """Yield the key and the label of each choice that the widget offers, if it has any."""
    choices: Any = flatten_choices(getattr(widget, "choices", ()))
    return ((str(key), str(label)) for key, label in choices)


def _name_of_row(field: Any, key: Any) -> str:
    """Return the label of a chosen row, also if the field no longer offers it."""
    offered = field.queryset.filter(pk=key).first()
    if offered is not None:
        return str(field.label_from_instance(offered))
    row = field.queryset.model._base_manager.using(field.queryset.db).filter(pk=key).first()
    return _("%(key)s (deleted)") % {"key": key} if row is None else str(row)
