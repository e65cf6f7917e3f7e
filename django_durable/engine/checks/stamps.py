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
_LARGE_COLLECTION = 100
_MAX_DEPTH = 3
_MAX_CACHED_DIGESTS = 16


class Mismatch(Exception):
    """The call does not belong to the checkpoint `entry`."""

    def __init__(self, entry: Entry, message: str) -> None:
        self.entry = entry
        self.message = message


class Stamps:
    """Stamps the new checkpoints of one pass, and checks the stamps of the recorded ones."""

    def __init__(self, history: History, salt: str, code_digest: str) -> None:
        self._history = history
        self._salt = salt
        # A new base URL counts as a deploy, because an approval's URL is often an argument and depends on that setting.
        self._code_digest = _digest_of_deploy(code_digest, conf.get().base_url)
        self._large_digests: dict[int, tuple[object, str]] = {}
        self._recorded: set[tuple[str, str, str]] | None = None
        # The checkpoints whose arguments a deploy has changed, by their kind, name and recorded digest.
        self._displaced: dict[tuple[str, str, str], Entry] = {}

    def stamp(self, values: Values, left_out: Collection[Label] = ()) -> str:
        """Return the stamp for these arguments, ignoring those whose labels are in `left_out`."""
        if not left_out:
            return f"{self._digest(values, ())} {self._code_digest}"
        labels = sorted(map(str, left_out))
        return " ".join([self._digest(values, labels), self._code_digest, *labels])

    def stamp_new(self, entry: Entry, values: Values) -> None:
        """Stamp a new checkpoint.

        Raise Mismatch if an earlier checkpoint was recorded for the same arguments, and this replay gave it others.
        """
        entry.stamp = self.stamp(values)
        if self._displaced and values:
            earlier = self._displaced.get(_key(entry, entry.stamp))
            if earlier:
                raise Mismatch(earlier, mismatches.shifted(earlier))

    def check_recorded(self, entry: Entry, values: Values) -> None:
        """Raise Mismatch unless the recorded checkpoint can belong to a call with these arguments.

        With the same code, other arguments mean that the workflow is not deterministic. After a deploy they are
        allowed, unless they are the arguments of another recorded call.
        """
        digest = self._digest(values, ())
        if entry.stamp is None or entry.stamp.startswith(digest):
            return
        recorded, code_digest, *left_out = entry.stamp.split(" ")
        if left_out:
            digest = self._digest(values, left_out)
            if digest == recorded:
                return
        if code_digest == self._code_digest:
            if not _has_shared_state(values, left_out):
                raise Mismatch(entry, mismatches.not_deterministic(entry))
        elif values and self._was_recorded(_key(entry, digest)):
            raise Mismatch(entry, mismatches.shifted(entry))
        else:
            self._displaced[_key(entry, recorded)] = entry

    def _was_recorded(self, key: tuple[str, str, str]) -> bool:
        """Return whether the history has a checkpoint with this kind, name and digest."""
        if self._recorded is None:
            self._recorded = {_key(each, each.stamp) for each in self._history.loaded if each.stamp}
        return key in self._recorded

    def _digest(self, values: Values, left_out: Collection[str]) -> str:
        """Return the salted digest of the arguments. Positional scalars take a fast path."""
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
        if kind not in (list, tuple, dict, set, frozenset) or depth == _MAX_DEPTH:
            return value
        if len(value) > _LARGE_COLLECTION:
            return self._digest_of_large(value)
        if kind is dict:
            return {key: self._with_digests_for_large(each, depth + 1) for key, each in value.items()}
        return [self._with_digests_for_large(each, depth + 1) for each in value] if kind in (list, tuple) else value

    def _digest_of_large(self, value: Any) -> str:
        """Return the digest of a large collection, cached by its identity."""
        if id(value) not in self._large_digests:
            if len(self._large_digests) == _MAX_CACHED_DIGESTS:
                del self._large_digests[next(iter(self._large_digests))]
            self._large_digests[id(value)] = value, hashlib.sha256(outline(value).encode()).hexdigest()
        return self._large_digests[id(value)][1]


@functools.lru_cache(maxsize=1024)
def _digest_of_deploy(code_digest: str, base_url: str | None) -> str:
    return names.digest(code_digest, base_url or "")[:8]


def _key(entry: Entry, stamp: str) -> tuple[str, str, str]:
    return entry.kind, entry.name, stamp[:_DIGEST_LENGTH]


def _by_label(values: Values) -> Mapping[Label, Any]:
    return labelled(values, {}) if isinstance(values, tuple) else values


def _has_shared_state(values: Values, left_out: Collection[str]) -> bool:
    """Return whether the arguments include an object that outlives the pass and that some step has changed."""
    kept = {label: value for label, value in _by_label(values).items() if str(label) not in left_out}
    return any(shared_objects.is_changed_by_steps(part.value) for part in parts_of(kept))
