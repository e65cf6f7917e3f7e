"""`python -m chaos.sender SEED SHARD SHARDS`: starts runs and acts on them. It can be killed at any point."""

import logging
import random
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import django
from django.conf import settings
from django.db import Error, IntegrityError, connection, transaction

from chaos import ledger, plans, scenes

Turn = tuple[int, tuple[str, Any]]


def act(seed: int, number: int, turn: Turn) -> bool:
    """False if the run is not ready for it yet."""
    from chaos.project.actions import Actor

    place, (kind, argument) = turn
    actor = Actor(seed, number, place, kind)
    if not actor.prepare(argument):
        return False
    try:
        with transaction.atomic():
            actor.perform(argument)
    except IntegrityError:
        # An earlier try was committed, although its connection was lost.
        return True
    ledger.note(settings.FOLDER, "committed", number=number, turn=place)
    return True


def _advance(seed: int, number: int, left: list[Turn]) -> list[Turn]:
    """Try the next action, or the next two if they are rivals. Returns those that are still left."""

    def apart(turn: Turn) -> bool:
        with closing(connection):
            return act(seed, number, turn)

    try:
        if len(pair := left[:2]) == 2 and all(kind in scenes.RIVALS for _, (kind, _) in pair):
            with ThreadPoolExecutor(2) as pool:
                return [turn for turn, acted in zip(pair, pool.map(apart, pair), strict=True) if not acted] + left[2:]
        return left[act(seed, number, left[0]) :]
    except Error:
        raise
    except Exception as error:
        # A violation, as when a sabotage has garbled the run's rows. The other runs are still to be judged.
        traceback.print_exc()
        ledger.note(settings.FOLDER, "raised", number=number, turn=left[0][0], error=repr(error))
        return []


def serve(seed: int, shard: int, shards: int) -> None:
    from chaos.project.models import Action

    done = set(Action.objects.values_list("number", "turn"))
    # For each run that has actions left: those, and when to try the next.
    active: dict[int, tuple[list[Turn], float]] = {}
    following = shard
    while True:
        while following < int((settings.FOLDER / "released").read_text()):
            script = enumerate(plans.script(seed, following))
            active[following] = [each for each in script if (following, each[0]) not in done], 0
            following += shards
        for number, (left, moment) in list(active.items()):
            if not left:
                del active[number]
            elif moment <= time.monotonic():
                rest = _advance(seed, number, left)
                pause = random.choice([0, 0.01, 0.1, 0.4]) if rest != left else 0.5
                active[number] = rest, time.monotonic() + pause
        time.sleep(0.005)


def main() -> None:
    django.setup()
    logging.getLogger("django.request").disabled = True
    seed, shard, shards = map(int, sys.argv[1:])
    print("Sender started: ", flush=True)
    while True:
        try:
            serve(seed, shard, shards)
        except Error as error:
            print(f"{type(error).__name__}: {error}", flush=True)
            connection.close()
            time.sleep(0.2)


if __name__ == "__main__":
    main()
