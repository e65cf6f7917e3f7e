"""`python -m chaos.sender SEED SHARD SHARDS`: starts runs and acts on them. It can be killed at any point."""

import logging
import random
import sys
import time
from typing import Any

import django
from django.conf import settings
from django.db import Error, IntegrityError, connection, transaction
from django.db.models import Count
from django.test import Client

import django_durable
from chaos import ledger, plans

# The actions that wait for their run, and for which statuses.
_READY = {"retry": ["failed"], "see it begin": ["running", "suspended", "completed", "failed"]}


class Sender:
    def __init__(self, seed: int) -> None:
        from django.contrib.auth.models import User

        self.seed = seed
        self.user = User(pk=1, username="approver", is_superuser=True)
        self.client = Client()

    def act(self, number: int, turn: int, kind: str, argument: Any) -> bool:
        """False if the run is not ready for it yet."""
        from chaos.project.models import Action
        from django_durable.models import Approval, Run, Webhook

        run_id, target = plans.run_id(number), None
        if kind in _READY and not Run.objects.filter(pk=run_id, status__in=_READY[kind]).exists():
            return False
        if kind in ("approval", "webhook"):
            rows = {"approval": Approval, "webhook": Webhook}[kind].objects.filter(run=run_id).order_by("created_at")
            if (target := rows[argument : argument + 1].first()) is None:
                return False
        if kind == "webhook" and not self._call_back(target.url, turn):
            return False
        try:
            with transaction.atomic():
                action = Action.objects.create(number=number, turn=turn, kind=kind, began_at=ledger.now())
                if kind == "start":
                    plan = plans.plan(self.seed, number)
                    django_durable.start(plan["workflow"], plan, run_id=run_id, **plan.get("options", {}))
                elif kind == "signal":
                    lane, hold = argument
                    django_durable.signal(run_id + lane, turn)
                    time.sleep(hold)
                elif kind == "approval":
                    django_durable.decide(target.pk, self.user, approved=True, comment=str(turn))
                elif kind == "retry":
                    django_durable.retry(run_id)
                elif kind == "cancel":
                    action.accepted = django_durable.cancel(run_id, compensate=argument)
                    action.save()
        except IntegrityError:
            # An earlier try was committed, although its connection was lost.
            return True
        ledger.note(settings.FOLDER, "committed", number=number, turn=turn)
        return True

    def _call_back(self, url: str, turn: int) -> bool:
        """Twice, as a provider that is unsure of the first would."""
        for _ in range(2):
            status = self.client.post(url, turn, "application/json", headers={"webhook-id": str(turn)}).status_code
            if status == 503:
                connection.close()
                return False
            assert status in (200, 202), status
        return True

    def serve(self, shard: int, shards: int) -> None:
        from chaos.project.models import Action

        done = dict(Action.objects.values_list("number").annotate(turns=Count("*")))
        # For each run that has actions left: those, and when to try the next.
        active: dict[int, tuple[list[Any], float]] = {}
        following = shard
        while True:
            while following < int((settings.FOLDER / "released").read_text()):
                active[following] = list(enumerate(plans.script(self.seed, following)))[done.get(following, 0) :], 0
                following += shards
            for number, (left, moment) in list(active.items()):
                if not left:
                    del active[number]
                elif moment <= time.monotonic():
                    acted = self.act(number, left[0][0], *left[0][1])
                    pause = random.choice([0, 0.01, 0.1, 0.4]) if acted else 0.5
                    active[number] = left[acted:], time.monotonic() + pause
            time.sleep(0.005)


def main() -> None:
    django.setup()
    logging.getLogger("django.request").disabled = True
    seed, shard, shards = map(int, sys.argv[1:])
    print("Sender started: ", flush=True)
    while True:
        try:
            Sender(seed).serve(shard, shards)
        except Error as error:
            print(f"{type(error).__name__}: {error}", flush=True)
            connection.close()
            time.sleep(0.2)


if __name__ == "__main__":
    main()
