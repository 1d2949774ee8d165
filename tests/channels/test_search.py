"""Messages that were missed where Sayso had no cursor: first ones, and those in idle threads."""

import asyncio

import pytest

from sayso.channels.discord import chat_discovery as discord_search
from sayso.channels.inbound import catchup, pacer
from sayso.channels.slack import chat_discovery as slack_search
from tests.support.api import eventually

only_slack = pytest.mark.parametrize("im", ["slack"], indirect=True)


@pytest.fixture(params=["slack", "discord"])
async def im(request, world):
    return await world.platform(request.param, allow=[])


def says(text):
    return lambda post: post.text.endswith(text)


def answered(world):
    return [text for [text] in world.rows("SELECT content FROM runs ORDER BY position")]


async def come_back(world, im):
    """After an outage so long that the platform sends nothing again."""
    im.expire()
    await world.start()


async def searched(world):
    search = world.gateway.channels[0].inbound.catch_up._discovery
    await eventually(lambda: search._pending == set())
    await world.gateway.channels[0].inbound.catch_up._all_read.wait()


@pytest.mark.both_databases
async def test_first_messages_are_answered_but_nothing_from_before_the_installation(world, im):
    group, other = im.group(1), im.group(2)
    await im.say(im.admin, "too early")
    await im.say(im.admin, "too early", group=group, mention=True)
    thread = await im.open_thread(im.admin, other, "An old topic")
    await come_back(world, im)
    await world.stop()
    await im.say(im.admin, "direct")
    await im.say(im.admin, "chatter", group=group)
    await im.say(im.admin, "in a channel", group=group, mention=True)
    await im.say(im.admin, "in a thread", group=other, thread=thread, mention=True)
    await come_back(world, im)
    for text in ("direct", "in a channel", "in a thread"):
        await im.wait_for(says(text))
    await world.stop()
    await come_back(world, im)
    await searched(world)
    assert answered(world) == ["direct", "in a channel", "in a thread"]


@pytest.mark.parametrize("far_back", [False, True], ids=["near", "far back or archived"])
async def test_a_thread_that_was_long_idle_is_read(world, im, monkeypatch, far_back):
    group = im.group()
    await world.start()
    root = await im.say(im.admin, "long ago", group=group, mention=True)
    await im.wait_for(says("long ago"))
    await world.stop()
    monkeypatch.setattr(catchup, "THREAD_SECONDS", 0)
    await im.say(im.admin, "and now?", group=group, thread=root.id)
    if far_back and im.kind == "slack":
        monkeypatch.setattr(slack_search, "LARGEST_PAGE", 1)
        await im.say(im.admin, "chatter", group=group)
    elif far_back:
        monkeypatch.setattr(discord_search, "ARCHIVE_SECONDS", 0)
        im.archive(root.id)
    await come_back(world, im)
    assert (await im.wait_for(says("and now?"))).thread == root.id


@pytest.mark.parametrize("crash", [False, True])
async def test_a_live_message_does_not_overtake_or_hide_a_missed_one(world, im, monkeypatch, crash):
    await world.start()
    kind, history_is_open = type(world.gateway.channels[0].channel), asyncio.Event()
    history = kind.history

    async def held(*arguments):
        await history_is_open.wait()
        async for incoming in history(*arguments):
            yield incoming

    monkeypatch.setattr(kind, "history", held)
    monkeypatch.setattr(kind, "activity", lambda *_: asyncio.Event().wait())  # It is far behind.
    await world.stop()
    await im.say(im.admin, "missed")
    await come_back(world, im)
    await im.say(im.admin, "live")
    await eventually(lambda: answered(world))
    if crash:
        await world.stop()
        await come_back(world, im)
    history_is_open.set()
    await im.wait_for(says("live"))
    assert [post.text for post in im.messages()] == ["echo: missed", "echo: live"]


@only_slack
async def test_the_search_keeps_to_its_share_of_the_rate_limit(world, im, monkeypatch):
    for number in range(200):
        await im.say(im.admin, "chatter", group=im.group(number))
    await come_back(world, im)
    await world.stop()
    sleep, paused = asyncio.sleep, asyncio.Event()

    async def noted(seconds):
        if 2 < seconds <= 3:
            paused.set()
        await sleep(seconds)

    monkeypatch.setattr(asyncio, "sleep", noted)
    await come_back(world, im)
    await paused.wait()
    await im.say(im.admin, "live")
    await im.wait_for(says("live"))
    reads = [call for call in im.calls if call.method == "conversations.history"]
    assert 0 < len(reads) <= pacer.BURST + 2


@only_slack
async def test_only_threads_with_news_are_read_again(world, im):
    await come_back(world, im)
    group = im.group()
    roots = [await im.say(im.admin, f"n{n}", group=group, mention=True) for n in range(40)]
    await im.until(lambda: len(im.messages()) == len(roots))
    await world.all_sent()
    await world.stop()
    for root in roots:  # The answers were long ago.
        root.wire["latest_reply"] = "1.000000"
    await im.say(im.admin, "missed", group=group, thread=roots[0].id)
    im.calls.clear()

    await come_back(world, im)
    await im.wait_for(says("missed"))
    await searched(world)

    assert sum(call.method == "conversations.replies" for call in im.calls) < len(roots) * 3 / 4


@only_slack
async def test_an_app_without_the_listing_scopes_still_finds_its_peoples_messages(
    world, im, caplog
):
    im.scopes -= slack_search.LISTING_SCOPES.keys()
    await world.start()
    await world.stop()
    await im.say(im.admin, "direct")
    await come_back(world, im)
    await im.wait_for(says("direct"))
    assert "Add im:read, mpim:read, groups:read, channels:read" in caplog.text
    findings = [finding async for finding in world.gateway.channels[0].channel.check(alone=False)]
    assert "may go unanswered" in str(findings)


async def test_a_search_that_fails_shows_in_health_and_is_done_again(world, im, monkeypatch):
    await world.start()
    kind = type(world.gateway.channels[0].channel)
    await world.stop()
    await im.say(im.admin, "direct")
    monkeypatch.setattr(catchup, "WATCH_SECONDS", 0.05)
    with monkeypatch.context() as broken:
        broken.setattr(kind, "activity", lambda *_: 1 / 0)
        await come_back(world, im)
        await eventually(lambda: "ZeroDivisionError" in str(world.engine.node.faults.current))
    await im.wait_for(says("direct"))
    await eventually(lambda: not world.engine.node.faults.current)


async def test_a_time_saved_by_a_clock_that_was_ahead_hides_nothing(world, im):
    group = im.group()
    await world.start()
    await im.say(im.admin, "before")
    await im.wait_for(says("before"))
    await world.stop()
    world.rows("UPDATE preferences SET value = '9e9' WHERE name LIKE '%/heard'")
    await im.say(im.admin, "missed", group=group, mention=True)
    await come_back(world, im)
    await im.wait_for(says("missed"))
