"""What is particular to Discord."""

import asyncio
import time
from collections.abc import AsyncIterator

import pytest

from sayso.channels.commands import MENU
from sayso.channels.discord import connection
from sayso.channels.markup import Part
from sayso.channels.port import ChannelError, MessageGone, Misconfigured
from sayso.runtime.core.values import Address
from sayso.testing.recorder import Recorder
from tests.fakes.discord import BOT_ROLE, FakeDiscord
from tests.fakes.receiver import recording


@pytest.fixture
async def discord() -> AsyncIterator[FakeDiscord]:
    async with FakeDiscord() as fake:
        fake.group()
        yield fake


@pytest.fixture
async def bot(discord: FakeDiscord) -> AsyncIterator[Recorder]:
    async with recording(discord) as recorder:
        await recorder.start()
        yield recorder


async def test_a_thread_is_opened_once_and_only_when_needed(discord, bot):
    said = await discord.say(discord.user(1), "fix\nthe build", group=discord.group(), mention=True)
    incoming = await bot.hear(said)
    assert said.id not in discord.channels

    await asyncio.gather(
        bot.channel.typing(incoming.address, incoming.id, on=True), bot.post(incoming, "On it.")
    )

    assert discord.channels[said.id]["name"] == "fix the build"
    assert sum(call.method.endswith("/threads") for call in discord.calls) == 1
    assert [post.text for post in discord.answers(said)] == ["On it."]


async def test_an_archived_thread_is_found_after_a_restart(discord):
    user, group = discord.user(1), discord.group()
    thread = await discord.open_thread(user, group, "Old")
    await discord.say(user, "missed", group=group, thread=thread)
    discord.channels[thread]["thread_metadata"]["archived"] = True
    address = Address("test", group, thread)

    async with recording(discord) as bot:
        await bot.start()
        [missed] = [incoming async for incoming in bot.channel.history(address, thread)]
        assert (await bot.post(missed, "Found")).thread == thread
        live = await bot.hear(await discord.say(user, "thanks", group=group, thread=thread))

    assert (missed.text, live.address) == ("missed", address)


async def test_without_the_right_to_open_threads_the_answer_goes_in_the_channel(discord, bot):
    discord.may_open_threads = False
    said = await discord.say(discord.user(1), "hi", group=discord.group(), mention=True)
    incoming = await bot.hear(said)

    post = await bot.post(incoming, "Hel")
    await bot.channel.edit(incoming.address, post.id, Part("Hello"), ())

    assert (post.chat, post.thread, post.text) == (discord.group(), None, "Hello")


async def test_asking_about_an_unknown_channel_does_not_reorder(discord, bot):
    user = discord.user(1)
    await discord.say(user, "first", group=discord.group(2))
    await discord.say(user, "second")

    assert [(await bot.next()).text for _ in range(2)] == ["first", "second"]


async def test_other_peoples_mentions_become_names(discord, bot):
    said = await discord.say(discord.user(1), f"ask <@{discord.user(2)}> now", mention=True)

    assert (await bot.hear(said)).text == "ask @User 2 now"


async def test_without_the_content_intent_mentions_work_and_one_warning_says_so(discord, caplog):
    discord.content_intent = False
    user, group = discord.user(1), discord.group()

    async with recording(discord) as bot:
        await bot.start()
        await bot.stop()
        await bot.start()
        await discord.say(user, "hidden", group=group)
        await discord.say(user, "shown", group=group, mention=True)
        assert (await bot.next()).text == "shown"

    assert caplog.text.count("Message Content Intent") == 1


async def test_a_resumed_session_replays_the_gap(discord, bot):
    await discord.drop_connections()

    incoming = await bot.hear(await discord.say(discord.user(1), "in the gap"))

    assert (incoming.text, discord.sessions, discord.resumes) == ("in the gap", 1, 1)


async def test_a_refused_resume_ends_listening_without_a_new_session(discord, bot):
    discord.expire()
    await discord.drop_connections()

    with pytest.raises(ChannelError, match="events were missed"):
        await bot.ended()

    assert discord.sessions == 1
    with pytest.raises(ChannelError, match="not connected"):
        await bot.channel.typing(Address("test", discord.group()), "1", on=True)


async def test_a_connection_that_keeps_dropping_is_left_to_the_backoff(discord, bot):
    await discord.drop_connections()
    await discord.connected()
    await discord.drop_connections()

    with pytest.raises(ChannelError, match="keeps dropping"):
        await bot.ended()


async def test_a_gateway_that_fails_at_first_is_an_ordinary_error(discord):
    async with recording(discord, gateway_url=discord.url.replace("http", "ws") + "/no") as bot:
        with pytest.raises(ChannelError, match="could not be reached"):
            await bot.start()


async def test_with_only_an_api_base_that_server_names_the_gateway(discord):
    async with recording(discord, gateway_url=None) as bot:
        await bot.start()
        assert discord.online


async def test_two_channels_cannot_use_different_servers(discord, bot):
    async with recording(discord, api_base=f"{discord.url}/other") as other:
        with pytest.raises(Misconfigured, match="same `api_base`"):
            await other.start()


async def test_the_menu_is_set_once(discord, bot):
    await bot.stop()
    await bot.start()

    assert discord.commands == list(MENU)
    assert sum(call.method.startswith("PUT") for call in discord.calls) == 1


async def test_a_click_that_is_slow_to_store_is_deferred_and_then_answered(
    discord, bot, monkeypatch
):
    monkeypatch.setattr(connection, "ANSWER_SECONDS", 0.01)
    user = discord.user(1)
    card = await bot.post(await bot.hear(await discord.say(user, "hi")), "May I?", buttons=True)
    bot.storing.clear()

    clicking = asyncio.create_task(discord.click(user, card, "Approve"))
    await discord.until(lambda: discord.calls[-1].method.endswith("/callback"))
    bot.storing.set()

    assert await clicking == "Noted <yes:1>"


async def test_a_short_wait_is_sat_out(discord, bot):
    incoming = await bot.hear(await discord.say(discord.user(1), "hi"))
    discord.fail_next("rate_limit", wait=0.3)
    began = time.monotonic()

    post = await bot.post(incoming, "Hello")

    assert post.at - began >= 0.29
    assert discord.messages() == [post]


async def test_a_message_in_an_archived_thread_must_be_sent_anew(discord, bot):
    said = await discord.say(discord.user(1), "deploy", group=discord.group(), mention=True)
    incoming = await bot.hear(said)
    card = await bot.post(incoming, "May I?", buttons=True)
    discord.channels[said.id]["thread_metadata"]["archived"] = True

    with pytest.raises(MessageGone):
        await bot.channel.edit(incoming.address, card.id, Part("Expired"), ())

    assert (await bot.post(incoming, "Expired")).thread == said.id


async def test_a_mention_of_the_bots_role_counts_when_read_back_too(discord):
    await discord.say(discord.user(1), f"<@&{BOT_ROLE}> missed", group=discord.group())

    async with recording(discord) as bot:
        await bot.start()
        [missed] = [one async for one in bot.channel.history(Address("test", discord.group()), "1")]

    assert (missed.text, missed.addressed) == ("missed", True)
