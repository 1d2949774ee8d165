"""A chat's own settings, who may change its agent or model, and `/tools`."""

import pytest

from sayso import config
from tests.fakes.model import call
from tests.support.api import eventually
from tests.support.chatting import answer, conversation, is_card, system_of
from tests.support.world import mark

OPS = {"name": "ops", "systemPrompt": "You run the servers."}


async def chat_problems(api):
    return (await api.data("GET", "/readyz")).get("chats", {})


def shared(world, *names):
    for name in names:
        (world.folder / name).mkdir(exist_ok=True)
    return {name: {"path": name, "mode": "shared"} for name in names}


async def test_a_chat_has_its_own_agent_instructions_and_workspace(world, im):
    group, other = im.group(1), im.group(2)
    own = {"agent": "ops", "instructions": "Name the cluster.", "workspace": "infra"}
    world.channels[im.kind]["chats"] = {group: own}
    api = await world.start(workspaces=shared(world, "infra"))
    await api.data("POST", "/api/v1/agents", OPS)
    (world.folder / "infra" / "hosts").write_text("db-3")
    world.model.on("look", call("read_file", path="hosts"), "seen")
    await answer(im, im.member, "look", "seen", group=group, mention=True)
    assert world.model.requests[-1]["messages"][-1]["content"].strip() == "db-3"
    assert "You run the servers." in system_of(world, "look")
    assert "Name the cluster." in system_of(world, "look")

    await conversation(im, im.member, other, "elsewhere")
    await answer(im, im.member, "alone", "echo")
    for said in ("elsewhere", "alone"):
        assert "servers" not in system_of(world, said) and "cluster" not in system_of(world, said)
    assert "no agent 'ops' here" in await answer(im, im.member, "!agent ops")
    assert "no workspace 'infra' here" in await answer(im, im.member, "!workspace infra")
    world.model.on("pass", call("delegate", agent="ops", task="look"), "refused")
    await answer(im, im.member, "pass", "refused")
    assert "no agent 'ops'" in world.model.requests[-1]["messages"][-1]["content"]
    assert await api.code("DELETE", "/api/v1/agents/2") == 409


async def test_a_chats_agent_can_delegate_and_resume_after_a_restart(world):
    im = await world.platform("slack")
    world.channels["slack"]["chats"] = {im.group(): {"agent": "ops", "workspace": "infra"}}
    api = await world.start(workspaces=shared(world, "infra"))
    await api.data("POST", "/api/v1/agents", OPS)
    world.model.on("go", call("delegate", agent="assistant", task="job"), "all done")
    world.model.on("job", mark("m"), "marked")
    await im.say(im.member, "go", group=im.group(), mention=True)
    card = await im.wait_for(is_card)
    await world.start()
    await im.click(im.admin, card, "Approve")
    await im.wait_for(lambda post: "all done" in post.text)
    assert (world.folder / "infra" / "m").read_text() == "ran\n"


async def test_a_group_that_gets_a_workspace_starts_afresh_in_it(world):
    im = await world.platform("telegram")
    await world.start(workspaces=shared(world, "infra"))
    here = await conversation(im, im.admin, im.group())
    world.channels["telegram"]["chats"] = {im.group(): {"workspace": "infra"}}
    await world.start()
    await answer(im, im.admin, "again", "not in this chat's workspace", mention=True, **here)
    assert world.rows("SELECT workspace FROM sessions WHERE open") == [("infra",)]


@pytest.mark.parametrize(
    ("kind", "chats", "error"),
    [
        ("slack", {"#ops": {}}, "'#ops' is not a group chat's id"),
        ("slack", {"U01": {}}, "'U01' is not a group chat's id"),
        ("telegram", {"42": {}}, "'42' is not a group chat's id"),
        ("discord", {"general": {}}, "'general' is not a group chat's id"),
        ("slack", {"C01": {"workspace": "x"}}, "chats.C01.workspace: chats can use no workspace"),
        ("slack", {"C01": {"instruction": "x"}}, "Did you mean instructions"),
        ("slack", {"C01": {"instructions": "x" * 20_001}}, "20000"),
    ],
)
async def test_bad_settings_stop_the_start(world, kind, chats, error):
    await world.platform(kind, chats=chats)
    world.configure()
    with pytest.raises(config.SettingsError, match=error):
        config.load(world.config, {})


async def test_an_unknown_chat_or_agent_shows_in_health(world, im):
    good, lacking, unknown = im.group(1), im.group(2), im.group(3)
    if im.kind == "discord":
        del im.channels[unknown]
    else:
        im.closed.add(unknown)
    world.channels[im.kind]["chats"] = {good: {}, lacking: {"agent": "nobody"}, unknown: {}}
    api = await world.start()

    async def both():
        return len(found := await chat_problems(api)) == 2 and found

    problems = await eventually(both)
    assert "check the id" in problems[f"{im.kind}:{unknown}"]
    assert "agent does not exist" in problems[f"{im.kind}:{lacking}"]


async def test_a_group_that_changes_its_id_shows_in_health(world):
    im = await world.platform("telegram", chats={"-5": {"instructions": "x"}})
    api = await world.start()
    im.upgrade(im.admin, "-5", im.group())
    assert im.group() in (await eventually(lambda: chat_problems(api)))["telegram:-5"]


@pytest.mark.parametrize("kind", ["slack", "discord"])
async def test_an_admins_slash_command_switches_the_chats_new_threads(world, kind):
    im = await world.platform(kind, agents=["ops"])
    group, other = im.group(1), im.group(2)
    models = {"default": world.model.settings, "big": world.model.settings | {"name": "huge"}}
    api = await world.start(models=models, workspaces=shared(world, "infra"))
    await api.data("POST", "/api/v1/agents", OPS | {"workspaces": ["infra"]})
    earlier = await conversation(im, im.member, group)
    await im.command(im.member, "/agent ops", group=group)
    await im.wait_for(lambda post: "Only an admin can change that" in post.text)
    for line, name in (("agent ops", "ops"), ("model big", "huge"), ("workspace infra", "infra")):
        await im.command(im.admin, f"/{line}", group=group)
        await im.wait_for(lambda post, name=name: "New threads" in post.text and name in post.text)
    await world.start()

    await conversation(im, im.member, group, "fresh")
    assert "servers" in system_of(world, "fresh") and world.model.requests[-1]["model"] == "huge"
    assert world.rows("SELECT workspace FROM sessions ORDER BY created_at")[-1] == ("infra",)
    await answer(im, im.member, "older", "echo", **earlier)
    await conversation(im, im.member, other, "apart")
    for said in ("older", "apart"):
        assert "servers" not in system_of(world, said)
        assert world.model.about(said)[-1]["model"] == "fake"

    await im.command(im.admin, "/agent assistant", group=group)
    await im.wait_for(lambda post: "New threads" in post.text and "assistant" in post.text)
    await conversation(im, im.member, group, "back")
    assert "servers" not in system_of(world, "back") and world.model.requests[-1]["model"] == "fake"


async def test_only_the_starter_or_an_admin_changes_a_shared_conversation(world, im):
    world.channels[im.kind]["agents"] = ["ops"]
    group, (ann, bob) = im.group(), im.members[:2]
    api = await world.start()
    await api.data("POST", "/api/v1/agents", OPS)
    here = await conversation(im, ann, group) | {"mention": True}
    for listing in ("!new", "!model", "!agent"):
        assert "Only" not in await answer(im, bob, listing, **here)
    await answer(im, bob, "mine now", "echo", **here)
    for change in ("!agent ops", "!model default", "!workspace own"):
        assert "whoever started this conversation" in await answer(im, bob, change, **here)
    assert "talking to ops" in await answer(im, ann, "!agent ops", **here)
    assert "answers here" in await answer(im, im.admin, "!model default", **here)
    assert "talking to ops" in await answer(im, bob, "!agent ops")


async def test_tools_lists_what_the_model_is_offered(world, im):
    group = im.group()
    api = await world.start()
    for limited in (None, ["read_*", "post_message"]):
        await api.data("PUT", "/api/v1/agents/1", {"tools": limited})
        for where in ({}, {"group": group, "mention": True}):
            await answer(im, im.member, "hi", "echo", **where)
            offered = [tool["function"]["name"] for tool in world.model.requests[-1]["tools"]]
            listing = await answer(im, im.member, "!tools", "Tools of", **where)
            names = listing.splitlines()[0].partition(":")[2].replace("`", "").strip("* ")
            assert names.split(", ") == offered
