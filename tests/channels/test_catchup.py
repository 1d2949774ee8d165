"""Reading back several chats after an outage."""

import asyncio
import time
from collections import defaultdict

import pytest

from sayso import Address, Incoming, RateLimited, StoreUnavailable
from sayso.channels.inbound import catchup
from tests.support.api import eventually

CHATS = catchup.AT_ONCE + 2


class Reads:
    """Holds each chat's history back until a test lets it go."""

    def __init__(self, monkeypatch, kind):
        self.begun, self.open, self.most = [], set(), 0
        self.gates, self.errors = defaultdict(asyncio.Event), {}
        history = kind.history

        async def held(channel, place, after):
            self.begun.append(place.chat)
            self.open.add(place.key)
            self.most = max(self.most, len(self.open))
            try:
                await self.gates[place.chat].wait()
                if place.chat in self.errors:
                    raise self.errors.pop(place.chat)
                async for incoming in history(channel, place, after):
                    yield incoming
            finally:
                self.open.remove(place.key)

        monkeypatch.setattr(kind, "history", held)

    def let_go(self, *chats):
        for chat in chats:
            self.gates[chat].set()


@pytest.fixture(params=["slack", "discord"])
async def im(request, world):
    return await world.platform(request.param, allow=["*"])


@pytest.fixture
def users(im):
    return [im.user(10 + number) for number in range(CHATS)]


@pytest.fixture
async def reads(world, im, users, monkeypatch):
    """Each of the users has written during an outage, and the first reads have begun."""
    await world.start()
    for user in users:
        await im.say(user, "before")
        await im.wait_for(lambda post: post.text == "echo: before", user)
    await world.all_sent()
    reads = Reads(monkeypatch, type(world.gateway.links[0].channel))
    await world.stop()
    for user in users:
        await im.say(user, "missed")
    im.expire()
    await world.start()
    await eventually(lambda: len(reads.begun) == catchup.AT_ONCE)
    return reads


async def all_answered(im, users):
    for user in users:
        await im.wait_for(lambda post: post.text == "echo: missed", user)


async def test_a_few_are_read_at_once_and_one_where_someone_waits_is_next(world, im, users, reads):
    assert set(reads.begun) == set(users[2:])
    await im.say(users[0], "live")  # The one that was idle for longest.
    await eventually(lambda: world.gateway.links[0].intake.catch_up._waiting)
    reads.let_go(users[0], users[-1])
    await im.wait_for(lambda post: post.text == "echo: live")
    assert reads.begun[catchup.AT_ONCE] == users[0]
    assert [p.text for p in im.messages(users[0])] == ["echo: before", "echo: missed", "echo: live"]
    reads.let_go(*users)
    await all_answered(im, users)
    assert reads.most == catchup.AT_ONCE and sorted(reads.begun) == sorted(users)


async def test_a_wait_that_one_read_is_told_holds_back_the_others(im, users, reads, monkeypatch):
    sleep, sleepers, over = asyncio.sleep, [], asyncio.Event()

    async def until_over(seconds):
        if seconds < 1000:
            return await sleep(seconds)
        sleepers.append(seconds)
        return await over.wait()

    monkeypatch.setattr(asyncio, "sleep", until_over)
    reads.errors[users[-1]] = RateLimited(3600, everywhere=True)
    reads.let_go(users[-1], *users[:2])
    await eventually(lambda: sleepers)
    reads.let_go(*users)
    await eventually(lambda: len(sleepers) == catchup.AT_ONCE)
    assert len(reads.begun) == catchup.AT_ONCE
    over.set()
    await all_answered(im, users)


async def test_a_failure_to_store_ends_every_read_and_all_begin_again(im, users, reads, caplog):
    reads.errors[users[-1]] = StoreUnavailable("The disk is full.")
    reads.let_go(users[-1])
    await eventually(lambda: len(reads.begun) > 2 * catchup.AT_ONCE)
    reads.let_go(*users)
    await all_answered(im, users)
    assert reads.most == catchup.AT_ONCE and f"{im.kind}: The disk is full." in caplog.messages


@pytest.mark.parametrize("called_first", [False, True])
async def test_a_thread_that_is_found_meanwhile_is_read_too(world, im, monkeypatch, called_first):
    await world.start()
    await im.say(im.admin, "before", group=(group := im.group()), mention=True)
    await im.wait_for(lambda post: "before" in post.text)
    reads = Reads(monkeypatch, type(world.gateway.links[0].channel))
    await world.stop()
    thread = (opener := await im.say(im.admin, "opened", group=group, mention=True)).id
    if im.kind == "discord":
        await im._start_thread(opener, "Opened by hand")
    await im.say(im.admin, "inside", group=group, thread=thread)
    im.expire()
    await world.start()
    if called_first:
        await im.say(im.admin, "live", group=group, thread=thread, mention=True)
        await im.wait_for(lambda post: "live" in post.text)
    reads.let_go(group)
    await eventually(lambda: world.rows("SELECT 1 FROM runs WHERE content = 'inside'"))
    said = ["before", *["live"] * called_first, "opened", "inside"]
    assert [text for [text] in world.rows("SELECT content FROM runs ORDER BY created_at")] == said


async def test_a_live_message_that_shares_the_openings_commit_skips_nothing(world, im):
    await world.start()
    link, now = world.gateway.links[0], time.time()
    await link.stop()
    thread = Address(im.kind, im.group(), "7")
    opening = Incoming("7", thread, im.admin, "Ann", "opened", now - 60, True, opens_thread=True)
    live = Incoming("9", thread, im.admin, "Ann", "live", now, False)
    await asyncio.gather(link.intake.message(opening, fetched=True), link.intake.message(live))
    # What lies between the two is still unread, and the next connection begins at this cursor.
    place = await world.engine.read(lambda tx: tx.places.get(key=thread.key))
    assert place.cursor == "7"
