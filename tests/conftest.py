import gc

import pytest
from django.contrib.auth.models import Permission
from django.db import connection
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from django_durable.definition import limit, registry, steps
from django_durable.runs import claims
from tests.helpers import tenants as accounts
from tests.helpers.processes import Gate, Process

pytest_plugins = ["tests.helpers.browser", "tests.helpers.command", "tests.helpers.releases", "tests.helpers.servers"]
pytest.register_assert_rewrite("tests.helpers.races", "tests.helpers.stored_runs")

# A test that uses one of these needs another process, a browser or PostgreSQL.
SLOW_FIXTURES = {"spawn", "chromium", "live_server", "release", "postgres_only", "gunicorn"}

settings.register_profile(
    "suite", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("suite")
# Hypothesis draws on the constants in every local module, so any edit would change what a seed generates.
providers.is_local_module_file = lambda path: False


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker("slow")
        if "chromium" in item.fixturenames:
            item.add_marker("browser")
        if "sqlite_only" in item.fixturenames:
            item.add_marker("sqlite_only")


def pytest_collection_finish():
    """What has been imported stays for good, so spare the garbage collector from walking it again and again."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Some tests log errors that hold a lone surrogate, which xdist could not send."""
    report = yield
    report.sections = [(title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections]
    return report


@pytest.fixture(autouse=True)
def own_workflows(monkeypatch):
    """A test may define workflows under any name."""
    monkeypatch.setattr(registry, "workflows", dict(registry.workflows))
    monkeypatch.setattr(steps, "clusters", set(steps.clusters))
    monkeypatch.setattr(limit, "defined", dict(limit.defined))
    monkeypatch.setattr(claims, "_missed", set())


@pytest.fixture
def redeploy():
    """Forget a workflow's code, so that the test can define it again."""

    def forget(workflow):
        del registry.workflows[workflow.name, workflow.version]

    return forget


@pytest.fixture
def staff(django_user_model):
    """Make a member of the staff who has only the given permissions."""

    def make(name, *codenames, **fields):
        user = django_user_model.objects.create_user(name, password=name, **{"is_staff": True, **fields})
        # django-q2 has a Schedule too.
        known = Permission.objects.exclude(content_type__app_label="django_q", content_type__model="schedule")
        user.user_permissions.set([known.get(codename=codename) for codename in codenames])
        return user

    return make


@pytest.fixture
def postgres_only():
    if connection.vendor != "postgresql":
        pytest.skip("about PostgreSQL alone")


@pytest.fixture
def psycopg3_only(postgres_only):
    if connection.Database.__name__ != "psycopg":
        pytest.skip("Django has this with psycopg 3 alone")


@pytest.fixture
def sqlite_only():
    if connection.vendor != "sqlite":
        pytest.skip("about SQLite alone")


@pytest.fixture
def spawn(transactional_db):
    """Start `manage.py ...` as a tests.helpers.processes.Process, which is killed when the test ends."""
    started = []

    def start(*arguments, **options):
        started.append(Process(*arguments, **options))
        return started[-1]

    yield start
    for process in started:
        process.close()


@pytest.fixture
def worker(spawn):
    """Start a real worker, and wait until it is up."""
    return lambda *arguments, **options: spawn("durable_worker", *arguments, **options).says(" started: ")


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate")


@pytest.fixture
def tenants(settings):
    """Turn tenancy on. Call the result with the name of another class of tests.helpers.tenants to use that."""

    def use(name):
        settings.DURABLE = {**settings.DURABLE, "TENANCY": f"{accounts.__name__}.{name}"}

    use("Accounts")
    yield use
    accounts.deleted.clear()
