"""`kill -9` just before and just after every durable step of a turn with an approval.

Whatever the point, the person ends up with one settled card, one progress message, one answer and
one side effect.
"""

import asyncio
import itertools

import aiohttp
import pytest

from tests.support.api import eventually
from tests.support.world import mark

pytestmark = pytest.mark.extended


async def play(world, im, name):
    """Ask, approve and read the answer as a person would, restarting the gateway if it dies."""
    world.model.on(name, mark(name), f"finished {name}")
    user, restarts, clicked = im.admin, 0, {}
    before = len(im.messages(user))
    await im.say(user, name)

    async def press(post, label):
        """A click that reaches a dead gateway shows an error, and the person clicks again."""
        await im.click(user, post, label)
        del clicked[post]

    async def settled():
        nonlocal restarts
        if not world.process.alive:
            restarts += 1
            for task in clicked.values():
                task.cancel()
            clicked.clear()
            await world.spawn()
        posts = im.messages(user)[before:]
        # Telegram may show a card twice, and only the later copy is known to us.
        newest = {tuple(post.data): post for post in posts if post.data}.values()
        for post in newest:
            if post.buttons and not post.is_progress and post not in clicked:
                label = post.buttons[0]
                if label == "Run again" and world.marks(name):
                    label = "It ran"
                clicked[post] = asyncio.create_task(press(post, label))
        if any(post.buttons for post in newest) or not any("finished" in p.text for p in posts):
            return False
        try:
            return await world.api.data("GET", "/api/v1/outbox") == []
        except (OSError, aiohttp.ClientError):
            return False

    await eventually(settled, patience=60)
    for task in clicked.values():
        task.cancel()
    return im.messages(user)[before:], restarts


@pytest.mark.parametrize("side", ["before", "after"])
async def test_a_kill_at_every_commit(world, im, side):
    await kill_at_every_commit(world, im, side)


@pytest.mark.parametrize("side", ["before", "after"])
async def test_a_kill_at_every_commit_in_an_encrypted_room_on_synapse(world, synapse, side):
    im = await world.matrix(synapse)
    im.click = im.press  # No line answers the asker's own reaction.
    await kill_at_every_commit(world, im, side)
    assert not im.undecrypted


async def kill_at_every_commit(world, im, side):
    await world.spawn()
    await im.say(im.admin, "hello")  # From now on the chat is one that is read back.
    await im.wait_for(lambda post: post.text == "echo: hello")
    blocked = 0
    for number in itertools.count(1):
        await world.process.terminate()
        await world.spawn(doom=(name := f"turn{number}", side))
        posts, restarts = await play(world, im, name)

        answers = [post for post in posts if post.text.split("\n")[0] == f"finished {name}"]
        cards = [post for post in posts if "Approve" in post.data]
        doubts = [post for post in posts if "It ran" in post.data]
        assert world.marks(name) == 1, name
        progress = [post for post in posts if post not in (*answers, *cards, *doubts)]
        assert all(post.text.startswith("⏳") for post in progress[:-1]), posts
        assert "1 call" in progress[-1].text and not progress[-1].buttons, posts
        # Only Telegram has no way to tell whether a send arrived, and so may repeat one message.
        repeats = len(answers) + len(cards) + len(progress) - 3
        assert repeats <= (im.kind == "telegram" and side == "before"), posts
        assert all("may be a repeat" in post.text for post in answers[1:]), posts
        blocked += len(doubts)
        if not restarts:
            break
    assert number > 8, "the turn should have had more commits to die at"
    assert blocked, "some point lies between a side effect's intent and its result"
