"""A step's error: whether it is tried again, and how a model's error keeps its class on the way to the workflow."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pydantic_ai.durable_exec import is_non_retryable, model_error_retry_after
from pydantic_ai.durable_exec._model_error_codec import decode_model_error, encode_model_error
from pydantic_ai.exceptions import ModelAPIError, ModelQuotaExceededError, ModelRequestRejectedError

from django_durable import RetryAfter, StepError

_NOTE = "Model error: "
_LONGEST_WAIT = 3600
# A stored traceback keeps its end whole for longer than this.
_LONGEST_NOTE = 8000


class _ByJudgement(type):
    def __instancecheck__(cls, error: object) -> bool:
        is_refusal = isinstance(error, ModelRequestRejectedError | ModelQuotaExceededError)
        return isinstance(error, Exception) and not (is_refusal or is_non_retryable(error))


class Transient(Exception, metaclass=_ByJudgement):
    """For `retry_on`. Every error that another attempt might not meet is an instance."""


@contextmanager
def reporting(*, may_wait: bool) -> Iterator[None]:
    """In the step. It fails as any other does, so that a retry of the run reopens it."""
    try:
        yield
    except ModelAPIError as error:
        if note := _note_on(error):
            error.add_note(note)
        wait = model_error_retry_after(error, maximum=_LONGEST_WAIT)
        if may_wait and wait and isinstance(error, Transient):
            raise RetryAfter(f"{wait:.3f}s") from error
        raise


def _note_on(error: ModelAPIError) -> str | None:
    encoded = encode_model_error(error)
    if encoded is None:
        return None
    # Operators read the traceback, and headers may hold cookies.
    (encoded["state"] or {}).pop("headers", None)
    note = _NOTE + json.dumps(encoded)
    return note if len(note) <= _LONGEST_NOTE else None


@contextmanager
def reviving() -> Iterator[None]:
    """In the workflow, where `ModelFallback` and users' hooks go by an error's class and fields."""
    try:
        yield
    except StepError as failure:
        last, error = failure.traceback.rstrip().rpartition("\n")[2], None
        if failure.is_a(ModelAPIError) and last.startswith(_NOTE):
            with suppress(ValueError):
                error = decode_model_error(json.loads(last.removeprefix(_NOTE)))
        if error is None:
            raise
        raise error from failure
