"""What a page on another origin needs: CORS, tickets for streams, and the events' schemas."""

import json
from typing import get_args

import pytest
from jsonschema import Draft202012Validator

from sayso.config.schema import Server
from sayso.runtime.core.records import EventType
from sayso.web import tickets
from tests.fakes.model import Reply, call, delta
from tests.support.api import Api, at
from tests.support.openapi import Contract
from tests.support.stored import set_clock
from tests.support.team import client
from tests.support.world import allow, mark

OURS, ALLOWED = "http://127.0.0.1:1", "Access-Control-Allow-Origin"


async def headers_for(api, origin, method="GET", **options):
    headers = {"Origin": origin}
    if method == "OPTIONS":
        headers["Access-Control-Request-Method"] = "DELETE"
        headers["Access-Control-Request-Headers"] = "authorization, x-tenant"
    async with api.request(method, "/api/v1/sessions", headers=headers, **options) as response:
        assert "Access-Control-Allow-Credentials" not in response.headers
        return response.status, response.headers.get(ALLOWED)


async def ticket_url(api, path, **options):
    return (await api.data("POST", "/api/v1/stream-tickets", {"path": path}, **options))["url"]


async def test_only_the_listed_origins_are_allowed_and_a_reload_changes_them(world):
    api = await world.start()
    assert await headers_for(api, OURS) == (200, None)
    assert (await headers_for(api, OURS, "OPTIONS", token=None))[1] is None
    world.configure(server={"allowed_origins": [f"{OURS.upper()}/"]})
    await api.data("POST", "/api/v1/settings/reload")
    assert await headers_for(api, OURS, "OPTIONS", token=None) == (200, OURS)
    assert await headers_for(api, OURS) == (200, OURS)
    assert await headers_for(api, OURS, token="wrong") == (401, OURS)  # The page can show why.
    for other in ("http://127.0.0.1:12", "null"):
        assert await headers_for(api, other, "OPTIONS", token=None) == (400, None)
        assert await headers_for(api, other) == (200, None)


@pytest.mark.parametrize("text", ["*", "null", "a.test", "https://*.a.test", "https://a.test/chat"])
def test_an_origin_must_be_exact(text):
    with pytest.raises(ValueError, match="is not an origin"):
        Server(allowed_origins=[text])


async def test_a_ticket_opens_one_stream_for_a_minute(world, monkeypatch):
    api = await world.start()
    ada, nobody = await client(world, "ada"), Api(api.http, api.url, None)
    run, other, admins = await ada.chat("one"), await ada.chat("two"), await api.chat("three")
    url = await ticket_url(ada, at(run, "sse/connect"))
    frames = await nobody.frames(url)
    assert frames[-1].data["content"] == "echo: one" and ada.token not in url
    assert await nobody.frames(f"{url}&lastEventId={frames[-2].id}") == frames[-1:]
    assert await nobody.frames(f"{url}&lastEventId=0", after=frames[-2].id) == frames[-1:]
    query = url.partition("?")[2]
    for path in (at(other, "sse/connect"), at(run, "trace"), at(run, "messages")):
        assert await nobody.code("GET", f"{path}?{query}") == 401
    for wrong in (url[:-1], url.replace("ticket=1", "ticket=2"), f"{url}é"):
        assert await nobody.code("GET", wrong) == 401
    assert await nobody.code("GET", "/api/v1/sessions", token=query.partition("=")[2]) == 401
    assert await nobody.code("GET", await ticket_url(ada, at(admins, "trace"))) == 404
    for path in (at(run, "messages"), "", "nowhere", "//a", "/v1//chatbot"):
        assert await ada.code("POST", "/api/v1/stream-tickets", {"path": path}) == 400
    set_clock(monkeypatch, tickets.SECONDS + 1)
    assert "expired" in (await nobody.ask("GET", url))["msg"]


async def test_a_ticket_and_its_stream_end_with_their_token(world, monkeypatch):
    monkeypatch.setattr("sayso.web.auth.RECHECK_SECONDS", 0)
    monkeypatch.setattr("sayso.web.http.KEEP_ALIVE_SECONDS", 0.02)
    api = await world.start()
    ada, nobody = await client(world, "ada"), Api(api.http, api.url, None)
    url = await ticket_url(ada, at(await ada.chat("one"), "sse/connect"))
    async with nobody.watch(url) as stream:
        await api.data("DELETE", f"/api/v1/tokens/{ada.token_id}")
        await stream.response.read()
    assert await nobody.code("GET", url) == 401


async def test_a_ticket_sends_only_its_own_message_once_and_in_its_tenant(world):
    api = await world.start()
    acme, nobody = await client(world, "boss", "admin", "acme"), Api(api.http, api.url, None)
    [agent] = await acme.data("GET", "/api/v1/agents") or [
        await acme.data("POST", "/api/v1/agents", {"name": "theirs"})
    ]
    path = f"/api/v1/agents/{agent['id']}/chat/stream?message=你好 a%26b&conversationId=c"
    url = await ticket_url(api, path, headers={"X-Tenant": "acme"})
    for _ in range(2):
        assert (await nobody.frames(url))[-1].data["content"] == "echo: 你好 a&b"
    assert await nobody.code("GET", url.replace("message=", "message=x")) == 401
    assert world.rows("SELECT tenant FROM runs") == [("acme",)]


async def test_every_event_fits_its_schema(world):
    api = await world.start(guard=[allow("write_file")])
    document, frames = (await Contract.of(api)).document, []
    kinds = document["components"]["schemas"]["Event"]["oneOf"]
    schemas = {k["properties"]["event"]["const"]: k["properties"]["data"] for k in kinds}
    thinking = [delta(reasoning_content="hm"), delta("stop", content="ok")]
    world.model.on("think", Reply(raw=thinking))
    world.model.on(
        "file", call("write_file", path="a", content="a"), call("send_file", path="a"), "ok"
    )
    world.model.on("plan", call("create_plan", steps=["one", "two"]))
    world.model.on("fail", Reply("no", status=400))
    world.model.on("ask", mark("m"))
    bodies = [{"content": text} for text in ("think", "file", "fail")]
    bodies += [{"content": "plan", "command": "plan"}]
    bodies += [{"content": "big", "attachments": [{"name": "a", "size": 2**40}]}]
    for body in bodies:
        frames += await api.frames(at("new", "chat?stream=true"), body)
    run = await api.chat("ask")
    edit = {"arguments": {"command": "true"}}
    await api.data("POST", f"/api/v1/approvals/{run['approvalId']}/edit", edit)
    await api.data("POST", at(run, "cancel"))
    async with api.watch(at(run, "trace")) as stream:
        frames += await stream.until("cancel")
    assert {frame.type for frame in frames} == set(schemas) == set(get_args(EventType))
    for frame in frames:
        schema = schemas[frame.type]["contentSchema"] | {"components": document["components"]}
        errors = [error.message for error in Draft202012Validator(schema).iter_errors(frame.data)]
        assert errors == [], json.dumps([frame.type, frame.data])
