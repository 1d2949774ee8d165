"""What is particular to Telegram."""

import asyncio
from collections.abc import AsyncIterator

import pytest

from sayso.channels.commands import MENU
from sayso.channels.markup import Part
from sayso.channels.port import ChannelError, MessageGone, Misconfigured, Moved, Quote
from sayso.runtime.core.values import Address
from sayso.testing.recorder import Recorder
from tests.fakes.receiver import recording
from tests.fakes.telegram import USERNAME, FakeTelegram


@pytest.fixture
async def telegram() -> AsyncIterator[FakeTelegram]:
    async with FakeTelegram() as fake:
        yield fake


@pytest.fixture
async def bot(telegram: FakeTelegram) -> AsyncIterator[Recorder]:
    async with recording(telegram) as recorder:
        await recorder.start()
        yield recorder


async def test_only_what_waited_is_backlog(telegram):
    user = telegram.user(1)
    for number in range(230):
        await telegram.say(user, str(number))

    async with recording(telegram) as bot:
        await bot.start()
        waited = [await bot.next() for _ in range(230)]
        live = await bot.hear(await telegram.say(user, "now"))

    assert [incoming.text for incoming in waited] == [str(number) for number in range(230)]
    assert all(incoming.backlog for incoming in waited)
    assert not live.backlog


async def test_a_click_does_not_wait_behind_the_messages_of_its_batch(telegram, bot):
    user = telegram.user(1)
    card = await bot.post(await bot.hear(await telegram.say(user, "hi")), "May I?", buttons=True)
    bot.storing.clear()

    clicking = asyncio.gather(
        telegram.say(user, "before"),
        telegram.click(user, card, "Deny"),
        telegram.say(user, "after"),
    )

    assert [(await bot.next()).text for _ in range(2)] == ["before", "after"]
    assert (len(bot.clicks), telegram.unacknowledged) == (1, 3)
    bot.storing.set()
    assert (await clicking)[1] == "Noted <no:1>"


@pytest.mark.parametrize(
    ("typed", "text", "addressed"),
    [
        ("/stop", "/stop", True),
        (f"/deny@{USERNAME.upper()} not now", "/deny not now", True),
        (f"😀 ask @{USERNAME} about it", "😀 ask about it", True),
        (f"@{USERNAME}_two hello", f"@{USERNAME}_two hello", False),
        (f"pat@{USERNAME}.example", f"pat@{USERNAME}.example", False),
        ("/etc/hosts is wrong", "/etc/hosts is wrong", False),
    ],
)
async def test_what_addresses_the_bot_in_a_group(telegram, bot, typed, text, addressed):
    incoming = await bot.hear(await telegram.say(telegram.user(1), typed, group=telegram.group()))

    assert (incoming.text, incoming.addressed) == (text, addressed)


async def test_service_messages_and_other_bots_commands_are_skipped(telegram, bot):
    user, group = telegram.user(1), telegram.group()
    await telegram.say(user, "/stop@another_bot", group=group)
    telegram.push(a_future_kind={"id": 1})
    await telegram.open_thread(user, group, "A topic")
    await telegram.say(user, "this one")

    assert (await bot.next()).text == "this one"


async def test_a_reply_quotes_its_selection_and_makes_no_topic(telegram, bot):
    group = telegram.group()
    earlier = await telegram.say(telegram.user(1), "one two three", group=group)
    reply = await telegram.say(telegram.user(2), "why", reply_to=earlier)
    reply.wire["quote"] = {"text": "two", "position": 4}

    incoming = await bot.hear(reply)

    text = "one two three\n[The reply is about this part: two]"
    assert incoming.reply_to == Quote(earlier.id, "User 1", text)
    assert (incoming.address, incoming.addressed) == (Address("test", group), False)


async def test_a_group_that_became_a_supergroup_names_its_new_id(telegram, bot):
    old, new = Address("test", "-55"), telegram.group()
    before = await bot.channel.send(old, Part("Before"), (), key="a", doubtful=False)
    telegram.migrated[old.chat] = new

    with pytest.raises(Moved) as moved:
        await bot.channel.send(old, Part("After"), (), key="b", doubtful=False)
    with pytest.raises(MessageGone):
        await bot.channel.edit(old, before, Part("Not this one"), ())

    assert moved.value.chat == new


async def test_the_menu_is_set(telegram, bot):
    assert await telegram.until(lambda: telegram.commands) == list(MENU)


@pytest.mark.parametrize("token", ["no-colon", "abc:def"])
async def test_a_malformed_token_is_reported_by_listen(telegram, token):
    async with recording(telegram, token=token) as bot:
        with pytest.raises(Misconfigured, match="BotFather"):
            await bot.start()


async def test_a_webhook_is_named_and_left_alone(telegram):
    telegram.webhook = True

    async with recording(telegram) as bot:
        with pytest.raises(Misconfigured, match="deleteWebhook"):
            await bot.start()


async def test_a_second_poller_is_named(telegram, bot):
    await telegram.until(lambda: any(call.fields.get("timeout") == "25" for call in telegram.calls))

    async with recording(telegram) as rival:
        await rival.start()
        with pytest.raises(ChannelError, match="another program is polling"):
            await bot.ended()


async def test_the_address_behind_a_link_is_kept(telegram, bot):
    said = await telegram.say(telegram.user(1), "😀 compare this with https://b.example now")
    said.wire["entities"] = [
        {"type": "text_link", "offset": 11, "length": 4, "url": "https://a.example/"},
        {"type": "url", "offset": 21, "length": 17},
    ]

    incoming = await bot.hear(said)

    assert incoming.text == "😀 compare this (https://a.example/) with https://b.example now"


async def test_a_rich_message_is_read_though_it_has_no_text(telegram, bot):
    def paragraph(*text):
        return {"type": "paragraph", "text": list(text)}

    mention = {"type": "mention", "text": f"@{USERNAME}", "username": USERNAME}
    link = {"type": "url", "text": {"type": "bold", "text": "this"}, "url": "https://a.example/"}
    photo = {"type": "photo", "photo": [{"file_id": "P", "width": 9}], "caption": {"text": "Load"}}
    blocks = [
        paragraph(mention, " check ", link),
        {"type": "divider"},
        {"type": "list", "items": [{"label": "1.", "blocks": [paragraph("disk")]}]},
        {"type": "table", "cells": [[{"text": "a"}, {}, {"text": "c"}], [{"text": "d"}]]},
        {"type": "details", "summary": "More", "blocks": [photo]},
    ]
    said = await telegram.say(telegram.user(1), "", group=telegram.group())
    del said.wire["text"]
    said.wire["rich_message"] = {"blocks": blocks}

    incoming = await bot.hear(said)

    assert incoming.text == "check this (https://a.example/)\n1. disk\na |  | c\nd\nMore\nLoad"
    assert incoming.addressed
    assert [file["ref"] for file in incoming.files] == ["P"]


async def test_a_reply_to_another_chat_or_topic_is_quoted(telegram, bot):
    said = await telegram.say(telegram.user(1), "is this true?")
    origin = {"type": "channel", "chat": {"id": -5, "title": "News"}, "message_id": 7}
    said.wire["external_reply"] = {"origin": origin, "message_id": 7}
    said.wire["quote"] = {"text": "It rains.", "position": 0}

    assert (await bot.hear(said)).reply_to == Quote(said.id, "News", "It rains.")
