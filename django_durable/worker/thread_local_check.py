"""Tells whether a pass has left anything in its thread, such as a tenant in a `threading.local`.

A new thread for each pass would be as safe, but would halve the number of quick runs a second. Python has no call
that lists a thread's locals, so this counts the marks by which CPython frees them when the thread ends. A mark
appears when the thread first reads or writes a local. Where the count proves blind, no thread is ever used twice.
"""

import ctypes
import gc
import sys
import threading
import weakref
from typing import Any

# What CPython itself keeps in a thread's state.
_HARMLESS = {"Py_Repr", "__asyncio_running_event_loop__"}


class ThreadLocalCheck:
    """Detects changes to a thread's state. Create it in that thread, while the thread is clean."""

    def __init__(self) -> None:
        self._probe = threading.local()
        self._state = _thread_state()
        self._watched = _watched_through(self._probe)
        self._clean = self._fingerprint()
        trial = threading.local()
        self._is_blind = self._fingerprint() == self._clean
        del trial

    def is_found(self) -> bool:
        """Return whether something was left in the thread. Always True where the check cannot detect thread-locals."""
        return self._is_blind or self._fingerprint() != self._clean

    def _fingerprint(self) -> tuple[Any, ...]:
        # Up to 3.12.5 each mark is an entry in the thread's state. Since then, it is a weak reference to one object.
        marks = len(self._state.keys() - _HARMLESS) + sum(map(weakref.getweakrefcount, self._watched))
        return marks, dict(vars(threading.current_thread())), sys.gettrace(), sys.getprofile()


def _thread_state() -> dict[Any, Any]:
    """Return CPython's state dict for the calling thread."""
    # As an address, since ctypes would take over a reference that this function only lends.
    address = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_GetDict", ctypes.pythonapi))()
    state: dict[Any, Any] = ctypes.cast(address, ctypes.py_object).value
    return state


def _watched_through(probe: threading.local) -> list[Any]:
    """Return the objects to which a thread-local holds weak references."""
    return [reference() for part in gc.get_referents(probe) if isinstance(part, set) for reference in part]
