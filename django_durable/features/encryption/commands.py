"""`manage.py durable reencrypt`."""

import time
from argparse import ArgumentParser
from collections.abc import Callable
from typing import Any

from django.core.management.base import CommandError, OutputWrapper

from django_durable.db import encryption
from django_durable.db.encryption import NO_KEY, Key
from django_durable.db.files import StorageError
from django_durable.features.encryption import cleanup, reencryption
from django_durable.presentation.terminal import ProgressBar, Report

# The command gives up after this many rounds in a row that change nothing.
_IDLE_ROUNDS = 5
_PAUSE_SECONDS = 0.5


def add_actions(action: Callable[..., ArgumentParser]) -> None:
    """Add the `reencrypt` subcommand. `action` creates a subcommand's parser."""
    sub = action("reencrypt", "Encrypt every stored value with the first key. Exits 1 if any is left.")
    sub.add_argument("--dry-run", action="store_true", help="Only count.")


def reencrypt(stderr: OutputWrapper, options: dict[str, Any]) -> Report:
    """Bring every value to the first key, and say whether the other keys can be dropped."""
    key = encryption.writing_key()
    if key is None:
        raise CommandError('There is no key to encrypt with. Set DURABLE["ENCRYPTION_KEYS"].')
    left = reencryption.count_left(key)
    if options["dry_run"]:
        return {"reencrypted": 0, "left": left, "dry_run": True}, _describe(left)
    try:
        changed, left = _reencrypt_in_rounds(stderr, key, left)
    except StorageError as error:
        raise CommandError(f"{error}\nWhat was done so far is kept. Run the command again.") from error
    finally:
        cleanup.clean_after_commit()
    summary = f"Re-encrypted {_count_values(changed)}."
    if left:
        advice = "They are locked, damaged or lack their key, or a process still writes with other settings."
        raise CommandError("\n".join([summary, *_describe(left), advice, "Keep the old keys, and run this again."]))
    return {"reencrypted": changed, "left": left, "dry_run": False}, [summary, *_describe(left)]


def _reencrypt_in_rounds(stderr: OutputWrapper, key: Key, left: dict[str, int]) -> tuple[int, dict[str, int]]:
    """Go through the tables until no value is left, or no more can be done. Return the count done, and what is left."""
    total = sum(left.values())
    changed = 0
    idle_rounds = 0
    with ProgressBar(stderr) as bar:
        while left and idle_rounds < _IDLE_ROUNDS:
            time.sleep(_PAUSE_SECONDS if idle_rounds else 0)
            idle_rounds += 1
            unreadable = 0
            for batch in reencryption.reencrypt(key):
                unreadable += batch.unreadable
                changed += batch.changed
                if batch.changed:
                    idle_rounds = 0
                bar.show(changed, max(changed, total))
            left = reencryption.count_left(key)
            # Stop too if values arrive as fast as they are done, from a process that lacks the new key.
            if sum(left.values()) <= unreadable or changed > 2 * total:
                break
    return changed, left


def _describe(left: dict[str, int]) -> list[str]:
    """Say which keys are still needed."""
    numbers = {key.id: number for number, key in enumerate(encryption.keys(), 1)}
    if not left:
        can_drop = ' The other keys can be dropped from DURABLE["ENCRYPTION_KEYS"].' if len(numbers) > 1 else ""
        return [f"Every value is encrypted with the first key.{can_drop}"]
    lines = []
    for key_id, count in sorted(left.items()):
        if key_id == NO_KEY:
            lines.append(f"Not encrypted: {_count_values(count)}.")
        elif key_id in numbers:
            lines.append(f"Encrypted with key {numbers[key_id]} (id {key_id}): {_count_values(count)}.")
        else:
            lines.append(f"Encrypted with a key that is not in the list (id {key_id}): {_count_values(count)}.")
    return lines


def _count_values(count: int) -> str:
    return f"{count:,} value{'s' * (count != 1)}"
