"""The test kit: `with Harness() as durable:`, or the pytest fixture `durable`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from django_durable.testing.harness import Harness

__all__ = ["Harness"]


def __getattr__(name: str) -> Any:
    # pytest imports this package for its plugin, before Django is set up.
    if name != "Harness":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from django_durable.testing.harness import Harness

    return Harness
