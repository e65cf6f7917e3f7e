"""pydantic-ai's own suite for durable engines, against a worker in this process, whose steps really overlap."""

# ruff: noqa: E402
from tests.helpers import needs

needs.extra("pydantic_ai")

import asyncio

import pytest
from django.core.management import call_command
from pydantic_ai import models
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from django_durable import get_run, rewind, start, workflow
from django_durable.contrib.pydantic_ai import Durability
from tests.helpers.processes import in_thread


def finish():
    """A run that is rewound to here replays all that its agent did."""


class Engine:
    name = "django-durable"

    def durability(self):
        return Durability()

    async def run(self, agent, prompt):
        self.prefix, self.outputs = agent.name, []

        @workflow
        async def conforming(ctx):
            try:
                output = (await agent.run(prompt)).output
            except Exception as error:
                output = error
            await ctx.step(finish)
            self.outputs.append(output)

        return await self.work(lambda: start(conforming).id)

    async def recover(self, run, *, after=None):
        def cut():
            rewind(run.id, "finish" if after is None else self.units(run.id, "completed")[after].position)
            return run.id

        return await self.work(cut)

    async def work(self, begin):
        def to_the_end():
            run_id = begin()
            while not (run := get_run(run_id)).ended_at:
                assert run.status != "blocked", run.error
                call_command("durable_worker", once=True, verbosity=0)
            assert run.status == "completed", run.error
            done, failed = ([each.name for each in self.units(run_id, status)] for status in ("completed", "failed"))
            return EngineRun(run_id, self.outputs.pop(), units=done, failed=failed)

        return await asyncio.wrap_future(in_thread(to_the_end))

    def units(self, run_id, status):
        steps = get_run(run_id).checkpoints.filter(kind="step", status=status, name__startswith=self.prefix)
        return list(steps.order_by("position"))


@pytest.mark.django_db(transaction=True)
class TestConformance(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self, monkeypatch):
        monkeypatch.setattr(models, "ALLOW_MODEL_REQUESTS", False)
        # A case whose library is missing would otherwise be skipped.
        monkeypatch.setenv("PYDANTIC_AI_REQUIRE_CONFORMANCE_EXTRAS", "1")
        return Engine()
