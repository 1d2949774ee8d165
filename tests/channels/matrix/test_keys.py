"""The adapter's keys on real Synapse: when they change, and what a crash leaves of them."""

import pytest
from nio.crypto import OutboundGroupSession

from sayso.channels.markup import Part
from sayso.runtime.core.values import Address, new_id
from sayso.testing.recorder import Recorder
from tests.support.api import eventually
from tests.support.matrix import Matrix


@pytest.fixture
async def im(synapse):
    async with Matrix(synapse) as matrix:
        yield matrix


@pytest.fixture
async def bot(im):
    async with Recorder(im, im.channel("test")) as recorder:
        yield recorder


def unused_keys(im):
    counts = im.synapse.call("POST", "/_matrix/client/v3/keys/upload", {}, im.token)
    return counts["one_time_key_counts"].get("signed_curve25519", 0)


async def test_a_crash_while_keys_are_published_loses_none(im, bot):
    save = bot.save_state

    async def save_until_published(changes):
        if unused_keys(im):
            raise OSError("killed")
        await save(changes)

    bot.save_state = save_until_published
    with pytest.raises(OSError, match="killed"):
        await bot.start()
    assert unused_keys(im)
    said = await im.say(im.user(1), "with one of those keys")

    async with bot.restarted() as restarted:
        await restarted.start()
        assert (await restarted.hear(said)).text == "with one of those keys"


async def test_if_the_keys_run_out_during_downtime_nothing_is_lost_and_they_are_replaced(im, bot):
    await bot.start()
    await bot.stop()
    device = im.synapse.call("GET", "/_matrix/client/v3/account/whoami", token=im.token)
    claim = {"one_time_keys": {im.bot: {device["device_id"]: "signed_curve25519"}}}
    for _ in range(unused_keys(im)):
        im.synapse.call("POST", "/_matrix/client/v3/keys/claim", claim, im.token)
    assert not unused_keys(im)
    said = [await im.say(im.user(number), "with the fallback key") for number in (1, 2)]

    await bot.start()

    assert {(await bot.next()).id for _ in said} == {post.id for post in said}
    await eventually(lambda: unused_keys(im))


async def test_a_rooms_key_changes_when_someone_leaves_and_when_it_is_used_up(im, bot, monkeypatch):
    await bot.start()
    group, leaver = await im.joined(im.group()), im.user(2)

    async def key_of_next_message():
        address = Address("test", group)
        sent = await bot.channel.send(address, Part("Hi"), (), key=new_id(), doubtful=False)
        path = f"/_matrix/client/v3/rooms/{group}/event/{sent}"
        return im.synapse.call("GET", path, token=im.token)["content"]["session_id"]

    await bot.hear(await im.say(leaver, "hello", group=group))
    first = await key_of_next_message()
    assert await key_of_next_message() == first
    await im.run(im.client(leaver).room_leave(group))
    await bot.hear(await im.say(im.user(1), "they have left", group=group))
    second = await key_of_next_message()
    monkeypatch.setattr(OutboundGroupSession, "should_rotate", lambda key: key.message_count > 0)
    third = await key_of_next_message()

    assert len({first, second, third}) == 3
    assert len(im.messages()) == 4 and not im.undecrypted


async def test_state_from_an_old_backup_does_not_stop_the_channel(im, bot):
    await bot.start()
    user = im.user(1)
    hello = await bot.hear(await im.say(user, "hello"))
    await eventually(lambda: f"room/{im.direct_room(user)}" in bot.state)
    backup = dict(bot.state)
    for text in ("one", "two"):  # Each new room key moves the two devices' session on.
        await bot.post(hello, text)
        im.client(user).invalidate_outbound_session(im.direct_room(user))
        await bot.hear(await im.say(user, text))
    await bot.post(hello, "three")
    await bot.stop()

    bot.state = backup
    async with bot.restarted() as restored:
        await restored.start()
        await eventually(lambda: restored.notices)
        assert "could not decrypt" in restored.notices[0][1]
        await restored.post(hello, "Through a new session")
        im.client(user).invalidate_outbound_session(im.direct_room(user))
        assert (await restored.hear(await im.say(user, "healed"))).text == "healed"
