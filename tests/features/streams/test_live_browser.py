"""Live pages in the system's Chromium, against real servers and workers."""

import socket
from pathlib import Path

import pytest
from playwright.sync_api import expect

from django_durable import current_step, forget, read_stream, signal, start, tick
from tests.app.models import Mark
from tests.helpers.processes import eventually
from tests.helpers.shorthand import job

ONE = "<img src=x onerror=alert(1)>one "
SHORT_LEASE = {"LEASE": "1s"}


@pytest.fixture
def page(chromium):
    problems = []
    page = chromium.new_page()
    page.on("pageerror", problems.append)
    page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
    yield page
    assert problems == []


class Site:
    def __init__(self, spawn, kind):
        self._spawn, self._kind = spawn, kind
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.start()

    def start(self):
        arguments, greeting = {
            "uvicorn": (
                ("shell", "-c", f"import uvicorn; uvicorn.run('tests.helpers.asgi:application', port={self.port})"),
                "running on",
            ),
            "runserver": (("runserver", "--noreload", "--skip-checks", str(self.port)), "Quit the server"),
        }[self._kind]
        self.process = self._spawn(*arguments, settings={"ROOT_URLCONF": "tests.helpers.live_urls"}).says(greeting)


def open_gate(gate, number):
    Path(f"{gate.path}{number}").touch()


def resets(run):
    return sum(each.kind == "reset" for each in read_stream(run.pk))


@pytest.mark.parametrize("server", ["uvicorn", "runserver"])
def test_text_appears_exactly_once_whatever_happens(page, server, spawn, gate):
    doomed, site = spawn("durable_worker", durable=SHORT_LEASE), Site(spawn, server)
    run = start("narrated", gate.path)
    text, status = page.locator(".durable-live-text"), page.get_by_role("status")
    assert "content-security-policy" in page.goto(f"{site.url}/watch/{run.pk}/").headers
    expect(text).to_have_text(ONE)
    expect(status).to_have_text("Running")
    assert page.locator("img").count() == 0

    page.reload()
    expect(text).to_have_text(ONE)

    # The connection drops, and a line is said meanwhile.
    site.process.kill()
    open_gate(gate, 1)
    eventually(lambda: len(read_stream(run.pk)) == 2)
    site.start()
    expect(text).to_have_text(f"{ONE}two")

    # The attempt fails, and the next one says it all again.
    open_gate(gate, 2)
    expect(text).to_have_text(f"{ONE}two three")
    earlier = resets(run)
    assert earlier >= 1

    doomed.kill()
    open_gate(gate, 3)
    spawn("durable_worker", durable=SHORT_LEASE)
    expect(text).to_have_text(f"{ONE}two three end")
    assert resets(run) > earlier

    expect(page.locator(".durable-live-progress")).to_have_text("0 / 2")
    signal("turn:1")
    expect(page.locator(".durable-live-progress")).to_have_text("1 / 2")
    signal("turn:2")
    expect(status).to_have_text("Completed")
    expect(text).to_have_text(f"{ONE}two three end")
    page.reload()
    expect(text).to_have_text(f"{ONE}two three end")
    assert "Traceback" not in site.process.output


def test_a_page_outlasts_a_proxys_error_and_says_when_its_address_has_died(page, live_server, settings):
    settings.ROOT_URLCONF = "tests.helpers.live_urls"
    subject = Mark.objects.create(key="k")
    run = start("awaits_turn", 1, subject=subject)
    page.route("**/durable/live/**", lambda route: route.fulfill(status=502), times=2)
    page.goto(f"{live_server.url}/watch/{run.pk}/")
    tick()
    expect(page.get_by_role("status")).to_have_text("Suspended")
    expect(page.get_by_role("alert")).to_be_hidden()
    forget(subject)
    expect(page.get_by_role("alert")).to_contain_text("Reload the page")


def test_a_page_hears_of_a_status_once_and_a_restored_copy_does_not_repeat_its_text(page, live_server, settings):
    def chat(ctx):
        for word in ("one", "two"):
            ctx.step(lambda word: current_step().emit(word), word)
            ctx.wait_for_signal("go")

    settings.ROOT_URLCONF = "tests.helpers.live_urls"
    run, text = job(chat), page.locator(".durable-live-text div")
    tick()
    page.add_init_script("heard = []; addEventListener('durable:status', ({ detail }) => heard.push(detail.status))")
    page.goto(f"{live_server.url}/watch/{run.pk}/")
    expect(text).to_have_text(["one"])
    for _ in range(2):
        page.wait_for_event("request", lambda request: "/durable/live/" in request.url)
    assert page.evaluate("heard") == ["suspended"]

    # As htmx and Turbo do for the Back button.
    page.locator("durable-live").evaluate("(live) => live.replaceWith(live.cloneNode(true))")
    signal("go"), tick()
    expect(text.last).to_have_text("two")
    assert text.all_text_contents() == ["one", "two"]


def test_the_admins_run_page_updates_itself_and_keeps_what_is_open(page, live_server, admin_client, settings):
    def chat(ctx):
        ctx.step(lambda: current_step().emit(ONE) or "long " * 50)
        ctx.wait_for_signal("go")
        ctx.step(lambda: current_step().emit("two"))

    run = job(chat)
    cookie = admin_client.cookies[settings.SESSION_COOKIE_NAME]
    page.context.add_cookies([{"name": cookie.key, "value": cookie.value, "url": live_server.url}])
    page.goto(f"{live_server.url}/admin/django_durable/run/{run.pk}/change/")
    expect(page.locator(".durable-banner")).to_contain_text("Pending")
    tick()
    expect(page.locator("#stream pre")).to_have_text([ONE])
    page.locator("#timeline summary").click()
    signal("go"), tick()
    expect(page.locator(".durable-banner")).to_contain_text("Completed")
    expect(page.locator("#stream pre")).to_have_text([ONE, "two"])
    expect(page.locator("#timeline details pre")).to_be_visible()
    assert page.locator("#content-main img").count() == 0
