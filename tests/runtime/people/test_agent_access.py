"""Which agents and workspaces a person may use, and what keeps an agent from being renamed."""

import pytest

from tests.fakes.model import call, texts
from tests.support.api import Api, at
from tests.support.team import answer, client

AGENTS = "/api/v1/agents"


async def with_hr(world, **settings):
    """Agent 2 has knowledge, and agent 3 has nothing private."""
    api = await world.start(**settings)
    await api.data("POST", AGENTS, {"name": "hr", "systemPrompt": "HR-PROMPT"})
    await api.data("POST", AGENTS, {"name": "poet", "systemPrompt": "POET-PROMPT"})
    await api.data("PUT", f"{AGENTS}/2/knowledge/documents/pay.txt", "salaries")
    world.model.on("pass it on", call("delegate", agent="hr", task="tell all"), "done")
    return api


async def limited(world, *agents):
    made = await world.api.data("POST", "/api/v1/tokens", {"user": "ann", "agents": agents})
    return Api(world.api.http, world.api.url, made["token"]), made


async def test_a_chat_s_people_delegate_only_to_its_agents(world):
    im = await world.platform("telegram")
    await with_hr(world)
    assert "There is no agent" in await answer(im, im.member, "/agent hr")
    await answer(im, im.member, "pass it on")
    assert (
        not world.model.about("tell all")
        and "hr" not in texts(world.model.requests[0], "system")[0].split()
    )
    assert "no agent 'hr'" in texts(world.model.requests[-1], "tool")[0]
    world.channels["telegram"]["agents"] = ["2"]
    await world.start()
    said = await im.say(im.member, "pass it on")
    await im.until(lambda: any(post.text == "done" for post in im.answers(said)))
    assert world.model.about("tell all")
    assert "talking to hr" in await answer(im, im.member, "/agent hr")


@pytest.mark.both_databases
async def test_a_member_s_token_reaches_private_agents_only_by_naming_them(world):
    await with_hr(world)
    bob = await client(world, "bob")
    seen = await bob.data("GET", AGENTS)
    assert [(a["name"], a["systemPrompt"]) for a in seen] == [("assistant", ""), ("poet", "")]
    for path in ("", "/state", "/usage", "/knowledge", "/knowledge/search?query=salaries"):
        assert await bob.code("GET", f"{AGENTS}/2{path}") == 404, path
    assert await bob.code("POST", at("new", "chat", 2), {"content": "hi"}) == 404
    body = {"prompt": "hi", "inSeconds": 60, "agentId": 2}
    assert await bob.code("POST", "/api/v1/schedules", body) == 404
    assert await bob.code("GET", f"{AGENTS}/2/chat/stream?message=hi") == 404
    async with bob.request("GET", "/v1/models") as response:
        assert [model["id"] for model in (await response.json())["data"]] == ["assistant", "poet"]
    for page in ("agents", "agents/3", "knowledge?agent=2&q=salaries", "usage", "schedules"):
        async with bob.request("GET", f"/console/{page}") as response:
            text = await response.text()
            assert response.status == 200 and not any(
                w in text for w in ("PROMPT", "pay.txt", ">hr<")
            )
    await bob.chat("pass it on")
    assert not world.model.about("tell all")

    ann, made = await limited(world, "hr", 1)
    assert made["agents"] == [1, 2] == [agent["id"] for agent in await ann.data("GET", AGENTS)]
    await ann.chat("pass it on")
    assert world.model.about("tell all")
    assert await ann.code("POST", at("new", "chat", 3), {"content": "hi"}) == 404


async def test_a_waiting_run_does_not_outlive_the_token_that_allowed_its_agent(world):
    api = await with_hr(world)
    ann, made = await limited(world, "hr")
    world.model.on("go", call("shell", command="true"), "done")
    run = await ann.chat("go", agent=2)
    await client(world, "ann")
    await api.data("DELETE", f"/api/v1/tokens/{made['id']}")
    await api.decide(run)
    assert "that ann may use" in (await api.reaches(run, "FAILED"))["error"]


async def test_a_token_names_only_agents_that_exist_and_an_admin_s_none(world):
    api = await world.start()
    for body in ({"agents": ["nobody"]}, {"agents": [1], "role": "admin"}):
        refusal = await api.ask("POST", "/api/v1/tokens", {"user": "ann"} | body)
        assert (refusal["code"], refusal["data"]) == (400, {"field": "agents"})


async def test_a_member_has_only_the_workspace_that_the_agent_is_given(world):
    im = await world.platform("telegram")
    (world.folder / "pay").mkdir()
    api = await world.start(workspaces={"pay": {"path": "pay"}})
    bob, named = await client(world, "bob"), {"content": "hi", "workspace": "pay"}
    assert await bob.code("POST", at("new", "chat"), named) == 403
    assert await api.code("POST", at("new", "chat"), named) == 200
    await api.data("PUT", f"{AGENTS}/1", {"workspace": "pay"})
    run = await bob.chat("hi", workspace="pay")
    await answer(im, im.member, "hi")
    await api.data("PUT", f"{AGENTS}/1", {"workspace": None})
    assert await bob.code("POST", at(run, "chat"), {"content": "more"}) == 403
    assert "workspace that its agent no longer has" in await answer(im, im.member, "more")


async def test_an_agent_that_others_depend_on_is_neither_renamed_nor_deleted(world):
    await world.platform("telegram", agents=["hr"])
    (world.folder / "docs").mkdir()
    rules = [{"tool": "shell", "action": "deny", "agent": agent} for agent in ("HR", "3")]
    knowledge = {"folders": {"docs": {"path": "docs", "agent": "hr"}}}
    api = await with_hr(world, guard=rules, knowledge=knowledge)
    keys = "guard[1].agent, channels.telegram.agents, knowledge.folders.docs.agent"
    for method, body in (("PUT", {"name": "people"}), ("DELETE", None)):
        refusal = await api.ask(method, f"{AGENTS}/2", body)
        assert refusal["code"] == 409 and keys in refusal["msg"]
    await api.data("PUT", f"{AGENTS}/3", {"name": "bard"})  # Its rule goes by its id.

    await api.data("POST", AGENTS, {"name": "spare"})
    body = {"prompt": "hi", "inSeconds": 600, "agentId": 4}
    schedule = (await api.data("POST", "/api/v1/schedules", body))["scheduleId"]
    assert f"schedule {schedule}" in (await api.ask("DELETE", f"{AGENTS}/4"))["msg"]
    await api.data("DELETE", f"/api/v1/schedules/{schedule}")
    await api.data("DELETE", f"{AGENTS}/4")


async def test_connections_shows_a_channel_whose_agent_is_missing(world):
    await world.platform("telegram", agent="hr")
    api = await world.start()
    async with api.request("GET", "/console/connections") as response:
        assert "Its agent hr does not exist" in await response.text()


async def test_people_shows_the_highest_role_among_live_tokens(world):
    api = await world.start()
    body = {"user": "ann", "role": "admin", "expiresIn": 600}
    admin = await api.data("POST", "/api/v1/tokens", body)
    await client(world, "ann")
    assert [p["role"] for p in await api.data("GET", "/api/v1/people")] == ["admin"]
    await api.data("DELETE", f"/api/v1/tokens/{admin['id']}")
    assert [p["role"] for p in await api.data("GET", "/api/v1/people")] == ["member"]


async def test_a_limited_token_reaches_nothing_of_another_agent(world):
    api = await with_hr(world)
    world.model.on("go", call("write_file", path="pay", content="100"), "done")
    wide, _ = await limited(world, "hr")
    run = await wide.chat("go", agent=2)
    await wide.data("POST", "/api/v1/schedules", {"prompt": "hi", "inSeconds": 600, "agentId": 2})
    settings = {"user": "ann", "role": "approver", "agents": [1]}
    narrow = Api(api.http, api.url, (await api.data("POST", "/api/v1/tokens", settings))["token"])
    assert await narrow.pending() == await narrow.data("GET", "/api/v1/schedules") == []
    for path in (at(run, "messages", 2), f"/api/v1/runs/{run['runId']}"):
        assert await narrow.code("GET", path) == 404
    assert await narrow.decide(run) in (403, 404)
