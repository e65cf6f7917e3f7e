"""Ties a checkpoint to one call, so that a replay cannot give its result to another.

A stamp is a digest of the call's arguments and a digest of the workflow's code, as in "4be1f09c77aa 9d2c61e0". After
those come the labels of any arguments that were left out, since they outlive the pass and steps change them.
"""

import functools
import hashlib
from collections.abc import Collection, Mapping
from typing import Any

from django_durable import conf, names
from django_durable.engine import mismatches
from django_durable.engine.checks import shared_objects
from django_durable.engine.checks.changes import parts_of
from django_durable.engine.checks.outlines import SCALARS, outline
from django_durable.engine.checks.step_inputs import Label, labelled
from django_durable.engine.history import Entry, History

# A call's arguments: by label, or a tuple if all are positional.
Values = Mapping[Label, Any] | tuple[Any, ...]

_DIGEST_LENGTH = 12
# A collection with more members is read only once in a pass, though it may be given to step after step.
_MANY = 100
_DEEPEST = 3
_LARGE_KEPT = 16


class Mismatch(Exception):
    """The call does not belong to the checkpoint `entry`."""

    def __init__(self, entry: Entry, words: str) -> None:
        self.entry = entry
        self.words = words


class Stamps:
    """The stamps of one pass."""

    def __init__(self, history: History, salt: str, code_digest: str) -> None:
        self._history = history
        self._salt = salt
        # An approval's URL is often an argument, and follows that setting. So a new one counts as a deploy.
        self._code_digest = _digest_of_deploy(code_digest, conf.get().base_url)
        self._large: dict[int, tuple[object, str]] = {}
        self._recorded: set[tuple[str, str, str]] | None = None
        # The checkpoints whose arguments a deploy has changed, by their kind, name and recorded digest.
        self._displaced: dict[tuple[str, str, str], Entry] = {}

    def stamp(self, values: Values, left_out: Collection[Label] = ()) -> str:
        if not left_out:
            return f"{self._digest(values, ())} {self._code_digest}"
        labels = sorted(map(str, left_out))
        return " ".join([self._digest(values, labels), self._code_digest, *labels])

    def stamp_new(self, entry: Entry, values: Values) -> None:
        """Raises Mismatch if an earlier checkpoint was recorded for these very arguments, and has been given others."""
        entry.stamp = self.stamp(values)
        if self._displaced and values and (earlier := self._displaced.get(_key(entry, entry.stamp))):
            raise Mismatch(earlier, mismatches.shifted(earlier))

    def check_recorded(self, entry: Entry, values: Values) -> None:
        """Raises Mismatch unless the checkpoint may be taken for this call's."""
        digest = self._digest(values, ())
        if entry.stamp is None or entry.stamp.startswith(digest):
            return
        recorded, code_digest, *left_out = entry.stamp.split(" ")
        if left_out and (digest := self._digest(values, left_out)) == recorded:
            return
        if code_digest == self._code_digest:
            if not _has_shared_state(values, left_out):
                raise Mismatch(entry, mismatches.not_deterministic(entry))
        elif values and self._was_recorded(_key(entry, digest)):
            raise Mismatch(entry, mismatches.shifted(entry))
        else:
            self._displaced[_key(entry, recorded)] = entry

    def _was_recorded(self, key: tuple[str, str, str]) -> bool:
        if self._recorded is None:
            self._recorded = {_key(each, each.stamp) for each in self._history.loaded if each.stamp}
        return key in self._recorded

    def _digest(self, values: Values, left_out: Collection[str]) -> str:
        if type(values) is not tuple and not any(isinstance(label, str) for label in values):
            values = tuple(_by_label(values).values())
        text = None
        if type(values) is tuple and not left_out and SCALARS.issuperset(map(type, values)):
            try:  # noqa: SIM105, since suppress() would add a tenth to a replay.
                text = ascii(values)
            except ValueError:
                pass  # A number with more digits than Python will write.
        if text is None:
            kept = [(label, value) for label, value in _by_label(values).items() if str(label) not in left_out]
            text = "\n".join(f"{label!a}={outline(self._with_digests_for_large(value, 0))}" for label, value in kept)
        return hashlib.blake2s((self._salt + text).encode()).hexdigest()[:_DIGEST_LENGTH]

    def _with_digests_for_large(self, value: Any, depth: int) -> Any:
        """Return a copy in which each large collection near the top is replaced with a digest of it."""
        kind = type(value)
        if kind not in (list, tuple, dict, set, frozenset) or depth == _DEEPEST:
            return value
        if len(value) > _MANY:
            return self._digest_of_large(value)
        if kind is dict:
            return {key: self._with_digests_for_large(each, depth + 1) for key, each in value.items()}
        return [self._with_digests_for_large(each, depth + 1) for each in value] if kind in (list, tuple) else value

    def _digest_of_large(self, value: Any) -> str:
        if id(value) not in self._large:
            if len(self._large) == _LARGE_KEPT:
                del self._large[next(iter(self._large))]
            self._large[id(value)] = value, hashlib.sha256(outline(value).encode()).hexdigest()
        return self._large[id(value)][1]


@functools.lru_cache(maxsize=1024)
def _digest_of_deploy(code_digest: str, base_url: str | None) -> str:
    return names.digest(code_digest, base_url or "")[:8]


def _key(entry: Entry, stamp: str) -> tuple[str, str, str]:
    return entry.kind, entry.name, stamp[:_DIGEST_LENGTH]


def _by_label(values: Values) -> Mapping[Label, Any]:
    return labelled(values, {}) if isinstance(values, tuple) else values


def _has_shared_state(values: Values, left_out: Collection[str]) -> bool:
    """Whether the arguments may differ only because some other step has changed an object that outlives the pass."""
    kept = {label: value for label, value in _by_label(values).items() if str(label) not in left_out}
    return any(shared_objects.is_changed_by_steps(part.value) for part in parts_of(kept))
