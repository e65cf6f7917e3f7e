"""The configured middleware, and what it captures for a new run."""

import inspect
import json
from functools import cache
from typing import Any, NamedTuple

from django.core.signals import setting_changed
from django.db.transaction import atomic
from django.dispatch import receiver
from django.utils.module_loading import import_string

from django_durable import bounds, conf, db
from django_durable.errors import ConfigError, PayloadError, first_line, message_of
from django_durable.log import logger
from django_durable.middleware import Middleware
from django_durable.payloads import dumps, to_plain_json

# In place of a capture that failed with no caller to tell. Each pass then makes it, and is blocked while that fails.
_POSTPONED = "false"


class Layer(NamedTuple):
    path: str
    key: str
    middleware: Middleware


@cache
def layers() -> tuple[Layer, ...]:
    found = tuple(map(_load, conf.get().middleware))
    keys = [each.key for each in found]
    for each in found:
        if keys.count(each.key) > 1:
            raise ConfigError(f'DURABLE["MIDDLEWARE"] has {each.key!r} twice. Remove one, or give it another `key`.')
    return found


@receiver(setting_changed)
def _forget(setting: str, **kwargs: Any) -> None:
    if setting == "DURABLE":
        layers.cache_clear()


def _load(path: str) -> Layer:
    about = f'{path!r} in DURABLE["MIDDLEWARE"]'
    try:
        kind = import_string(path)
        middleware = kind() if isinstance(kind, type) and issubclass(kind, Middleware) else None
    except Exception as error:
        raise ConfigError(
            f"{about} cannot be loaded: {type(error).__name__}: {first_line(message_of(error))}. "
            "Give the dotted path of a class that takes no arguments, and install what it imports."
        ) from error
    if middleware is None:
        raise ConfigError(f"{about} is not a subclass of django_durable.middleware.Middleware. Derive it from that.")
    for name in ("capture", "around_pass", "around_step"):
        hook = inspect.unwrap(getattr(kind, name))
        if inspect.iscoroutinefunction(hook) or inspect.isasyncgenfunction(hook):
            raise ConfigError(f"{about} has an async {name}(). Make it a plain def, which serves async code too.")
        if name != "capture" and inspect.isgeneratorfunction(getattr(kind, name)):
            raise ConfigError(f"{about} has a generator as its {name}(). Decorate it with @contextmanager.")
    return Layer(path, middleware.key or path, middleware)


def capture() -> str | None:
    """JSON by each middleware's key, or None if there is nothing to carry."""
    if not conf.get().middleware:
        return None
    texts = {
        each: to_plain_json(value, f"The result of {each.path}.capture()")
        for each in layers()
        if (value := each.middleware.capture()) is not None
    }
    if sum(map(len, texts.values())) > bounds.CAPTURED_BYTES:
        raise PayloadError(
            f"Middleware captured over {bounds.CAPTURED_BYTES:,} bytes of JSON, most of it in "
            f"{max(texts, key=lambda each: len(texts[each])).path}.capture(). Capture an id, and look the rest up."
        )
    return "{" + ",".join(f"{dumps(each.key)}:{text}" for each, text in texts.items()) + "}" if texts else None


def capture_or_postpone() -> str | None:
    """For a run that a schedule starts, which an error must not lose."""
    if not conf.get().middleware:
        return None
    try:
        # A query of theirs that fails must not spoil the transaction that starts the run.
        with atomic(using=db.alias()):
            return capture()
    except Exception as error:
        logger.warning("Middleware could not capture, and the run will try again: %s", first_line(message_of(error)))
        return _POSTPONED


def read(stored: str | None) -> dict[str, Any]:
    return dict(json.loads((capture() if stored == _POSTPONED else stored) or "{}"))
