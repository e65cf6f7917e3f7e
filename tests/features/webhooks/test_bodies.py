"""A body arrives intact, or is refused with its cause."""

import gzip
import json
import tracemalloc
import zlib
from dataclasses import dataclass
from decimal import Decimal
from typing import Any
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field

from django_durable import Callback, ConfigError, PayloadError, mint_webhook, step, workflow
from django_durable.models import BufferedSignal, Webhook
from tests.helpers.providers import FORM, JSON, buffered, post
from tests.helpers.shorthand import job

MULTIPART = "multipart/form-data; boundary=b"
LONG = "1.123456789012345678"


def part(content, head=b'name="a"', end=b"\r\n--b--\r\n"):
    return b"--b\r\nContent-Disposition: form-data; " + head + b"\r\n\r\n" + content + end


@pytest.mark.parametrize(
    ("content_type", "encoding", "body"),
    [
        (JSON, "", '{"a": "Jörg"}'.encode("utf-16")),
        (f"{JSON}; charset=utf-8", "", '\ufeff{"a": "Jörg"}'.encode("utf-16-be")),
        (FORM, "", '{"a": "Jörg"}'.encode("utf-16")),
        (JSON, "UTF-8", '{"a": "Jörg"}'.encode()),
        (JSON, "gzip", gzip.compress('{"a": "Jörg"}'.encode())),
        (JSON, "identity, X-GZIP", gzip.compress(b'{"a": ') + gzip.compress('"Jörg"}'.encode())),
        (FORM, "deflate", zlib.compress(b"a=J%C3%B6rg")),
        (MULTIPART, "gzip", gzip.compress(part("Jörg".encode()))),
        (MULTIPART, "", b"preamble\r\n" + part("Jörg".encode(), end=b"\r\n--b--")),
        (f"{MULTIPART}; charset=windows-1252", "", part(b"J\xf6rg")),
        (MULTIPART, "", part(b"J\xf6rg", b"name=a\r\nContent-Type: text/plain; charset=ISO-8859-1")),
        (MULTIPART, "", part(b"SsO2\r\ncmc=", b"name=a\r\nContent-Transfer-Encoding: base64")),
        (MULTIPART, "", part(b"J=C3=B6rg", b"name=a\r\nContent-Transfer-Encoding: quoted-printable")),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_ordinary_body_is_read(db, content_type, encoding, body):
    assert post(mint_webhook("t").url, body, content_type, **{"Content-Encoding": encoding}).status_code == 202
    assert buffered() == [{"a": "Jörg"}]


def test_a_part_keeps_its_name_and_its_bytes_and_a_file_loses_its_folders(db):
    url = mint_webhook("t").url
    post(url, part("\ufffd\r\n--bb\r".encode(), 'name="größe; x"'.encode()), MULTIPART)
    post(url, part(b"", 'name="f"; filename="../é.txt"'.encode()), MULTIPART)
    file = {"filename": "é.txt", "content_type": "", "base64": ""}
    assert buffered() == [{"größe; x": "\ufffd\r\n--bb\r"}, {"f": file}]


NEED_RAW = {
    "latin-1 field": (MULTIPART, part(b"J\xf6rg"), "0xf6"),
    "latin-1 name": (MULTIPART, part(b"1", b'name="gr\xf6sse"'), "0xf6"),
    "nameless part": (MULTIPART, part(b"1", b"x=y"), "no name"),
    "endless header": (MULTIPART, part(b"1", b"name=a" + b";" * 1024), "1024 bytes"),
    "cut short": (MULTIPART, part(b"1", end=b""), "closing boundary"),
    "bare line feeds": (MULTIPART, b"--b\nContent-Disposition: form-data; name=a\n\n1\r\n--b--", "CRLF"),
    "curl, a comma": (FORM, b'{"a": 1,}', "not valid JSON"),
    "curl, an equals sign": (FORM, b'[{"url": "?a=b"},]', "not valid JSON"),
    "curl, Windows' quotes": (FORM, b"'{a: 1}'", "not valid JSON"),
    "curl, Python's quotes": (FORM, b"['a=b']", "not valid JSON"),
    "curl, XML": (FORM, b"<paid id='1'/>", "no form"),
    "windows-1252 form": (FORM, b"name=J%F6rg", "0xf6"),
    "latin-1 JSON": (JSON, b'"J\xf6rg"', "0xf6"),
    "latin-1 XML": ("text/xml", b"<?xml version='1.0' encoding='ISO-8859-1'?><a>J\xf6rg</a>", "0xf6"),
    "PDF": ("application/pdf", b"%PDF-1.7\n%\xe2\xe3\xcf\xd3\0", "0xe2"),
}


@pytest.mark.parametrize("case", NEED_RAW)
def test_a_body_that_would_be_damaged_is_refused_and_arrives_whole_when_raw(durable, case):
    content_type, body, cause = NEED_RAW[case]
    response = post(mint_webhook("t").url, body, content_type)
    assert (response.status_code, buffered()) == (400, [])
    assert cause in response.json()["detail"] and "raw=True" in response.json()["detail"]
    run = job(lambda ctx, _: ctx.wait_for_signal("t") == Callback(body, content_type, {}))
    assert post(mint_webhook("t", raw=True).url, body, content_type).status_code == 202
    assert run.wait().result is True


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_a_compressed_body_must_be_whole_and_is_never_inflated_past_the_limit(db, encoding, compress, raw):
    url, headers, bomb = mint_webhook("t", raw=raw).url, {"Content-Encoding": encoding}, compress(b" " * 2**25, 1)
    for broken in (compress(b"12345")[:-2], compress(b"1") + b"more", b"12345"):
        assert post(url, broken, **headers).status_code == 400
    tracemalloc.start()
    try:
        assert post(url, bomb, **headers).status_code == 413
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
    assert buffered() == []


class Invoice(BaseModel, strict=True):
    lines: list[Decimal]
    rate: float
    rest: Any
    id: UUID = Field(default_factory=uuid4)


@pytest.mark.parametrize("waits_first", [False, True])
def test_a_number_keeps_its_digits_for_a_decimal_and_is_a_float_otherwise(durable, waits_first):
    numbers, seen = [LONG, "-12345678901234567890.12", "1e-400", "0.1", "123456789012345678901234567890"], []

    def reads(ctx, _):
        seen.append((ctx.wait_for_signal("t", schema=Invoice), ctx.wait_for_signal("t")))
        ctx.sleep("1s")

    job(reads)
    if waits_first:
        durable.drain()
    url = mint_webhook("t").url
    post(url, f'{{"lines": [{", ".join(numbers)}], "rate": {LONG}, "rest": [{LONG}, "1E+5"]}}'.encode())
    post(url, LONG.encode())
    durable.advance("1s")
    (invoice, untyped), replayed, _ = seen
    assert invoice.lines == [Decimal(each) for each in numbers] and replayed == (invoice, untyped)
    assert (invoice.rate, invoice.rest, untyped) == (float(LONG), [float(LONG), "1E+5"], float(LONG))


@dataclass
class Payment:
    amount: Decimal


def test_the_other_routes_keep_digits_too(durable, admin_client):
    @workflow
    def pays(ctx, payment: Payment) -> list[str]:
        return [str(payment.amount), str(ctx.wait_for_signal("t", schema=Decimal))]

    body = f'{{"workflow": "pays", "run_id": "r", "input": {{"amount": {LONG}}}}}'
    admin_client.post("/durable/runs", body, JSON)
    admin_client.post("/durable/signals/t", gzip.compress(LONG.encode()), JSON, headers={"Content-Encoding": "gzip"})
    durable.drain()
    assert admin_client.get("/durable/runs/r").json()["result"] == [LONG, LONG]


def test_a_long_number_does_not_loosen_a_strict_schema(durable):
    class Reading(BaseModel, strict=True):
        count: int
        value: float

    def reads(ctx, _):
        with pytest.raises(PayloadError):
            ctx.wait_for_signal("t", schema=Reading)

    run = job(reads)
    post(mint_webhook("t").url, f'{{"count": "1", "value": {LONG}}}'.encode())
    assert run.wait().status == "completed"


@step
def passes_on(callback) -> Callback:
    return callback


def listens(ctx, _):
    hook = ctx.webhook(raw=True)
    got = [hook.wait(), hook.wait(schema=Callback), ctx.wait_for_any({"hook": hook})[1]]
    got.append(ctx.step(passes_on, got[0]))
    ctx.sleep("1s")
    return list(map(ascii, got))


async def listens_async(ctx, _):
    hook = await ctx.webhook(raw=True)
    got = [await hook.wait(), await hook.wait(schema=Callback), (await ctx.wait_for_any({"hook": hook}))[1]]
    got.append(await ctx.step(passes_on, got[0]))
    await ctx.sleep("1s")
    return list(map(ascii, got))


@pytest.mark.parametrize("fn", [listens, listens_async])
def test_a_workflows_raw_hook_gives_callbacks(durable, fn):
    run = job(fn)
    durable.drain()
    url, kind = Webhook.objects.get().url, "text/xml; charset=latin-1"
    assert post(f"{url}?a=1&a=%C3%A9&b=&c=%F6", bytes(range(256)), kind).status_code == 202
    assert post(f"{url}?é=é", gzip.compress(b"\xff"), kind, **{"Content-Encoding": "gzip"}).status_code == 202
    assert post(url, b"", "").status_code == 202
    durable.advance("1s")
    first = Callback(bytes(range(256)), kind, {"a": ["1", "é"], "b": "", "c": "\udcf6"})
    sent = [first, Callback(b"\xff", kind, {"é": "é"}), Callback(b"", "", {}), first]
    assert run.wait().result == list(map(ascii, sent))


def test_raw_is_a_boolean_and_the_route_and_the_admin_take_it(db, admin_client):
    with pytest.raises(ConfigError, match="raw="):
        mint_webhook("t", raw="no")
    assert admin_client.post("/durable/webhooks", {"token": "t", "raw": True}, JSON).status_code == 201
    assert admin_client.post("/admin/django_durable/webhook/add/", {"token": "t", "raw": "on"}).status_code == 302
    assert [each.raw for each in Webhook.objects.all()] == [True, True]


def test_what_a_provider_wrote_stays_text_on_every_page(durable, admin_client):
    markup = "<script>alert(1)</script>"
    run = job(lambda ctx, _: [ctx.wait_for_signal("t").content_type, ctx.wait_for_signal("t")])
    raw, plain = mint_webhook("t", raw=True).url, mint_webhook("t").url
    for id in "12":
        post(f"{raw}?{markup}={markup}%F6", markup.encode(), markup, **{"svix-id": id + markup})
        post(plain, json.dumps({markup: markup}).encode(), **{"svix-id": id + markup})
    pages = [f"run/{run.wait().id}/change/", *(f"bufferedsignal/{x.pk}/change/" for x in BufferedSignal.objects.all())]
    assert len(pages) == 3
    for page in pages:
        html = admin_client.get(f"/admin/django_durable/{page}").text
        assert "&lt;script&gt;alert" in html and markup not in html
