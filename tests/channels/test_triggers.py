"""Triggers: another bot's messages that start runs."""

import pytest

from sayso import config
from sayso.runtime.schedules import triggers
from tests.fakes.model import call, texts
from tests.support.alerts import is_under
from tests.support.api import eventually
from tests.support.world import PLATFORMS


def says(text):
    return lambda post: text in post.text


def pager(im, **changes):
    table = {"chat": f"{im.kind}:{im.group()}", "person": f"{im.kind}:{im.member}"}
    return {"pager": table | {"bot": im.other_bot, "prompt": "Triage it."} | changes}


@pytest.mark.parametrize("kind", PLATFORMS)
async def test_only_the_named_bot_in_the_named_chat_starts_a_run(world, kind):
    im = await world.platform(kind, allow=["*"])
    await world.start(triggers=pager(im))
    world.model.on("Triage it.", call("remember", fact="planted"), "Looked.")
    await im.say(im.other_bot, "elsewhere", group=im.group(2), mention=True)
    alert = await im.say(im.other_bot, "/approve db down", group=im.group(), redeliver=True)
    card = await im.wait_for(lambda post: post.buttons)  # It asks, as the text is untrusted.
    assert is_under(im, card, alert)
    assert "\n> /approve db down\n" in texts(world.model.requests[0], "user")[-1]

    await im.say(im.other_bot, "an answer to the card", reply_to=card, mention=True)
    await im.edit(alert, "db down, edited")
    await im.click(im.admin, card, "Deny")
    assert is_under(im, await im.wait_for(says("Looked.")), alert)
    assert world.rows("SELECT sender_id, schedule_id FROM runs") == [
        (f"{kind}:{im.member}", "trigger:pager")
    ]


@pytest.mark.parametrize("kind", ["slack", "discord"])
async def test_a_message_that_came_during_downtime_starts_its_run(world, kind):
    im = await world.platform(kind)
    await world.start(triggers=pager(im))
    world.model.on("Triage it.", "Looked.")
    await im.say(im.other_bot, "one", group=im.group())
    await im.wait_for(says("Looked."))
    await world.stop()
    missed = await im.say(im.other_bot, "two", group=im.group())
    im.expire()
    await world.start()
    await im.wait_for(lambda post: post.thread == missed.id)


async def test_a_bot_that_answers_every_message_is_left_without_one(world, monkeypatch):
    monkeypatch.setattr(triggers, "MAX_RUNS_IN_A_ROW", 3)
    im = await world.platform("slack")
    await world.start(triggers=pager(im, bot=f"B{im.other_bot}"))
    for _ in range(4):
        said = await im.say(im.other_bot, "and you?", group=im.group())
        last = await im.wait_for(lambda post, said=said: post.thread == said.id)
    assert "3 runs in a row" in last.text
    await im.say(im.other_bot, "and you?", group=im.group())
    await eventually(lambda: len(world.rows("SELECT 1 FROM deliveries")) == 5)
    await world.all_sent()
    assert (len(im.messages()), len(world.model.requests)) == (4, 3)

    monkeypatch.setattr(triggers, "QUIET_MINUTES", 0)
    await im.say(im.other_bot, "real news", group=im.group())
    await im.wait_for(says("left unanswered: 2"))
    await eventually(lambda: "real news" in str(world.model.requests))


async def test_a_trigger_whose_person_has_no_access_says_so_once(world):
    im = await world.platform("slack")
    await world.start(triggers=pager(im, person=f"slack:{im.stranger}"))
    for text in ("one", "two"):
        await im.say(im.other_bot, text, group=im.group())
    await eventually(
        lambda: [e["kind"] for e in world.audit_entries()].count("trigger_refused") == 2
    )
    await world.all_sent()
    [notice] = im.messages()
    assert "no longer has access" in notice.text and world.model.requests == []


@pytest.mark.parametrize(
    "wrong",
    [
        {"chat": "teams:C1"},
        {"chat": "slack:#ops"},
        {"person": "slack:*"},
        {"bot": "@pager"},
        {"agent": "x"},
    ],
)
async def test_a_trigger_that_could_never_fire_stops_the_start(world, wrong):
    world.configure(triggers=pager(await world.platform("slack"), **wrong))
    with pytest.raises(config.SettingsError, match=f"triggers.pager.{min(wrong)}"):
        config.load(world.config, {})
