"""Posting as a provider does."""

import base64
import hmac

from django.test import Client

from django_durable.models import BufferedSignal

JSON, FORM = "application/json", "application/x-www-form-urlencoded"
OLD, NEW = ("whsec_" + base64.b64encode(each).decode() for each in (b"the old secret", b"the new secret"))


def post(url, body=b"{}", content_type=JSON, **headers):
    return Client(enforce_csrf_checks=True).generic("POST", url, body, content_type, headers=headers)


def github_headers(body, id):
    return {
        "X-Hub-Signature-256": "sha256=" + hmac.new(NEW.encode(), body, "sha256").hexdigest(),
        "X-GitHub-Delivery": id,
    }


def buffered():
    return [each.payload for each in BufferedSignal.objects.all()]
