"""The workflows that this process has code for."""

import difflib
import threading

from django_durable.definition.cron import Cron
from django_durable.definition.definitions import Definition
from django_durable.errors import ConfigError, WorkflowNotFoundError

workflows: dict[tuple[str, int], Definition] = {}
_register_lock = threading.Lock()


def register(workflow: Definition) -> None:
    """Add a workflow to the registry. Raise ConfigError if its name and version are already taken."""
    global workflows
    with _register_lock:
        # Replace the dict with a copy: a task is registered on first use, while other threads may be iterating.
        updated = dict(workflows)
        registered = updated.setdefault((workflow.name, workflow.version), workflow)
        workflows = updated
    if registered is not workflow:
        raise ConfigError(
            f"Workflow {workflow.name!r} version {workflow.version} is already defined in {registered.module}. "
            "Give one of them another name= or version=."
        )


def newest(name: str) -> Definition:
    """Return the highest version of the named workflow, or raise WorkflowNotFoundError."""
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
    """Return each workflow whose newest version has `cron=`, with that schedule. Older versions are ignored."""
    names = {workflow.name for workflow in workflows.values() if workflow.cron}
    return [(workflow, workflow.cron) for workflow in map(newest, sorted(names)) if workflow.cron]
