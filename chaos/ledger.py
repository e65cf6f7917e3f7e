"""What the processes saw themselves do, kept outside the database. Times are microseconds since the epoch."""

import json
import os
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

# Names the file that says how many seconds the server's clock is ahead of the machine's.
CLOCK = "CHAOS_CLOCK"
# In microseconds: the time for which a worker trusts its reading, and as much again for the time that a note takes.
_JUST_AFTER = 200_000


def now() -> int:
    """Return the time on the database server's clock."""
    ahead = int(Path(os.environ[CLOCK]).read_text()) if CLOCK in os.environ else 0
    return time.time_ns() // 1000 + ahead * 1_000_000


def timer_start(moment: int, jumps: Sequence[Mapping[str, Any]]) -> int:
    """Return the earliest time from which a timer that began at `moment` may count.

    A worker trusts a reading of the clock for a tenth of a second. So a timer that begins just after a jump counts as
    having begun just before it.
    """
    return moment - sum(each["by"] for each in jumps if 0 <= moment - each["at"] < _JUST_AFTER)


def new_id() -> str:
    """Return a name by which notes can be grouped, such as those of one pass."""
    return secrets.token_hex(8)


def note(folder: Path, what: str, **facts: Any) -> None:
    # One unbuffered append, which a SIGKILL cannot cut in two.
    with (folder / "ledger").open("ab", buffering=0) as ledger:
        ledger.write(json.dumps({"what": what, "pid": os.getpid(), "at": now(), **facts}).encode() + b"\n")


def read(folder: Path) -> Iterator[dict[str, Any]]:
    with (folder / "ledger").open() as ledger:
        yield from map(json.loads, ledger)
