"""An object's runs, on that object's own page."""

from typing import TYPE_CHECKING, Any

from django.contrib import admin
from django.forms import BaseModelFormSet, modelformset_factory
from django.http import HttpRequest
from django.utils.functional import cached_property

from django_durable.presentation.admin.base import ReadOnlyAdmin
from django_durable.presentation.admin.display import describe
from django_durable.presentation.masking import masker
from django_durable.runs.run_model import Run

if TYPE_CHECKING:
    Inline, FormSet = admin.TabularInline[Any, Any], BaseModelFormSet[Any, Any]
else:
    Inline, FormSet = admin.TabularInline, BaseModelFormSet

_NEWEST = 20


class _NoForms(FormSet):  # type: ignore[misc,valid-type]
    """Ignores what is posted, so that a run which starts or is pruned meanwhile cannot spoil the object's form."""

    new_objects = changed_objects = deleted_objects = ()

    def __init__(self, *args: Any, instance: Any = None, prefix: str | None = None, **kwargs: Any) -> None:
        super().__init__(prefix=prefix, queryset=Run.objects.none())
        self.instance = instance

    @classmethod
    def get_default_prefix(cls) -> str:
        return "durable-runs"

    def is_valid(self) -> bool:
        return True

    def save(self, commit: bool = True) -> list[Any]:
        return []

    @cached_property
    def runs(self) -> list[Run]:
        if self.instance is None or self.instance._state.adding:
            return []
        runs: list[Any] = list(Run.objects.for_subject(self.instance).without_values().newest_first()[:_NEWEST])
        describe(runs)
        # The page is another admin's, which masks nothing.
        mask = masker(" ".join(run.situation for run in runs))
        for run in runs:
            run.situation = mask(run.situation)
        return runs


class RunInline(Inline):  # type: ignore[misc,valid-type]
    """Add it to a ModelAdmin's `inlines`. It shows the runs whose subject is the object, to those who may view runs."""

    model = Run
    template = "admin/django_durable/inline.html"
    fields = ()
    Media = ReadOnlyAdmin.Media

    def check(self, **kwargs: Any) -> list[Any]:
        """Django's checks ask for a foreign key, and a subject is not one."""
        return []

    def get_formset(self, request: HttpRequest, obj: Any = None, **kwargs: Any) -> Any:
        return modelformset_factory(Run, formset=_NoForms, fields=(), extra=0)

    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    has_change_permission = has_delete_permission = has_add_permission
