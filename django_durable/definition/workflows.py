"""The @workflow decorator."""

import functools
import inspect
from collections.abc import Callable
from datetime import tzinfo
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from django_durable.definition import registry
from django_durable.definition.cron import Cron
from django_durable.errors import ConfigError, PayloadError
from django_durable.names import check_name
from django_durable.payloads import UNTYPED, Codec, Encoded, annotation_of, codec_for

if TYPE_CHECKING:
    from django_durable.engine.context import Context

R = TypeVar("R", covariant=True)
T = TypeVar("T")
Validator = TypeVar("Validator", bound=Callable[[Any, Any], object])


class Workflow(Generic[R]):
    """A registered workflow. Pass it to `start()`; call it with a `ctx` to run it inside another."""

    def __init__(
        self,
        fn: Callable[..., R],
        *,
        name: str | None = None,
        version: int = 1,
        queue: str = "default",
        cron: str | None = None,
        timezone: str | tzinfo | None = None,
    ) -> None:
        if not callable(fn):
            raise ConfigError(f"@workflow takes its options by keyword. Write @workflow(name={fn!r}).")
        functools.update_wrapper(self, fn, updated=())
        self.name = check_name(getattr(fn, "__name__", None) if name is None else name, "workflow name")
        if type(version) is not int or not 1 <= version < 2**31:
            raise ConfigError(f"Workflow {self.name!r} has version={version!r}. Use a whole number from 1.")
        if cron is None and timezone is not None:
            raise ConfigError(f"Workflow {self.name!r} has a timezone but no schedule. Add cron=, or drop it.")
        self.version = version
        self.queue = check_name(queue, "queue name")
        self.cron = None if cron is None else Cron(cron, timezone)
        self._fn = fn
        self._parameter = _input_parameter(fn, self.name)
        self._validators: dict[str, Callable[[Any, Any], object]] = {}
        registry.register(self)

    def __call__(self, ctx: "Context", *input: Any) -> R:
        return self._fn(ctx, *input)

    def __repr__(self) -> str:
        return f"<Workflow {self.name} v{self.version}>"

    def validator(self, name: str) -> Callable[[Validator], Validator]:
        """Register `fn(run, payload)`, which rejects an update by raising Django's ValidationError."""
        name = check_name(name, "update name")

        def register(fn: Validator) -> Validator:
            if inspect.iscoroutinefunction(fn):
                raise ConfigError(f"The validator for {name!r} is async. Use a plain def.")
            if self._validators.setdefault(name, fn) is not fn:
                raise ConfigError(f"Workflow {self.name!r} already has a validator for {name!r}. Merge them.")
            return fn

        return register

    # Annotations are read on first use: at definition, the names in them may not exist yet.
    def _annotation(self, parameter: str, what: str) -> Any:
        return annotation_of(self._fn, parameter, what)

    @functools.cached_property
    def _input_codec(self) -> Codec:
        if self._parameter is None:
            return UNTYPED
        return codec_for(self._annotation(self._parameter.name, self._about("input")), self._about("input"))

    @functools.cached_property
    def _result_codec(self) -> Codec:
        return codec_for(self._annotation("return", self._about("result")), self._about("result"))

    def _about(self, part: str) -> str:
        return f'The {part} of workflow "{self.name}"'

    def _needs_input(self) -> bool:
        return self._parameter is not None and self._parameter.default is inspect.Parameter.empty

    def _encode_input(self, value: Any) -> Encoded:
        _ = self._result_codec  # A result that could never be stored is refused before any step runs.
        if value is None and not self._needs_input():
            return Encoded("null")
        if self._parameter is None:
            raise PayloadError(f'Workflow "{self.name}" takes no input. Leave it out, or add a parameter.')
        return self._input_codec.round_trip(value, self._about("input"))[0]

    def _arguments(self, text: str) -> tuple[Any, ...]:
        if self._parameter is None or (text == "null" and not self._needs_input()):
            return ()
        return (self._input_codec.decode(text, self._about("stored input")),)


def _input_parameter(fn: Callable[..., Any], name: str) -> inspect.Parameter | None:
    inner = inspect.unwrap(fn)
    if inspect.iscoroutinefunction(inner) or inspect.isasyncgenfunction(inner):
        raise ConfigError(f"Workflow {name!r} is async. Use a plain def; its steps may be async.")
    if inspect.isgeneratorfunction(inner):
        raise ConfigError(f"Workflow {name!r} is a generator. Return its result instead of yielding.")
    signature = inspect.signature(fn)
    for count in (2, 1):
        try:
            signature.bind(*range(count))
        except TypeError:
            continue
        return list(signature.parameters.values())[:2][-1] if count == 2 else None
    raise ConfigError(
        f"Workflow {name!r} must take (ctx) or (ctx, input). Put several values in a dict or a dataclass."
    )


def resolve(workflow: "Workflow[Any] | str") -> Workflow[Any]:
    if isinstance(workflow, Workflow):
        return workflow
    if isinstance(workflow, str):
        return registry.newest(workflow)
    raise ConfigError(f"{workflow!r} is not a workflow. Decorate it with @workflow, or pass a workflow's name.")


@overload
def workflow(fn: Callable[..., T], /) -> Workflow[T]: ...
@overload
def workflow(
    *,
    name: str | None = None,
    version: int = 1,
    queue: str = "default",
    cron: str | None = None,
    timezone: str | tzinfo | None = None,
) -> Callable[[Callable[..., T]], Workflow[T]]: ...
def workflow(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    version: int = 1,
    queue: str = "default",
    cron: str | None = None,
    timezone: str | tzinfo | None = None,
) -> Any:
    """Register `def f(ctx)` or `def f(ctx, input)` as a workflow."""
    define = functools.partial(Workflow, name=name, version=version, queue=queue, cron=cron, timezone=timezone)
    return define if fn is None else define(fn)
