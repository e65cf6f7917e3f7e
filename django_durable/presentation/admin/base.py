"""The base of the admin's pages. Nothing is editable, secrets are masked, and no list reads a whole table."""

import re
from collections.abc import Callable, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any

from django.contrib import admin
from django.contrib.admin.helpers import AdminForm
from django.contrib.admin.utils import quote, unquote
from django.contrib.admin.views.main import PAGE_VAR, ChangeList
from django.core.exceptions import PermissionDenied
from django.core.paginator import Paginator
from django.db.models import Model, QuerySet
from django.forms import BaseForm
from django.http import Http404, HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, register_converter, reverse
from django.urls.converters import PathConverter
from django.utils.functional import cached_property
from django.utils.html import format_html
from django.utils.text import capfirst
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_durable import hooks, tenancy
from django_durable.db import columns
from django_durable.db.scoping import tenant_of
from django_durable.names import could_be_stored
from django_durable.presentation.hooks import AdminLog
from django_durable.presentation.masking import masker
from django_durable.presentation.scoped_views import scoped
from django_durable.runs import actors
from django_durable.runs.run_model import Run

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
    BasePaginator = Paginator[Any]
else:
    ModelAdmin = admin.ModelAdmin
    BasePaginator = Paginator

_PAGES_AHEAD = 9
_AUDIT_ENTRIES = 1000
# A browser treats the ids "." and ".." as relative path segments, so they are quoted. No other id is quoted to the same
# text, since "_" is itself quoted.
_QUOTED_DOTS = {".": "_2E", "..": "_2E_2E"}
# The parts of a page that are not masked: tags, what the user typed in a textarea, and a URL that is shown on purpose.
# Users' text is escaped, so it cannot match.
_NOT_MASKED = re.compile(r'(<textarea[^<]*|<code class="durable-secret">[^<]*|<[^>]*>)')


def may(request: HttpRequest, permission: str) -> bool:
    """Return whether the user has one of this app's permissions, such as "change_run"."""
    return request.user.has_perm(f"django_durable.{permission}")  # type: ignore[union-attr,unused-ignore]


def admin_url(site: admin.AdminSite, model: type[Model], page: str, *arguments: object) -> str:
    """Return the URL of one of a model's admin pages, such as "change", with the arguments quoted."""
    name = f"{site.name}:{model._meta.app_label}_{model._meta.model_name}_{page}"
    return reverse(name, args=[quote_pk(str(each)) for each in arguments])


def quote_pk(key: str) -> str:
    """Quote a primary key for use in an admin URL."""
    return _QUOTED_DOTS.get(key) or quote(key)


class _KeyConverter(PathConverter):
    """Quotes "." and ".." in links that Django builds itself, as in Recent actions. Django quotes all other keys."""

    def to_url(self, value: str) -> str:
        return _QUOTED_DOTS.get(value, value)


register_converter(_KeyConverter, "durable_key")


def _unquote_dots(object_id: str) -> str:
    """Undo the quoting of "." and "..". Any other id is returned unchanged."""
    return next((dots for dots, quoted in _QUOTED_DOTS.items() if quoted == object_id), object_id)


def _without_secrets(response: HttpResponse) -> HttpResponse:
    """Mask the secrets in a page once it is rendered. Masking the whole page means that no value is overlooked."""

    def mask_page(page: HttpResponse) -> None:
        parts = _NOT_MASKED.split(page.content.decode(page.charset))
        # split() puts the text at the even indexes, and what the pattern matched at the odd ones.
        texts = parts[::2]
        mask = masker(" ".join(texts))
        parts[::2] = map(mask, texts)
        page.content = "".join(parts)

    if isinstance(response, TemplateResponse):
        response.add_post_render_callback(mask_page)
    return response


def _with_placeholders(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    """Wrap a view, so that its page shows a placeholder for a value that cannot be read.

    Only GET and HEAD get placeholders, so that no action mistakes one for the value.
    """

    @wraps(view)
    def show(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        if request.method not in ("GET", "HEAD"):
            return view(request, *args, **kwargs)
        with columns.placeholders():
            response = view(request, *args, **kwargs)
            return response.render() if isinstance(response, TemplateResponse) else response

    return show


def _as_actor(view: Callable[..., Any]) -> Callable[..., Any]:
    """Return a view whose changes the audit trail attributes to the request's user."""

    @wraps(view)
    def acting_view(request: HttpRequest, /, *args: Any, **kwargs: Any) -> Any:
        with actors.acting("admin", request.user if request.method == "POST" else None):
            return view(request, *args, **kwargs)

    return acting_view


class _CappedPaginator(BasePaginator):
    """A paginator that counts at most `cap` rows, so that it never counts a whole large table."""

    cap = 0

    @cached_property
    def count(self) -> int:
        rows: Any = self.object_list
        # Keep the list's ordering, which matches an index. Unordered, PostgreSQL may scan the table for a rare filter.
        return int(rows.values("pk")[: self.cap].count())


class _PreparedChangeList(ChangeList):
    """A change list that calls the admin's `prepare` on each page of rows, and links to rows with `admin_url`."""

    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        owner: Any = self.model_admin
        owner.prepare(request, list(self.result_list))

    def url_for_result(self, result: Model) -> str:
        return admin_url(self.model_admin.admin_site, self.model, "change", result.pk)


class ReadOnlyAdmin(ModelAdmin):
    """A ModelAdmin that allows no adding, changing or deleting, and masks secrets on every page."""

    change_list_template = "admin/django_durable/list.html"
    list_per_page = 50
    show_facets = admin.ShowFacets.NEVER
    show_full_result_count = False
    sortable_by = ()
    # The lookups that the query string may use. Any other could reveal a hidden column, one guess at a time.
    allowed_lookups: tuple[str, ...] = ()
    # The paginator counts up to this many rows, or up to a few pages past the current one if that is more.
    counted = 0

    class Media:
        css = {"all": ["django_durable/admin.css"]}

    @property
    def urls(self) -> list[URLPattern]:
        """The admin's routes, each limited to the tenants that the request may see."""
        patterns = self.get_urls()
        for each in patterns:
            each.callback = scoped(_as_actor(_with_placeholders(each.callback)), self.admin_site.has_permission)
        return patterns

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        # The site's own pages, such as its autocomplete, call this from outside our routes.
        objects = self.model.objects
        rows: QuerySet[Any] = objects.all() if tenancy.has_scope() else objects.visible_to(request)
        return rows

    def get_list_display(self, request: HttpRequest) -> Any:
        """Add a column for the tenant, for a user who sees several."""
        return (*self.list_display, "tenant_") if tenancy.sees_several() else self.list_display

    @admin.display(description=gettext_lazy("tenant"))
    def tenant_(self, row: Any) -> str:
        return format_html('<span data-label="{}">{}</span>', capfirst(_("tenant")), tenant_of(row) or "-")

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        return lookup in self.allowed_lookups and could_be_stored(value)

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return _PreparedChangeList

    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> HttpResponse:
        title = capfirst(self.opts.verbose_name_plural)
        return _without_secrets(super().changelist_view(request, {"title": title, **(extra_context or {})}))

    def changeform_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        return _without_secrets(super().changeform_view(request, *args, **kwargs))

    def history_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> HttpResponse:
        """Show the row's latest audit entries."""
        row = self.find(request, object_id)
        entries = hooks.only(AdminLog).entries_about(row).reverse()[:_AUDIT_ENTRIES]
        context = {"title": _("Audit trail"), "original": row, "back": self.url("change", row.pk)}
        return self.render(request, "audit", entries=list(entries), **context)

    def describe(self, action: str, targets: Sequence[Any], text: str) -> None:
        """Note in the audit trail what this request has done."""
        hooks.only(AdminLog).describe(action, targets, text)

    def log_deletions(self, request: HttpRequest, queryset: Any) -> Any:
        for row in queryset:
            run_id = getattr(row, "addressee", None)
            self.describe("discard", [Run(pk=run_id) if run_id else None], _("Deleted a buffered signal."))

    def get_paginator(self, request: HttpRequest, queryset: QuerySet[Any], per_page: int, *args: Any, **kw: Any) -> Any:
        paginator = _CappedPaginator(queryset, per_page)
        page = request.GET.get(PAGE_VAR, "")
        number = int(page) if page.isdecimal() and len(page) < 10 else 1
        paginator.cap = max((number + _PAGES_AHEAD) * per_page, self.counted)
        return paginator

    def prepare(self, request: HttpRequest, rows: list[Any]) -> None:
        """Override this to fetch what a page's rows display, for all the rows at once."""

    def get_object(self, request: HttpRequest, object_id: str, from_field: str | None = None) -> Any:
        """Find a row, and act for its tenant for the rest of the request."""
        found = super().get_object(request, object_id, from_field) if could_be_stored(object_id) else None
        if found is not None:
            tenancy.narrow_to(tenant_of(found))
        return found

    def find(self, request: HttpRequest, object_id: str) -> Any:
        """Return the object with this id from a URL. Raise PermissionDenied or Http404 if it cannot be shown."""
        if not self.has_view_permission(request):
            raise PermissionDenied
        found = self.get_object(request, unquote(_unquote_dots(object_id)))
        if found is None:
            raise Http404(_("There is no such %(name)s.") % {"name": self.opts.verbose_name})
        return found

    def url(self, page: str, *arguments: object) -> str:
        """Return the URL of one of this admin's pages, such as "changelist"."""
        return admin_url(self.admin_site, self.model, page, *arguments)

    def route(self, pattern: str, view: Callable[..., HttpResponse], page: str) -> URLPattern:
        """Return a URL pattern for an admin view, named so that `url(page)` finds it."""
        return path(pattern, self.admin_site.admin_view(view), name=f"django_durable_{self.opts.model_name}_{page}")

    def render(self, request: HttpRequest, template: str, form: BaseForm | None = None, **context: Any) -> HttpResponse:
        """Render one of this app's admin templates, with the site's context and with secrets masked."""
        request.current_app = self.admin_site.name
        context = {**self.admin_site.each_context(request), "opts": self.opts, "media": self.media, **context}
        if form is not None:
            fields: Any = [(None, {"fields": list(form.fields)})]
            context.update(form=form, fieldsets=AdminForm(form, fields, {}), media=self.media + form.media)  # type: ignore[arg-type]
        return _without_secrets(TemplateResponse(request, f"admin/django_durable/{template}.html", context))
