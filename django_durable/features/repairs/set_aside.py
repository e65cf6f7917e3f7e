"""Taking checkpoints out of a history, and keeping them readable. The caller holds the run's row."""

from collections.abc import Sequence

from django.db.models import Max, Min
from django.db.models.functions import Coalesce

from django_durable import bounds
from django_durable.db.dialects import to_json
from django_durable.features.repairs import statements
from django_durable.features.repairs.models import SetAside, SetAsideEnding
from django_durable.runs import past_tokens
from django_durable.runs import store as run_store
from django_durable.runs.batches import batches
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.rewind_state import RewindState
from django_durable.runs.run_model import Run
from django_durable.signals.models import SignalWaiter


def move(run: Run, removed: Sequence[Checkpoint], redelivered: Sequence[Checkpoint], action: str) -> None:
    """Move the `removed` checkpoints to the set-aside table, and delete their waiters.

    The signals of the `redelivered` checkpoints go ahead of any that already await redelivery, because those were
    originally consumed later.
    """
    earlier = SetAside.unscoped.filter(run=run.pk)
    known = earlier.aggregate(round=Max("round"), offer=Min("offer"))
    first_rank = (known["offer"] or 0) - len(redelivered)
    ranks = {each.position: rank for rank, each in enumerate(redelivered, first_rank)}
    for positions in batches([each.position for each in removed]):
        rows = [{"run_id": run.pk, "place": position, "offer": ranks.get(position)} for position in positions]
        statements.set_aside(rows=to_json(rows), round=(known["round"] or 0) + 1, action=str(action))
        Checkpoint.unscoped.filter(run=run.pk, position__in=positions).delete()
        SignalWaiter.unscoped.filter(run=run.pk, position__in=positions).delete()


def renew_generation(run: Run, kept: Sequence[Checkpoint], batch: str | None) -> None:
    """Give the run a new generation, so that new calls get new idempotency keys and ids.

    Kept steps that may still run keep their old generation, in `rewind_state`. Handles keep working, since their
    checkpoints hold their ids.
    """
    before = RewindState(**run.rewind_state or {})
    paths = [each.call_path for each in kept if each.kind == "step" and each.status != "completed"]
    rewind_state = RewindState(
        generations={path: before.generations.get(path, run.generation) for path in paths},
        last_seen=max((each.seen for each in kept if each.seen), default=None),
        batches=[*before.batches, *filter(None, [batch])][-bounds.BULK_REWINDS :],
        origin=before.origin or run.generation,
    )
    # Drop the patches that answered False. A replay answers False again if a kept checkpoint lies beyond the patch.
    patches = {name: True for name, answer in (run.patches or {}).items() if answer}
    Run.unscoped.filter(pk=run.pk).update(
        first_generation=Coalesce("first_generation", "generation"),
        generation=run_store.new_generation(),
        rewind_state=rewind_state._asdict(),
        patches=patches,
        suspended_after=None,
    )


def clear_for_new_history(run_id: str, rewind_state: str) -> None:
    """Delete the run's set-aside checkpoints at continue_as_new, and reset its `rewind_state`.

    Signals that await redelivery stay, as they would have stayed in the buffer. So do the names of bulk rewinds.
    """
    spent = SetAside.unscoped.filter(run=run_id, offer=None)
    past_tokens.keep(run_id, spent)
    spent.delete()
    SetAsideEnding.objects.filter(run=run_id).delete()
    Run.unscoped.filter(pk=run_id).update(
        rewind_state=RewindState(batches=RewindState.read(rewind_state).batches)._asdict()
    )
