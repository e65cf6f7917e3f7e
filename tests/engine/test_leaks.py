"""Nothing of one run reaches the next under tick(), and no secret setting reaches an error."""

import logging
import os
import signal
import threading

import pytest

from django_durable import get_run, start, tick, workflow
from django_durable.models import Run
from django_durable.redaction import without_settings
from tests.helpers.processes import PATIENCE
from tests.helpers.shorthand import job


def test_under_tick_a_thread_local_reaches_the_runs_own_steps_and_nobody_else(db):
    local = threading.local()

    @workflow
    def tenant(ctx, name):
        before = ctx.step(lambda: vars(local).get("tenant"))
        ctx.step(lambda: setattr(local, "tenant", name))
        return before, ctx.step(lambda: local.tenant)

    runs = [start(tenant, name) for name in "ab"]
    tick()
    assert ([get_run(run.pk).result for run in runs], vars(local)) == ([[None, "a"], [None, "b"]], {})


def test_ctrl_c_ends_tick_at_once_and_the_pass_records_nothing(transactional_db):
    interrupted, returned = threading.Event(), threading.Event()

    def slow():
        os.kill(os.getpid(), signal.SIGINT)
        interrupted.wait(PATIENCE)

    def waits(ctx):
        try:
            ctx.step(slow)
        finally:
            returned.set()

    run = job(waits)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        tick()
    signal.signal(signal.SIGINT, previous)
    interrupted.set()
    assert returned.wait(PATIENCE) and not run.checkpoints.exists()
    assert Run.objects.due(2**62).get().status == "running"


def test_an_error_that_quotes_a_secret_setting_is_stored_and_logged_without_it(durable, settings, caplog):
    settings.MAPS_API_KEY = key = "AIza/SyD+4nX" + str(2**40)

    def geocode():
        raise ConnectionError(f"403 for https://maps.example/?key={key}")

    caplog.set_level(logging.INFO)
    run = job(lambda ctx: ctx.step(geocode)).wait()
    assert "?key=[secret]" in run.error and "?key=[secret]" in caplog.text
    assert key not in run.error + str(run.checkpoints.get().error) + caplog.text


@pytest.mark.parametrize(
    ("name", "value", "text", "shown"),
    [
        ("MAPS_API_KEY", "a/b+c=d-e-f", "?key=a%2Fb%2Bc%3Dd-e-f&q=1", "?key=[secret]&q=1"),
        ("PAYMENTS", {"live": {"secret": "sk_live_123456"}}, "Bad sk_live_123456.", "Bad [secret]."),
        ("BROKER_URL", "redis://:hunter2hunter2@db/0", "redis://:hunter2hunter2@db/0", "redis://:[secret]@db/0"),
        ("SECRET_KEY_FALLBACKS", ["an-earlier-key"], "an-earlier-key", "[secret]"),
        ("ACCOUNT_AUTHENTICATION_METHOD", "username", "username taken", "username taken"),
        ("CRM_PASSWORD", "swordfish", "Bad swordfish", "Bad [secret]"),
        ("SHORT_TOKEN", "error", "an error", "an error"),
        ("API_CLIENT", "shop.clients.Maps", "No shop.clients.Maps", "No shop.clients.Maps"),
        ("SITE_NAME", "The Lamp Shop", "The Lamp Shop", "The Lamp Shop"),
    ],
)
def test_which_settings_are_secrets(settings, name, value, text, shown):
    setattr(settings, name, value)
    assert without_settings(text) == shown
