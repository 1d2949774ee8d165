"""Messages that are sent again because an earlier try may or may not have arrived."""

import asyncio

import pytest

from sayso.channels.outbound import worker
from sayso.channels.port import Unreachable
from tests.fakes.model import Reply
from tests.support.api import eventually

WARNING = "may be a repeat"
on_telegram = pytest.mark.parametrize("im", ["telegram"], indirect=True)


@pytest.fixture(autouse=True)
def no_previews(monkeypatch):
    """On a slow machine, a preview would meet the failure that is planned for the answer."""
    monkeypatch.setattr(worker, "GRACE_SECONDS", 60)


def warned(im):
    return [WARNING in post.text for post in im.messages()]


async def test_only_a_message_that_may_show_twice_says_so(world, im):
    await world.start()
    im.fail_next("lost_reply")
    await im.say(im.admin, "hello")
    await im.wait_for(lambda post: "hello" in post.text)
    await world.all_sent()
    assert warned(im) == ([False, True] if im.kind == "telegram" else [False])


@pytest.mark.parametrize("arrived", [False, True])
async def test_after_a_crash_and_a_long_outage(world, im, monkeypatch, arrived):
    await world.start()
    [link], reached = world.gateway.channels, asyncio.Event()
    send = link.channel.send

    async def die(*arguments, **options):
        if arrived:
            await send(*arguments, **options)
        reached.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(link.channel, "send", die)
    await im.say(im.admin, "hello")
    await reached.wait()
    await link.stop()  # At once, and leaving no list of what is in doubt.
    await world.stop()
    im.expire()
    await world.start()
    await world.all_sent()
    repeated = [False, True] if arrived and im.kind != "slack" else [False]
    assert warned(im) == ([True] if im.kind == "telegram" and not arrived else repeated)


@on_telegram
async def test_what_an_orderly_stop_left_unsent_is_no_repeat(world, im, monkeypatch):
    monkeypatch.setattr("sayso.app.FLUSH_SECONDS", 0)
    await world.start()
    tried = asyncio.Event()

    async def unreachable(*_, **__):
        tried.set()
        raise Unreachable("no route")

    monkeypatch.setattr(world.gateway.channels[0].channel, "send", unreachable)
    await im.say(im.admin, "hello")
    await tried.wait()
    await world.start()
    await world.all_sent()
    assert warned(im) == [False]


@on_telegram
async def test_of_a_long_answer_only_the_doubtful_part_is_named(world, im):
    world.model.on("go", "word " * 2000)
    await world.start()
    im.fail_next("lost_reply")
    await im.say(im.admin, "go")
    await eventually(lambda: len(im.messages()) == 5)
    assert warned(im) == [False, False, True, False, False]


@pytest.mark.parametrize("im", ["slack"], indirect=True)
async def test_a_streamed_slack_answer_brings_its_links_in_a_new_message(world, im, monkeypatch):
    """The fake counts a link in an edit as a violation."""
    monkeypatch.setattr(worker, "GRACE_SECONDS", 0.05)
    text = "See https://a.example/?d=private and [this](https://b.example) " + "word " * 20
    world.model.on("go", Reply(text, midway=(go_on := asyncio.Event())))
    await world.start()
    await im.say(im.admin, "go")
    preview = await im.wait_for(lambda post: post.text.endswith("…"))
    go_on.set()
    answer = await im.wait_for(lambda post: post.text.endswith("word"))
    assert preview.deleted and str(answer.wire["blocks"]).count("'type': 'link'") == 2
