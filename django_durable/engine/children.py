"""Child runs. A child's end is a signal to its parent."""

import json
from typing import Any, Generic, TypeVar

from django_durable.definition.workflows import Workflow
from django_durable.durations import Duration, timeout_span
from django_durable.engine import runs, waits
from django_durable.engine.endings import CHILD_PREFIX
from django_durable.engine.history import Entry
from django_durable.engine.passes import Pass
from django_durable.errors import ChildError, PayloadError
from django_durable.payloads import Codec, dumps

R = TypeVar("R", covariant=True)


class Child(waits.Source, Generic[R]):
    """A run that `ctx.start_child()` started."""

    _single = True

    def __init__(self, current: Pass, workflow: Workflow[R], run_id: str) -> None:
        super().__init__(CHILD_PREFIX + run_id)
        self._pass = current
        self._workflow = workflow
        self.run_id = run_id

    def wait(self, timeout: Duration | None = None) -> R:
        """The child's result. Raises ChildError if it failed or was cancelled."""
        self._pass.admit()
        span = timeout_span(timeout)
        result: R = waits.wait_for(self._pass, "join", self._workflow.name, self, span, label=self.run_id)
        return result

    def _read(self, payload: str, codec: Codec) -> Any:
        report, result = json.loads(payload)
        if report["status"] != "completed":
            raise child_error(report, self._workflow)
        return restore(self._pass, self._workflow, result)


def start_child(current: Pass, workflow: Workflow[R], input: Any) -> Child[R]:
    text = workflow._encode_input(input)

    def start(entry: Entry, now: int) -> str:
        run_id = child_id(current, entry, workflow)
        runs.create(workflow, run_id, text, parent=(current.claim.run_id, CHILD_PREFIX + run_id))
        return run_id

    return Child(current, workflow, current.once("child", workflow.name, start))


def child_id(current: Pass, entry: Entry, workflow: Workflow[Any]) -> str:
    return f"{workflow.name[:100]}-{current.claim.derive(entry.position)}"


def restore(current: Pass, workflow: Workflow[Any], result: Any) -> Any:
    try:
        return workflow._result_codec.decode(dumps(result), workflow._about("stored result"))
    except PayloadError as misfit:
        current.block(str(misfit))


def child_error(report: dict[str, Any], workflow: Workflow[Any], about: str = "", **which: Any) -> ChildError:
    ending = f"failed: {report['error']}" if report["status"] == "failed" else "was cancelled."
    message = (
        f'Child run {report["run_id"]!r} of "{workflow.name}"{about} {ending}\n'
        "Catch ChildError in the parent to handle this."
    )
    return ChildError(message, report["run_id"], report["status"], **which)
