"""Requests far past a limit are refused before they are read through or parsed."""

import asyncio
import contextlib
import io
import json

import pytest

from tests.support.api import ADMIN_TOKEN, PATIENCE, at

CHAT = at("new", "chat")


async def answer_to_unfinished(world, start):
    """What comes back while the rest of the request is still awaited."""
    reader, writer = await asyncio.open_connection("127.0.0.1", world.port)
    writer.write(start)
    try:
        return await asyncio.wait_for(reader.readuntil(b"KiB."), PATIENCE)
    finally:
        writer.close()


@pytest.mark.parametrize("start", [b"GET /", b"GET /healthz HTTP/1.1\r\nCookie: "])
async def test_endless_headers_are_cut_off(world, start):
    await world.start()
    told = await answer_to_unfinished(world, start.ljust(128 * 2**10 + 1, b"a"))
    assert told.startswith(b"HTTP/1.1 400") and told.endswith(b"headers are over 128 KiB.")


async def test_a_chunked_body_is_refused_at_its_own_routes_limit(world):
    api = await world.start()
    hook = await api.data("POST", "/api/v1/schedules", {"prompt": "Triage", "webhook": True})
    head = f"POST {hook['webhookPath']} HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n"
    told = await answer_to_unfinished(world, head.encode() + b"ffffff\r\n" + b"a" * 200_000)
    assert told.startswith(b"HTTP/1.1 413") and told.endswith(b"body is over 128 KiB.")


@pytest.mark.parametrize("value", [b"0", b'"a\\\\"', b'"\\""', b"[[[]]]", b'{"a":"b"}'])
async def test_a_body_of_countless_values_is_not_parsed(world, value):
    api = await world.start()
    body = b'{"attachments": [%s]}' % b",".join([value] * 250_000)
    refusal = await api.ask("POST", CHAT, data=io.BytesIO(body))
    assert (refusal["code"], refusal["msg"]) == (400, "The body holds over 100,000 JSON values.")


async def test_json_inside_a_message_is_one_value(world):
    api = await world.start()
    text = json.dumps(["\\", *[[]] * 60_000], separators=",:")
    assert (await api.submit(text))["runId"]


async def test_a_form_whose_headers_never_end_is_refused(world):
    api = await world.start()
    body = io.BytesIO(b"--b\r\n" + b"a: b\r\n" * 2**19)
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    refusal = await api.ask("POST", CHAT, data=body, headers=headers)
    assert refusal["code"] == 400 and "over 128 KiB" in refusal["msg"]


@pytest.mark.parametrize("padding", [b"\r\na:", b";a=b"])
async def test_the_headers_of_a_forms_parts_are_limited_together(world, padding):
    api = await world.start()
    headers = {"Content-Type": "multipart/form-data; boundary=b"}

    async def send(parts):
        head = b'Content-Disposition: form-data; name="a"; filename="a.txt"' + padding * 2000
        body = io.BytesIO(b"--b\r\n%s\r\n\r\ntext\r\n" % head * parts + b"--b--\r\n")
        return await api.ask("POST", CHAT, data=body, headers=headers)

    assert (await send(16))["code"] == 200
    refusal = await send(17)
    assert (refusal["code"], refusal["msg"]) == (400, "The form's part headers are over 128 KiB.")


async def test_a_forms_field_is_limited(world):
    api = await world.start()
    head = b'--b\r\nContent-Disposition: form-data; name="content"\r\n\r\n'
    body = io.BytesIO(head + b"a" * 3 * 2**20 + b"\r\n--b--\r\n")
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    refusal = await api.ask("POST", CHAT, data=body, headers=headers)
    assert refusal["code"] == 400 and "over 2 MiB" in refusal["msg"]


async def test_a_query_may_hold_raw_utf_8_and_no_other_encoding(world):
    await world.start()
    reader, writer = await asyncio.open_connection("127.0.0.1", world.port)
    head = f" HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {ADMIN_TOKEN}\r\n\r\n".encode()
    with contextlib.closing(writer):
        for encoding, told in (("gbk", "not UTF-8"), ("utf-8", "echo: 你好")):
            writer.write(
                b"GET /api/v1/agents/1/chat/stream?message=" + "你好".encode(encoding) + head
            )
            assert await asyncio.wait_for(reader.readuntil(told.encode()), PATIENCE)
