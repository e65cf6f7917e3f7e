"""Fixtures that open the site in the system's Chromium."""

import os
import shutil

import pytest
from django.db import connections

from tests.helpers.processes import CHROMIUM_OPTIONS


@pytest.fixture
def chromium(transactional_db, monkeypatch):
    # Not every environment has Playwright.
    from playwright.sync_api import expect, sync_playwright

    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium was not found. Install it, or set CHROMIUM.")
    # Playwright keeps an event loop running in this thread, which the ORM would refuse.
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        yield playwright.chromium.launch(executable_path=program, args=CHROMIUM_OPTIONS)
        # Inside that loop the ORM opened connections of its own.
        connections.close_all()


@pytest.fixture
def browser(live_server, worker, chromium):
    """Chromium, with the site and a worker running."""
    worker(durable={"BASE_URL": live_server.url})
    return chromium


@pytest.fixture
def log_in(browser, live_server, settings):
    from playwright.sync_api import expect

    settings.DURABLE = {**settings.DURABLE, "BASE_URL": live_server.url}
    problems = []

    def open_page(name, **options):
        page = browser.new_context(base_url=live_server.url, **options).new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
        page.on("request", lambda request: request.url.startswith(live_server.url) or problems.append(request.url))
        assert "content-security-policy" in page.goto("/admin/").headers
        page.get_by_label("Username").fill(name)
        page.locator("#id_password").fill(name)
        page.get_by_role("button", name="Log in").click()
        expect(page.get_by_role("heading", name="Site administration")).to_be_visible()
        return page

    yield open_page
    assert problems == []
