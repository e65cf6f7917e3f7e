"""The form that changes a schedule's timing."""

from typing import Any, Self

from django import forms
from django.http import QueryDict
from django.utils.translation import gettext_lazy as _

from django_durable import bounds
from django_durable.definition.timing import Timing
from django_durable.errors import ConfigError, printable
from django_durable.features.schedules.models import Schedule
from django_durable.features.schedules.wording import interval


def _field(label: Any, help: Any) -> forms.CharField:
    widget = forms.TextInput({"class": "vTextField", "spellcheck": "false", "autocapitalize": "none"})
    options: dict[str, Any] = {"required": False, "empty_value": None, "max_length": bounds.NAME_LENGTH}
    return forms.CharField(label=label, help_text=help, widget=widget, **options)


class TimingForm(forms.Form):
    """A cron expression with a time zone, or an interval. The cleaned data has the result under "timing"."""

    cron = _field(_("Cron"), _('Minute, hour, day, month and weekday, such as "0 9 * * 1-5".'))
    timezone = _field(_("Time zone"), _('For cron, such as "Europe/Paris". Leave it empty for the site\'s.'))
    every = _field(_("Every"), _('In place of cron: an interval such as "15m", counted from when you change it.'))

    @classmethod
    def of(cls, schedule: Schedule, data: QueryDict | None) -> Self:
        """Return the form with the schedule's current timing as its initial data."""
        every = schedule.every and interval(schedule.every)
        return cls(data, initial={"cron": schedule.cron, "timezone": schedule.timezone, "every": every})

    def clean(self) -> dict[str, Any]:
        try:
            return {} if self.errors else {"timing": Timing.checked(**self.cleaned_data)}
        except ConfigError as error:
            raise forms.ValidationError(printable(str(error))) from None
