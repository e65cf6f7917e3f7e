"""Large values, as files in DURABLE["STORAGE"]. A column then holds a reference to its value's file.

A file is written before any row refers to it, and never changes. It is listed in `durable_files` by the transaction
that stores its first reference. So a listed file to which no row refers is garbage, and can be deleted at once. A file
that is not listed may belong to a write that is under way. `features/encryption/cleanup.py` deletes both kinds.
"""

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from django.core.files.base import ContentFile
from django.core.files.storage import Storage, storages
from django.db import OperationalError

from django_durable import conf, instants, waiting
from django_durable.db import clock, encryption
from django_durable.db.connections import connection, in_transaction
from django_durable.db.encryption import NO_KEY, UnreadableValueError
from django_durable.db.faults import Blame
from django_durable.errors import type_and_message

# A reference is this prefix and the file's path.
PREFIX = "$durable:file:"
# A file that is not listed is left alone for this long. A write uses its file only within the first half of that time.
STRAY_AGE = 3600 * instants.SECOND
_PATH = re.compile(r"durable/[0-9a-f]+/(?P<written_at>\d+)-[0-9a-f]{24}-(?P<size>\d+)-(?P<key_id>\w{8})")


class StorageError(OperationalError):
    """The storage has failed. Like a fault of the database, this is never held against a step or a workflow."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.durable_blame = Blame.DATABASE


class File(NamedTuple):
    """A file of ours. Its path tells the rest."""

    path: str
    written_at: int
    # The length of the value's text.
    size: int
    key_id: str

    @property
    def reference(self) -> str:
        return PREFIX + self.path

    @staticmethod
    def at(path: str) -> "File | None":
        """Return the file with this path, or None if no file of ours could have it."""
        parts = _PATH.fullmatch(path)
        return parts and File(path, int(parts["written_at"]), int(parts["size"]), parts["key_id"])


@contextmanager
def _storage(verb: str, path: str) -> Iterator[Storage]:
    """Yield the storage, and turn whatever it raises into a StorageError."""
    alias = conf.get().storage
    if alias is None:
        raise UnreadableValueError(f'A stored value is in the file {path}, and DURABLE["STORAGE"] is not set. Set it.')
    try:
        yield storages[alias]
    except Exception as error:
        reason = type_and_message(error)
        raise StorageError(f"The storage {alias!r} could not {verb} {path}: {reason}") from error


def folder() -> str:
    """Return the folder of this database's files. Each database has its own, so that several can share a storage."""
    query = "SELECT folder FROM durable_file_folder"
    with connection().cursor() as cursor:
        cursor.execute(query)
        row = cursor.fetchone()
        if row is None:
            # The migration inserted the row, and `flush` has deleted it.
            insert = "INSERT INTO durable_file_folder (id, folder) VALUES (1, %s) ON CONFLICT DO NOTHING"
            cursor.execute(insert, [secrets.token_hex(8)])
            cursor.execute(query)
            row = cursor.fetchone()
    return f"durable/{row[0]}"


@waiting.blocking
def write(text: str) -> File:
    """Store the text in a new file, encrypted if keys are set."""
    key = encryption.writing_key()
    key_id = key.id if key else NO_KEY
    now = clock.now()
    data = text.encode()
    file = File(f"{folder()}/{now}-{secrets.token_hex(12)}-{len(data)}-{key_id}", now, len(data), key_id)
    if key:
        data = key.encrypt(data, file.path)
    with _storage("write", file.path) as storage:
        saved_as = storage.save(file.path, ContentFile(data))
        if saved_as != file.path:
            raise ValueError(f"It renamed the file to {saved_as}. Use a storage that keeps names.")
    return file


def may_be_deleted_soon(file: File) -> bool:
    """Return whether a file that is not listed yet is too old to be given its first reference."""
    return clock.now() - file.written_at > STRAY_AGE // 2


def register(file: File) -> None:
    """List a file in the transaction that stores its first reference.

    Outside a transaction the file would be listed before it has a reference. The cleanup lists such a file later.
    """
    if in_transaction():
        with connection().cursor() as cursor:
            insert = "INSERT INTO durable_files (reference) VALUES (%s) ON CONFLICT DO NOTHING"
            cursor.execute(insert, [file.reference])


@waiting.blocking
def read(reference: str) -> str:
    """Return the text in the file that a column refers to."""
    file = File.at(reference.removeprefix(PREFIX))
    if file is None:
        raise encryption.damaged()
    key = None if file.key_id == NO_KEY else encryption.key_with_id(file.key_id)
    with _storage("read", file.path) as storage, storage.open(file.path, "rb") as opened:
        data: bytes = opened.read()
    try:
        if key:
            data = key.decrypt(data, file.path)
        if len(data) == file.size:
            return data.decode()
    except ValueError:
        pass
    raise UnreadableValueError(f"The file {file.path} is damaged, and cannot be read. Restore it from a backup.")


def delete(reference: str) -> None:
    """Delete the file, if it still exists."""
    path = reference.removeprefix(PREFIX)
    with _storage("delete", path) as storage:
        storage.delete(path)


def in_folder() -> list[File]:
    """Return the files that the storage has in this database's folder."""
    path = folder()
    with _storage("list", path) as storage:
        try:
            names = storage.listdir(path)[1]
        except FileNotFoundError:
            names = []
    found = (File.at(f"{path}/{name}") for name in names)
    return [each for each in found if each]
