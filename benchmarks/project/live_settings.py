"""The same project with our routes, for an ASGI server."""

from benchmarks.project.admin_settings import DATABASES, INSTALLED_APPS, MIDDLEWARE, SECRET_KEY, TEMPLATES

__all__ = ["DATABASES", "INSTALLED_APPS", "MIDDLEWARE", "SECRET_KEY", "TEMPLATES"]

ALLOWED_HOSTS = ["127.0.0.1"]
ROOT_URLCONF = "benchmarks.project.live_urls"
