"""The text of a stored value: a line of plain JSON, and perhaps a line of notes.

The first line is what people and other programs are shown. The notes are a JSON object that says what the first line
cannot, such as that "49.90" is a Decimal. They are kept apart from the data, so no user's dict is mistaken for a note.

| Note | Meaning |
|---|---|
| types | The table that `writer.py` makes and `reader.py` reads |
| unchecked | Dataclasses and pydantic models get their fields back without validation. |
| annotation_suffices | The annotation alone gave the same value, so it can stand in for a class that was renamed. |
| unset | The fields of pydantic models that the sender left out, and that were filled in with their defaults |
| members | For a value that `join` made: the notes of each member |
| by_name | A workflow's input is a dict of its arguments. |
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

Notes = dict[str, Any]


class Encoded(str):
    """The text of a stored value, ready for a column."""

    __slots__ = ()


write_json = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode
# raw_decode stops at the end of the first line. It also skips the search for whitespace, which takes half of
# json.loads()'s time.
_read_json = json.JSONDecoder().raw_decode


def dumps(value: Any) -> Encoded:
    """Encode one of the engine's own records, which are plain JSON already."""
    return Encoded(write_json(value))


def loads(text: str) -> Any:
    """Return the value as plain JSON data, ignoring its notes."""
    return _read_json(text)[0]


def json_of(text: str) -> Encoded:
    """Return the text without its notes."""
    return Encoded(text.partition("\n")[0])


def has_notes(text: str) -> bool:
    return "\n" in text


def notes_of(text: str) -> Notes:
    """Return the notes of stored text, or {} if it has none."""
    line = text.partition("\n")[2]
    return loads(line) if line else {}


def with_notes(text: str, **notes: Any) -> Encoded:
    """Return the text with these notes added to those that it has."""
    combined = {**notes_of(text), **notes}
    return Encoded(f"{json_of(text)}\n{write_json(combined)}" if combined else text)


def join(texts: Sequence[str] | Mapping[str, str]) -> Encoded:
    """Combine stored values into a stored list or dict, without decoding them."""
    if isinstance(texts, Mapping):
        joined = "{" + ",".join(f"{write_json(key)}:{json_of(text)}" for key, text in texts.items()) + "}"
        texts = list(texts.values())
    else:
        joined = "[" + ",".join(map(json_of, texts)) + "]"
    if not any(map(has_notes, texts)):
        return Encoded(joined)
    return with_notes(joined, members=[notes_of(text) for text in texts])


def split(text: str) -> list[Encoded]:
    """Return the members that `join` combined, in order."""
    data = loads(text)
    members = list(data.values()) if isinstance(data, dict) else data
    notes = notes_of(text).get("members") or [{}] * len(members)
    return [with_notes(dumps(member), **noted) for member, noted in zip(members, notes, strict=True)]
