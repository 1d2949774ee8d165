"""Personal sign-in to an MCP server: the wait, the link, the tokens and their end."""

import asyncio
import json
import logging
import re

import pytest

import sayso
from sayso.adapters.mcp import pool
from sayso.config import SettingsError
from tests.fakes.model import Reply, call
from tests.fakes.tickets import Tickets
from tests.support.api import at, eventually
from tests.support.cluster import Cluster
from tests.support.connecting import (
    CONNECT,
    LINK,
    WHOAMI,
    Browser,
    connect,
    last_result,
    link_of,
    offered,
    sign_in,
)
from tests.support.team import answer, audited, client, says

CREATE = call("tickets__create", title="Printer")


@pytest.fixture
async def tickets(world):
    async with Tickets() as tickets:
        world.configure(mcp={"tickets": tickets.settings})
        world.model.on("who", WHOAMI, "Done.")
        world.model.on("create", CREATE, "Done.")
        yield tickets
        await world.stop()


@pytest.fixture
async def browser():
    async with Browser() as browser:
        yield browser


def has_link(post):
    return LINK.search(post.text)


def stored(world, kind="tokens"):
    query = f"SELECT person_id FROM personal_secrets WHERE kind LIKE '{kind}' ORDER BY 1"
    return [person for (person,) in world.rows(query)]


async def test_someone_in_a_group_gets_the_link_in_private_and_acts_as_themselves(
    world, im, tickets, caplog
):
    caplog.set_level(logging.DEBUG, "sayso")
    await world.start()
    world.model.on("first", CONNECT, WHOAMI, "Done.")
    await im.say(im.member, "first", group=im.group(), mention=True)
    card = await im.wait_for(says("Connect your account"))
    private = await im.wait_for(has_link)
    link = has_link(private)[0]
    assert offered(world) == ["connect_account"]
    assert private.chat != card.chat and card.buttons == ["Not now"]
    assert "Only" in await im.click(im.admin, card, "Not now")

    await im.say(im.member, "what is this", reply_to=private)
    await world.model.asked("what is this")
    await sign_in(link, "ann")
    await im.wait_for(says("Done."))
    assert last_result(world) == "ann, with the token [secret]"
    assert offered(world) == ["create", "whoami"]
    await im.wait_for(says("Connected by"))
    await im.until(lambda: "is connected" in private.text and not has_link(private))

    assert "has been connected since" in await answer(im, im.member, "!connections")
    assert "is not connected" in await answer(im, im.admin, "!connections")
    assert "Disconnected" in await answer(im, im.member, "!connections end tickets")
    assert "not connected to" in await answer(im, im.member, "!connections end tickets")
    await eventually(lambda: audited(world, "connection_revoked"))
    assert not tickets.refresh and not stored(world)

    tables = ("entries", "events", "decisions", "audit", "audit_queue", "runs", "outbox")
    rows = [world.rows(f"SELECT * FROM {table}") for table in (*tables, "personal_secrets")]
    seen = f"{rows} {world.model.requests} {caplog.text} {[p.text for p in im.messages(card.chat)]}"
    assert not any(secret in seen for secret in (link[-40:], *tickets.issued))


async def test_the_group_hears_of_an_undeliverable_link_and_a_command_fetches_it(world, tickets):
    im = await world.platform("telegram")
    await world.start()
    world.model.on("first", CONNECT, "Done.")
    im.block(im.member)
    await im.say(im.member, "first", group=im.group(), mention=True)
    await im.wait_for(says("I cannot send"))
    await im.say(im.member, "!connections", group=im.group(), mention=True)
    await im.wait_for(says("in a direct message, where nobody"))
    assert not any(map(has_link, im.messages()))

    await im.say(im.members[1], "first", group=im.group(2), mention=True)
    first = await im.wait_for(has_link)
    await im.say(im.members[1], "!connections")
    again = await im.wait_for(lambda post: has_link(post) and post is not first)
    assert has_link(again)[0] == has_link(first)[0]
    await im.say(im.members[1], "!stop", group=im.group(2), mention=True)
    await im.until(lambda: "no longer works" in first.text)


@pytest.mark.both_databases
async def test_a_call_that_needs_approval_and_a_sign_in_runs_once_across_kills(world, tickets):
    api = await world.spawn()
    pat = await client(world, "pat")
    await connect(world, api, "boss")
    await connect(world, pat, "pat")
    run = await pat.chat("create")
    tickets.revoke_all()
    assert await api.decide(run) == 200
    link = await eventually(lambda: link_of(pat))
    assert (await pat.run(run))["pauseReason"] == "connect" and await link_of(api) is None

    await world.spawn()
    async with Browser() as browser:
        sign_in_page = await browser.confirm(link)
        await world.spawn()
        assert (await browser.open(sign_in_page, {"user": "pat"}))[0] == 200
    await pat.reaches(run, "COMPLETED")
    assert tickets.created == [("pat", "Printer")]
    assert await api.pending() == []


@pytest.mark.both_databases
async def test_tokens_and_tools_serve_only_their_owner_and_go_with_them(world, tickets):
    mcp = {"tickets": tickets.settings | {"tenants": ["default", "acme"]}}
    api = await world.start(mcp=mcp)
    pat, sam = await client(world, "pat"), await client(world, "sam")
    await connect(world, pat, "pat")
    await api.data("PUT", "/api/v1/people/web:pat/link", {"account": "web:sam"})
    await sam.chat("who")
    assert "There is no tool" in last_result(world) and offered(world) == ["connect_account"]
    await api.data("DELETE", "/api/v1/people/web:sam/link")
    foreign = await client(world, "pat", tenant="acme")
    assert (await foreign.data("GET", "/api/v1/connections"))[0]["connectedAt"] is None

    await connect(world, sam, "sam")
    for who, name in ((pat, "pat"), (sam, "sam"), (pat, "pat")):
        await who.chat("who")
        assert last_result(world).startswith(f"{name},")
    assert stored(world) == ["web:pat", "web:sam"]
    await api.data("DELETE", "/api/v1/people/web:pat/access")
    assert set(stored(world, "%")) == {"web:sam"}
    await api.data("DELETE", "/api/v1/people/web:sam")
    assert stored(world, "%") == []
    await eventually(lambda: not tickets.refresh)


async def test_sub_agents_and_schedules_ask_their_person_and_one_sign_in_serves_all(world, tickets):
    api = await world.start()
    await connect(world, api, "ann")
    helper = {"name": "helper", "tools": ["tickets__whoami"]}
    await api.data("POST", "/api/v1/agents", helper)
    await api.data("DELETE", "/api/v1/connections/tickets")
    world.model.on("hand over", call("delegate", agent="helper", task="who"), "Done.")
    world.model.on("both", Reply(calls=WHOAMI.calls * 2), "Done.")
    runs = [await api.chat("hand over"), await api.chat("both")]
    assert [run["pauseReason"] for run in runs] == ["connect", "connect"]
    await api.data("POST", "/api/v1/schedules", {"prompt": "who", "inSeconds": 1})
    pending = await eventually(lambda: _pending(api, 3))

    await sign_in(await link_of(api), "ann")
    for request in pending:
        await api.reaches(request, "COMPLETED")
    results = world.rows("SELECT data FROM events WHERE type = 'tool_call_end'")
    assert str(results).count("ann, with the token") == 4


async def _pending(api, count):
    return found if len(found := await api.pending()) == count else None


async def test_an_agent_that_lists_one_tool_can_still_connect(world, tickets):
    api = await world.start()
    await api.data("PUT", "/api/v1/agents/1", {"tools": ["tickets__whoami"]})
    await connect(world, api, "ann")
    assert offered(world) == ["whoami"]
    assert await api.code("PUT", "/api/v1/agents/1", {"tools": ["other__whoami"]}) == 400


async def test_a_link_survives_previews_names_its_person_and_works_once(world, tickets, browser):
    api = await world.start()
    pat = await client(world, "pat")
    world.model.on("connect", CONNECT, "Connected.")
    run = await pat.chat("connect")
    link = await link_of(pat)
    assert link[-40:] not in json.dumps([run, await api.pending(), await api.history(run)])
    own_link = f"/connect/requests/{run['approvalId']}"
    for who, status in ((api, 404), (pat, 303)):
        async with who.request("GET", own_link, allow_redirects=False) as response:
            assert response.status == status
    assert await pat.decide(run) == 400 and await api.decide(run) == 403

    for _ in range(3):
        status, page = await browser.open(link)
        assert status == 200 and "web:pat" in page
    assert not tickets.clients
    for wrong in (link[:-40] + "0" * 40, link[:-41], f"{link}%00", link[:-65] + "%00"):
        assert (await browser.open(wrong))[0] in (400, 404)

    async with Browser() as other:
        # Neither another site's form nor a forwarded sign-in page can skip the confirmation.
        proof = {"proof": re.search('value="(\\w+)"', page)[1]}
        assert (await other.open(link, proof))[0] == 403
        assert (await browser.open(link, proof, headers={"Sec-Fetch-Site": "cross-site"}))[0] == 403
        assert (await other.open(await browser.confirm(link), {"user": "victim"}))[0] == 403
        status, page = await browser.sign_in(link, "")
        assert status == 409 and "did not allow access" in page and not stored(world)

        begun = await other.confirm(link)
        assert (await browser.sign_in(link, "pat"))[0] == 200
        assert (await other.open(begun, {"user": "late"}))[0] == 404
    assert (await browser.open(link))[0] == 404
    assert set(tickets.access.values()) == {"pat"}


@pytest.mark.parametrize("ending", ["declined", "stopped", "expired"])
async def test_the_wait_ends_and_takes_the_link_with_it(world, tickets, browser, ending):
    api = await world.start()
    world.model.on("connect", CONNECT, "Then not.")
    run = await api.chat("connect")
    sign_in_page = await browser.confirm(link := await link_of(api))
    if ending == "declined":
        await api.decide(run, "deny")
        await api.reaches(run, "COMPLETED")
        assert "chose not to connect" in last_result(world)
    elif ending == "stopped":
        await api.data("POST", at(run, "cancel"))
    else:
        world.rows("UPDATE decisions SET expires_at = 1")
        world.engine.node.deadline_changed.set()
        assert "not connected in time" in (await api.reaches(run, "CANCELLED"))["error"]
    assert (await browser.open(link))[0] == 404
    assert (await browser.open(sign_in_page, {"user": "ann"}))[0] == 404
    assert not stored(world)


async def test_a_server_that_wants_a_further_scope_leads_to_a_new_link(world, tickets):
    api = await world.start()
    await connect(world, api, "ann")
    tickets.required_scopes.append("audit")
    run = await api.chat("who")
    await sign_in(await link_of(api), "ann")
    await api.reaches(run, "COMPLETED")
    assert last_result(world).startswith("ann,")


async def test_a_restore_ends_connections_and_keeps_the_way_back(world, tickets):
    api = await world.start()
    await connect(world, api, "ann")
    await world.stop()
    assert (await world.command("backup", "copy.db"))[0] == 0
    status, output = await world.command("restore", "copy.db")
    assert status == 0 and "ask for a new sign-in: 1" in output
    await world.start()
    assert (await api.chat("who"))["pauseReason"] == "connect"


async def test_a_program_gets_the_link_and_needs_http(world, tickets):
    world.model.on("first", CONNECT, WHOAMI, "Done.")
    with pytest.raises(sayso.CannotStart, match="http=True"):
        async with sayso.start(world.config):
            pass
    async with sayso.start(world.config, http=True) as gateway:
        run = await gateway.agent(user="pat").chat("first")
        await sign_in(await gateway.connect_link(run.approval_id), "pat")
        assert (await gateway.wait(run.id)).answer == "Done."
        with pytest.raises(sayso.Refused):
            await gateway.connect_link(run.approval_id)
        tickets.revokes = False
        pat = await client(world, "pat")
        await pat.data("DELETE", "/api/v1/connections/tickets")
        assert "did not confirm" in (await eventually(lambda: gateway.private_messages("pat")))[0]


async def test_a_server_that_is_down_is_an_error_and_not_a_sign_in(world, tickets):
    api = await world.start()
    await connect(world, api, "ann")
    await tickets.stop_mcp()
    await world.start()
    assert (await api.chat("who"))["status"] == "COMPLETED"
    assert "is not available" in last_result(world) and "did not run" in last_result(world)


async def test_a_revocation_that_is_not_confirmed_is_reported(world, tickets):
    api = await world.start()
    await connect(world, api, "ann")
    tickets.revokes = False
    await api.data("DELETE", "/api/v1/connections/tickets")
    [message] = await eventually(lambda: api.data("GET", "/api/v1/private-messages"))
    assert "did not confirm" in message["text"] and not stored(world)


async def test_sessions_are_bounded_and_close_when_idle(world, tickets, monkeypatch):
    monkeypatch.setattr(pool, "MAX_OPEN", 2)
    await world.start()
    sessions = world.engine.config.tools.personal["tickets"].pool
    people = {name: await client(world, name) for name in "abc"}
    for name, api in people.items():
        await connect(world, api, name)
    await eventually(lambda: len(sessions) == 2)
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0.01)
    tickets.sdk.add_tool(lambda: 0, name="zero")
    for name, api in people.items():
        await api.chat("who")
        assert last_result(world).startswith(f"{name},")
    await eventually(lambda: len(sessions) == 0)
    await people["a"].chat("hi")
    assert offered(world) == ["create", "whoami", "zero"]


@pytest.mark.database("postgres")
async def test_two_nodes_share_a_sign_in_and_refresh_it_once(world, tickets):
    async with Cluster(world, None) as cluster:
        one, other = await cluster.start(2)
        world.model.on("connect", CONNECT, "Connected.")
        run = await one.api.chat("connect")
        await sign_in(await link_of(other.api), "ann")
        await one.api.reaches(run, "COMPLETED")
        for refreshes in (1, 2):
            tickets.access.clear()
            runs = await asyncio.gather(*(node.api.chat("who") for node in (one, other) * 3))
            assert {run["status"] for run in runs} == {"COMPLETED"}
            assert (tickets.refreshes, tickets.reused_refresh_tokens) == (refreshes, 0)
        assert not any(token in str(world.model.requests) for token in tickets.issued)


async def test_the_doctor_names_the_redirect_address_for_a_client_of_ones_own(world, tickets):
    tickets.registers = False
    world.configure()
    status, output = await world.command("doctor")
    assert status == 1 and "registers no clients" in output and "public_url" in output
    redirect = re.search(r"http://\S+/callback", output)[0]
    tickets.clients["ours"] = [redirect]
    own_client = {"oauth": {"issuer": tickets.issuer, "client_id": "ours"}}
    api = await world.start(mcp={"tickets": tickets.settings | own_client})
    assert any("only in a browser on this machine" in line for line in world.said)
    await connect(world, api, "ann")


@pytest.mark.parametrize(
    ("server", "public_url", "cause"),
    [
        ({"headers": {"Authorization": "Bearer abc"}}, None, "Authorization header"),
        ({"oauth": {"redirect_uri": "http://127.0.0.1:1/back"}}, None, "oauth.redirect_uri"),
        ({"url": "http://tickets.invalid/mcp"}, None, "must start with https"),
        ({}, "http://sayso.invalid", r"mcp\.tickets\.personal: .* public_url"),
    ],
)
async def test_settings_that_cannot_work_stop_the_start(world, server, public_url, cause):
    entry = {"url": "http://127.0.0.1:1/mcp", "personal": True} | server
    with pytest.raises(SettingsError, match=cause):
        await world.start(
            mcp={"tickets": entry}, server={"public_url": public_url} if public_url else {}
        )
