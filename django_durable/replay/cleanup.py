"""Tells whether a call is being made from a `finally` block, which a cancel must not skip.

No exception need be under way there, and Python keeps no other note of it. But it compiles such a block once for each
way into it, so a call in one stands at several places in the bytecode, under different exception handlers.
"""

import dis
import sys
from collections import defaultdict
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any


def is_in_finally() -> bool:
    """In any frame of the caller's own stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_lasti not in _offsets_in_finally(frame.f_code):
        frame = frame.f_back
    return frame is not None


@lru_cache(maxsize=1024)
def _offsets_in_finally(code: CodeType) -> frozenset[int]:
    bytecode: Any = dis.Bytecode(code)
    handler_at = {at: each.target for each in bytecode.exception_entries for at in range(each.start, each.end, 2)}
    handlers = defaultdict(set)
    for each in bytecode:
        if each.opname.startswith("CALL"):
            handlers[tuple(each.positions)].add(handler_at.get(each.offset))
    return frozenset(2 * index for index, place in enumerate(code.co_positions()) if len(handlers.get(place, ())) > 1)
