"""The configured middleware, and what it captures for a new run."""

import inspect
import json
from typing import Any, NamedTuple

from django.core.signals import setting_changed
from django.db.transaction import atomic
from django.dispatch import receiver
from django.utils.module_loading import import_string

from django_durable import bounds, conf, db
from django_durable.errors import ConfigError, PayloadError, first_line, message_of, type_and_message
from django_durable.log import logger
from django_durable.middleware import Middleware
from django_durable.payloads import dumps, to_plain_json

# Stored when a capture fails and there is no caller to raise to. Each pass then tries the capture itself, and the run
# is blocked for as long as the capture fails.
_POSTPONED = "false"


class Layer(NamedTuple):
    """One configured middleware: its dotted path, the key under which its capture is stored, and its instance."""

    path: str
    key: str
    middleware: Middleware


# The loaded middleware, by the dotted paths in the setting.
_loaded: dict[tuple[str, ...], tuple[Layer, ...]] = {}


def layers() -> tuple[Layer, ...]:
    """Return the middleware in DURABLE["MIDDLEWARE"], in order. Raise ConfigError if two have the same key."""
    paths = tuple(conf.get().middleware)
    if paths in _loaded:
        return _loaded[paths]
    found = tuple(map(_load, paths))
    keys = [each.key for each in found]
    for each in found:
        if keys.count(each.key) > 1:
            raise ConfigError(f'DURABLE["MIDDLEWARE"] has {each.key!r} twice. Remove one, or give it another `key`.')
    # If two threads have loaded them at once, both use the first one's instances.
    return _loaded.setdefault(paths, found)


@receiver(setting_changed)
def _clear_cache(setting: str, **kwargs: Any) -> None:
    if setting == "DURABLE":
        _loaded.clear()


def _load(path: str) -> Layer:
    """Import and instantiate one middleware class, and check that its hooks are of a supported kind."""
    about = f'{path!r} in DURABLE["MIDDLEWARE"]'
    try:
        middleware_class = import_string(path)
        is_middleware = isinstance(middleware_class, type) and issubclass(middleware_class, Middleware)
        middleware = middleware_class() if is_middleware else None
    except Exception as error:
        raise ConfigError(
            f"{about} cannot be loaded: {type_and_message(error)}. "
            "Give the dotted path of a class that takes no arguments, and install what it imports."
        ) from error
    if middleware is None:
        raise ConfigError(f"{about} is not a subclass of django_durable.middleware.Middleware. Derive it from that.")
    for name in ("capture", "around_pass", "around_step"):
        hook = inspect.unwrap(getattr(middleware_class, name))
        if inspect.iscoroutinefunction(hook) or inspect.isasyncgenfunction(hook):
            raise ConfigError(f"{about} has an async {name}(). Make it a plain def, which serves async code too.")
        if name != "capture" and inspect.isgeneratorfunction(getattr(middleware_class, name)):
            raise ConfigError(f"{about} has a generator as its {name}(). Decorate it with @contextmanager.")
    return Layer(path, middleware.key or path, middleware)


def capture() -> str | None:
    """Call each middleware's `capture()`, and return the values as a JSON object by key, or None if there are none."""
    if not conf.get().middleware:
        return None
    texts = {}
    for layer in layers():
        value = layer.middleware.capture()
        if value is not None:
            texts[layer] = to_plain_json(value, f"The result of {layer.path}.capture()")
    if not texts:
        return None
    if sum(map(len, texts.values())) > bounds.CAPTURED_BYTES:
        raise PayloadError(
            f"Middleware captured over {bounds.CAPTURED_BYTES:,} bytes of JSON, most of it in "
            f"{max(texts, key=lambda each: len(texts[each])).path}.capture(). Capture an id, and look the rest up."
        )
    return "{" + ",".join(f"{dumps(each.key)}:{text}" for each, text in texts.items()) + "}"


def capture_or_postpone() -> str | None:
    """Call `capture()`, but if it fails, leave the capture to the run's passes.

    This is for runs that a schedule starts, which must not be lost to an error in a middleware.
    """
    if not conf.get().middleware:
        return None
    try:
        # Use a savepoint, so that a failed query in a middleware does not break the transaction that starts the run.
        with atomic(using=db.alias()):
            return capture()
    except Exception as error:
        logger.warning("Middleware could not capture, and the run will try again: %s", first_line(message_of(error)))
        return _POSTPONED


def read(stored: str | None) -> dict[str, Any]:
    """Decode `Run.captured` into values by middleware key. A postponed capture is made now."""
    return dict(json.loads((capture() if stored == _POSTPONED else stored) or "{}"))
