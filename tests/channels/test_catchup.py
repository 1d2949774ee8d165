"""Reading back several chats after an outage."""

import asyncio
import time
from collections import defaultdict
from dataclasses import replace

import pytest

from sayso import Address, Incoming, RateLimited, StoreUnavailable
from sayso.channels.inbound import catchup
from tests.support.api import eventually

CHATS = catchup.MAX_PARALLEL_READS + 2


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
    reads = Reads(monkeypatch, type(world.gateway.channels[0].channel))
    await world.stop()
    for user in users:
        await im.say(user, "missed")
    im.expire()
    await world.start()
    await eventually(lambda: len(reads.begun) == catchup.MAX_PARALLEL_READS)
    return reads


async def all_answered(im, users):
    for user in users:
        await im.wait_for(lambda post: post.text == "echo: missed", user)


async def test_a_few_are_read_at_once_and_one_where_someone_waits_is_next(world, im, users, reads):
    assert set(reads.begun) == set(users[2:])
    await im.say(users[0], "live")  # The one that was idle for longest.
    await eventually(lambda: world.gateway.channels[0].inbound.catch_up._waiting)
    reads.let_go(users[0], users[-1])
    await im.wait_for(lambda post: post.text == "echo: live")
    assert reads.begun[catchup.MAX_PARALLEL_READS] == users[0]
    assert [p.text for p in im.messages(users[0])] == ["echo: before", "echo: missed", "echo: live"]
    reads.let_go(*users)
    await all_answered(im, users)
    assert reads.most == catchup.MAX_PARALLEL_READS and sorted(reads.begun) == sorted(users)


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
    await eventually(
        lambda: len(sleepers) >= catchup.MAX_PARALLEL_READS
    )  # The search may wait too.
    assert len(reads.begun) == catchup.MAX_PARALLEL_READS
    over.set()
    await all_answered(im, users)


async def test_a_failure_to_store_ends_every_read_and_all_begin_again(im, users, reads, caplog):
    reads.errors[users[-1]] = StoreUnavailable("The disk is full.")
    reads.let_go(users[-1])
    await eventually(lambda: len(reads.begun) > 2 * catchup.MAX_PARALLEL_READS)
    reads.let_go(*users)
    await all_answered(im, users)
    assert (
        reads.most == catchup.MAX_PARALLEL_READS
        and f"{im.kind}: The disk is full." in caplog.messages
    )


@pytest.mark.parametrize("meanwhile", ["nothing", "a call", "a call and a restart"])
async def test_a_thread_that_is_found_is_read_too_and_in_order(world, im, monkeypatch, meanwhile):
    await world.start()
    await im.say(im.admin, "before", group=(group := im.group()), mention=True)
    await im.wait_for(lambda post: "before" in post.text)
    await world.all_sent()
    reads = Reads(monkeypatch, type(world.gateway.channels[0].channel))
    await world.stop()
    thread = (opener := await im.say(im.admin, "opened", group=group, mention=True)).id
    if im.kind == "discord":
        await im._start_thread(opener, "Opened by hand")
    await im.say(im.admin, "inside", group=group, thread=thread)
    im.expire()
    await world.start()
    if called := meanwhile != "nothing":
        await im.say(im.admin, "live", group=group, thread=thread, mention=True)
        await eventually(lambda: world.gateway.channels[0].inbound.catch_up._waiting)
    if "restart" in meanwhile:
        await world.stop()
        im.expire()
        await world.start()
    reads.let_go(group)
    said = ["before", "opened", "inside", *["live"] * called]
    await im.wait_for(lambda post: said[-1] in post.text)
    begun = "SELECT content FROM runs JOIN entries ON run_id = runs.id GROUP BY runs.id"
    assert [text for [text] in world.rows(f"{begun} ORDER BY min(entries.created_at)")] == said


class Outage:
    """A known chat that is yet to be read, and messages of a thread in it."""

    def __init__(self, world, im):
        self.world, self.im, self.now = world, im, time.time()
        self.inbound = world.gateway.channels[0].inbound
        self.chat = Address(im.kind, im.group())

    def said(self, number, text, *, thread=7):
        address = replace(self.chat, thread=str(thread))
        opens, at = number == thread, self.now - 100 + number
        who = self.im.admin, "Ann"
        return Incoming(str(number), address, *who, text, at, opens, opens_thread=opens)

    async def read_back(self, incoming):
        await self.inbound.message(incoming, self.inbound.catch_up._unread[self.chat.key])

    async def cursor(self):
        """Where the next connection would begin to read the thread."""
        key = replace(self.chat, thread="7").key
        return (await self.world.engine.read(lambda tx: tx.places.get(key=key))).cursor


@pytest.fixture
async def outage(world, im):
    await world.start()
    await eventually(lambda: world.gateway.channels[0].problem is None)
    outage = Outage(world, im)
    await (link := world.gateway.channels[0]).stop()
    outage.inbound.catch_up = catchup.CatchUp(world.engine, link.channel)  # No task reads for it.
    await outage.inbound.message(outage.said(1, "before", thread=1))
    await outage.inbound.catch_up.prepare()
    return outage


async def test_a_live_message_that_shares_the_openings_commit_skips_nothing(outage):
    opening, live = outage.said(7, "opened"), outage.said(9, "live")
    await asyncio.gather(outage.read_back(opening), outage.inbound.message(live))
    assert await outage.cursor() == "7"


async def test_a_reply_that_was_also_sent_to_the_chat_skips_nothing_in_its_thread(outage):
    await outage.read_back(outage.said(7, "opened"))
    await outage.read_back(outage.said(9, "also sent to the chat"))
    assert await outage.cursor() == "7"


@pytest.mark.parametrize("restarted", [False, True])
async def test_a_reply_that_came_again_before_its_opening_did_is_read(
    world, outage, monkeypatch, restarted
):
    opening, inside, later = (outage.said(n, f"m{n}") for n in (7, 8, 9))
    for incoming in (inside, opening, later):  # The first is for nobody yet.
        await outage.inbound.message(incoming)
    if restarted:  # Then the thread is being read from too late a cursor.
        await outage.inbound.catch_up.prepare()
    found = asyncio.Event()

    async def history(place, after):
        if place.thread is None:
            yield opening
            found.set()
        elif place.thread == "7":
            await found.wait()
            for incoming in (inside, later):
                if incoming.id > after:
                    yield incoming

    monkeypatch.setattr(world.gateway.channels[0].channel, "history", history)
    await outage.inbound.catch_up.read_all(outage.inbound.message)
    stored = world.rows("SELECT content FROM runs ORDER BY content")
    assert stored == [("before",), ("m7",), ("m8",), ("m9",)]
