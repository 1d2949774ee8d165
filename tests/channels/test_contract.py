"""What our adapters must do, with their real SDKs against fake platforms."""

import asyncio
import traceback
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace

import pytest

from sayso.channels.markup import Part
from sayso.channels.port import (
    ChannelError,
    Incoming,
    MarkupRefused,
    Misconfigured,
    RateLimited,
)
from sayso.runtime.core.values import Address
from sayso.testing import ChannelContract, FileContract, GroupContract, RestartContract
from sayso.testing.recorder import BUTTONS, Recorder
from tests.fakes.discord import FakeDiscord
from tests.fakes.platform import Platform
from tests.fakes.receiver import recording
from tests.fakes.slack import FakeSlack
from tests.fakes.telegram import FakeTelegram

FAKES = {"telegram": FakeTelegram, "slack": FakeSlack, "discord": FakeDiscord}


def only(*kinds: str) -> pytest.MarkDecorator:
    return pytest.mark.parametrize("platform", kinds, indirect=True)


@pytest.fixture(params=FAKES)
async def platform(request: pytest.FixtureRequest) -> AsyncIterator[Platform]:
    async with FAKES[request.param]() as fake:
        fake.group()
        yield fake
    assert fake.violations == []


@pytest.fixture
async def bot(platform: Platform) -> AsyncIterator[Recorder]:
    async with recording(platform) as recorder:
        await recorder.start()
        yield recorder


@pytest.fixture
async def hello(platform: Platform, bot: Recorder) -> Incoming:
    return await bot.hear(await platform.say(platform.user(1), "hello"))


class TestThePublicContract(ChannelContract, GroupContract, FileContract, RestartContract):
    """What a channel from another package can run too."""


async def test_a_reply_to_the_bot_names_it_as_the_author(platform, bot, hello):
    group = platform.group()
    card = await bot.post(replace(hello, address=Address("test", group)), "May I?")

    reply = await bot.hear(await platform.say(platform.user(2), "!approve", reply_to=card))

    assert (reply.reply_to.id, reply.reply_to.author) == (card.id, "Sayso")


async def test_no_other_bot_is_passed_on(platform, bot):
    await platform.say(platform.other_bot, "ping", group=platform.group(), mention=True)
    await platform.say(platform.user(1), "a person")

    assert (await bot.next()).text == "a person"


async def test_a_burst_may_share_a_commit(platform, bot):
    bot.storing.clear()
    await asyncio.gather(*(platform.say(platform.user(n % 7), str(n)) for n in range(60)))

    assert [(await bot.next()).text for _ in range(60)] == [str(n) for n in range(60)]


async def test_a_native_command_reads_like_a_typed_one(platform, bot):
    user, group = platform.user(1), platform.group()
    await platform.command(user, "/deny too risky & late")
    await platform.command(user, "/stop", group=group)

    direct, public = await bot.next(), await bot.next()

    assert direct.text == "/deny too risky & late"
    assert direct.address == Address("test", user, private=True)
    assert (public.text, public.address, public.addressed) == (
        "/stop",
        Address("test", group),
        True,
    )
    assert direct.in_history != bot.channel.abilities.catches_up


async def test_typing_shows_and_may_be_repeated(platform, bot, hello):
    for on in (True, True, False, False):
        await bot.channel.typing(hello.address, hello.id, on=on)

    assert set(platform.typing) == {(hello.user, None)}


async def test_a_long_wait_is_handed_to_the_caller(platform, bot, hello):
    platform.fail_next("rate_limit", wait=45)

    with pytest.raises(RateLimited) as limited:
        await bot.post(hello, "Hello")

    assert limited.value.wait == 45


@only("telegram", "slack")
async def test_no_call_is_made_during_a_wait_and_other_chats_go_on(platform, bot, hello):
    other = await bot.hear(await platform.say(platform.user(2), "hello"))
    platform.fail_next("rate_limit", wait=45)

    for _ in range(2):
        with pytest.raises(RateLimited):
            await bot.post(hello, "Held")
    await bot.post(other, "Free")

    assert [call.fields["text"] for call in platform.calls if "text" in call.fields] == [
        "Held",
        "Free",
    ]


@pytest.mark.parametrize(("failure", "posted"), [("server_error", 0), ("lost_reply", 1)])
async def test_a_passing_failure_is_reported_and_not_retried(platform, bot, hello, failure, posted):
    platform.fail_next(failure)

    with pytest.raises(ChannelError) as failed:
        await bot.post(hello, "Hello")

    assert type(failed.value) is ChannelError
    assert len(platform.messages()) == posted


@only("telegram", "slack")
async def test_refused_markup_can_go_again_as_plain_text(platform, bot, hello):
    [part] = bot.channel.render("**a** < b")
    platform.fail_next("refused_markup", times=2)

    with pytest.raises(MarkupRefused):
        await bot.channel.send(hello.address, part, BUTTONS, key="k", doubtful=False)
    await bot.channel.send(hello.address, Part(part.plain), BUTTONS, key="k", doubtful=False)

    [post] = platform.messages()
    assert (post.text, post.buttons) == ("a < b", ["Approve", "Deny"])


@only("slack", "discord")
@pytest.mark.parametrize("in_group", [False, True], ids=["direct", "thread"])
async def test_a_doubtful_send_updates_the_message_that_arrived(platform, bot, in_group):
    group = platform.group() if in_group else None
    address = (await bot.hear(await platform.say(platform.user(1), "hi", group=group))).address
    await bot.channel.send(address, Part("Another"), (), key="other", doubtful=True)
    platform.fail_next("lost_reply")
    with suppress(ChannelError):
        await bot.channel.send(address, Part("Half an ans"), (), key="k", doubtful=False)

    sent = await bot.channel.send(address, Part("The answer"), BUTTONS, key="k", doubtful=True)

    other, post = platform.messages()
    assert other.text == "Another"
    assert (post.id, post.text, post.buttons) == (sent, "The answer", ["Approve", "Deny"])


@only("telegram", "slack")
async def test_what_was_not_stored_is_not_acknowledged_and_comes_again(platform, bot):
    bot.error = OSError("disk full")
    said = await platform.say(platform.user(1), "keep this")
    await bot.hear(said)
    with pytest.raises(OSError):
        await bot.ended()
    assert platform.unacknowledged == 1

    bot.error = None
    await bot.start()

    assert (await bot.hear(said)).backlog
    await platform.until(lambda: platform.unacknowledged == 0)


@only("slack", "discord")
async def test_history_gives_what_was_missed_as_it_would_have_come(platform, bot):
    user, group = platform.user(1), platform.group()
    root = await bot.hear(await platform.say(user, "start", group=group, mention=True))
    await bot.post(root, "Started.")
    thread = root.address.thread
    live = await bot.hear(await platform.say(user, "go on", group=group, thread=thread))
    direct = await bot.hear(await platform.say(user, "hello"))
    await bot.stop()
    for number in range(250):
        await platform.say(user, str(number))
    opener = await platform.say(user, "new topic", group=group, mention=True)
    platform.expire()
    await bot.start()

    async def since(place: Address, after: str) -> list[Incoming]:
        return [incoming async for incoming in bot.channel.history(place, after)]

    assert [i.text for i in await since(direct.address, direct.id)] == [str(n) for n in range(250)]
    assert await since(root.address, root.id) == [replace(live, backlog=True)]
    [missed] = await since(Address("test", group), root.id)
    assert (missed.address.thread, missed.opens_thread, missed.addressed) == (opener.id, True, True)
    assert await since(missed.address, missed.id) == []


@only("slack", "discord")
async def test_a_thread_gives_its_root_and_latest_messages_bots_too(platform, bot):
    user, group = platform.user(1), platform.group()
    thread = await platform.open_thread(platform.other_bot, group, "Disk is full")
    for number in range(5):
        await platform.say(user, f"note {number}", group=group, thread=thread)
    asked = await bot.hear(await platform.say(user, "why", group=group, thread=thread))
    await platform.say(user, "said later", group=group, thread=thread)

    quotes = await bot.channel.thread(asked, 3)

    assert [(quote.author, quote.text) for quote in quotes] == [
        ("Pager", "Disk is full"),
        ("User 1", "note 3"),
        ("User 1", "note 4"),
    ]


async def test_a_wrong_token_names_its_setting_and_not_itself(platform):
    wrong = "7000:wrong-secret"
    for key in [key for key in platform.settings if key.endswith("token")]:
        async with recording(platform, **{key: wrong}) as bot:
            with pytest.raises(Misconfigured, match=f"`{key}`") as refused:
                await bot.start()
        assert "wrong-secret" not in "".join(traceback.format_exception(refused.value))


async def test_a_server_that_is_not_the_platform_is_an_error_without_the_token(platform):
    async with recording(platform, api_base=f"{platform.url}/elsewhere/") as bot:
        with pytest.raises(ChannelError) as failed:
            await bot.start()
        with pytest.raises(ChannelError):
            await bot.channel.send(Address("test", "1"), Part("Hi"), (), key="k", doubtful=False)

    assert "-secret" not in "".join(traceback.format_exception(failed.value))


@only("discord")
async def test_a_poll_is_put_into_words(platform, bot):
    post = platform._post(platform.user(1), None, platform.user(1), "")
    answers = [{"answer_id": n, "poll_media": {"text": text}} for n, text in enumerate("ab")]
    expiry = "2030-01-01T00:00:00+00:00"
    post.wire["poll"] = {"question": {"text": "Go?"}, "answers": answers, "expiry": expiry}
    await platform._announce(post)

    assert (await bot.next()).text == "[Poll: Go? a / b]"
