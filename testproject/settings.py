"""A small shop that uses the app as a user would. It is for loopback only: the secrets here are public."""

import os
from pathlib import Path

import dj_database_url
import django

from django_durable.verifiers import StandardWebhooks

BASE_DIR = Path(__file__).resolve().parent.parent

SECRET_KEY = "for-the-demo-only"
DEBUG = True
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "testproject.urls"
STATIC_URL = "static/"
LOGIN_URL = "login"
LOGIN_REDIRECT_URL = LOGOUT_REDIRECT_URL = "home"
if django.VERSION < (6, 1):
    EMAIL_BACKEND = "django.core.mail.backends.console.EmailBackend"
else:
    MAILERS = {"default": {"BACKEND": "django.core.mail.backends.console.EmailBackend"}}
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_q",
    "django_durable",
    "testproject.shop",
    "testproject.provider",
    "testproject.assistant",
]

MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]

DATABASES = {
    "default": dj_database_url.parse(
        os.environ.get("DATABASE_URL") or f"sqlite:///{BASE_DIR / 'db.sqlite3'}", conn_max_age=60
    )
}
if "sqlite" in DATABASES["default"]["ENGINE"]:
    DATABASES["default"]["OPTIONS"] = {"init_command": "PRAGMA journal_mode=WAL"}

PROVIDER_SECRET = "whsec_Zm9yLXRoZS1kZW1vLW9ubHktMDAwMDAw"

SITE_URL = f"http://127.0.0.1:{os.environ.get('PORT', '8000')}"
CRM_URL = f"{SITE_URL}/crm"

DURABLE = {
    "BASE_URL": SITE_URL,
    "WEBHOOK_VERIFIERS": {"provider": StandardWebhooks(PROVIDER_SECRET)},
}

Q_CLUSTER = {"name": "reports", "orm": "default", "workers": 1, "timeout": 60, "retry": 120, "log_level": "WARNING"}
