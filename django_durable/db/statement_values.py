"""Encrypts the values that hand-written SQL writes, and decrypts those that it reads. It goes by their names.

A parameter, a key in `rows` or a column of the result is a value if it has the name of an encrypted column, in a table
that the statement names. To get a column as it is stored, select it under another name, such as `raw_result`.
"""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from django_durable import conf
from django_durable.db import columns
from django_durable.db.fields import encrypted_fields

Parameters = dict[str, Any]


class StatementValues:
    """Converts the values of one statement."""

    def __init__(self, sql: str) -> None:
        words = set(re.findall(r"\w+", sql))
        fields = [each for each in encrypted_fields() if {each.model._meta.db_table, each.column} <= words]
        self.names = {str(each.column) for each in fields}
        self._may_be_files = {str(each.column) for each in fields if each.may_be_file}
        self._parameters = [name for name in self.names if f"%({name})s" in sql]
        self._result_indexes: list[int] | None = None

    def upload(self, parameters: Parameters) -> bool:
        """Write the files of the large values, and note them in `parameters`. Return whether there are any."""
        if not (self._may_be_files and conf.get().storage):
            return False
        holders = [(parameters, self._may_be_files.intersection(self._parameters))]
        holders += [(row, self._may_be_files) for row in _own_rows(parameters)]
        large = [(holder, name) for holder, names in holders for name in names if columns.is_large(holder.get(name))]
        for holder, name in large:
            holder[name] = columns.upload(holder[name])
        return bool(large)

    def to_columns(self, parameters: Parameters) -> None:
        """Replace each value in `parameters` with what its column is to hold."""
        self._convert(parameters, self._parameters)
        settings = conf.get()
        rows = parameters.get("rows")
        if isinstance(rows, str) and not (settings.encryption_keys or settings.storage or columns.PREFIX in rows):
            return
        for row in _own_rows(parameters):
            self._convert(row, self.names)

    def _convert(self, holder: Parameters, names: Iterable[str]) -> None:
        for name in names:
            text = holder.get(name)
            if text:
                holder[name] = columns.to_column(text, may_be_file=name in self._may_be_files)

    def value_indexes(self, cursor: Any) -> list[int]:
        """Return which columns of the cursor's result are values. They are found once, since they never change."""
        if self._result_indexes is None:
            described = enumerate(cursor.description or ())
            self._result_indexes = [index for index, each in described if each[0] in self.names]
        return self._result_indexes


def with_values_decoded(rows: list[Any], value_indexes: list[int]) -> list[Any]:
    """Return the rows of a result, with the text of each value in place of what its column holds."""
    for index in value_indexes:
        for number, row in enumerate(rows):
            raw = row[index]
            if raw and raw.startswith(columns.PREFIX):
                rows[number] = (*row[:index], columns.from_column(raw), *row[index + 1 :])
    return rows


def _own_rows(parameters: Parameters) -> Sequence[Parameters]:
    """Replace `rows`, which is a list of dicts or its JSON, with a copy that may be changed. Return that copy."""
    if "rows" not in parameters:
        return ()
    rows = parameters["rows"]
    copies: list[Parameters] = json.loads(rows) if isinstance(rows, str) else list(map(dict, rows))
    parameters["rows"] = copies
    return copies
