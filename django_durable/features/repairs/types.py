"""The repairs that an operator can ask for, and the plan that describes their effect."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from django_durable.runs.checkpoint_model import Checkpoint


class Retry(NamedTuple):
    """Make a failed or blocked run go on from where it stopped."""

    # Set aside the calls that followed the failure. For a run that is blocked over arguments, accept those.
    force: bool = False
    # Replay a history that holds its failure, where the retry would otherwise be refused. It is for changed code.
    as_is: bool = False


class Rewind(NamedTuple):
    """Make a run go again from one of its checkpoints."""

    # A position, or a checkpoint's name for its latest use.
    to: int | str
    # Give the run the signals that it consumed from there on again.
    redeliver: bool = True
    # Names a rewind of many runs. Each run remembers the name, so that no run is rewound twice by it.
    batch: str | None = None


class RepairPlan(NamedTuple):
    """What a repair would do to one run, or has done."""

    # Why the repair is not made. Empty if it is.
    refusal: str = ""
    # The checkpoints that the repair sets aside, without their values.
    # For a retry that is refused for lack of force, the checkpoints that a forced retry would set aside.
    set_aside: Sequence[Checkpoint] = ()
    # A retry reopens the failure only with force.
    needs_force: bool = False
    # The run is blocked over a call's arguments, which a retry with force accepts as they are.
    may_accept_arguments: bool = False
    # Why a retry may not help, although it can be made.
    doubt: str = ""

    @property
    def steps(self) -> list[str]:
        """The names of the steps and children among `set_aside`."""
        return list(dict.fromkeys(each.name for each in self.set_aside if each.kind in ("step", "child", "map")))


class PreparedRepair(NamedTuple):
    """A plan, and the function that makes its changes."""

    plan: RepairPlan
    make_changes: Callable[[], None]
