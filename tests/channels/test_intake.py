"""Messages of one chat that arrive together."""

import asyncio
import time

import pytest

from sayso import Address, Incoming, StoreUnavailable
from tests.support.api import eventually

pytestmark = pytest.mark.both_databases


@pytest.fixture
async def im(world):
    fake = await world.platform("telegram")
    await world.start()
    await fake.say(fake.admin, "hello")
    await fake.wait_for(lambda post: post.text == "echo: hello")
    await world.all_sent()
    return fake


def burst(world, user, *texts):
    [link], address = world.gateway.links, Address("telegram", user, private=True)
    said = (Incoming(f"m{t}", address, user, "Ann", t, time.time(), True) for t in texts)
    return asyncio.gather(*map(link.message, said), return_exceptions=True)


def stored(world):
    return [text for [text] in world.rows("SELECT content FROM runs ORDER BY position")][1:]


def before_each_commit(world, monkeypatch, act):
    commit = (store := world.engine.deps.store)._commit

    async def watched():
        act()
        return await commit()

    monkeypatch.setattr(store, "_commit", watched)


async def test_a_burst_is_stored_in_order_without_a_commit_for_each(world, im, monkeypatch):
    commits, texts = [], [str(number) for number in range(25)]
    before_each_commit(world, monkeypatch, lambda: commits.append(1))
    assert await burst(world, im.admin, *texts) == [None] * 25
    assert len(commits) <= 3
    assert stored(world) == texts


async def test_none_overtakes_one_that_could_not_be_stored(world, im, monkeypatch):
    store, tries = world.engine.deps.store, []
    rollback = store._rollback

    async def outage(error):
        await rollback(error)
        return StoreUnavailable("The disk is full.")

    def fail_once():
        tries.append(1)
        if len(tries) == 1:
            raise OSError

    monkeypatch.setattr(store, "max_batch", 1)
    monkeypatch.setattr(store, "_rollback", outage)
    before_each_commit(world, monkeypatch, fail_once)
    outcomes = await burst(world, im.admin, "first", "second", "third")
    assert [type(outcome) for outcome in outcomes] == [StoreUnavailable] * 3
    assert stored(world) == []


async def test_a_refused_command_is_answered_before_the_next(world, im):
    await burst(world, im.admin, "/nonsense", "/whoami")
    await eventually(lambda: len(im.messages(im.admin)) == 3)
    assert "no command /nonsense" in im.messages(im.admin)[1].text
