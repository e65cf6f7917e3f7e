"""Agents of pydantic-ai in workflows. Every model here is a script."""

# ruff: noqa: E402
from tests.helpers import needs

needs.extra("pydantic_ai")

import asyncio
import json
import threading
from dataclasses import dataclass
from datetime import timedelta

import pytest
from django import forms
from django.contrib.auth.models import Group
from django.core.management import call_command
from django.db import IntegrityError
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    CallDeferred,
    CustomEvent,
    DeferredToolRequests,
    FunctionToolset,
    ModelHTTPError,
    ModelMessagesTypeAdapter,
    ModelRateLimitError,
    ModelRequestRejectedError,
    ModelResponse,
    ModelRetry,
    PartStartEvent,
    RunContext,
    TextPart,
    Tool,
    ToolCallPart,
    models,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls, Hooks, Instrumentation, ModelFallback
from pydantic_ai.durable_exec import BaseDurabilityCapability
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.models.instrumented import InstrumentationSettings
from pydantic_ai.toolsets import DynamicToolset

from django_durable import (
    ConfigError,
    Limit,
    cancel,
    current_context,
    current_step,
    decide,
    get_run,
    read_stream,
    retry,
    signal,
    start,
    workflow,
)
from django_durable.contrib.pydantic_ai import Durability
from django_durable.models import Approval


@pytest.fixture(autouse=True)
def no_providers(monkeypatch):
    monkeypatch.setattr(models, "ALLOW_MODEL_REQUESTS", False)


class Script(FunctionModel):
    """Raises `errors`, makes `calls` in one response, and then says what they returned. None in `errors` is success."""

    def __init__(self, *calls, errors=(), streams=True):
        super().__init__(self.respond, stream_function=self.stream if streams else None)
        self.calls, self.errors, self.requests = calls, list(errors), 0

    async def respond(self, messages, info):
        self.requests += 1
        if self.errors and (error := self.errors.pop(0)):
            raise error
        results = [str(part.content) for part in messages[-1].parts if hasattr(part, "tool_name")]
        if self.calls and not results:
            return ModelResponse([ToolCallPart(name, arguments) for name, arguments in self.calls])
        return ModelResponse([TextPart(" ".join(["Done:", *results]))])

    async def stream(self, messages, info):
        for index, part in enumerate((await self.respond(messages, info)).parts):
            if isinstance(part, ToolCallPart):
                yield {index: DeltaToolCall(part.tool_name, json.dumps(part.args))}
            else:
                for word in part.content.split():
                    yield f"{word} "


def agent_of(model, *tools, capabilities=(), **options):
    return Agent(model, name="clerk", tools=tools, capabilities=[*capabilities, Durability(**options)])


def ask(agent, **options):
    """The sleep makes a second pass replay the whole of the agent's run."""

    @workflow
    async def asking(ctx):
        result = await agent.run("Go", **options)
        await ctx.sleep("1ms")
        return result.output.strip()

    return start(asking)


def ended(durable, run, after="1s"):
    durable.advance(after)
    return get_run(run.id)


def steps_of(run):
    return [each.name for each in run.checkpoints.order_by("position") if each.kind == "step"]


def chunks_of(run):
    return [each.data if each.kind == "data" else each.kind for each in read_stream(run.id)]


def add_group(name: str) -> str:
    return Group.objects.create(name=name).name


def overloaded(**more):
    return ModelHTTPError(503, "script", {"why": "busy"}, **more)


def test_each_request_and_tool_call_is_a_step_that_a_replay_does_not_repeat(durable):
    model = Script(("add_group", {"name": "a"}), ("add_group", {"name": "b"}))
    run = ended(durable, ask(agent_of(model, add_group)))
    assert (run.result, model.requests, Group.objects.count()) == ("Done: a b", 2, 2)
    assert steps_of(run) == ["clerk.model", "clerk.tool.add_group", "clerk.tool.add_group", "clerk.model"]
    assert chunks_of(run) == ["Done: ", "a ", "b "]


def test_an_agent_works_outside_a_workflow_and_inside_a_step(durable):
    agent = agent_of(Script(("thread", {})), Tool(lambda: threading.get_ident(), name="thread"))
    output = asyncio.run(agent.run("Go")).output
    assert output.startswith("Done: ") and output != f"Done: {threading.get_ident()}"

    @workflow
    async def whole(ctx):
        async def consult():
            return (await agent.run("Go")).output

        return await ctx.step(consult)

    run = ended(durable, start(whole))
    assert (run.result[:5], steps_of(run), chunks_of(run)) == ("Done:", ["consult"], [])


def test_outside_a_workflow_an_approval_is_left_to_the_caller():
    agent = agent_of(Script(("add_group", {"name": "a"})), Tool(add_group, requires_approval=True))
    output = asyncio.run(agent.run("Go", output_type=[str, DeferredToolRequests])).output
    assert [each.tool_name for each in output.approvals] == ["add_group"]


def test_a_plain_workflow_is_told_to_be_async(durable):
    agent = agent_of(Script())

    @workflow
    def plain(ctx):
        return asyncio.run(agent.run("Go")).output

    assert "Make it `async def`" in ended(durable, start(plain)).error


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"approval": {"user": [1]}}, "unknown option 'user'"),
        ({"approval": ["users"]}, "Give a dict"),
        ({"model_step": {"name": "x"}}, "unknown option 'name'"),
        ({"tool_step": {"retries": -1}}, "not a count"),
        ({"notify": "me"}, "not a function"),
        ({"stream": "no"}, "not a boolean"),
    ],
)
def test_a_bad_option_is_refused_at_definition(options, reason):
    with pytest.raises(ConfigError, match=reason):
        Durability(**options)


def test_pydantic_ai_still_has_all_that_the_capability_overrides():
    """Some are private. If one were renamed, ours would be passed by without an error."""
    ours = [name for name in vars(Durability) if not name.startswith("__") and name != "engine_spec"]
    assert [name for name in ours if not hasattr(BaseDurabilityCapability, name)] == []


def test_an_agent_needs_a_name():
    with pytest.raises(Exception, match="needs to have a unique `name`"):
        Agent(Script(), capabilities=[Durability()])


@pytest.mark.django_db(transaction=True)
def test_tools_run_side_by_side_in_a_worker():
    together = threading.Barrier(3, timeout=30)

    def meet(name: str) -> str:
        together.wait()
        return add_group(name)

    run = ask(agent_of(Script(*(("meet", {"name": name}) for name in "abc")), meet))
    while not get_run(run.id).ended_at:
        call_command("durable_worker", once=True, verbosity=0)
    assert get_run(run.id).result == "Done: a b c"


def test_sync_callbacks_run_inline_and_a_later_step_has_threads_again(durable):
    seen, hooks = {}, Hooks()

    def note(name):
        seen[name] = current_context() is not None and threading.current_thread() is threading.main_thread()

    hooks.on.before_run(lambda run: note("before"))
    hooks.on.after_run(lambda run, result: note("after") or result)
    agent = agent_of(Script(), capabilities=[hooks])
    agent.instructions(lambda: note("instructions") or "Be brief.")
    agent.output_validator(lambda output: note("validator") or output)
    plain = Agent(Script(("blocks", {})), tools=[Tool(lambda: threading.current_thread().name, name="blocks")])

    @workflow
    async def both(ctx):
        async def consult():
            return (await plain.run("Go")).output

        await agent.run("Go")
        return await ctx.step(consult)

    assert ended(durable, start(both)).result == "Done: AnyIO worker thread"
    assert seen == dict.fromkeys(["before", "instructions", "validator", "after"], True)


def test_ids_are_the_same_on_every_pass_and_messages_outlive_continue_as_new(durable):
    agent, seen = agent_of(Script()), []

    @workflow
    async def chat(ctx, earlier: str = "[]"):
        result = await agent.run("Go", message_history=ModelMessagesTypeAdapter.validate_json(earlier))
        seen.append((result.run_id, result.conversation_id))
        await ctx.sleep("1ms")
        if earlier == "[]":
            ctx.continue_as_new(result.all_messages_json().decode())
        return len(result.all_messages())

    assert ended(durable, start(chat, "[]")).result == 4
    assert seen[0] == seen[1] != seen[2] == seen[3] and seen[0][1] == seen[2][1]


def test_agents_run_side_by_side_and_by_each_of_their_methods(durable):
    model = Script(("deps", {}))
    agent = agent_of(model, Tool(lambda run: run.deps, name="deps", takes_ctx=True))

    async def streamed():
        async with agent.run_stream("Go", deps="b") as result:
            return await result.get_output()

    async def by_node():
        async with agent.iter("Go", deps="c") as run:
            async for _ in run:
                pass
        return run.result.output

    @workflow
    async def panel(ctx):
        first, *others = await asyncio.gather(agent.run("Go", deps="a"), streamed(), by_node())
        await ctx.sleep("1ms")
        return [each.strip() for each in (first.output, *others)]

    assert (ended(durable, start(panel)).result, model.requests) == (["Done: a", "Done: b", "Done: c"], 6)


def test_a_dynamic_toolset_is_built_in_steps(durable):
    async def build(run):
        assert current_step() and not await Group.objects.filter(name="none").aexists()
        return FunctionToolset([add_group])

    toolset = DynamicToolset(build, id="groups", per_run_step=False)
    agent = Agent(Script(("add_group", {"name": "a"})), name="clerk", toolsets=[toolset], capabilities=[Durability()])
    assert ended(durable, ask(agent)).result == "Done: a"


def test_a_toolset_that_is_given_to_one_run_is_refused(durable):
    run = ended(durable, ask(agent_of(Script()), toolsets=[FunctionToolset([add_group])]))
    assert "cannot be added at runtime" in run.error


def test_the_wait_for_a_providers_background_job_is_a_sleep_that_leaves_the_job_running(durable):
    class Slow(Script):
        is_abandoned = False

        async def respond(self, messages, info):
            response = await super().respond(messages, info)
            response.provider_response_id = "job"
            response.state = "suspended" if self.requests == 1 else "complete"
            return response

        def continuation_delay(self, response):
            return 600

        async def cancel_suspended_response(self, response):
            self.is_abandoned = True

    run = ended(durable, ask(agent_of(model := Slow(streams=False))), "9m")
    assert (run.status, model.requests) == ("suspended", 1)
    assert (ended(durable, run, "2m").result, model.requests, model.is_abandoned) == ("Done:", 2, False)


@dataclass(kw_only=True)
class Halfway(CustomEvent):
    pass


def test_a_tools_event_reaches_the_workflow_with_its_result_on_every_pass(durable):
    seen, hooks = [], Hooks()

    async def work(run: RunContext) -> None:
        await run.emit(Halfway())
        seen.append(len(run._event_stream_buffer))

    @hooks.on.event(Halfway)
    async def hear(run, event):
        seen.append("heard")

    ended(durable, ask(agent_of(Script(("work", {})), work, capabilities=[hooks])))
    assert seen == [0, "heard", "heard", "heard"]


def test_replayed_requests_are_not_traced_again(durable):
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    tracing = Instrumentation(InstrumentationSettings(tracer_provider=provider))
    ended(durable, ask(agent_of(Script(("add_group", {"name": "a"})), add_group, capabilities=[tracing])))
    kinds = [each.name.split()[0] for each in spans.get_finished_spans()]
    assert (kinds.count("chat"), kinds.count("execute_tool")) == (2, 1)


class TestStreaming:
    @pytest.mark.parametrize("model", [Script(streams=False), FallbackModel(Script())], ids=["plain", "fallback"])
    def test_a_model_that_does_not_stream_sends_its_text_whole(self, durable, model):
        assert chunks_of(ended(durable, ask(agent_of(model)))) == ["Done:"]

    @pytest.mark.parametrize("stream", [True, False])
    def test_a_handler_of_events_gets_them_too(self, durable, stream):
        heard = []

        async def handler(run, events):
            async for event in events:
                heard.append(type(event))
                break

        agent = agent_of(Script(("add_group", {"name": "a"})), add_group, event_stream_handler=handler, stream=stream)
        assert chunks_of(ended(durable, ask(agent))) == (["Done: ", "a "] if stream else [])
        assert heard.count(PartStartEvent) == 2

    def test_it_can_be_turned_off(self, durable):
        run = ended(durable, ask(agent_of(Script(), stream=False)))
        assert (run.result, chunks_of(run)) == ("Done:", [])

    def test_an_agent_that_a_tool_runs_stays_out_of_the_stream(self, durable):
        inner = agent_of(Script())

        async def delegate() -> int:
            return len((await inner.run("Go")).output)

        assert chunks_of(ended(durable, ask(agent_of(Script(("delegate", {})), delegate)))) == ["Done: ", "5 "]

    def test_an_answer_that_breaks_off_is_withdrawn_when_it_is_tried_again(self, durable):
        async def stream(messages, info):
            yield "Hel"
            if current_step().attempt == 1:
                raise overloaded()
            yield "lo"

        run = ended(durable, ask(agent_of(FunctionModel(stream_function=stream), model_step={"retries": 1})), "5s")
        assert (run.result, chunks_of(run)) == ("Hello", ["Hel", "reset", "Hel", "lo"])


class TestErrors:
    def test_a_failed_run_is_retried_from_the_request_that_failed(self, durable):
        model = Script(("add_group", {"name": "a"}), errors=[None, overloaded(headers={"set-cookie": "secret"})])
        run = ended(durable, ask(agent_of(model, add_group)))
        assert run.status == "failed" and "status_code: 503" in run.error
        assert "secret" not in str(list(run.checkpoints.values_list("error")))
        assert retry(run.id)
        assert (ended(durable, run).result, model.requests) == ("Done: a", 3)

    @pytest.mark.parametrize("broken", "abc")
    def test_a_failed_run_is_retried_from_the_tool_that_failed(self, durable, broken):
        faults = {broken}

        def fragile(name: str) -> str:
            if name in faults:
                raise ConnectionError
            return add_group(name)

        model = Script(*(("fragile", {"name": name}) for name in "abc"))
        run = ended(durable, ask(agent_of(model, fragile)))
        faults.clear()
        assert run.status == "failed" and retry(run.id)
        assert (ended(durable, run).result, model.requests) == ("Done: a b c", 2)

    def test_a_models_error_has_its_class_and_fields_on_every_pass(self, durable):
        error = ModelHTTPError.for_category(ModelRateLimitError, status_code=429, model_name="script", body={"a": 1})
        agent, caught = agent_of(Script(errors=[error])), []

        @workflow
        async def careful(ctx):
            try:
                await agent.run("Go")
            except ModelRateLimitError as each:
                caught.append((each.status_code, each.body))
            await ctx.sleep("1ms")

        assert ended(durable, start(careful)).status == "completed"
        assert caught == [(429, {"a": 1})] * 3

    def test_another_model_takes_over(self, durable):
        first, spare = Script(errors=[overloaded()]), Script()
        agent = agent_of(first, capabilities=[ModelFallback(spare)], models={"spare": spare})
        assert (ended(durable, ask(agent)).result, first.requests, spare.requests) == ("Done:", 1, 1)

    def test_a_refused_request_is_not_tried_again(self, durable):
        model = Script(errors=[ModelHTTPError.for_category(ModelRequestRejectedError, status_code=400, model_name="")])
        run = ended(durable, ask(agent_of(model, model_step={"retries": 3})), "1h")
        assert (run.status, model.requests) == ("failed", 1)

    def test_with_retries_the_providers_wait_is_kept(self, durable):
        model = Script(errors=[overloaded(retry_after=90)])
        run = ended(durable, ask(agent_of(model, model_step={"retries": 1})), "89s")
        assert model.requests == 1
        assert ended(durable, run, "2s").result == "Done:"

    def test_a_tool_has_its_own_options(self, durable):
        def flaky(name: str) -> int:
            add_group(name)
            if current_step().attempt < 3:
                raise ConnectionError
            return current_step().attempt

        tool = Tool(flaky, metadata={"durable": {"atomic": True}})
        agent = agent_of(Script(("flaky", {"name": "a"})), tool, tool_step={"retries": 2})
        assert (ended(durable, ask(agent), "1m").result, Group.objects.count()) == ("Done: 3", 1)

    def test_a_tool_can_send_the_model_back(self, durable):
        def picky() -> str:
            raise ModelRetry("No.")

        assert ended(durable, ask(agent_of(Script(("picky", {})), picky))).result == "Done: No."

    @pytest.mark.parametrize(
        ("error", "kept"), [(ModelRetry("No."), False), (ApprovalRequired(), False), (CallDeferred(), True)]
    )
    @pytest.mark.parametrize("is_async", [False, True])
    def test_an_atomic_tool_that_is_to_be_called_again_leaves_no_writes(self, durable, error, kept, is_async):
        def hasty() -> None:
            add_group("a")
            raise error

        async def awaited() -> None:
            await Group.objects.acreate(name="a")
            raise error

        tool = Tool(awaited if is_async else hasty, name="hasty")
        ended(durable, ask(agent_of(Script(("hasty", {})), tool, tool_step={"atomic": True})))
        assert Group.objects.exists() == kept

    def test_an_atomic_tool_can_send_the_model_back_after_an_error_of_the_database(self, durable):
        def add() -> str:
            try:
                return add_group("a")
            except IntegrityError:
                raise ModelRetry("Taken.") from None

        add_group("a")
        run = ended(durable, ask(agent_of(Script(("add", {})), add, tool_step={"atomic": True})))
        assert run.result == "Done: Taken."

    def test_a_result_that_cannot_be_stored_says_so(self, durable):
        agent = agent_of(Script(("odd", {})), Tool(lambda: object(), name="odd"), tool_step={"retries": 3})
        assert "cannot be stored" in ended(durable, ask(agent), "0s").error

    def test_a_limit_is_keyed_by_deps(self, durable):
        model = Script()
        agent = agent_of(model, model_step={"limit": Limit("llm", rate="1/h", key=lambda tenant: tenant)})

        @workflow
        async def for_tenant(ctx, tenant: str):
            await agent.run("Go", deps=tenant)

        for tenant in ("a", "a", "b"):
            start(for_tenant, tenant)
        durable.advance("1m")
        assert model.requests == 2


class ReasonForm(forms.Form):
    reason = forms.CharField()


class TestApprovals:
    def guarded(self, *names, **options):
        model = Script(*(("add_group", {"name": name}) for name in names))
        return agent_of(model, Tool(add_group, requires_approval=True), **options)

    def test_each_call_is_asked_for_at_once_and_runs_only_if_approved(self, durable, staff):
        ann, told = staff("ann", is_staff=False), []

        def notify(deps, approval):
            told.append((deps, approval.id))

        run = ended(durable, ask(self.guarded("a", "b", approval={"users": [ann.pk]}, notify=notify), deps=7))
        by_name = {each.details["name"]: each for each in Approval.objects.all()}
        assert by_name["a"].title == "Let clerk call add_group?" and not Group.objects.exists()
        decide(by_name["b"].pk, ann, approved=False, comment="Not b.")
        durable.drain()
        decide(by_name["a"].pk, ann, approved=True)
        assert ended(durable, run).result == "Done: a The call was rejected. Not b."
        assert [each.name for each in Group.objects.all()] == ["a"]
        assert told == [(7, str(by_name[name].pk)) for name in "ab"]

    def test_options_may_depend_on_the_call_and_the_tool_gets_the_forms_data(self, durable, staff, caplog):
        def pay(run: RunContext, amount: int) -> str:
            if not run.tool_call_approved:
                raise ApprovalRequired({"currency": "EUR"})
            return run.tool_call_metadata["reason"]

        def options(run, call):
            return {"title": f"{call.tool_name}?", "users": [run.deps], "form": ReasonForm}

        ann = staff("ann")
        run = ended(durable, ask(agent_of(Script(("pay", {"amount": "5"})), pay, approval=options), deps=ann.pk))
        approval = Approval.objects.get()
        assert (approval.title, approval.details) == ("pay?", {"currency": "EUR", "amount": 5})
        decide(approval.pk, ann, approved=True, data={"reason": "owed"})
        assert ended(durable, run).result == "Done: owed"
        assert [each.message for each in caplog.records if each.levelname == "WARNING"] == []

    def test_a_run_that_failed_to_notify_is_retried_with_all_of_them_open(self, durable):
        outages, told = ["mail"], []

        def notify(deps, approval):
            if outages:
                raise ConnectionError
            told.append(approval.id)

        run = ended(durable, ask(self.guarded("a", "b", notify=notify)))
        outages.clear()
        assert run.status == "failed" and retry(run.id)
        assert ended(durable, run).status == "suspended"
        assert len(told) == Approval.objects.filter(status="open").count() == 2

    def test_one_that_another_tasks_failure_withdrew_is_opened_by_a_forced_retry(self, durable):
        agent, outages = self.guarded("a"), ["mail"]

        @workflow
        async def beside(ctx):
            async def other():
                await ctx.sleep("1m")
                await ctx.step(lambda: 1 / (not outages))

            await asyncio.gather(agent.run("Go"), other())

        run = ended(durable, start(beside), "2m")
        outages.clear()
        assert run.status == "failed" and retry(run.id, force=True)
        assert (ended(durable, run).status, Approval.objects.get().status) == ("suspended", "open")

    def test_one_that_expires_is_a_refusal(self, durable):
        run = ended(durable, ask(self.guarded("a", approval={"timeout": "1h"})), "2h")
        assert "expired" in run.result and not Group.objects.exists()

    def test_cancelling_the_run_closes_it(self, durable):
        cancel(ended(durable, ask(self.guarded("a"))).id)
        durable.drain()
        assert Approval.objects.get().status != "open" and not Group.objects.exists()

    @pytest.mark.parametrize("by", ["asyncio", "agent"])
    def test_a_timeout_counts_across_passes_and_withdraws_it(self, durable, by):
        agent = self.guarded("a")

        @workflow
        async def impatient(ctx):
            await ctx.sleep("1h")
            try:
                async with asyncio.timeout(7200 if by == "asyncio" else None):
                    await agent.run("Go", timeout=7200 if by == "agent" else None)
            except Exception as error:
                await ctx.set_event("why", type(error).__name__)
            await ctx.sleep("1h")
            await ctx.wait_for_signal("never")

        run = ended(durable, start(impatient), "179m")
        assert Approval.objects.get().status == "open"
        assert ended(durable, run, "2m").status == "suspended"
        assert Approval.objects.get().status != "open"
        assert ended(durable, run, "2h").status == "suspended"


class TestResumeTokens:
    def deferring(self, tokens, **options):
        def research() -> str:
            raise CallDeferred

        async def hand_over(run, requests, token):
            tokens.append((token, requests.calls[0].tool_call_id))

        handler = HandleDeferredToolCalls(handler=hand_over, **options)
        return agent_of(Script(("research", {})), research, capabilities=[handler])

    def test_a_signal_answers_a_deferred_call(self, durable):
        run = ended(durable, ask(self.deferring(tokens := [])))
        signal(tokens[0][0], {"calls": {tokens[0][1]: "found"}})
        assert (ended(durable, run).result, len(tokens)) == ("Done: found", 1)

    def test_the_wait_can_time_out(self, durable):
        run = ended(durable, ask(self.deferring([], timeout=timedelta(hours=1))), "2h")
        assert "No answer" in (run.error or run.result)


def test_what_a_tools_own_agent_uses_is_counted_alike_on_every_pass(durable):
    expert, totals = Agent(Script()), []

    async def consult(run: RunContext) -> str:
        return (await expert.run("Advise " * 100, usage=run.usage)).output

    agent = agent_of(Script(("consult", {}), ("consult", {})), consult)

    @workflow
    async def asking(ctx):
        usage = (await agent.run("Go")).usage
        totals.append((usage.requests, usage.total_tokens))
        await ctx.sleep("1ms")

    assert ended(durable, start(asking)).status == "completed"
    assert totals == [totals[0]] * 3 and totals[0][0] == 4


@dataclass
class Notes:
    lines: list


def test_a_tool_that_changes_deps_is_stopped(durable):
    def take_note(run: RunContext[Notes]) -> None:
        run.deps.lines.append("noted")

    agent = agent_of(Script(("take_note", {})), take_note)

    @workflow
    async def asking(ctx):
        await agent.run("Go", deps=Notes([]))

    start(asking)
    with pytest.raises(ConfigError, match=r'"clerk\.tool\.take_note" .* changed its argument'):
        durable.drain()


def test_an_agents_messages_may_be_a_steps_argument(durable):
    agent = agent_of(Script())

    @workflow
    async def asking(ctx):
        count = await ctx.step(len, (await agent.run("Go")).all_messages())
        await ctx.sleep("1s")
        return count

    run = start(asking)
    durable.advance("1s")
    assert run.wait().result == 2


class TestWithdrawnText:
    @staticmethod
    def saying(*answers):
        """A model that streams each answer in turn. An error among an answer's words is raised there."""
        left = list(answers)

        async def stream(messages, info):
            for word in left.pop(0):
                if isinstance(word, Exception):
                    raise word
                yield word

        return FunctionModel(stream_function=stream)

    @staticmethod
    def text_of(run):
        texts = {}
        for each in read_stream(run.id):
            texts[each.step] = "" if each.kind == "reset" else texts.get(each.step, "") + each.data
        return "".join(texts.values())

    @pytest.mark.parametrize(("second", "status", "text"), [("fine", "completed", "fine"), ("secret 2", "failed", "")])
    def test_what_a_validator_refuses_is_withdrawn(self, durable, second, status, text):
        agent = agent_of(self.saying(["secret 1"], [second]))

        @agent.output_validator
        def discreet(output: str) -> str:
            if "secret" in output:
                raise ModelRetry("Not that.")
            return output

        run = ended(durable, ask(agent))
        assert (run.status, self.text_of(run), chunks_of(run)[0]) == (status, text, "secret 1")

    def test_what_a_fallback_model_replaces_is_withdrawn(self, durable):
        first, second = self.saying(["half ", "an ", overloaded()]), self.saying(["whole"])
        run = ended(durable, ask(agent_of(first, capabilities=[ModelFallback(second)], models={"second": second})))
        assert (run.result, self.text_of(run), chunks_of(run)[0]) == ("whole", "whole", "half ")

    def test_the_answers_of_two_runs_of_an_agent_both_stay(self, durable):
        agent = agent_of(self.saying(["one "], ["two"]))

        @workflow
        async def twice(ctx):
            await agent.run("Go"), await agent.run("Go")

        assert self.text_of(start(twice).wait()) == "one two"
