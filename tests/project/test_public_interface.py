"""What users may depend on. A line of public_interface.txt may gain optional arguments, and must never go."""

import inspect
import re
import subprocess
import sys
from importlib import import_module
from typing import Protocol

import pytest
from django.core.management import load_command_class
from django.utils.module_loading import import_string

from django_durable import conf, urls
from tests.helpers import needs
from tests.helpers.processes import ROOT

MODULES = [
    "",
    ".admin",
    ".clusters",
    ".contrib.opentelemetry",
    ".contrib.prometheus",
    ".contrib.q2",
    ".lifecycle",
    ".middleware",
    ".models",
    ".testing",
    ".verifiers",
]
# Users are given these, and never make one.
HANDLES = {"ApprovalRequest", "AsyncContext", "Child", "Context", "Hook", "Workflow", "WorkflowBuilder"}
# Each class, and the package that it needs. Its methods are for that package or the engine to call.
INTEGRATIONS = {
    "contrib.pydantic_ai.Durability": "pydantic_ai",
    "contrib.celery.Celery": "celery",
    "contrib.tasks.DurableBackend": "django_tasks",
    "contrib.tenants.Schemas": "django_tenants",
}


def signature(fn):
    def bare(parameter):
        default = ... if type(parameter.default) is object else parameter.default
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature([bare(each) for each in inspect.signature(fn).parameters.values()]))


def members(kind):
    """`ctx` is put together from a class for each feature."""
    parts = kind.__mro__[:-1] if kind.__name__ in ("Context", "AsyncContext") else [kind]
    return {name: found for each in parts for name, found in vars(each).items()}


def describe(name, value):
    if not inspect.isclass(value):
        yield f"{'async ' * inspect.iscoroutinefunction(value)}{name}{signature(value) if callable(value) else ''}"
    elif issubclass(value, BaseException):
        yield f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"
    elif hasattr(value, "_meta") or name.endswith("RunInline"):
        yield name
    else:
        # A protocol's stand-in for __init__ takes any arguments, until the first instance is made.
        yield name if value.__name__ in HANDLES or Protocol in value.__mro__ else name + signature(value)
        for member, found in sorted(members(value).items()):
            if not member.startswith("_") and member not in getattr(value, "__annotations__", ()):
                yield f"{name}.{member}{signature(found) if inspect.isfunction(found) else ''}"


def options(name, parser):
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for sub, inner in action.choices.items():
                yield from options(f"{name} {sub}", inner)
    yield " ".join([name, *(spelling(each) for each in parser._actions if is_ours(each))])


def spelling(action):
    return " ".join(each for each in action.option_strings if each.startswith("--")) or action.dest


def is_ours(action):
    djangos = "help version verbosity settings pythonpath traceback no_color force_color skip_checks"
    return action.dest not in djangos.split()


def interface():
    for suffix in MODULES:
        module = import_module(f"django_durable{suffix}")
        for name in module.__all__:
            yield from describe(f"{suffix}.{name}".lstrip("."), getattr(module, name))
    for name, package in INTEGRATIONS.items():
        if needs.expects(package):
            yield name + signature(import_string(f"django_durable.{name}"))
    for command in ("durable", "durable_worker"):
        yield from options(
            f"manage.py {command}", load_command_class("django_durable", command).create_parser("", command)
        )
    yield from (f"DURABLE[{name!r}] = {default!r}" for name, (default, _) in conf._OPTIONS.items())
    yield from (f"route {each.name} {each.pattern}" for each in urls.urlpatterns)


@pytest.mark.slow
def test_the_public_names_and_signatures_are_the_pinned_ones():
    pinned = (ROOT / "tests/public_interface.txt").read_text().splitlines()
    absent = tuple(name for name, package in INTEGRATIONS.items() if not needs.expects(package))
    assert list(interface()) == [line for line in pinned if not line.startswith(absent)]


TYPED = """
from decimal import Decimal
from django_durable import Context, step, workflow

@step(retries=1)
def charge(order_id: int) -> Decimal: return Decimal(order_id)
async def fetch() -> bytes: return b""

@workflow
def job(ctx: Context) -> int:
    reveal_type((ctx.step(charge, 1), ctx.step(fetch), ctx.wait_for_signal("t", schema=int)))
    ctx.step(charge, "one")
    return 1
"""


BRANCHED = """
import asyncio
from decimal import Decimal
from functools import partial
from django_durable import AsyncContext, Context, workflow

def charge(order_id: int) -> Decimal: return Decimal(order_id)
async def fetch() -> bytes: return b""

@workflow
def plain(ctx: Context) -> None:
    reveal_type(ctx.parallel([lambda: ctx.step(charge, 1)]))
    reveal_type(ctx.parallel({"a": lambda: ctx.step(fetch)}))
    reveal_type(ctx.parallel([partial(charge, 1)], return_exceptions=True))
    reveal_type(ctx.race({"a": lambda: ctx.step(charge, 1)}))

@workflow(version=2)
async def awaiting(ctx: AsyncContext) -> int:
    reveal_type(await asyncio.gather(ctx.step(charge, 1), ctx.step(fetch)))
    reveal_type(await ctx.race({"a": lambda: ctx.step(charge, 1)}))
    reveal_type(await (await ctx.start_child(awaiting)).wait())
    await ctx.step(charge, "one")
    return 1
"""


def type_check(source):
    options = ["--config-file=", "--follow-imports=silent", "--cache-dir=.mypy_cache/user"]
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *options, "-c", source], cwd=ROOT, capture_output=True, text=True
    )
    return done.stdout.replace("builtins.", "").replace("decimal.", "")


def test_a_type_checker_sees_the_results_of_branches_and_awaited_steps(sqlite_only):
    report = type_check(BRANCHED)
    assert re.findall('Revealed type is "(.*)"', report) == [
        "list[Decimal]",
        "dict[str, bytes]",
        "list[Decimal | Exception]",
        "tuple[str, Decimal]",
        "tuple[Decimal, bytes]",
        "tuple[str, Decimal]",
        "int",
    ]
    assert report.count("error:") == 1 and "<string>:22: error" in report, report


def test_a_type_checker_sees_a_steps_parameters_and_result(sqlite_only):
    report = type_check(TYPED)
    assert "tuple[Decimal, bytes, int]" in report
    assert report.count("error:") == 1 and "<string>:12: error" in report, report
