"""The seam through which the test kit reaches the engine. Outside a Harness, `active` is None."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol


class Simulation(Protocol):
    def drain(self) -> int: ...

    def _stand_in(self, fn: Callable[..., Any]) -> Callable[..., Any]: ...

    def _committing(self) -> AbstractContextManager[None]: ...


active: Simulation | None = None
