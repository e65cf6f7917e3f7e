"""The registry through which features join the kernel.

The kernel declares base classes with empty methods, such as `RunHooks`. A feature subclasses them, and lists its
instances in its `HOOKS`. The app installs those of `installed_features.py` at start-up, in that file's order.
"""

from collections.abc import Iterable
from typing import Any, TypeVar

T = TypeVar("T")

_installed: list[object] = []
_by_base: dict[type, tuple[Any, ...]] = {}


def install(hooks: Iterable[object]) -> None:
    """Replace the installed hooks."""
    _installed[:] = hooks
    _by_base.clear()


def of(base: type[T]) -> tuple[T, ...]:
    """Return the installed instances of a base class, in order."""
    found = _by_base.get(base)
    if found is None:
        assert _installed, "The hooks are installed when Django loads the app's models."
        found = tuple(each for each in _installed if isinstance(each, base))
        _by_base[base] = found
    return found


def only(base: type[T]) -> T:
    """Return the instance of a base class that exactly one feature implements."""
    (found,) = of(base)
    return found
