"""Messages that their senders edit or delete."""

import asyncio
import time
from dataclasses import replace

import pytest

from sayso import Address, Incoming
from tests.fakes.model import Reply, call, texts
from tests.fakes.platform import Upload
from tests.support.api import eventually
from tests.support.world import allow, mark

told_of_deletions = pytest.mark.parametrize("im", ["slack", "discord"], indirect=True)
just_one = pytest.mark.parametrize("im", ["telegram"], indirect=True)


def says(text):
    return lambda post: text in post.text


def card(post):
    return "Approve" in post.buttons


def heard(world, words):
    return any(words in text for asked in world.model.requests for text in texts(asked, "user"))


async def stored(world, content):
    await eventually(lambda: world.rows(f"SELECT 1 FROM runs WHERE content = '{content}'"))


async def queued(world, im, text, **where):
    """A message that waits behind another, and the event that lets that one finish."""
    await world.start()
    world.model.on("busy", Reply("free again", before=(release := asyncio.Event())))
    await im.say(im.admin, "busy", **where)
    await world.model.asked("busy")
    said = await im.say(im.admin, text, **where)
    await stored(world, text)
    return said, release


async def settle(im):
    await im.say(im.admin, "that is all")
    await im.wait_for(says("echo: that is all"))


@pytest.mark.both_databases
async def test_a_queued_message_takes_its_new_words(world, im):
    said, release = await queued(world, im, "pay 1000")
    await im.edit(said, "pay 10 only")
    await stored(world, "pay 10 only")
    release.set()
    await settle(im)
    assert len(world.model.about("pay 10 only")) == 1 and not heard(world, "1000")


@told_of_deletions
@pytest.mark.both_databases
async def test_a_queued_message_that_is_deleted_is_not_run_nor_retried(world, im):
    said, release = await queued(world, im, "pay 1000")
    await im.delete(said)
    await im.wait_for(says("its message was deleted"))
    release.set()
    await im.wait_for(says("free again"))
    await im.say(im.admin, "!retry")
    await settle(im)
    assert not heard(world, "1000")


async def test_a_message_that_no_longer_mentions_the_bot_is_withdrawn(world, im):
    world.model.on("go", mark("m"), "done")
    await world.start()
    said = await im.say(im.admin, "go", group=im.group(), mention=True)
    shown = await im.wait_for(card)
    await im.edit(said, "go")
    await im.until(lambda: not shown.buttons)
    assert "Withdrawn" in shown.text and world.marks("m") == 0


@pytest.mark.both_databases
async def test_an_edit_withdraws_the_open_card_and_starts_over(world, im):
    world.model.on("go", mark("old"), "done")
    world.model.on("go elsewhere", mark("new"), "finished")
    await world.start()
    said = await im.say(im.admin, "go")
    old = await im.wait_for(card)
    await im.edit(said, "go elsewhere")
    new = await im.wait_for(lambda post: card(post) and ">> new" in post.text)
    await im.click(im.admin, old, "Approve")
    await im.click(im.admin, new, "Approve")
    await im.wait_for(says("finished"))
    assert (world.marks("old"), world.marks("new")) == (0, 1)


@told_of_deletions
@pytest.mark.parametrize("in_group", [False, True])
async def test_a_deletion_withdraws_the_open_card(world, im, in_group):
    world.model.on("go", mark("m"), "done")
    group = im.group() if in_group else None
    await world.start()
    said = await im.say(im.admin, "go", group=group, mention=in_group)
    shown = await im.wait_for(card)
    await im.delete(said)
    await im.until(lambda: not shown.buttons)
    await im.click(im.admin, shown, "Approve")
    await settle(im)
    assert world.marks("m") == 0


@just_one
async def test_a_run_that_has_made_a_call_is_stopped_and_does_not_start_over(world, im):
    world.model.on("go", mark("first"), mark("second"), "done")
    await world.start(guard=[allow("shell", command="echo ran >> first")])
    said = await im.say(im.admin, "go")
    await im.wait_for(card)
    await im.edit(said, "go on")
    await im.wait_for(says("its message was edited"))
    await settle(im)
    assert (world.marks("first"), world.marks("second")) == (1, 0) and not heard(world, "go on")


@just_one
async def test_a_waiting_plan_takes_its_new_goal(world, im):
    _, release = await queued(world, im, "next")
    said = await im.say(im.admin, "/plan pay 1000")
    await im.edit(said, "/plan pay 10")
    await stored(world, "pay 10")
    assert world.rows("SELECT content FROM runs WHERE graph = 'plan'") == [("pay 10",)]
    release.set()


@just_one
async def test_an_edited_answer_to_a_question_stops_the_run(world, im):
    world.model.on("go", call("ask_user", question="How much?"), mark("m"), "done")
    await world.start()
    await im.say(im.admin, "go")
    await im.wait_for(says("How much?"))
    answer = await im.say(im.admin, "1000")
    shown = await im.wait_for(card)
    await im.edit(answer, "1000")
    await settle(im)
    assert card(shown)
    await im.edit(answer, "10")
    await im.until(lambda: not shown.buttons)
    assert world.marks("m") == 0


@just_one
async def test_an_edited_album_is_withdrawn_whole(world, im):
    _, release = await queued(world, im, "next")
    said = await im.say(im.admin, "pay 1000", files=[Upload("a.txt"), Upload("b.txt")])
    await im.edit(said, "pay 10")
    await im.wait_for(says("its message was edited"))
    release.set()
    await settle(im)
    assert not heard(world, "pay 10")


async def test_an_edit_that_adds_the_mention_is_answered_once(world, im):
    group = im.group()
    await world.start()
    said = await im.say(im.admin, "what now", group=group)
    await im.edit(said, "what now", mention=True)
    await im.wait_for(says("what now"), group)
    await im.edit(said, "what now, please", mention=True)
    await settle(im)
    assert len(im.messages(group)) == 1 and not heard(world, "please")


@told_of_deletions
@pytest.mark.parametrize("change", ["edited", "deleted", "left alone"])
async def test_a_change_while_down_counts_too(world, im, change):
    world.model.on("go", mark("m"), "done")
    group = im.group()
    waiting, release = await queued(world, im, "pay 1000")
    asking = await im.say(im.admin, "go", group=group, mention=True)
    shown = await im.wait_for(card)
    await world.stop()
    if change == "edited":
        await im.edit(waiting, "pay 10 only")
        await im.edit(asking, "never mind", mention=True)
    elif change == "deleted":
        await im.delete(waiting)
        await im.delete(asking)
    im.expire()
    release.set()
    await world.start()
    await settle(im)
    await eventually(lambda: not world.gateway.channels[0].inbound.catch_up._rechecks._queue)
    assert heard(world, "pay 1000") == (change == "left alone")
    assert heard(world, "pay 10 only") == (change == "edited")
    await im.until(lambda: card(shown) == (change == "left alone"))


async def test_a_mention_that_is_added_while_down_is_answered(world, im):
    group = im.group()
    await world.start()
    said = await im.say(im.admin, "what now", group=group)
    await im.say(im.admin, "something else", group=group, mention=True)
    await im.wait_for(says("something else"))
    await world.stop()
    await im.edit(said, "what now", mention=True)
    im.expire()
    await world.start()
    await im.wait_for(lambda post: post.text.endswith("what now"))


@just_one
async def test_late_and_ancient_events_change_nothing(world, im):
    _, release = await queued(world, im, "next")
    [link], now = world.gateway.channels, time.time()
    first = Incoming("m", Address(im.kind, im.admin, private=True), im.admin, "Ann", "1", now, True)
    await link.message(replace(first, text="third", edited_at=now + 2))
    await link.message(replace(first, text="second", edited_at=now + 1))
    await link.message(first)
    await link.deleted(im.admin, "gone")
    await link.message(replace(first, id="gone"))
    await link.message(replace(first, id="old", sent_at=now - 40 * 86_400, edited_at=now))
    contents = world.rows("SELECT content FROM runs ORDER BY position")
    assert contents == [("busy",), ("next",), ("third",)]
    release.set()


@told_of_deletions
async def test_overheard_talk_follows_its_edits_and_deletions(world, im):
    world.channels[im.kind]["overhear"] = 5
    group = im.group()
    await world.start()
    secret, wrong = [await im.say(im.member, text, group=group) for text in ("hunter2", "at 5")]
    await eventually(lambda: len(world.rows("SELECT 1 FROM overheard")) == 2)
    await im.delete(secret)
    await im.edit(wrong, "at 6")
    await eventually(lambda: world.rows("SELECT text FROM overheard") == [("at 6",)])
