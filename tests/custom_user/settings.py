from testproject.settings import *  # noqa: F403
from testproject.settings import INSTALLED_APPS

INSTALLED_APPS = [*(app for app in INSTALLED_APPS if not app.startswith("testproject")), "tests.custom_user"]
AUTH_USER_MODEL = "custom_user.Member"
ROOT_URLCONF = "tests.custom_user.urls"
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "OPTIONS": {"transaction_mode": "IMMEDIATE"}}}
MIGRATION_MODULES = {"admin": None}
USE_TZ = False
USE_THOUSAND_SEPARATOR = True
LANGUAGE_CODE = "de"
