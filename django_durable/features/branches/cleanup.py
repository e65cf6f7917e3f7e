"""Tells whether code is cleaning up, in a `finally` block or a context manager's exit. A cancel must not skip that.

There may be no exception in progress, and Python keeps no other record of being in such a block. But Python compiles a
`finally` block once for each way into it. So a call in the block appears at several places in the bytecode, under
different exception handlers.
"""

import dis
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

_EXITS = ("__exit__", "__aexit__")
_TASK_GROUPS = ("asyncio.taskgroups", "anyio.")
# A handler with one of these instructions is an `except` or the end of a `with`.
_NOT_FINALLY = ("CHECK_EXC_MATCH", "CHECK_EG_MATCH", "WITH_EXCEPT_START")


def is_cleaning_up() -> bool:
    """Return whether any frame of the caller's stack is cleaning up."""
    return any(frame.f_code.co_name in _EXITS or _is_in_finally(frame) for frame in _own_stack())


def is_coroutine_cleaning_up(coroutine: Any) -> bool:
    """Return whether a suspended coroutine, or any coroutine that it awaits, is cleaning up."""
    frames = []
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append(frame)
        coroutine = coroutine.cr_await
    own = [each for each in frames if not each.f_globals.get("__name__", "").startswith(_TASK_GROUPS)]
    # A task group waits for its tasks in its `__aexit__`. That wait is the work itself, and not cleanup.
    is_in_task_group = any(each.f_code.co_name in _EXITS for each in frames if each not in own)
    return any(_is_in_finally(each) or (each.f_code.co_name in _EXITS and not is_in_task_group) for each in own)


def is_in_repeated_finally() -> bool:
    """Return whether the caller is in a `finally` block that is compiled more than once.

    This is the narrower rule that runs of formats 1 and 2 follow.
    """
    return any(frame.f_lasti in _repeated_calls(frame.f_code) for frame in _own_stack())


def _own_stack() -> Iterator[FrameType]:
    """Yield the frames of the current greenlet, from the caller outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _is_in_finally(frame: FrameType) -> bool:
    return frame.f_lasti in _offsets_in_finally(frame.f_code)


@lru_cache(maxsize=1024)
def _offsets_in_finally(code: CodeType) -> frozenset[int]:
    """Return the offsets of the code's calls and awaits that are in a `finally` block.

    Most are found by being repeated. But in `try: while True: ... finally: ...`, only an exception leads into the
    block, so it is compiled once, as a handler that matches no exception class.
    """
    bytecode: Any = dis.Bytecode(code)
    handler_at = _handlers_of(bytecode)
    # Each handler's own code is covered by a second handler, which cleans up after it.
    not_finally = {handler_at.get(each.offset) for each in bytecode if each.opname in _NOT_FINALLY}
    covers = {
        first.offset: handler_at.get(first.offset)
        for first, second in pairwise(bytecode)
        if first.opname == "PUSH_EXC_INFO" and second.opname != "POP_TOP"
    }
    finally_covers = set(covers.values()) - not_finally

    def is_covered(offset: int) -> bool:
        """Follow an exception outwards, to see if it leaves a `finally` block that it has not entered on the way."""
        seen = set()
        while offset in handler_at and offset not in seen:
            seen.add(offset)
            if handler_at[offset] in finally_covers and offset not in covers:
                return True
            offset = handler_at[offset]
        return False

    return _repeated_calls(code) | frozenset(filter(is_covered, handler_at))


@lru_cache(maxsize=1024)
def _repeated_calls(code: CodeType) -> frozenset[int]:
    """Return the offsets of the calls and awaits that are compiled more than once, under different handlers."""
    bytecode: Any = dis.Bytecode(code)
    handler_at = _handlers_of(bytecode)
    handlers = defaultdict(set)
    offsets: dict[Any, list[int]] = defaultdict(list)
    awaited = None
    for each, following in pairwise(bytecode):
        if each.opname == "GET_AWAITABLE":
            # It tells an ordinary await from the entry and the exit of an `async with`, which share their place.
            awaited = each.arg
        is_await = each.opname in ("SEND", "YIELD_VALUE", "RESUME") and awaited == 0
        if is_await or "CALL" in each.opname:
            call = (each.opname, None if is_await else each.arg, *each.positions)
            handlers[call].add(handler_at.get(each.offset))
            offsets[call] += range(each.offset, following.offset, 2)
    return frozenset(offset for call, found in handlers.items() if len(found) > 1 for offset in offsets[call])


def _handlers_of(bytecode: Any) -> dict[int, int]:
    """Return the offset of the exception handler for each offset that has one."""
    return {at: each.target for each in bytecode.exception_entries for at in range(each.start, each.end, 2)}
