"""Approvals between `migrate` and the restart, while the released code is still running."""

from datetime import timedelta

from django_durable import decide, get_run, start, tick, withdraw, workflow
from django_durable.models import Approval
from django_durable.models.approval import Exclusion, Vote
from django_durable.store import pruning
from tests.helpers.releases import migrate

DEFINE = """
@durable.workflow
def asks(ctx):
    return ctx.request_approval("Go?").wait().username
"""
AS_ADMIN = """
from django.contrib.auth.models import User
from django.test import Client
from django_durable.models import Approval, Run
admin, client = User.objects.get(username="admin"), Client(headers={"host": "localhost"})
client.force_login(admin)
"""
TRY_GUARDED = """
for guarded in Approval.objects.filter(run__workflow="guarded"):
    for approved in (True, False):
        try:
            durable.decide(guarded.pk, admin, approved=approved)
            raise SystemExit("One person decided it.")
        except durable.ConfigError:
            pass
    assert "needs-a-later-django_durable" in client.post(guarded.url, {"_approve": 1}).text
"""


def test_released_code_decides_plain_approvals_and_cannot_get_round_a_quorum(released, admin_user, client, staff):
    released(DEFINE, "for each in 'ab': durable.start(asks, run_id=each)", "durable.tick()")
    migrate()
    ann = staff("ann", "decide_approval")

    @workflow
    def asks(ctx):
        return [each.username for each in ctx.request_approval("Go?").wait().votes]

    @workflow
    def guarded(ctx, rules):
        ctx.request_approval("Go?", **rules).wait()

    start(guarded, {"quorum": 2}, run_id="quorum"), start(guarded, {"exclude": [admin_user.pk]})
    tick()
    for each in ("a", "quorum"):
        decide(Approval.objects.get(run=each).pk, ann, approved=True)
    tick()
    released(
        DEFINE,
        AS_ADMIN,
        "durable.tick()",
        "durable.decide(Approval.objects.get(run='b').pk, admin, approved=True)",
        TRY_GUARDED,
        "Run.objects.filter(workflow='guarded').delete()",
    )
    tick()
    assert (get_run("a").result, get_run("b").result) == (["ann"], ["admin"])
    old = Approval.objects.get(run="b")
    client.force_login(admin_user)
    assert old.vote_of(admin_user).approved and withdraw(old.pk) is False
    assert all("Approved by admin" in client.get(each).text for each in (old.url, old.site_url))

    # It deleted those runs without knowing of their votes.
    pruning.prune(timedelta(days=1), signals=False, dry_run=False)
    assert (Vote.objects.get().approval.run_id, Exclusion.objects.count()) == ("a", 0)
