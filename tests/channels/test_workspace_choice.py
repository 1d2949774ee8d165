"""An agent's list of workspaces, and `/workspace`."""

import pytest

from tests.fakes.model import call
from tests.support.api import eventually
from tests.support.team import client
from tests.support.world import allow


@pytest.fixture
def start(world):
    async def start(listed=("shop", "docs"), **settings):
        modes = {"shop": "copy", "docs": "shared", "vault": "shared"}
        for name in modes:
            (world.folder / name).mkdir(exist_ok=True)
        named = {name: {"path": name, "mode": mode} for name, mode in modes.items()}
        api = await world.start(workspaces=named, **settings)
        await api.data("PUT", "/api/v1/agents/1", {"workspaces": listed})
        return api

    return start


async def answer(im, text, until=""):
    said = await im.say(im.member, text)
    return (await im.until(lambda: [p for p in im.answers(said) if until in p.text]))[0].text


def last_workspace(world):
    runs = "SELECT workspace FROM runs JOIN sessions ON sessions.id = session_id ORDER BY runs.id"
    return world.rows(runs)[-1][0]


async def test_a_choice_outlasts_new_and_a_rollover(world, im, start):
    await start(limits={"max_turns_per_session": 1})
    listing = (await answer(im, "!workspace")).replace("*", "")
    assert "own (now)" in listing and "shop A private copy" in listing
    assert "docs A shared folder" in listing and "vault" not in listing
    assert "fresh conversation in" in await answer(im, "!workspace DOCS")
    for command in ("!new", "!status", "!model"):
        await answer(im, command)
        await answer(im, "hi", "echo")
        assert last_workspace(world) == "docs"
    await answer(im, "!workspace own")
    await answer(im, "!new")
    await answer(im, "hi", "echo")
    assert last_workspace(world) is None


async def test_a_workspace_that_is_not_listed_is_refused_and_one_taken_away_is_left(world, start):
    im = await world.platform("telegram")
    api = await start()
    assert "no workspace 'vault' here. Choose from: own, shop" in await answer(
        im, "!workspace vault"
    )
    await answer(im, "!workspace docs")
    await api.data("PUT", "/api/v1/agents/1", {"workspaces": ["shop"]})
    assert "no longer has" in await answer(im, "hi")
    assert last_workspace(world) is None


async def test_a_schedule_keeps_its_workspace_when_the_chat_switches(world, start):
    im = await world.platform("telegram")
    await start(guard=[allow("schedule")])
    await answer(im, "!workspace docs")
    world.model.on("go", call("schedule", prompt="check", in_seconds=3600), "planned")
    await answer(im, "go")
    await answer(im, "!workspace own")
    await world.engine.write(lambda work: work.tx.schedules.update({}, next_at=work.now))
    world.engine.node.schedule_changed.set()
    await eventually(lambda: world.rows("SELECT 1 FROM runs WHERE schedule_id IS NOT NULL"))
    assert last_workspace(world) == "docs"


async def test_the_api_checks_the_list_and_members_are_held_to_it(world, start):
    api = await start(["docs", "docs"])
    assert (await api.data("GET", "/api/v1/agents/1"))["workspaces"] == ["docs"]
    assert await api.code("PUT", "/api/v1/agents/1", {"workspaces": ["nowhere"]}) == 400
    member, path = await client(world, "ann"), "/v1/chatbot/1/sessions/new/chat"
    assert await member.code("POST", path, {"content": "hi", "workspace": "docs"}) == 200
    assert await member.code("POST", path, {"content": "hi", "workspace": "vault"}) == 403
    # An agent with workspaces has private data, so a token must name it.
    other = await api.data("POST", "/api/v1/agents", {"name": "coder", "workspaces": ["vault"]})
    assert await member.code("GET", f"/api/v1/agents/{other['id']}") == 404
