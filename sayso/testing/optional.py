"""The optional parts of the contract. A test class inherits those that its channel supports."""

from dataclasses import replace

import pytest

from sayso.channels.markup import Part
from sayso.channels.port import Incoming
from sayso.runtime.core.values import Address, File
from sayso.runtime.ports.services import Unfetchable
from sayso.testing.contract import Fixtures
from sayso.testing.platform import FilePlatform, GroupPlatform, Platform
from sayso.testing.recorder import BUTTONS, Recorder

EVERY_BYTE = bytes(range(256)) * 40


@pytest.mark.asyncio
class GroupContract(Fixtures):
    """For a channel with group chats. The fixture `platform` must return a `GroupPlatform`."""

    async def test_in_a_group_only_a_mention_is_addressed(
        self, platform: GroupPlatform, bot: Recorder
    ) -> None:
        user, group = platform.user(1), platform.group()
        chatter = await bot.hear(await platform.say(user, "lunch?", group=group))
        said = await platform.say(user, "deploy it", group=group, mention=True)
        mention = await bot.hear(said)
        thread = said.id if bot.channel.abilities.has_threads else None

        assert not chatter.addressed
        assert (mention.addressed, mention.text) == (True, "deploy it")
        assert mention.opens_thread == (thread is not None)
        assert mention.address == Address("test", group, thread)
        assert [await bot.post(mention, "Done.")] == platform.messages(group, thread)

    async def test_an_answer_stays_in_its_thread(
        self, platform: GroupPlatform, bot: Recorder
    ) -> None:
        user, group = platform.user(1), platform.group()
        if (thread := await platform.open_thread(user, group, "Outage")) is None:
            return  # The platform has no threads.
        incoming = await bot.hear(await platform.say(user, "any news", group=group, thread=thread))

        assert incoming.address == Address("test", group, thread)
        assert not (incoming.addressed or incoming.opens_thread or incoming.reply_to)
        assert [await bot.post(incoming, "None yet.")] == platform.messages(group, thread)

    async def test_a_reply_to_the_bot_is_addressed_and_names_the_message(
        self, platform: GroupPlatform, bot: Recorder, hello: Incoming
    ) -> None:
        card = await bot.post(replace(hello, address=Address("test", platform.group())), "May I?")

        reply = await bot.hear(await platform.say(platform.user(2), "!approve", reply_to=card))

        assert reply.addressed
        assert reply.reply_to and (reply.reply_to.id, reply.reply_to.ours) == (card.id, True)


@pytest.mark.asyncio
class FileContract(Fixtures):
    """For a channel with files. The fixture `platform` must return a `FilePlatform`."""

    async def test_a_file_arrives_whole_and_its_limit_holds(
        self, platform: FilePlatform, bot: Recorder
    ) -> None:
        post = await platform.send_file(platform.user(1), "notes.bin", EVERY_BYTE)

        [file] = (await bot.hear(post)).files

        assert file["name"] == "notes.bin"
        assert await bot.channel.download(file, len(EVERY_BYTE)) == EVERY_BYTE
        with pytest.raises(Unfetchable):
            await bot.channel.download(file, len(EVERY_BYTE) - 1)

    async def test_a_file_is_sent_whole(
        self, platform: FilePlatform, bot: Recorder, hello: Incoming
    ) -> None:
        file = File("report.bin", "application/octet-stream", len(EVERY_BYTE), key="")

        await bot.channel.send_file(hello.address, file, EVERY_BYTE, key="k", doubtful=False)

        assert platform.files() == [("report.bin", EVERY_BYTE)]


@pytest.mark.asyncio
class RestartContract(Fixtures):
    """For a channel that loses nothing while it is down. A plain `Platform` is enough."""

    async def test_what_was_said_while_it_was_down_arrives_in_order(
        self, platform: Platform, bot: Recorder, hello: Incoming
    ) -> None:
        await bot.stop()
        missed = [(await platform.say(hello.user, f"missed {n}")).id for n in range(3)]

        async with bot.restarted() as restarted:
            await restarted.start()
            if restarted.channel.abilities.catches_up:
                found = [i async for i in restarted.channel.history(hello.address, hello.id)]
            else:
                found = [await restarted.next()]
                while found[-1].id != missed[-1]:
                    found.append(await restarted.next())

        # The last message before the stop may come again.
        assert [i.id for i in found if i.id != hello.id] == missed
        assert all(incoming.backlog for incoming in found)

    async def test_a_send_that_is_tried_again_is_not_repeated_unless_the_channel_says_it_may_be(
        self, platform: Platform, bot: Recorder, hello: Incoming
    ) -> None:
        first = await bot.channel.send(hello.address, Part("Half"), (), key="k", doubtful=False)
        await bot.stop()

        async with bot.restarted() as restarted:
            await restarted.start()
            channel, part = restarted.channel, Part("The answer")
            may_repeat = await channel.copies(hello.address, part) is None
            second = await channel.send(hello.address, part, BUTTONS, key="k", doubtful=True)

        *earlier, post = platform.messages()
        assert (post.id, post.text, list(post.buttons)) == (second, part.plain, ["Approve", "Deny"])
        assert may_repeat or (second, earlier) == (first, [])
