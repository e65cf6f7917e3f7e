"""Ways to wait that work both in an ordinary thread and on the worker's workflow thread, which many passes share.

On the workflow thread a pass must not block. It waits on a `Wakeup`, which lets the other passes run, and it marks as
`@blocking` whatever has to be done in another thread. Anywhere else both are an ordinary wait and an ordinary call.
"""

import functools
from _thread import allocate_lock, get_ident
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Caller:
    """The worker's side of the pass that a thread is running."""

    # The pass is a greenlet on the workflow thread.
    shares_thread: bool

    def park(self, wakeup: "Wakeup", seconds: float | None) -> None:
        """Let other passes run, until `wakeup` is given to `schedule` or the time is up."""

    def schedule(self, wakeup: "Wakeup") -> None:
        """Have the parked pass resumed. Any thread may call this."""

    def call_blocking(self, work: Callable[[], T]) -> T:
        """Call `work` where it may block and query, and return its result."""
        raise NotImplementedError

    def require_own_thread(self) -> None:
        """If the pass shares its thread, end it, so that the run is replayed in a thread of its own."""


# By thread id.
callers: dict[int, Caller] = {}


class Wakeup:
    """An event that one pass or thread creates and waits on, and that any thread may set."""

    __slots__ = ("_caller", "_lock", "is_set", "parked")

    def __init__(self) -> None:
        self.is_set = False
        # Holds the greenlet while it waits. Whoever pops it decides how it goes on.
        self.parked: list[Any] = []
        caller = callers.get(get_ident())
        self._caller = caller if caller and caller.shares_thread else None
        if not self._caller:
            self._lock = allocate_lock()
            self._lock.acquire()

    def set(self) -> None:
        if self.is_set:
            return
        self.is_set = True
        if self._caller:
            self._caller.schedule(self)
        else:
            # Another thread may have set it at the same moment.
            with suppress(RuntimeError):
                self._lock.release()

    def wait(self, seconds: float | None = None) -> bool:
        """Wait until the event is set, or for at most `seconds`. Return whether it is set."""
        if self.is_set:
            return True
        if self._caller:
            self._caller.park(self, seconds)
        else:
            self._lock.acquire(timeout=-1 if seconds is None else seconds)
        return self.is_set


def is_on_shared_thread() -> bool:
    caller = callers.get(get_ident())
    return caller is not None and caller.shares_thread


def require_own_thread() -> None:
    """Call this before users' code blocks, as in a query. On the workflow thread it ends the pass, if it still can."""
    caller = callers.get(get_ident())
    if caller:
        caller.require_own_thread()


def sleep(seconds: float) -> None:
    """Wait for this long. With 0, only let the passes that are ready go first."""
    Wakeup().wait(seconds)


def call_blocking(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a function that may query or block. It gets the pass's connections and a copy of the caller's context."""
    caller = callers.get(get_ident())
    return caller.call_blocking(functools.partial(fn, *args, **kwargs)) if caller else fn(*args, **kwargs)


def blocking(fn: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function, so that it is always called through `call_blocking`."""

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return call_blocking(fn, *args, **kwargs)

    return call
