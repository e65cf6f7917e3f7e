"""The verifiers, against what the providers' own packages sign and accept."""

import base64
import time
from datetime import UTC, datetime

import pytest
import stripe
import svix
from django.core.checks import run_checks
from django.test import RequestFactory
from svix.webhooks import WebhookVerificationError

from django_durable import ConfigError, mint_webhook
from django_durable.verifiers import GitHub, StandardWebhooks, Stripe
from tests.helpers.providers import NEW, OLD, buffered, github_headers, post

BODY = '{"id": "evt_1", "name": "Jörg"}\n'
OTHER = "whsec_" + base64.b64encode(b"somebody else's").decode()


def request(body, headers):
    return RequestFactory().generic("POST", "/", body.encode(), "application/json", headers=headers)


def by_stripe(body, secret=NEW, age=0):
    return {"Stripe-Signature": stripe.WebhookSignature.generate_signature_header(body, secret, int(time.time()) - age)}


def by_svix(body, secret=NEW, age=0, id="m1"):
    at = int(time.time()) - age
    signature = svix.Webhook(secret).sign(id, datetime.fromtimestamp(at, UTC), body)
    return {"svix-id": id, "svix-timestamp": str(at), "svix-signature": signature}


def stripe_accepts(body, headers, secret):
    try:
        return stripe.WebhookSignature.verify_header(body, headers.get("Stripe-Signature", ""), secret, 300)
    except stripe.SignatureVerificationError:
        return False


def svix_accepts(body, headers, secret):
    try:
        svix.Webhook(secret).verify(body, headers)
    except WebhookVerificationError:
        return False
    return True


@pytest.mark.parametrize(
    ("ours", "sign", "theirs"), [(Stripe, by_stripe, stripe_accepts), (StandardWebhooks, by_svix, svix_accepts)]
)
def test_a_verifier_agrees_with_its_providers_package(ours, sign, theirs):
    cases = {
        "new secret": sign(BODY),
        "old secret": sign(BODY, OLD),
        "nearly stale": sign(BODY, age=240),
        "stale": sign(BODY, age=301),
        "another secret": sign(BODY, OTHER),
        "another body": sign(BODY.strip()),
        "unsigned": {},
    }
    accepted = [name for name, headers in cases.items() if ours(NEW, f" {OLD}\n")(request(BODY, headers))]
    assert accepted == [name for name, each in cases.items() if theirs(BODY, each, NEW) or theirs(BODY, each, OLD)]
    assert accepted == ["new secret", "old secret", "nearly stale"]
    assert not ours(NEW)(request(BODY, cases["old secret"])) and not ours(NEW)(request(BODY, sign(BODY, age=-360)))


def test_a_provider_that_rotates_signs_with_both_secrets(durable):
    old, new = (by_stripe(BODY, secret)["Stripe-Signature"] for secret in (OLD, NEW))
    both = {"Stripe-Signature": f"{old},v0=00,{new.partition(',')[2]}"}
    assert stripe_accepts(BODY, both, NEW)
    assert [Stripe(secret)(request(BODY, both)) for secret in (OLD, NEW, OTHER)] == [True, True, False]
    both = by_svix(BODY, OLD)
    both["svix-signature"] += " " + by_svix(BODY)["svix-signature"]
    assert [StandardWebhooks(secret)(request(BODY, both)) for secret in (OLD, NEW, OTHER)] == [True, True, False]


def test_a_stripe_header_of_the_wrong_form_is_refused():
    stamp, signature = by_stripe(BODY)["Stripe-Signature"].split(",")
    wrong = [stamp, signature, f"{stamp},{signature.replace('v1', 'v0')}", f"{stamp},v1=é", f"{stamp},v1=", ",,="]
    wrong += [f"t={each},{signature}" for each in ("", "nan", "²", "9" * 5000, int(stamp[2:]) + 1)]
    assert {Stripe(NEW)(request(BODY, {"Stripe-Signature": each})) for each in wrong} == {False}


def test_githubs_published_vector():
    secret, right = "It's a Secret to Everybody", "757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"
    signed = {"X-Hub-Signature-256": f"sha256={right}"}
    assert GitHub(secret)(request("Hello, World!", signed)) is True
    assert GitHub("the next one", secret)(request("Hello, World!", signed)) is True
    assert GitHub("the next one")(request("Hello, World!", signed)) is False
    assert GitHub(secret)(request("Hello, World?", signed)) is False
    for wrong in ("", right, f"sha1={right}", f"sha256={right[:-1]}", "sha256=é"):
        assert GitHub(secret)(request("Hello, World!", {"X-Hub-Signature-256": wrong})) is False


@pytest.mark.parametrize(
    ("kind", "wrong"),
    [
        (Stripe, ["sk_live_abc", "we_123", "whsec_", "whsec_a b", f'"{NEW}"', f"{NEW},{OLD}", NEW.encode()]),
        (StandardWebhooks, ["sk_live_abcd", "whsec_", "whsec_a", "whsec_not base64!", f'"{NEW}"', f"{NEW},{OLD}"]),
        (GitHub, []),
    ],
)
def test_a_secret_of_the_wrong_form_is_refused_and_not_shown(kind, wrong):
    for secret in [*wrong, "", " \n", None, 5, [NEW]]:
        for secrets in ([secret], [NEW, secret]):
            with pytest.raises(ConfigError, match="secret") as caught:
                kind(*secrets)
            assert NEW not in str(caught.value)


def test_a_verifier_that_was_given_no_secret_fails_the_system_check(settings):
    for given in (Stripe, "django_durable.verifiers.Stripe"):
        settings.DURABLE = {"WEBHOOK_VERIFIERS": {"stripe": given}}
        assert ["Stripe(secret)" in each.msg for each in run_checks(tags=["durable"])] == [True]


@pytest.fixture
def hook(db, settings):
    known = {"stripe": Stripe(NEW), "svix": StandardWebhooks(NEW), "github": GitHub(NEW)}
    settings.DURABLE = {"BASE_URL": "http://testserver", "WEBHOOK_VERIFIERS": known}
    return lambda verifier, **options: mint_webhook("t", verifier=verifier, **options).url


@pytest.mark.parametrize(("verifier", "sign"), [("stripe", by_stripe), ("svix", by_svix)])
def test_a_refusal_says_why(hook, verifier, sign):
    for reason, headers in {"not signed": {}, "timestamp": sign("1", age=600), "not match": sign("2")}.items():
        response = post(hook(verifier), b"1", **headers)
        assert response.status_code == 401 and reason in response.json()["detail"]
    assert buffered() == []


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("verifier", ["stripe", "svix", "github"])
def test_a_minted_hook_tells_repeats_by_its_providers_id_and_by_no_other(hook, verifier, raw):
    url, codes = hook(verifier, raw=raw), []
    for attempt, (id, text) in enumerate([("m1", "A"), ("m2", "B"), ("m1", "A"), ("m3", "A")]):
        body = f'{{"id": "{id}", "pending_webhooks": {attempt}}}' if verifier == "stripe" else f'"{text}"'
        signed = {"stripe": by_stripe(body), "svix": by_svix(body, id=id), "github": github_headers(body.encode(), id)}
        codes.append(post(url, body.encode(), **signed[verifier], **{"Webhook-Id": str(attempt)}).status_code)
    # GitHub does not sign its id, so a body that it has signed is a repeat under any.
    assert (codes, len(buffered())) == (
        ([202, 202, 200, 200], 2) if verifier == "github" else ([202, 202, 200, 202], 3)
    )
