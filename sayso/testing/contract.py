"""The contract tests, which check the behaviour that the engine relies on in every channel."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import replace

import pytest
import pytest_asyncio

from sayso.channels.markup import Part
from sayso.channels.port import ChannelError, Click, Incoming, MessageGone, Undeliverable
from sayso.runtime.core.values import Address
from sayso.testing.platform import Platform
from sayso.testing.recorder import BUTTONS, Recorder


class Fixtures:
    """What every part of the contract starts with."""

    @pytest_asyncio.fixture
    async def bot(self, platform: Platform) -> AsyncIterator[Recorder]:
        async with Recorder(platform, platform.channel("test")) as recorder:
            await recorder.start()
            yield recorder

    @pytest_asyncio.fixture
    async def hello(self, platform: Platform, bot: Recorder) -> Incoming:
        return await bot.hear(await platform.say(platform.user(1), "hello"))


@pytest.mark.asyncio
class ChannelContract(Fixtures):
    """The tests that every channel must pass.

    Subclass this with a name that starts with `Test`, and define a fixture `platform` that returns
    a `Platform`.
    """

    @pytest.mark.usefixtures("hello")
    async def test_a_direct_message_arrives_as_typed(
        self, platform: Platform, bot: Recorder
    ) -> None:
        user, text = platform.user(1), "<pat@example.com> re: R&D &amp; 😀"
        post = await platform.say(user, text)

        incoming = await bot.next()

        assert incoming.sent_at == pytest.approx(time.time(), abs=30)
        assert replace(incoming, sent_at=0, backlog=False) == Incoming(
            id=post.id,
            address=Address("test", user, private=True),
            user=user,
            name="User 1",
            text=text,
            sent_at=0,
            addressed=True,
        )

    async def test_its_own_words_are_not_passed_on(
        self, platform: Platform, bot: Recorder, hello: Incoming
    ) -> None:
        own = await bot.post(hello, "My own words")
        await bot.channel.edit(hello.address, own.id, Part("My edited words"), ())
        await platform.say(hello.user, "a person")

        assert (await bot.next()).text == "a person"

    async def test_a_redelivery_has_the_same_identity(
        self, platform: Platform, bot: Recorder
    ) -> None:
        await platform.say(platform.user(1), "once", redeliver=True)

        first, second = await bot.next(), await bot.next()

        assert (first.id, first.address) == (second.id, second.address)

    async def test_a_burst_keeps_its_order(self, platform: Platform, bot: Recorder) -> None:
        await asyncio.gather(*(platform.say(platform.user(n % 7), str(n)) for n in range(60)))

        assert [(await bot.next()).text for _ in range(60)] == [str(n) for n in range(60)]

    async def test_a_card_is_clicked_after_a_restart_and_then_loses_its_buttons(
        self, platform: Platform, bot: Recorder, hello: Incoming
    ) -> None:
        card = await bot.post(hello, "Run `ls`?", buttons=True)
        assert list(card.buttons) == ["Approve", "Deny"]
        await bot.stop()

        async with bot.restarted() as restarted:
            await restarted.start()
            assert await platform.click(hello.user, card, "Deny") == "Noted <no:1>"
            assert restarted.clicks == [Click(hello.user, "User 1", "no:1")]
            for _ in range(2):  # The second edit changes nothing, and must succeed too.
                await restarted.channel.edit(hello.address, card.id, Part("Denied."), ())

        assert [(post.text, list(post.buttons)) for post in platform.messages()] == [
            ("Denied.", [])
        ]

    async def test_a_person_who_never_spoke_here_can_be_addressed(
        self, platform: Platform, bot: Recorder
    ) -> None:
        address = Address("test", platform.user(9), private=True)

        await bot.channel.send(address, Part("Decide"), (), key="k", doubtful=False)

        assert [(post.chat, post.text) for post in platform.messages()] == [
            (address.chat, "Decide")
        ]

    @pytest.mark.parametrize("plain", [False, True], ids=["rich", "plain"])
    async def test_long_and_hostile_text_arrives_whole(
        self, platform: Platform, bot: Recorder, hello: Incoming, plain: bool
    ) -> None:
        text = "@everyone <!channel> https://example.com " + "😀" * 2500 + "漢" * 1400 + "&" * 900
        for number, part in enumerate(bot.channel.render(text)):
            part = Part(part.plain) if plain else part
            sent = await bot.channel.send(hello.address, part, (), key=str(number), doubtful=False)
            await bot.channel.edit(hello.address, sent, part, BUTTONS)

        shown = "".join(post.text for post in platform.messages())
        assert [shown.count(character) for character in "😀漢&"] == [2500, 1400, 900]

    async def test_blank_text_is_no_message(self, platform: Platform) -> None:
        async with Recorder(platform, platform.channel("test")) as idle:
            assert idle.channel.render(" \n") == []

    async def test_a_deleted_message_is_gone(
        self, platform: Platform, bot: Recorder, hello: Incoming
    ) -> None:
        post = await bot.post(hello, "A preview")

        await bot.channel.delete(hello.address, post.id)

        assert not platform.messages()
        with pytest.raises(MessageGone):
            await bot.channel.edit(hello.address, post.id, Part("Too late"), ())
        with pytest.raises(MessageGone):
            await bot.channel.delete(hello.address, post.id)

    async def test_a_blocked_or_unknown_chat_is_undeliverable(
        self, platform: Platform, bot: Recorder, hello: Incoming
    ) -> None:
        platform.block(hello.user)

        for address in (hello.address, Address("test", "nobody", private=True)):
            with pytest.raises(Undeliverable):
                await bot.post(replace(hello, address=address), "**Hello**")

    async def test_what_was_not_stored_ends_listening_and_is_not_lost(
        self, platform: Platform, bot: Recorder, hello: Incoming
    ) -> None:
        bot.error = OSError("disk full")
        post = await platform.say(hello.user, "keep this")
        await bot.hear(post)
        with pytest.raises(OSError, match="disk full"):
            await bot.ended()

        bot.error = None
        await bot.start()

        if bot.channel.abilities.catches_up:
            assert [i.id async for i in bot.channel.history(hello.address, hello.id)] == [post.id]
        else:
            assert (await bot.hear(post)).text == "keep this"

    async def test_listening_ends_with_the_connection_and_can_begin_again(
        self, platform: Platform, bot: Recorder
    ) -> None:
        await platform.hang_up()
        with pytest.raises(ChannelError):
            await bot.ended()

        await bot.start()

        assert (await bot.hear(await platform.say(platform.user(1), "back"))).text == "back"
