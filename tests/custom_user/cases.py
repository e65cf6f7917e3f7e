from django.test import TestCase

from django_durable import start, workflow
from django_durable.testing import Harness
from tests.custom_user.models import Member


@workflow
def asks(ctx, user_id):
    decision = ctx.request_approval("Go?", users=[user_id], timeout="1d").wait()
    return [decision.user_id, decision.username]


class CustomUserTests(TestCase):
    def test_a_member_decides_in_the_admin(self):
        member = Member.objects.create(email="member@example.com")
        self.client.force_login(member)
        with Harness() as durable:
            run = start(asks, member.pk, run_id="r", subject=member)
            durable.drain()
            url = run.approvals.get().url
            self.assertIn("/office/", url)
            for path in ("/office/django_durable/approval/", "/office/django_durable/run/r/change/", url):
                self.assertContains(self.client.get(path), "Go?")
            self.client.post(url, {"_approve": "1"})
            self.assertEqual(run.wait().result, [str(member.pk), "member@example.com"])
        self.assertEqual(run.subject, member)
        self.assertEqual(self.client.get("/durable/runs/r").json()["status"], "completed")
