"""The HTTP API: tokens, agents, the chat modes, and bad input."""

import asyncio
import io

import pytest

from sayso.runtime.admin import tokens
from sayso.runtime.core.values import Person
from sayso.web.auth import PAGE_HEADER
from tests.fakes.model import API_KEY, Reply, call, texts
from tests.support.api import at, shown_text
from tests.support.world import allow, mark

AGENTS = "/api/v1/agents"


async def signed_in(world, name, role="member", tenant="default"):
    """Options that make a request as another person."""
    person = Person("web", name, name, role, tenant)
    cookie = await world.engine.write(lambda work: tokens.issue(work.tx, person, "browser"))
    return {"token": None, "headers": {"Cookie": f"sayso{world.port}={cookie}", PAGE_HEADER: "1"}}


@pytest.mark.parametrize("token", [None, "wrong", "é"])
async def test_only_health_is_open(world, token):
    api = await world.start()
    assert await api.code("GET", "/healthz", token=token) == 200
    for method, path in [("GET", AGENTS), ("POST", at("new", "chat")), ("GET", "/nowhere")]:
        assert await api.code(method, path, token=token) == 401


async def test_an_agents_life(world):
    api = await world.start()
    fields = {"name": "poet", "agentType": " ReAct", "systemPrompt": "Rhyme.", "tools": ["shell"]}
    made = await api.data("POST", AGENTS, fields | {"tags": "a,b"})
    path = f"{AGENTS}/{made['id']}"
    assert (made["agentType"], made["maxIterations"], made["tags"]) == ("react", 10, "a,b")
    run = await api.chat("hi", agent=made["id"])
    assert [t["function"]["name"] for t in world.model.requests[0]["tools"]] == ["shell"]
    assert await api.data("PUT", path, {"systemPrompt": "Prose."}) == made | {
        "systemPrompt": "Prose."
    }
    await api.chat("again", run, made["id"])
    assert [texts(r, "system")[0].split()[0] for r in world.model.requests] == ["Rhyme.", "Prose."]
    assert await api.data("PUT", path, made) == made == await api.data("GET", path)
    assert await api.code("POST", at(run, "chat", agent=1), {"content": "wrong agent"}) == 404
    await api.data("DELETE", path)
    assert await api.code("GET", path) == 404
    assert (await api.data("POST", AGENTS, fields))["id"] > made["id"]


@pytest.mark.parametrize(
    ("fields", "code", "named"),
    [
        ({}, 400, "name"),
        ({"name": "assistant"}, 409, "already"),
        ({"name": "a", "agentType": "workflow"}, 400, "workflow"),
        ({"name": "a", "model": "huge"}, 400, "default"),
        ({"name": "a", "tools": ["teleport"]}, 400, "read_file"),
        ({"name": "a", "workspace": "site"}, 400, "site"),
        ({"name": "a", "maxIterations": 0}, 400, "maxIterations"),
        ({"name": "a", "systemPromt": ""}, 400, "systemPromt"),
    ],
)
async def test_a_bad_agent_is_refused_with_the_cause(world, fields, code, named):
    envelope = await (await world.start()).ask("POST", AGENTS, fields)
    assert envelope["code"] == code and named in envelope["msg"]


async def test_the_three_chat_modes(world):
    api = await world.start()
    run = await api.chat("one", clientMessageId="m1")
    assert (run["status"], run["content"], run["clientMessageId"]) == (
        "COMPLETED",
        "echo: one",
        "m1",
    )
    assert len({run[k] for k in ("runId", "sessionId", "messageId", "turnId", "traceId")}) == 5
    world.model.on("two", Reply("echo: two", before=(go := asyncio.Event())))
    queued = await api.submit("two", run)
    assert queued["status"] == "QUEUED"
    go.set()
    assert shown_text(await api.frames(at(run, "chat?stream=true"), {"content": "3"})) == "echo: 3"
    assert [text for _, text in await api.history(run)] == [
        "one",
        "echo: one",
        "two",
        "echo: two",
        "3",
        "echo: 3",
    ]
    assert (await api.run(queued))["runVersion"] == 2


async def test_a_client_message_id_is_unique_within_its_session(world):
    api = await world.start()
    one, other = await api.chat("a"), await api.chat("b")
    runs = await asyncio.gather(*(api.chat("c", s, clientMessageId="m") for s in (one, one, other)))
    assert runs[0]["runId"] == runs[1]["runId"] != runs[2]["runId"]
    assert len(world.model.about("c")) == 2


async def test_a_conversation_name_leads_to_one_session_by_bearer_token_only(world):
    api = await world.start()
    path = f"{AGENTS}/1/chat/stream?message="
    for text, name in (("one", "trip"), ("two", "work"), ("three", "trip")):
        await api.frames(f"{path}{text}&conversationId={name}")
    assert texts(world.model.requests[-1], "user") == ["one", "three"]
    assert await api.code("GET", f"{path}x", **await signed_in(world, "ann", "admin")) == 401


async def test_a_named_workspace_is_bound_when_the_session_is_made(world, tmp_path):
    (tmp_path / "site").mkdir()
    api = await world.start(workspaces={"site": {"path": "site"}}, guard=[allow("write_file")])
    world.model.on("go", call("write_file", path="index.html", content="hi"), "done")
    await api.chat("go", await api.chat("hello", workspace="site"))
    assert (tmp_path / "site" / "index.html").read_text() == "hi"
    plain = await api.chat("hello")
    assert await api.code("POST", at(plain, "chat"), {"content": "go", "workspace": "site"}) == 409
    assert await api.code("POST", at("new", "chat"), {"content": "go", "workspace": "/"}) == 400


async def test_a_secret_cannot_be_read_from_its_second_character_on(world, tmp_path):
    (tmp_path / "key").write_text(API_KEY)
    api = await world.start(workspaces={"home": {"path": "."}})
    world.model.on("go", call("read_file", path="key", offset=1), "done")
    await api.chat("go", workspace="home")
    assert texts(world.model.requests[-1], "tool") == ["secret]"]


@pytest.mark.parametrize("limit", [{"max_turns_per_session": 1}, {"session_idle": "1ms"}])
async def test_a_worn_out_session_is_an_error(world, limit):
    api = await world.start(limits=limit)
    assert await api.code("POST", at(await api.chat("one"), "chat"), {"content": "two"}) == 409


async def test_a_spent_allowance_refuses_its_owner_alone_after_a_restart_too(world):
    api = await world.start(limits={"daily_tokens_per_user": 1000})
    world.model.on("costly", Reply("phew", tokens=5000))
    await api.chat("costly")
    await world.start()
    refused = await api.ask("POST", at("new", "chat"), {"content": "more"})
    assert refused["code"] == 429 and "resets" in refused["msg"]
    ann = await signed_in(world, "ann")
    assert await api.code("POST", at("new", "chat"), {"content": "hi"}, **ann) == 200


async def test_people_see_and_do_only_what_their_role_and_tenant_allow(world):
    api = await world.start()
    ann, bob = await signed_in(world, "ann"), await signed_in(world, "bob")
    boss, foreigner = (
        await signed_in(world, "boss", "approver"),
        await signed_in(world, "x", "admin", "other"),
    )
    world.model.on("go", mark("m"), "done")
    run = await api.data("POST", at("new", "chat"), {"content": "go"}, **ann)
    approve = f"/api/v1/approvals/{run['approvalId']}/approve"
    for outsider in (bob, foreigner):
        for method, path, body in [
            *(("GET", at(run, route), None) for route in ("messages", "trace", "sse/connect")),
            *(("POST", at(run, route), None) for route in ("cancel", "pause", "resume")),
            *(("POST", at(run, route), {"content": "x"}) for route in ("chat", "steer")),
            ("GET", f"/api/v1/runs/{run['runId']}", None),
            ("POST", approve, None),
        ]:
            assert await api.code(method, path, body, **outsider) == 404, path
        assert await api.data("GET", "/api/v1/approvals", **outsider) == []
    for method, path in [
        ("POST", approve),
        ("DELETE", f"{AGENTS}/1"),
        ("GET", "/api/v1/outbox"),
        ("DELETE", "/api/v1/people/web:bob"),
    ]:
        assert await api.code(method, path, **ann) == 403, path
    assert await api.code("POST", approve, **boss) == 200


async def test_malformed_requests_get_a_4xx_in_the_envelope(world):
    api = await world.start()
    for body in [
        *(b"{", b"[]", b"null", b"{}", b'{"content": 5}', b'{"content": " "}', b"\xff\xfe"),
        *(b'{"content": "\\ud800"}', b"[" * 100_000, b'{"content": "x", "attachments": 1}'),
        b'{"content": "x", "attachments": [{"size": 99999999999999999999999999}]}',
        b'{"content": "%s"}' % (b"x" * 300_000),
    ]:
        assert await api.code("POST", at("new", "chat"), data=body) == 400, body[:80]
    assert await api.code("POST", AGENTS, data=io.BytesIO(b" " * 3 * 2**20)) == 413
    for code, method, path in [
        (400, "POST", at("new", "chat?stream=perhaps")),
        (400, "GET", "/api/v1/approvals?status=odd"),
        (400, "GET", f"{AGENTS}/1/chat/stream"),
        (404, "GET", f"{AGENTS}/{10**30}"),
        (404, "GET", f"{AGENTS}/-1"),
        (404, "GET", "/api/v1/runs/%00%ff"),
        (404, "GET", at("unknown", "messages")),
        (404, "POST", "/api/v1/approvals/unknown/approve"),
        (404, "GET", "/static/" + "a" * 5000),
        (409, "DELETE", f"{AGENTS}/1"),
        (405, "PATCH", AGENTS),
    ]:
        assert await api.code(method, path) == code, path
    assert world.model.requests == []
