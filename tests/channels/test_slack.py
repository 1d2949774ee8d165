"""What is particular to Slack."""

import logging
from collections.abc import AsyncIterator

import pytest

from sayso.channels.markup import Part
from sayso.channels.port import MessageGone, RateLimited
from sayso.channels.slack import parser
from sayso.runtime.core.values import Button
from sayso.testing.recorder import Recorder
from tests.fakes.receiver import recording
from tests.fakes.slack import FakeSlack


@pytest.fixture
async def slack() -> AsyncIterator[FakeSlack]:
    async with FakeSlack() as fake:
        yield fake


@pytest.fixture
async def bot(slack: FakeSlack) -> AsyncIterator[Recorder]:
    async with recording(slack) as recorder:
        await recorder.start()
        yield recorder


async def test_both_events_of_a_mention_are_equal_and_acknowledged_once_stored(slack, bot):
    bot.storing.clear()
    await slack.say(slack.user(1), "hello", group=slack.group(), mention=True)

    assert await bot.next() == await bot.next()
    assert slack.unacknowledged == 2
    bot.storing.set()
    await slack.until(lambda: slack.unacknowledged == 0)
    assert [call.method for call in slack.calls].count("users.info") == 1


async def test_events_that_we_skip_are_acknowledged_too(slack, bot):
    user, group = slack.user(1), slack.group()
    event = {"type": "message", "user": user, "channel": group, "ts": "1.000001", "text": "x"}
    await slack.push(event | {"subtype": "channel_join"})
    previewed = {"message": event | {"attachments": [{"from_url": "https://a.example"}]}}
    await slack.push(event | previewed | {"subtype": "message_changed", "previous_message": event})
    await slack.push(event | {"user": "USLACK", "channel": "D1", "text": "You were removed."})
    await slack.push({"type": "app_home_opened", "user": user})
    await slack.say(user, "this one")

    assert (await bot.next()).text == "this one"
    await slack.until(lambda: slack.unacknowledged == 0)


async def test_a_slow_name_neither_blocks_nor_reorders(slack, bot, monkeypatch):
    known, slow = slack.user(1), slack.user(2)
    await bot.hear(await slack.say(known, "hello"))
    monkeypatch.setattr(parser, "NAME_SECONDS", 0.1)
    slack.slow_users.add(slow)

    await slack.say(slow, "first", group=slack.group())
    await slack.say(known, "second", group=slack.group())

    first, second = await bot.next(), await bot.next()
    assert [(i.name, i.text) for i in (first, second)] == [(slow, "first"), ("User 1", "second")]


async def test_slacks_markup_is_read_as_it_was_typed(slack, bot):
    text = (
        f"<@{slack.bot}> tell <@{slack.user(2)}> in <#C1|ops> <!here>: "
        "<http://a.example|a.example> <mailto:p@a.example|p@a.example> "
        "<https://a.example/?x=1&amp;y=2> <https://b.example|the docs> &amp;lt;"
    )
    event = {"type": "message", "user": slack.user(1), "channel": "C1", "ts": "1.000001"}

    await slack.push(event | {"text": text})

    assert (await bot.next()).text == (
        "tell @User 2 in #ops @here: a.example p@a.example "
        "https://a.example/?x=1&y=2 the docs (https://b.example) &lt;"
    )


@pytest.mark.parametrize(
    ("name", "rest", "text"),
    [("/sayso", "", "/help"), ("/sayso", "/new", "/new"), ("/steer", "a < b", "/steer a < b")],
)
async def test_any_slash_command_is_understood(slack, bot, name, rest, text):
    await slack.slash(slack.user(1), name, rest)

    assert (await bot.next()).text == text


async def test_the_working_sign_is_taken_down(slack, bot):
    incoming = await bot.hear(await slack.say(slack.user(1), "hello"))

    await bot.channel.typing(incoming.address, incoming.id, on=True)
    assert slack.reactions == {(incoming.user, incoming.id)}
    await bot.channel.typing(incoming.address, incoming.id, on=False)
    assert slack.reactions == set()


async def test_a_wait_on_edits_holds_in_every_chat_but_not_for_posts(slack, bot):
    chats = [await bot.hear(await slack.say(slack.user(number), "hello")) for number in (1, 2)]
    posts = [await bot.post(incoming, "Preview") for incoming in chats]
    slack.fail_next("rate_limit", wait=30)

    for incoming, post in zip(chats, posts, strict=True):
        with pytest.raises(RateLimited):
            await bot.channel.edit(incoming.address, post.id, Part("More"), ())

    assert [call.method for call in slack.calls].count("chat.update") == 1
    assert (await bot.post(chats[0], "Still possible")).text == "Still possible"


async def test_a_thread_quotes_the_whole_of_our_own_long_answer(slack, bot):
    user, group = slack.user(1), slack.group()
    root = await bot.hear(await slack.say(user, "explain", group=group))
    await bot.post(root, "**Well**, " + "very " * 200 + "long")
    asked = await bot.hear(await slack.say(user, "why", group=group, thread=root.id))

    quotes = await bot.channel.thread(asked, 10)

    assert quotes[1].text == "Well, " + "very " * 200 + "long"


async def test_a_retired_socket_is_replaced_and_nothing_is_lost(slack, bot):
    await slack.ask_to_reconnect()
    await slack.until(lambda: [c.method for c in slack.calls].count("apps.connections.open") == 2)

    assert (await bot.hear(await slack.say(slack.user(1), "still there?"))).addressed


async def test_another_apps_oauth_settings_in_the_environment_change_nothing(
    slack, monkeypatch, tmp_path
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SLACK_CLIENT_ID", "1.2")
    monkeypatch.setenv("SLACK_CLIENT_SECRET", "unrelated")

    async with recording(slack) as bot:
        await bot.start()
        assert (await bot.hear(await slack.say(slack.user(1), "hello"))).text == "hello"


async def test_bolt_leaves_our_log_level_alone(slack, bot, caplog):
    caplog.set_level(logging.INFO, "sayso")

    await bot.hear(await slack.say(slack.user(1), "hello"))

    assert logging.getLogger("sayso").level == logging.INFO


async def test_a_thread_also_shows_a_status(slack, bot):
    incoming = await bot.hear(await slack.say(slack.user(1), "hello", group=slack.group()))

    for on, status in ((True, "is working…"), (False, "")):
        await bot.channel.typing(incoming.address, incoming.id, on=on)
        assert slack.statuses == {(slack.group(), incoming.id): status}


async def test_a_pasted_table_is_part_of_the_text(slack, bot):
    bold = {"type": "text", "text": "Host", "style": {"bold": True}}
    head = {"type": "rich_text", "elements": [{"type": "rich_text_section", "elements": [bold]}]}
    number = {"type": "raw_number", "value": 7.0, "text": "7"}
    rows = [[head, {"type": "raw_text", "text": "<ms>"}], [None, number]]
    pasted = {"fallback": "[no preview available]", "blocks": [{"type": "table", "rows": rows}]}
    preview = pasted | {"app_unfurl_url": "https://a.example"}
    event = {"type": "message", "user": slack.user(1), "channel": "C1", "ts": "1.000001"}

    await slack.push(event | {"text": "which is slow?", "attachments": [pasted, preview]})

    assert (await bot.next()).text == "which is slow?\nHost | <ms>\n | 7"


async def test_plain_blocks_cannot_replace_rich_ones_so_they_are_sent_anew(slack, bot):
    incoming = await bot.hear(await slack.say(slack.user(1), "hello"))
    post = await bot.post(incoming, "**Rich**")

    with pytest.raises(MessageGone):
        await bot.channel.edit(incoming.address, post.id, Part("Plain"), [Button("Yes", "yes:1")])


async def test_an_edit_leaves_room_for_emoji_to_be_stored_by_name(slack, bot):
    incoming = await bot.hear(await slack.say(slack.user(1), "hello"))
    post = await bot.post(incoming, "Preview")
    [part] = bot.channel.render("✅" * 400)

    await bot.channel.edit(incoming.address, post.id, part, ())
    assert post.text == "✅" * 400

    plain = await bot.channel.send(incoming.address, Part(part.plain), (), key="k", doubtful=False)
    assert [one.text for one in slack.messages() if one.id == plain] == ["✅" * 400]
