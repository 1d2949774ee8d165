"""Whatever a message shows reaches the model, wherever the message stands."""

import asyncio

import pytest

from sayso.channels.quotes import with_shared
from sayso.channels.telegram import local_files
from sayso.runtime.ports.services import Unfetchable
from tests.fakes.discord import FakeDiscord
from tests.fakes.model import Reply, texts
from tests.fakes.platform import Upload
from tests.fakes.receiver import recording
from tests.fakes.slack import FakeSlack
from tests.fakes.telegram import TOKEN, FakeTelegram

URL = "https://a.example/x"
PLACE = {"location": {"latitude": 1.5, "longitude": 2}}
LINK = [{"type": "text_link", "offset": 0, "length": 3, "url": URL}]
MERGED = [[{"text": "a", "rowspan": 2}, {"text": "b", "colspan": 2}], [{"text": "c"}, {}]]


def quoting(text, offset, length, kind="blockquote"):
    return {"text": text, "entities": [{"type": kind, "offset": offset, "length": length}]}


TELEGRAM = [
    (quoting("😀\na\nb\nmine", 3, 3), "😀\n> a\n> b\nmine"),
    (quoting("he:no!mine", 3, 3, "expandable_blockquote"), "he:\n> no!\nmine"),
    ({"rich_message": {"blocks": [{"type": "blockquote", "blocks": [{"text": "a"}]}]}}, "> a"),
    (PLACE, "[Location: 1.5, 2]"),
    (PLACE | {"venue": {"title": "Cafe", "address": "1 Road"}}, "[Venue: Cafe, 1 Road]"),
    ({"contact": {"first_name": "Ann", "phone_number": "+1"}}, "[Contact: Ann +1]"),
    ({"dice": {"emoji": "🎲", "value": 4}}, "[Dice: 🎲, 4]"),
    (
        {"poll": {"question": "Go?", "options": [{"text": "a", "voter_count": 2}, {"text": "b"}]}},
        "[Poll: Go? a (votes: 2) / b]",
    ),
    (
        {"checklist": {"title": "Trip", "tasks": [{"id": 1, "text": "a", "completion_date": 9}]}},
        "[Checklist: Trip]\n[x] a",
    ),
    ({"caption": "see it", "caption_entities": LINK}, f"see ({URL}) it"),
    ({"text": "1 2", "entities": [{"type": "strikethrough", "offset": 0, "length": 1}]}, "~~1~~ 2"),
    ({"text": "Hi", "link_preview_options": {"url": URL}}, URL),
    ({"reply_markup": {"inline_keyboard": [[{"text": "Open", "url": URL}]]}}, f"Open ({URL})"),
    ({"story": {"chat": {"title": "News"}, "id": 1}}, "cannot see: News"),
    ({"rich_message": {"blocks": [{"type": "table", "cells": MERGED}]}}, "a | b | b\na | c |"),
]


def mrkdwn(text):
    return {"type": "mrkdwn", "text": text}


def rich(kind, *elements, **more):
    return {"type": "rich_text", "elements": [{"type": kind, "elements": elements, **more}]}


def running(*elements):
    return {"type": "rich_text_section", "elements": elements}


OPEN = {"type": "button", "text": {"type": "plain_text", "text": "Open"}, "url": URL, "value": "v"}
LOW, HIGH = ({"text": mrkdwn(text), "value": "id"} for text in ("Low", "High"))


def control(kind, **fields):
    return {"type": "actions", "elements": [{"type": kind, **fields}]}


BLOCKS = [
    (control("checkboxes", options=[LOW, HIGH], initial_options=[LOW]), "High\n[Selected: Low]"),
    (control("static_select", options=[LOW], initial_option=LOW), "Low\n[Selected: Low]"),
    (control("users_select", initial_user="U000001"), "[Selected: @User 1]"),
    (control("multi_channels_select", initial_channels=["C1", "C2"]), "[Selected: #C1, #C2]"),
    (control("datetimepicker", initial_date_time=60), "[Selected: 1970-01-01 00:01 UTC]"),
    (rich("rich_text_quote", {"type": "text", "text": "a\nb"}), "> a\n> b"),
    ({"type": "section", "text": mrkdwn("a &gt; b"), "fields": [mrkdwn("c")]}, "a > b\nc"),
    ({"type": "header", "text": {"type": "plain_text", "text": "<ms>"}}, "<ms>"),
    ({"type": "actions", "elements": [OPEN]}, f"[Button: Open ({URL})]"),
    ({"type": "image", "alt_text": "Load", "image_url": URL}, f"[Image: Load, {URL}]"),
    ({"type": "context", "elements": [mrkdwn(f"<{URL}|log>")]}, f"log ({URL})"),
    ({"type": "table", "rows": [[{"type": "raw_text", "text": "a"}] * 2]}, "a | a"),
    ({"type": "card", "title": mrkdwn("Title"), "body": mrkdwn("Body")}, "Title\nBody"),
    (rich("rich_text_section", {"type": "link", "text": "log", "url": URL}), f"log ({URL})"),
    (
        rich("rich_text_list", running({"type": "user", "user_id": "U000001"}), style="ordered"),
        "1. @User 1",
    ),
]
CARD = {"title": "Disk", "title_link": URL, "fields": [{"title": "Use", "value": "91%"}]}

EMBED = {
    "author": {"name": "Monitor"},
    "title": "Disk",
    "url": URL,
    "fields": [{"name": "Since", "value": "<t:0:R>"}],
    "footer": {"text": "prod"},
}
SECTION = {
    "type": 9,
    "components": [{"type": 10, "content": "Disk full"}],
    "accessory": {"type": 2, "style": 5, "label": "Open", "url": URL},
}
MENU = {"type": 3, "custom_id": "m", "options": [{"label": "Mute", "value": "1"}]}
GALLERY = {"type": 12, "items": [{"media": {"url": URL}, "description": "Load"}]}
DISCORD = [
    ({"embeds": [EMBED]}, f"Monitor\nDisk ({URL})\nSince: 1970-01-01 00:00:00 UTC\nprod"),
    ({"components": [{"type": 17, "components": [SECTION]}]}, f"Disk full\n[Button: Open ({URL})]"),
    ({"components": [{"type": 1, "components": [MENU]}]}, "[Menu: Mute]"),
    ({"components": [GALLERY]}, f"[Image: Load, {URL}]"),
    ({"sticker_items": [{"id": "1", "name": "Wave", "format_type": 3}]}, "[Sticker: Wave]"),
]


async def test_telegram_sent_forwarded_and_replied_to():
    async with FakeTelegram() as fake, recording(fake) as bot:
        await bot.start()
        user = fake.user(1)
        for fields, shown in TELEGRAM:
            sent = await fake.say(user, "")
            sent.wire |= fields
            incoming = await bot.hear(sent)
            assert shown in with_shared(incoming.text, incoming.shared)
            reply = await bot.hear(await fake.say(user, "why?", reply_to=sent))
            assert shown in reply.reply_to.text

        for fields, _ in TELEGRAM:
            (await fake.forward(user, "")).wire |= fields
        forwards = await bot.next()
        assert forwards.text == ""
        for quote, (_, shown) in zip(forwards.shared, TELEGRAM, strict=True):
            assert shown in quote.text

        inline = await fake.say(user, f"/stop {URL}")
        inline.wire["via_bot"] = {"first_name": "Wiki"}
        incoming = await bot.hear(inline)
        assert (incoming.text, incoming.shared[0].text) == ("", f"/stop {URL}")


async def test_slack_shared_linked_and_earlier_in_the_thread():
    async with FakeSlack() as fake, recording(fake) as bot:
        await bot.start()
        user, group = fake.user(1), fake.group()
        event = {"type": "message", "user": user, "channel": group, "ts": "1.000001", "text": "x"}
        cases = [({"blocks": [block]}, shown) for block, shown in BLOCKS]
        cases.append(({"text": "Alert", "attachments": [CARD]}, f"Disk ({URL})\nUse: 91%"))
        untitled = {"title": "Alert", "fields": [{"value": "db1"}, {"title": "", "value": 0}]}
        cases.append(({"attachments": [untitled]}, "Alert\ndb1\n0"))
        for fields, shown in cases:
            for kind in ("is_share", "is_msg_unfurl"):
                shared = {kind: True, "message_blocks": [{"message": fields}]}
                await fake.push(event | {"attachments": [shared]})
                incoming = await bot.next()
                assert (incoming.text, incoming.forwards) == ("x", kind == "is_share")
                assert shown in incoming.shared[0].text

            root = await fake.say(fake.other_bot, "", group=group)
            root.wire |= fields
            asked = await bot.hear(await fake.say(user, "why?", group=group, thread=root.id))
            [quote] = await bot.channel.thread(asked, 10)
            assert shown in quote.text and fields.get("text", "") in quote.text


async def test_slack_waits_for_the_preview_of_a_linked_message():
    async with FakeSlack() as fake, recording(fake) as bot:
        await bot.start()
        post = await fake.say(fake.user(1), "hello")
        await bot.hear(post)
        post.wire["text"] = "see <https://a.slack.com/archives/C1/p1700000000000100>"
        await fake.push(post.wire | {"channel": "D000001"})
        files = [{"id": "F1", "name": "log.txt"}]
        await fake.unfurl(post, {"is_msg_unfurl": True, "text": "Disk full", "files": files})

        [quote] = (await bot.next()).shared
        assert (quote.text, quote.files[0]["name"]) == ("Disk full", "log.txt")


async def test_discord_sent_forwarded_replied_to_and_earlier_in_the_thread():
    async with FakeDiscord() as fake:
        user, group = fake.user(1), fake.group()
        async with recording(fake) as bot:
            await bot.start()
            for fields, shown in DISCORD:
                sent = await fake.show(user, fields, group=group)
                incoming = await bot.hear(sent)
                assert (incoming.text, incoming.shared[0].text) == ("", shown)

                forward = await fake.forward(user, fields, group=group)
                comment = await fake.say(user, "look", group=group, mention=True)
                incoming = await bot.next()
                assert (incoming.id, incoming.text, incoming.addressed) == (
                    comment.id,
                    "look",
                    True,
                )
                assert incoming.shared[0].text == shown

                for post in (sent, forward):
                    reply = await bot.hear(await fake.say(user, "why?", reply_to=post))
                    assert shown in reply.reply_to.text
                    asked = await bot.hear(await fake.say(user, "so?", group=group, thread=post.id))
                    assert shown in (await bot.channel.thread(asked, 10))[0].text


async def test_a_discord_forward_and_comment_that_were_missed_are_one_turn(world):
    im = await world.platform("discord")
    await world.start()
    await im.connected()
    await im.say(im.admin, "hello")
    await im.wait_for(lambda post: "hello" in post.text)
    await world.stop()
    im.expire()
    await im.forward(im.admin, {"content": f"Visit {URL}"})
    await im.say(im.admin, "translate")
    await world.start()
    await im.wait_for(lambda post: URL in post.text and "translate" in post.text)
    assert world.rows("SELECT content, outside, links FROM runs ORDER BY created_at")[1:] == [
        ("translate", 1, "[]")
    ]


@pytest.mark.parametrize("in_group", [False, True])
@pytest.mark.parametrize("late", [False, True])
async def test_a_telegram_comment_and_its_forwards_get_one_answer(world, late, in_group):
    im = await world.platform("telegram")
    await world.start()
    where = {"group": im.group() if in_group else None}
    world.model.on("translate", Reply("never", before=asyncio.Event()) if late else Reply("Voilà"))
    comment = await im.say(im.admin, "translate", mention=in_group, **where)
    if late:
        await world.model.asked("translate")
        world.model.on("translate", Reply("Voilà"))
    for text in ("first", URL):
        (await im.forward(im.admin, text, **where)).wire["date"] = comment.wire["date"]

    await im.wait_for(lambda post: post.text == "Voilà")
    await world.all_sent()
    assert [post.text for post in im.messages()] == ["Voilà"]
    seen = texts(world.model.requests[-1], "user")[-1]
    assert f"> Forwarded from Eve: first\n> Forwarded from Eve: {URL}" in seen
    assert world.rows("SELECT outside, links FROM runs WHERE status = 'COMPLETED'") == [(1, "[]")]


async def test_a_comment_under_a_channels_post_is_answered_there_also_after_a_restart(world):
    im = await world.platform("telegram")
    await world.start()
    post = im.publish(im.group(), "Prices rise")
    comment = await im.say(im.member, "again?", reply_to=post)
    await im.say(im.admin, "why?", reply_to=comment, mention=True)
    answer = await im.wait_for(lambda one: "News: Prices rise" in one.text)
    await world.all_sent()
    await world.start()
    await im.say(im.admin, "and then", reply_to=answer)
    second = await im.wait_for(lambda one: "and then" in one.text)
    assert [one.wire["message_thread_id"] for one in (answer, second)] == [int(post.id)] * 2
    assert len(world.rows("SELECT id FROM sessions")) == 1


async def test_a_local_bot_api_server_gives_only_the_bots_own_files(tmp_path):
    (private := tmp_path / "private.txt").write_text("private")
    async with FakeTelegram() as fake, recording(fake) as bot:
        fake.local = tmp_path
        await bot.start()
        [file] = (await bot.hear(await fake.say(fake.user(1), "", files=[Upload("a.txt")]))).files
        assert await bot.channel.download(file, 100) == b"some words"
        with pytest.raises(Unfetchable, match="too large"):
            await bot.channel.download(file, 3)

        [path] = (tmp_path / TOKEN / "documents").iterdir()
        path.unlink()
        path.symlink_to(private)
        with pytest.raises(Unfetchable, match="cannot read"):
            await bot.channel.download(file, 100)

    for path in (private, f"{tmp_path}/{TOKEN}/../private.txt", f"{tmp_path}/{TOKEN}/td.binlog"):
        with pytest.raises(Unfetchable, match="outside the bot's own folder"):
            local_files.inside_bot_folder(str(path), TOKEN)


async def test_a_slash_command_is_answered_where_the_bot_is_no_member(world):
    im = await world.platform("slack")
    await world.start()
    await im.connected()
    im.closed.add(group := im.group())
    await im.command(im.admin, "/whoami", group=group)
    await im.wait_for(lambda post: "You are an admin" in post.text, group)

    await im.command(im.admin, "/plan a trip", group=group)
    assert "Invite me" in im.acknowledgements[0]
    assert not world.rows("SELECT id FROM runs")
