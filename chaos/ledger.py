"""What the processes saw themselves do, kept outside the database. Times are microseconds since the epoch."""

import json
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Names the file that says how many seconds the server's clock is ahead of the machine's.
CLOCK = "CHAOS_CLOCK"


def now() -> int:
    """Return the time on the database server's clock."""
    ahead = int(Path(os.environ[CLOCK]).read_text()) if CLOCK in os.environ else 0
    return time.time_ns() // 1000 + ahead * 1_000_000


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
