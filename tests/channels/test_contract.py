"""What every adapter must do, with its real SDK against a fake platform."""

import asyncio
import time
import traceback
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace

import pytest

from sayso.channels.markup import Part
from sayso.channels.port import (
    ChannelError,
    Click,
    Incoming,
    MarkupRefused,
    MessageGone,
    Misconfigured,
    RateLimited,
    Undeliverable,
)
from sayso.runtime.values import Address
from tests.fakes.discord import FakeDiscord
from tests.fakes.platform import Platform
from tests.fakes.receiver import BUTTONS, Recorder, recording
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


@pytest.fixture
async def bot(platform: Platform) -> AsyncIterator[Recorder]:
    async with recording(platform) as recorder:
        await recorder.start()
        yield recorder


@pytest.fixture
async def hello(platform: Platform, bot: Recorder) -> Incoming:
    return await bot.hear(await platform.say(platform.user(1), "hello"))


async def test_a_direct_message_arrives_as_typed(platform, bot, hello):
    user = platform.user(1)
    said = await platform.say(user, "<pat@example.com> re: R&D &amp; 😀")

    incoming = await bot.next()

    assert incoming.sent_at == pytest.approx(time.time(), abs=30)
    assert replace(incoming, sent_at=0, backlog=False) == Incoming(
        id=said.id,
        address=Address("test", user, private=True),
        user=user,
        name="User 1",
        text="<pat@example.com> re: R&D &amp; 😀",
        sent_at=0,
        addressed=True,
    )


async def test_in_a_group_only_a_mention_is_addressed(platform, bot):
    user, group = platform.user(1), platform.group()
    chatter = await bot.hear(await platform.say(user, "lunch?", group=group))
    said = await platform.say(user, "deploy it", group=group, mention=True)
    mention = await bot.hear(said)

    assert not chatter.addressed
    assert (mention.addressed, mention.text) == (True, "deploy it")
    assert mention.opens_thread == platform.opens_threads
    assert mention.address == Address("test", group, said.id if platform.opens_threads else None)
    assert [await bot.post(mention, "Done.")] == platform.answers(said)


async def test_an_answer_stays_in_its_thread(platform, bot):
    user, group = platform.user(1), platform.group()
    thread = await platform.open_thread(user, group, "Outage")
    incoming = await bot.hear(await platform.say(user, "any news", group=group, thread=thread))

    assert incoming.address == Address("test", group, thread)
    assert (incoming.addressed, incoming.opens_thread, incoming.reply_to) == (False, False, None)
    assert [await bot.post(incoming, "None yet.")] == platform.messages(group, thread)


async def test_a_reply_to_the_bot_is_addressed_and_names_the_message(platform, bot, hello):
    group = platform.group()
    card = await bot.post(replace(hello, address=Address("test", group)), "May I?")

    reply = await bot.hear(await platform.say(platform.user(2), "!approve", reply_to=card))

    assert reply.addressed
    assert (reply.reply_to.id, reply.reply_to.author) == (card.id, "Sayso")


async def test_no_bot_is_passed_on(platform, bot, hello):
    own = await bot.post(hello, "My own words")
    await bot.channel.edit(hello.address, own.id, Part("My edited words"), ())
    await platform.say(platform.other_bot, "ping", group=platform.group(), mention=True)
    await platform.say(platform.user(1), "a person")

    assert (await bot.next()).text == "a person"


async def test_a_redelivery_has_the_same_identity(platform, bot):
    await platform.say(platform.user(1), "once", redeliver=True)

    first, second = await bot.next(), await bot.next()

    assert (first.id, first.address) == (second.id, second.address)


async def test_a_burst_keeps_its_order_and_may_share_a_commit(platform, bot):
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


async def test_a_card_is_clicked_after_a_restart_and_then_loses_its_buttons(platform, bot, hello):
    card = await bot.post(hello, "Run `ls`?", buttons=True)
    assert card.buttons == ["Approve", "Deny"]
    await bot.stop()

    async with recording(platform) as restarted:
        await restarted.start()
        assert await platform.click(hello.user, card, "Deny") == "Noted <no:1>"
        assert restarted.clicks == [Click(hello.user, "User 1", "no:1")]
        for _ in range(2):  # The second changes nothing.
            await restarted.channel.edit(hello.address, card.id, Part("Denied."), ())

    assert (card.text, card.buttons) == ("Denied.", [])


async def test_a_person_who_never_spoke_here_can_be_addressed(platform, bot):
    address = Address("test", platform.user(9), private=True)

    await bot.channel.send(address, Part("Please decide"), (), key="k", doubtful=False)

    assert [post.text for post in platform.messages(address.chat)] == ["Please decide"]


@pytest.mark.parametrize("plain", [False, True], ids=["rich", "plain"])
async def test_long_and_hostile_text_arrives_whole_and_pings_nobody(platform, bot, hello, plain):
    text = "@everyone <!channel> https://example.com " + "😀" * 2500 + "漢" * 1400 + "&" * 900
    for number, part in enumerate(bot.channel.render(text)):
        part = Part(part.plain) if plain else part
        sent = await bot.channel.send(hello.address, part, (), key=str(number), doubtful=False)
        await bot.channel.edit(hello.address, sent, part, BUTTONS)

    shown = "".join(post.text for post in platform.messages())
    assert [shown.count(character) for character in "😀漢&"] == [2500, 1400, 900]
    assert platform.violations == []


async def test_typing_shows_and_may_be_repeated(platform, bot, hello):
    for on in (True, True, False, False):
        await bot.channel.typing(hello.address, hello.id, on=on)

    assert set(platform.typing) == {(hello.user, None)}


async def test_a_deleted_message_is_gone(platform, bot, hello):
    post = await bot.post(hello, "A preview")

    await bot.channel.delete(hello.address, post.id)

    assert platform.messages() == []
    with pytest.raises(MessageGone):
        await bot.channel.edit(hello.address, post.id, Part("Too late"), ())
    with pytest.raises(MessageGone):
        await bot.channel.delete(hello.address, post.id)


async def test_a_blocked_or_unknown_chat_is_undeliverable(platform, bot, hello):
    platform.blocked.add(hello.user)

    for address in (hello.address, Address("test", "nobody", private=True)):
        with pytest.raises(Undeliverable):
            await bot.post(replace(hello, address=address), "**Hello**")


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


async def test_a_failure_to_store_ends_listening(platform, bot):
    bot.error = OSError("disk full")

    await platform.say(platform.user(1), "keep this")

    with pytest.raises(OSError, match="disk full"):
        await bot.ended()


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


async def test_listening_ends_with_the_connection_and_can_begin_again(platform, bot):
    await platform.connected()
    if isinstance(platform, FakeTelegram):  # Only a poll in progress can be cut.
        await platform.until(lambda: any(c.fields.get("timeout") == "25" for c in platform.calls))
    platform.expire()
    await platform.drop_connections()
    with pytest.raises(ChannelError):
        await bot.ended()

    await bot.start()

    assert (await bot.hear(await platform.say(platform.user(1), "back"))).text == "back"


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
