"""The workflows that this process has code for."""

import difflib
import threading

from django_durable.definition.cron import Cron
from django_durable.definition.definitions import Definition
from django_durable.errors import ConfigError, WorkflowNotFoundError

workflows: dict[tuple[str, int], Definition] = {}
_registering = threading.Lock()


def register(workflow: Definition) -> None:
    global workflows
    with _registering:
        # A copy: a task is registered on first use, while other threads may be going through the dict.
        grown = dict(workflows)
        first = grown.setdefault((workflow.name, workflow.version), workflow)
        workflows = grown
    if first is not workflow:
        raise ConfigError(
            f"Workflow {workflow.name!r} version {workflow.version} is already defined in {first.module}. "
            "Give one of them another name= or version=."
        )


def newest(name: str) -> Definition:
    versions = [workflow for (known, _), workflow in workflows.items() if known == name]
    if not versions:
        known = sorted({name for name, _ in workflows})
        likely = difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean {likely[0]!r}?" if likely else f"Known: {', '.join(known[:20]) or 'none'}."
        raise WorkflowNotFoundError(
            f"There is no workflow {name!r}. {hint} Define workflows in the workflows.py of an installed app."
        )
    return max(versions, key=lambda workflow: workflow.version)


def scheduled() -> list[tuple[Definition, Cron]]:
    """The newest version of each workflow decides whether and when it is started."""
    names = {workflow.name for workflow in workflows.values() if workflow.cron}
    return [(workflow, workflow.cron) for workflow in map(newest, sorted(names)) if workflow.cron]
