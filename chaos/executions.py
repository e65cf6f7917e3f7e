"""The executions of the limited runs' steps, as they noted them, and the faults that the campaign noted."""

from collections.abc import Mapping
from math import inf
from types import SimpleNamespace
from typing import Any

Notes = Mapping[str, list[dict[str, Any]]]


class Execution(SimpleNamespace):
    """What the step noted as it entered, `at` that time, and:

    `left`, when it left or its worker was killed; `returned`; `retry_after`, in milliseconds; and
    `struck`, the first moment since it was `asked` for at which its worker was frozen, cut off or killed.
    """

    @property
    def held_until(self) -> float:
        """A worker that has been struck may have lost its lease. If this is before `at`, nothing is known."""
        return min(self.left, self.struck)

    def __str__(self) -> str:
        return f"{self.run} {self.call}"


def read(notes: Notes) -> list[Execution]:
    """In the order in which they entered."""
    leaves = {each["nonce"]: each for each in notes["leave"]}
    found = []
    for entry in sorted(notes["enter"], key=lambda each: each["at"]):
        pid, leave = entry["pid"], leaves.get(entry["nonce"], {})
        faults = [*(each for each in notes["pause"] if each["paused"] == pid), *notes["cut"]]
        # A process id can be used again.
        death = min(
            (each["at"] for each in notes["kill"] if each["killed"] == pid and each["at"] > entry["at"]), default=inf
        )
        facts = {
            "left": leave.get("at", death),
            "returned": leave.get("returned", False),
            "retry_after": leave.get("retry_after"),
            "struck": min([death, *(each["since"] for each in faults if each["at"] > entry["asked"])]),
        }
        found.append(Execution(**entry, **facts))
    return found
