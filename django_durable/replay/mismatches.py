"""Why a replay cannot go on, in words."""

from django_durable import limits
from django_durable.models.checkpoint import branch_in_words
from django_durable.replay.history import Entry

SWALLOWS = (
    "The workflow catches WorkflowSuspended in a loop, so it can never wait.\n"
    "Write `except Exception:` where it has a bare `except:` or `except BaseException:`."
)


def place_of(entry: Entry) -> str:
    branch = branch_in_words(str(entry.path or ""))
    return f"position {entry.position}, in branch {branch}" if branch else f"position {entry.position}"


def differs(entry: Entry, found: str) -> str:
    return (
        f'Replay does not match the history at {place_of(entry)}: it recorded {entry.kind} "{entry.name}", '
        f"but the code {found}\nRestore the code, or guard the change with ctx.patched() or a new version."
    )


def too_long() -> str:
    return (
        f"The history has reached its limit of {limits.HISTORY_LENGTH:,} checkpoints. "
        "Call ctx.continue_as_new(...) in the workflow's loop to start a new one."
    )


def too_large() -> str:
    return (
        f"The history has reached its limit of {limits.HISTORY_BYTES // 2**20} MiB. Have steps save large "
        "values and return a reference, or call ctx.continue_as_new(...) to start a new history."
    )
