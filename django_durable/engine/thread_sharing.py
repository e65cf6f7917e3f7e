"""Tells beforehand whether a workflow's passes can share the worker's workflow thread with other passes."""

import threading

from django_durable.definition.definitions import Definition
from django_durable.errors import ConfigError
from django_durable.middleware import Middleware
from django_durable.runs import captures

# Code that uses one of these expects to have its thread to itself.
_THREAD_TYPES = (
    type(threading.Lock()),
    type(threading.RLock()),
    threading.Barrier,
    threading.Condition,
    threading.Event,
    threading.Semaphore,
    threading.local,
)


def may_share(workflow: Definition) -> bool:
    """Return False if the workflow's code or a middleware may block its thread, or may keep something in it."""
    try:
        layers = captures.layers()
    except ConfigError:
        return False
    if workflow.code.mentions("unguarded") or workflow.code.refers_to(_THREAD_TYPES):
        return False
    return all(_is_declared(type(each.middleware)) for each in layers)


def _is_declared(kind: type[Middleware]) -> bool:
    """Return whether the middleware's `around_pass` uses only context variables.

    A subclass that overrides the method does not inherit the declaration.
    """
    for each in kind.__mro__:
        if "uses_only_context_variables" in vars(each):
            return each is Middleware or kind.uses_only_context_variables
        if "around_pass" in vars(each):
            break
    return False
