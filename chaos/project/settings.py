import gc
import os
from pathlib import Path

import dj_database_url

from django_durable import bounds

# The threshold that a worker sets for itself once it is up. It shortens each of the campaign's many starts.
gc.set_threshold(20_000)

FOLDER = Path(os.environ["CHAOS_FOLDER"])
SECRET_KEY = "chaos"
ALLOWED_HOSTS = ["testserver"]
ROOT_URLCONF = "chaos.project.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "django_durable", "chaos.project"]
DATABASES = {"default": dj_database_url.config(conn_max_age=None)}
if "sqlite" in DATABASES["default"]["ENGINE"]:
    DATABASES["default"]["OPTIONS"] = {"init_command": "PRAGMA journal_mode=WAL"}
DURABLE = {
    "LEASE": "1s",
    "BASE_URL": "http://testserver",
    "TENANCY": "chaos.project.tenancy.Accounts",
    "WATCH": ["project.Parcel"],
    "WEBHOOK_VERIFIERS": {"anyone": lambda request: True},
}
if os.environ.get("CHAOS_ENCRYPTION"):
    STORAGES = {
        "durable": {"BACKEND": "django.core.files.storage.FileSystemStorage", "OPTIONS": {"location": FOLDER / "files"}}
    }
    # chaos/database.py has the same key.
    DURABLE |= {"ENCRYPTION_KEYS": ["the chaos campaign's key, which is no secret"], "STORAGE": "durable"}
    # The campaign's values are small. This sends the longer ones to the storage.
    bounds.INLINE_VALUE_BYTES = 40
