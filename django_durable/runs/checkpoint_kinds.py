"""The kinds of checkpoint. A feature adds its own by listing a `CheckpointKind` in its `HOOKS`."""

from dataclasses import dataclass
from typing import Any

from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext_lazy

from django_durable import hooks


@dataclass(frozen=True)
class CheckpointKind:
    """One value of `Checkpoint.kind`, and how it is shown."""

    name: str
    label: Any
    # True for a wait that a signal ends. A rewind can deliver that signal again.
    takes_signal: bool = False
    # How the log describes what the run waits for. Formatted with the checkpoint's `kind` and `name`.
    log_phrase: str = "{kind} {name!r}"
    # The label for several open checkpoints of this kind, as an `ngettext_lazy` that takes "number" and "count".
    plural: Any = None
    # False if the checkpoint's result is internal to the engine, or a secret.
    shows_result: bool = True


STEPS = ngettext_lazy("%(count)s step", "%(count)s steps", "number")

_KERNEL = (
    CheckpointKind("step", _("Step"), plural=STEPS),
    CheckpointKind("undo", _("Undo step"), plural=STEPS),
    CheckpointKind("sleep", _("Sleep"), plural=ngettext_lazy("%(count)s sleep", "%(count)s sleeps", "number")),
    CheckpointKind(
        "signal",
        _("Wait for a signal"),
        takes_signal=True,
        plural=ngettext_lazy("%(count)s signal", "%(count)s signals", "number"),
    ),
    CheckpointKind(
        "any",
        _("Wait for any"),
        takes_signal=True,
        log_phrase="one of {name}",
        plural=ngettext_lazy("%(count)s choice of signals", "%(count)s choices of signals", "number"),
    ),
    CheckpointKind("now", _("Time"), shows_result=False),
    CheckpointKind("uuid", _("UUID")),
)


def all_kinds() -> tuple[CheckpointKind, ...]:
    """Return the kernel's kinds and the features'."""
    return _KERNEL + hooks.of(CheckpointKind)


def named(name: str) -> CheckpointKind:
    """Return the kind with this name. An unknown kind, stored by a later release, is labelled with its name."""
    for kind in all_kinds():
        if kind.name == name:
            return kind
    return CheckpointKind(name, name)


def choices() -> list[tuple[str, Any]]:
    """Return the field's choices. A migration names this function, so a new kind needs no migration."""
    return [(kind.name, kind.label) for kind in all_kinds()]
