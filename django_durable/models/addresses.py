"""Absolute URLs, for links that leave the site."""

from django.conf import settings
from django.http import HttpRequest

from django_durable import conf
from django_durable.db import clock
from django_durable.errors import ConfigError


def absolute_url(path: str, request: HttpRequest | None = None) -> str:
    base = conf.get().base_url
    if base is None and request is not None:
        return request.build_absolute_uri(path)
    if base is None and clock.override:
        base = "http://testserver"
    if base is None and settings.DEBUG:
        base = "http://127.0.0.1:8000"
    if base is None:
        raise ConfigError('An absolute URL is needed. Set DURABLE["BASE_URL"] = "https://your.site".')
    return base + path
