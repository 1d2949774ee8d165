"""What Telegram delivers in pieces is one turn, and no crash loses or repeats a piece."""

import json

import pytest

from sayso.channels.telegram import updates
from tests.fakes.platform import Upload
from tests.support.api import eventually


@pytest.fixture
async def im(world, monkeypatch):
    monkeypatch.setattr(updates, "QUIET_SECONDS", 3600)  # Until a test lets the time pass.
    return await world.platform("telegram")


def turns(world):
    found = world.rows("SELECT content, attachments FROM runs ORDER BY created_at")
    return [(text, [file["name"] for file in json.loads(files)]) for text, files in found]


async def test_an_album_is_one_turn_across_a_restart_and_holds_up_no_other_chat(
    world, im, monkeypatch
):
    await world.start()
    group = {"group": im.group(), "album": "a"}
    await im.say(im.admin, "", files=[Upload("1.txt")], **group)
    await im.say(im.member, "aside")
    await im.wait_for(lambda post: post.text == "echo: aside")
    assert im.unacknowledged == 2
    await world.start()
    await im.say(im.admin, "compare", files=[Upload("2.txt")], mention=True, **group)
    await im.say(im.admin, "please", group=im.group(), mention=True)
    monkeypatch.setattr(updates, "QUIET_SECONDS", 0)
    await im.until(lambda: not im.unacknowledged)
    assert turns(world) == [("aside", []), ("compare", ["1.txt", "2.txt"]), ("please", [])]

    await im.say(im.admin, "", files=[Upload("late.txt")], **group)
    await eventually(lambda: turns(world)[3:] == [("", ["late.txt"])])


async def test_pieces_stored_but_not_acknowledged_come_again_with_a_new_one(world, im, monkeypatch):
    monkeypatch.setattr(updates, "QUIET_SECONDS", 0)
    first = await im.say(im.admin, "look", files=[Upload("1.txt")], album="a")
    second = await im.say(im.admin, "", files=[Upload("2.txt")], album="a")
    await world.start()
    await im.until(lambda: not im.unacknowledged)
    await world.stop()
    for post in (first, second):
        im.push(message=post.wire)
    await im.say(im.admin, "", files=[Upload("3.txt")], album="a")
    await world.start()
    await im.until(lambda: not im.unacknowledged)
    assert turns(world) == [("look", ["1.txt", "2.txt"]), ("", ["3.txt"])]


async def test_a_long_text_that_the_app_cut_is_joined_but_a_command_is_not(world, im, monkeypatch):
    monkeypatch.setattr(updates, "QUIET_SECONDS", 0)
    for text in ("a" * 4096, "the rest", "b" * 4096, "/whoami"):
        (await im.say(im.admin, text)).wire["date"] = 2_000_000_000
    await world.start()
    await im.wait_for(lambda post: "You are an admin" in post.text)
    assert turns(world) == [("a" * 4096 + "\nthe rest", []), ("b" * 4096, [])]


async def test_a_forwarded_album_keeps_the_caption_of_each_piece(world, im, monkeypatch):
    for caption in ("", "second", "third"):
        post = await im.say(im.admin, caption, files=[Upload("a.txt")], album="a")
        post.wire["forward_origin"] = {"type": "channel", "date": 1, "chat": {"title": "News"}}
    monkeypatch.setattr(updates, "QUIET_SECONDS", 0)
    await world.start()
    await im.wait_for(lambda post: "News: third" in post.text and "News: second" in post.text)
    assert turns(world) == [("", ["a.txt"] * 3)]
