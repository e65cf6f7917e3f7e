"""The docs' examples run, their links lead somewhere, and the reference is complete."""

import inspect
import re
import sys
import types
import unittest
from pathlib import Path

import django
import pytest
from django.core.checks import run_checks
from django.dispatch import Signal

import django_durable
from django_durable import bounds, conf, lifecycle
from django_durable.definition import limit, registry, steps
from tools.examples import ROOT, Project, blocks

PAGES = ["README.md", *sorted(page.relative_to(ROOT).as_posix() for page in (ROOT / "docs").rglob("*.md"))]
WHOLE_PROJECTS = ["README.md", "docs/tutorial/subscription-trial.md"]
# The check of its Celery setting needs a Celery app, whose broker is another process.
NEEDS_REDIS = "docs/how-to/clusters.md"


@pytest.mark.slow
def test_the_readme_gets_a_new_project_running(sqlite_only, tmp_path):
    Project(tmp_path, Path(sys.executable)).follow_readme()


@pytest.mark.slow
def test_the_tutorial_builds_a_project_whose_tests_pass(sqlite_only, tmp_path):
    Project(tmp_path, Path(sys.executable)).follow_tutorial()


def examples_of(page):
    return [block for block in blocks(page) if block.language == "python"]


def pages_with_examples():
    pages = [page for page in PAGES if page not in WHOLE_PROJECTS and examples_of(page)]
    return [pytest.param(page, marks=[pytest.mark.slow] if page == NEEDS_REDIS else []) for page in pages]


@pytest.mark.parametrize("page", pages_with_examples())
def test_a_pages_examples_run(page, durable, settings, monkeypatch, request):
    registry.workflows.clear(), steps.clusters.clear(), limit.defined.clear()
    if page == NEEDS_REDIS:
        request.getfixturevalue("celery_app")
    for name in lifecycle.__all__:
        monkeypatch.setattr(lifecycle, name, Signal())
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for block in examples_of(page):
        # On Django 5.2 the pages say to import the backport.
        text = block.text if django.VERSION >= (6,) else block.text.replace("from django.tasks ", "from django_tasks ")
        exec(compile(text, page, "exec"), vars(module))
        if block.file == "settings.py":
            for name in filter(str.isupper, vars(module)):
                setattr(settings, name, getattr(module, name))
            assert run_checks(tags=["durable"]) == []
    assert run_checks(tags=["durable"]) == []
    settings.ALLOWED_HOSTS = ["*"]
    for name, value in vars(module).items():
        if name.startswith("test_"):
            value(durable)
        elif inspect.isclass(value) and issubclass(value, unittest.TestCase) and value.__module__ == "example":
            for method in unittest.defaultTestLoader.getTestCaseNames(value):
                getattr(value(method), method)()


def test_the_example_verifier_and_api_key_accept_only_the_right_secret(rf, settings, staff):
    names = {}
    for page in ("docs/how-to/webhooks.md", "docs/reference/http.md"):
        exec(examples_of(page)[-1].text, names)
    settings.CARRIER_SECRET, settings.ROBOT_KEY, robot = "key", "secret", staff("robot")
    # The HMAC-SHA256 of the empty message under the key "key".
    signature = "sha256=5d5d139563c95b5967b9bd9a8c9b233a9dedb45072794cd232dc1b74832607d0"
    right = rf.get("/", headers={"X-Signature": signature, "Authorization": "Bearer secret"})
    assert (names["verify_carrier"](right), names["api_user"](right)) == (True, robot)
    assert (names["verify_carrier"](rf.get("/")), names["api_user"](rf.get("/"))) == (False, None)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_page_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_architecture_names_files_that_exist():
    text = (ROOT / "docs/architecture.md").read_text()
    files = [path.relative_to(ROOT).as_posix() for path in ROOT.glob("[dt]*/**/*.py")]
    named = re.findall(r"`([\w/]+\.py)`", text)
    assert named and [name for name in named if not any(f"/{file}".endswith(f"/{name}") for file in files)] == []


def test_the_index_lists_every_page():
    index = (ROOT / "docs/README.md").read_text()
    assert [page for page in PAGES[1:] if f"({page.removeprefix('docs/')})" not in index] == ["docs/README.md"]


def reference(page):
    return (ROOT / "docs/reference" / page).read_text()


def missing_from(page, names):
    """Return the names that the reference page does not show as code."""
    text = reference(page)
    return [name for name in names if not re.search(f"`@?{re.escape(name)}[`(]", text)]


def test_the_reference_has_every_public_name():
    names = [name for name in django_durable.__all__ if not (name[0] == "a" and name[1:] in django_durable.__all__)]
    names += [name for name in dir(django_durable.Context) if not name.startswith("_")]
    assert missing_from("api.md", names) == []


def test_the_reference_has_every_setting():
    assert missing_from("settings.md", conf._OPTIONS) == []


def test_the_reference_has_every_system_check():
    check_id = re.compile(r"django_durable\.[EW]\d{3}")
    source = "".join(path.read_text() for path in (ROOT / "django_durable").rglob("*.py"))
    assert set(check_id.findall(reference("settings.md"))) == set(check_id.findall(source))


def test_the_reference_has_every_size_limit():
    stated = re.findall(r"\| ([\d,]+)( MiB)?", reference("size-limits.md"))
    figures = [int(number.replace(",", "")) * (2**20 if unit else 1) for number, unit in stated]
    assert sorted(figures) == sorted(value for name, value in vars(bounds).items() if name.isupper())
