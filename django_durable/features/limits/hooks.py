"""How limits join the kernel."""

from collections.abc import Mapping, Sequence

from django.utils.translation import gettext as _

from django_durable import instants
from django_durable.db.dialects import Dialect, to_json
from django_durable.definition.definitions import Definition
from django_durable.definition.limit import LimitQueue
from django_durable.engine.history import Entry
from django_durable.engine.hooks import LimitGates, PassHooks, StepGate
from django_durable.engine.outcomes import Outcome
from django_durable.engine.passes import Pass
from django_durable.features.limits import admission, admission_sql, run_gate, ticket_sql, tickets, wording
from django_durable.features.limits.models import WHOLE_RUN
from django_durable.features.limits.pass_tickets import TICKETS, has_tickets, tickets_of
from django_durable.features.limits.step_gate import StepLimitGate
from django_durable.presentation.formatting import TimeFormatter
from django_durable.presentation.hooks import PageHooks
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.hooks import RunHooks
from django_durable.runs.leases import Lease
from django_durable.runs.periodic_jobs import PeriodicJob, WorkerState
from django_durable.runs.run_model import Run

# How soon to try again a queue that is due to be checked, and that another worker has locked.
_RETRY_LOCKED = instants.SECOND // 20


class LimitHooks(RunHooks):
    """Keeps a run's tickets in step with its start, cancellation, repair and lease."""

    run_columns = ("durable_turns.run_id",)

    def claim_columns(self, sql: Dialect) -> Mapping[str, str]:
        return {TICKETS: ticket_sql.of_claimed_run(sql)}

    def on_limited_start(self, queues: Mapping[str, LimitQueue], priority: int) -> None:
        tickets.enqueue_new_runs(queues, priority)

    def on_cancel(self, run_ids: Sequence[str], now: int) -> None:
        tickets.mark_cancelled(run_ids, now)

    def on_reopen(self, run_ids: Sequence[str]) -> None:
        tickets.detach_from_passes(run_ids)
        # Drop the tickets of ended runs. One whose slot no worker has freed yet would otherwise go before the runs that
        # wait.
        ended = Run.unscoped.filter(pk__in=run_ids, ended_at__isnull=False)
        tickets.drop(ended.values_list("pk", flat=True), [WHOLE_RUN])

    def on_renew(self, leases: Sequence[Lease]) -> None:
        renewals = [lease.renewal() for lease in leases if lease.has_limit_tickets]
        if renewals:
            ticket_sql.renew(rows=to_json(renewals))


class Gates(LimitGates):
    """Makes limited runs and steps wait until they are admitted."""

    def applies_to_pass(self, current: Pass, workflow: Definition) -> bool:
        # A run may hold a ticket for a limit that has been taken out of the code since.
        return bool(workflow.limit) or (has_tickets(current) and WHOLE_RUN in tickets_of(current).states_at_claim)

    def enter_pass(self, current: Pass, workflow: Definition, input: str) -> None:
        run_gate.enter(current, workflow, input)

    def for_step(self, current: Pass, entry: Entry, queue: LimitQueue) -> StepGate:
        run_gate.refuse_held(current, [queue], f'Step "{entry.name}"')
        return StepLimitGate(current, entry, queue)

    def is_queued(self, current: Pass, call: str) -> bool:
        return call in tickets_of(current).unused

    def admitted_calls(self, run_id: str) -> Sequence[str]:
        return tickets.admitted_calls(run_id)


class LimitPassHooks(PassHooks):
    """Makes sure that a pass leaves no ticket behind, however it ends."""

    def before_undo(self, current: Pass) -> None:
        run_gate.release_step_tickets(current)

    def may_cache(self, current: Pass) -> bool:
        return not has_tickets(current)

    def writes_with_outcome(self, current: Pass, outcome: Outcome) -> bool:
        return has_tickets(current) and bool(tickets_of(current).orphans(outcome))

    def on_outcome(self, current: Pass, outcome: Outcome) -> None:
        if self.writes_with_outcome(current, outcome):
            tickets.drop([current.run.run_id], tickets_of(current).orphans(outcome))

    def after_pass(self, current: Pass) -> None:
        if has_tickets(current):
            tickets_of(current).close()


class AdmissionJob(PeriodicJob):
    """Admits the next runs and steps in limits' queues."""

    def next_time_sql(self, sql: Dialect) -> str:
        return admission_sql.NEXT_LOOK

    def run_in_worker(self, now: int, next_time: int | None, worker: WorkerState) -> int | None:
        if next_time is None or next_time > now:
            return next_time
        with worker.write_lock:
            has_admitted = admission.admit_due(take_over=worker.may_take_over)
        return now if has_admitted else now + _RETRY_LOCKED

    def run_in_tick(self, now: int, next_time: int | None, *, is_idle: bool) -> bool:
        return next_time is not None and next_time <= now and admission.admit_due()

    def after_clock_set_back(self, now: int, was: int) -> int:
        return admission.bring_forward(now, was)

    def next_time_after(self, now: int) -> int | None:
        next_time: int | None = admission_sql.next_look()[0][0]
        return next_time


class LimitPages(PageHooks):
    def awaited(self, checkpoint: Checkpoint, now: int, when: TimeFormatter) -> str | None:
        limit = (checkpoint.detail or {}).get("limit")
        if limit is None:
            return None
        return _("its turn at limit %(limit)s, for step “%(name)s”") % {"limit": limit, "name": checkpoint.name}

    def queue_positions(self, run_ids: Sequence[str], now: int, when: TimeFormatter) -> Mapping[str, str]:
        return wording.waits_for_limits(run_ids, now, when)


HOOKS = (LimitHooks(), Gates(), LimitPassHooks(), AdmissionJob(), LimitPages())
