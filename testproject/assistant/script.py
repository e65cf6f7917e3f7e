"""Stands in for a language model. It looks things up, offers a refund if it is asked for one, and answers slowly."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

from django.conf import settings
from django.db.models import F
from pydantic_ai import ModelMessage, ToolReturnPart
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, DeltaToolCalls, FunctionModel

from django_durable import current_step
from testproject.assistant.models import Question

GOODBYE = "Thank you for shopping with us. If there is anything else that I can do for you today, please ask."


async def pause(words: int = 1) -> None:
    await asyncio.sleep(words * getattr(settings, "ASSISTANT_SECONDS_PER_WORD", 0.12))


def reply(question: str, results: dict[str, ToolReturnPart]) -> tuple[str, dict[str, Any]]:
    """What to say, and the tools to call with their arguments."""
    if not results:
        return "Let me look up your orders and our refund policy.", {"list_orders": {}, "refund_policy": {}}
    if outcome := results.get("refund"):
        return f"{outcome.content if outcome.outcome == 'success' else 'I have made no refund.'} {GOODBYE}", {}
    orders: Any = results["list_orders"].content
    policy: Any = results["refund_policy"].content
    if "refund" not in question.lower():
        listed = " ".join(f"Order {each['id']}, {each['item']}: {each['status']}." for each in orders)
        return f"{listed or 'You have no orders yet.'} {GOODBYE}", {}
    allowed = [each for each in orders if each["status"] in policy["statuses"]]
    if not allowed:
        return f"You have no order that I can refund. {GOODBYE}", {}
    order = next((each for each in allowed if each["item"].lower() in question.lower()), allowed[0])
    return f"I can refund order {order['id']}, {order['item']}, if you agree.", {"refund": {"order_id": order["id"]}}


async def stream(messages: list[ModelMessage], info: AgentInfo) -> AsyncIterator[str | DeltaToolCalls]:
    asked = Question.objects.filter(pk=current_step().run_id.removeprefix("question-"))
    await asked.aupdate(model_requests=F("model_requests") + 1)
    results = {part.tool_name: part for part in messages[-1].parts if isinstance(part, ToolReturnPart)}
    text, calls = reply(messages[0].parts[-1].content, results)
    for index, word in enumerate(text.split()):
        yield f" {word}" if index else word
        await pause()
    for index, (name, arguments) in enumerate(calls.items()):
        yield {index: DeltaToolCall(name, json.dumps(arguments))}


model = FunctionModel(stream_function=stream, model_name="script")
