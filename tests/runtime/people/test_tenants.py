"""Tokens, and what a tenant can reach. `web/test_access.py` tries every route."""

import asyncio
from dataclasses import replace

import pytest

from sayso.runtime.admin import tokens
from sayso.runtime.approvals import voters
from sayso.web import auth
from tests.fakes.model import call, texts
from tests.support.api import Api, Stream, at
from tests.support.team import ask, audited, client

AGENTS, TOKENS = "/api/v1/agents", "/api/v1/tokens"


async def test_the_terminal_makes_lists_and_revokes_a_token_that_is_stored_hashed(world):
    api = await world.start()
    status, output = await world.command(
        "token", "create", "ada", "--role", "Approver", "--expires", "2d"
    )
    secret = next(word for word in output.split() if word.startswith("sayso_"))
    ada = Api(api.http, api.url, secret)
    assert status == 0 and (await ada.chat("hi"))["status"] == "COMPLETED"
    await world.audit_linked()
    assert secret not in str(world.rows("SELECT * FROM tokens") + world.rows("SELECT * FROM audit"))
    [listed] = await api.data("GET", TOKENS)
    assert listed["role"] == "approver" and listed["expiresAt"] and "token" not in listed
    assert listed["id"] in (await world.command("token", "list"))[1]
    await world.command("token", "revoke", listed["id"])
    assert await ada.code("GET", AGENTS) == 401


async def test_a_token_expires_and_its_browsers_with_it(world):
    api = await world.start()
    ada = await client(world, "ada")
    link = (await ada.data("POST", "/api/v1/login-links"))["url"]
    async with api.http.get(link, allow_redirects=False) as response:
        browser = {
            "token": None,
            "headers": {"Cookie": response.headers["Set-Cookie"].split(";")[0]},
        }
    assert await api.code("GET", AGENTS, **browser) == 200
    assert await api.code("GET", TOKENS, **browser) == 403
    world.rows("UPDATE tokens SET expires_at = 1 WHERE kind = 'api'")
    assert await ada.code("GET", AGENTS) == await api.code("GET", AGENTS, **browser) == 401


@pytest.mark.parametrize(
    "body",
    [
        {"user": "admin"},
        {"user": "a b"},
        {"user": "a", "tenant": "../x"},
        {"user": "a", "role": "root"},
    ],
)
async def test_a_token_that_would_mislead_is_refused(world, body):
    assert await (await world.start()).code("POST", TOKENS, body) == 400


async def test_an_open_stream_ends_when_its_token_is_revoked(world, monkeypatch):
    monkeypatch.setattr(auth, "RECHECK_SECONDS", 0)
    api = await world.start()
    boss, run = await client(world, "boss", "admin"), await api.chat("first")
    async with boss.watch(at(run, "sse/connect")) as stream:
        await stream.until()
        await api.data("DELETE", f"{TOKENS}/{boss.token_id}")
        await api.chat("second", run)
        assert b"second" not in await asyncio.wait_for(stream.response.read(), 30)


async def test_a_namesake_in_another_tenant_neither_sees_nor_decides_a_request(world):
    await world.start(guard=[ask()])
    world.model.on("go", call("shell", command="true"))
    run = await (await client(world, "ada", "admin")).chat("go")
    request = await world.engine.read(lambda tx: tx.decisions.get(id=run["approvalId"]))
    for person, may in ((request.asker, True), (replace(request.asker, tenant="acme"), False)):
        sees = await world.engine.read(lambda tx, who=person: voters.may_see(tx, who, request))
        assert sees == voters.may_decide(person, request, ()) == may


async def test_a_workspace_serves_the_tenants_that_it_names(world):
    for name in ("ours", "theirs"):
        (world.folder / name).mkdir()
    named = {"ours": {"path": "ours"}, "theirs": {"path": "theirs", "tenants": ["acme"]}}
    api = await world.start(workspaces=named)
    boss = await client(world, "boss", "admin", "acme")
    refusal = await boss.ask("POST", AGENTS, {"name": "a", "workspace": "ours"})
    assert refusal["code"] == 400 and refusal["msg"].endswith("They have: theirs.")
    agent = (await boss.data("POST", AGENTS, {"name": "a", "workspace": "theirs"}))["id"]
    assert (
        await api.code("POST", at("new", "chat"), {"content": "hi", "workspace": "theirs"}) == 400
    )
    run = await boss.chat("hi", agent=agent)
    await world.start(workspaces=named | {"theirs": {"path": "theirs"}})
    assert (await boss.chat("hi", run, agent))["status"] == "FAILED"


async def test_another_tenants_request_reaches_no_chat_and_the_operator_sees_it(world):
    im = await world.platform("telegram")
    rules = [
        ask(tool="write_file", approvers=[f"telegram:{im.admin}"]),
        ask(tool="forget", notify=f"telegram:{im.group()}"),
    ]
    api = await world.start(guard=rules)
    boss = await client(world, "boss", "admin", "acme")
    agent = (await boss.data("POST", AGENTS, {"name": "own"}))["id"]
    world.model.on("write", call("write_file", path="a", content="a"), "done")
    world.model.on("forget", call("forget", id="all"), "done")
    await boss.chat("write", agent=agent)
    assert "only 0 may" in texts(world.model.requests[-1], "tool")[-1]
    run = await boss.chat("forget", agent=agent)
    assert [request["tenant"] for request in await api.pending()] == ["acme"]
    assert not world.rows("SELECT 1 FROM outbox") and not im.messages()
    assert await api.decide(run, "deny") == 200
    chat, acme = at("new", "chat", agent), {"X-Tenant": "acme"}
    assert await api.code("POST", chat, {"content": "hi"}) == 403
    assert await api.code("POST", chat, {"content": "hi"}, headers=acme) == 200
    assert await boss.code("GET", AGENTS, headers={"X-Tenant": "default"}) == 403


async def signed_in(world, api):
    """The headers of a browser that this caller has signed in."""
    link = (await api.data("POST", "/api/v1/login-links"))["url"].partition("token=")[2]
    cookie = await world.engine.write(lambda work: tokens.sign_in(work.tx, link))
    return {"token": None, "headers": {"Cookie": f"sayso{world.port}={cookie}"}}


async def test_a_removed_persons_browser_hears_no_more_of_an_open_stream(world, monkeypatch):
    monkeypatch.setattr(auth, "RECHECK_SECONDS", 0)
    api = await world.start()
    browser = await signed_in(world, await client(world, "boss", "admin"))
    run = await api.chat("first")
    async with api.request("GET", at(run, "sse/connect"), **browser) as response:
        await Stream(response).until()
        await api.data("DELETE", "/api/v1/people/web:boss/access")
        await api.chat("second", run)
        async for line in response.content:
            assert b"second" not in line


async def test_changing_the_admin_token_signs_its_browsers_out(world):
    api = await world.start()
    operators, adas = [await signed_in(world, who) for who in (api, await client(world, "ada"))]
    await world.start()
    assert await api.code("GET", AGENTS, **operators) == 200
    await world.start(server={"admin_token": "another-admin-token"})
    assert [await api.code("GET", AGENTS, **who) for who in (operators, adas)] == [401, 200]
    assert audited(world, "token_revoked") == [("sayso", {"person": "web:admin"})]


async def test_no_tenants_admin_can_pass_for_the_operator(world):
    await world.start()
    boss = await client(world, "boss", "admin", "acme")
    refusal = await boss.ask("POST", TOKENS, {"user": "admin"})
    assert refusal["code"] == 400 and "Choose another name" in refusal["msg"]
