"""A Telegram group that becomes a supergroup."""

import asyncio

import pytest

from tests.fakes.model import Reply, call, texts
from tests.support.api import eventually
from tests.support.world import allow, mark

OLD = "-55"
pytestmark = pytest.mark.both_databases


@pytest.fixture
async def im(world):
    return await world.platform("telegram", overhear=5)


def says(text):
    return lambda post: text in post.text


async def ask(im, group, text, answer):
    await im.say(im.admin, text, group=group, mention=True)
    return await im.wait_for(says(answer), group)


async def test_its_session_files_memory_schedules_and_cards_follow(world, im):
    new = im.group()
    world.model.on("note", call("remember", fact="Deploys are on Fridays"), "noted")
    world.model.on("daily", call("schedule", prompt="report", cron="0 9 * * *"), "scheduled")
    world.model.on("write", mark("m"), "written")
    world.model.on("again", mark("m", " # again"), "approved at last")
    rules = [allow("shell", command="echo ran >> m"), allow("remember"), allow("schedule")]
    await world.start(guard=rules)
    for text, answer in (("note", "noted"), ("daily", "scheduled"), ("write", "written")):
        await ask(im, OLD, text, answer)
    await ask(im, OLD, "again", "Approval needed")
    await im.say(im.member, "some chatter", group=OLD)
    await world.all_sent()

    im.upgrade(im.admin, OLD, new)

    card = await im.wait_for(lambda post: post.buttons, new)
    await im.click(im.admin, card, "Approve")
    await im.wait_for(says("approved at last"), new)
    await im.until(lambda: not card.buttons)
    await ask(im, new, "and now?", "and now?")
    seen = "\n".join(texts(world.model.requests[-1], "user"))
    assert all(words in seen for words in ("daily", "Deploys are on Fridays", "some chatter"))
    assert world.rows("SELECT room FROM schedules") == [(f"telegram/{new}",)]
    assert world.rows("SELECT conversation FROM sessions") == [(f"telegram/{new}/",)]
    assert [file.read_text() for file in world.data.glob("workspaces/*/m")] == ["ran\nran\n"]


@pytest.mark.parametrize("announced", [True, False], ids=["announced", "found by sending"])
async def test_running_and_queued_turns_are_answered_there_once(world, im, announced):
    new = im.group()
    world.model.on("slow", Reply("one two three four", midway=(go_on := asyncio.Event())))
    await world.start()
    await ask(im, OLD, "slow", "one two")
    await im.say(im.admin, "queued", group=OLD, mention=True)
    await eventually(lambda: len(world.rows("SELECT 1 FROM runs")) == 2)

    im.upgrade(im.admin, OLD, new, announce=announced)
    await im.until(lambda: not im.unacknowledged)
    go_on.set()

    await im.wait_for(says("queued"), new)
    await world.all_sent()
    assert [post.text for post in im.messages(new)] == [
        "one two three four",
        "echo: User 1: queued",
    ]
    assert world.rows("SELECT conversation FROM sessions") == [(f"telegram/{new}/",)]
