"""What a step's own code can ask of its attempt, through `current_step()`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from asgiref.sync import sync_to_async

from django_durable.engine.hooks import ProgressStore
from django_durable.names import check_name
from django_durable.runs import orphans, run_ids


class _Attempt(Protocol):
    """What `StepInfo` uses of an attempt. `attempts.py` implements it."""

    is_cancelled: bool
    recorded_callbacks: list[Callable[[BaseException | None], object]]

    def emit(self, chunk: Any) -> None: ...
    def replace_stream(self, key: str) -> None: ...
    def progress_store(self) -> ProgressStore: ...
    def save_progress(self, value: Any) -> None: ...
    def discard_writes(self) -> None: ...


@dataclass(frozen=True)
class StepInfo:
    """The running attempt, as `current_step()` returns it."""

    run_id: str
    name: str
    attempt: int
    idempotency_key: str
    workflow: str
    # A function that returns the attempt, because `dataclasses.asdict` and `deepcopy` do not copy functions.
    _attempt: Callable[[], _Attempt] = field(repr=False, compare=False)

    @property
    def cancelled(self) -> bool:
        """With `cancellable=True`: whether the step's run or branch has been cancelled. It makes no query."""
        return self._attempt().is_cancelled

    def emit(self, chunk: Any) -> None:
        """Append a JSON value to the run's stream. This never blocks, so a coroutine can call it directly."""
        self._attempt().emit(chunk)

    def replace_stream(self, key: str) -> None:
        """Withdraw what any step of the run has emitted after calling this with `key`. Call it before `emit()`.

        It may make a query, so a coroutine calls it through `sync_to_async`.
        """
        self._attempt().replace_stream(check_name(key, "stream key"))

    @property
    def progress(self) -> Any:
        """What this or an earlier attempt of the call last gave to `save_progress()`, or None."""
        return self._attempt().progress_store().read()

    def save_progress(self, value: Any) -> None:
        """Commit a small value, for a later attempt to go on from. Inside `atomic()`, it commits with that block."""
        self._attempt().save_progress(value)

    async def asave_progress(self, value: Any) -> None:
        """The async version of `save_progress()`."""
        await sync_to_async(self.save_progress)(value)

    def share_subjects(self, run_id: str) -> None:
        """Have `forget()` delete another run, such as one that the step has started, together with the step's run."""
        orphans.inherit_subjects(run_ids.existing(run_id), self.run_id)

    def discard_writes(self) -> None:
        """In an atomic step: roll back all its writes when it returns, and still record its result."""
        self._attempt().discard_writes()

    def on_recorded(self, callback: Callable[[BaseException | None], object]) -> None:
        """Call `callback(error)` once this attempt's outcome is committed. `error` is None if the attempt succeeded.

        It is called at most once, and not on a replay. What it raises is logged.
        """
        self._attempt().recorded_callbacks.append(callback)
