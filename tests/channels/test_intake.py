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


async def test_none_overtakes_one_whose_second_job_was_undone(world, im, monkeypatch):
    [link], commits, late = world.gateway.links, [], []
    commit = (store := world.engine.deps.store)._commit

    def say(user, text):
        said = Incoming(text, Address("telegram", "-100"), user, "Ann", text, time.time(), True)
        return asyncio.create_task(link.message(said))

    async def second_fails():
        commits.append(1)
        if len(commits) == 1:  # So its job stands before the second jobs of the other two.
            late.append(say(im.admin, "/stop"))
            await eventually(lambda: store._jobs)
        if len(commits) == 2:
            raise OSError
        return await commit()

    monkeypatch.setattr(store, "_commit", second_fails)
    await asyncio.gather(say(im.stranger, "hi"), say(im.admin, "do it"))
    await asyncio.gather(*late)
    status = "SELECT status FROM runs WHERE content = 'do it'"
    await eventually(lambda: world.rows(status) == [("CANCELLED",)])


async def test_a_refused_command_is_answered_before_the_next(world, im):
    await burst(world, im.admin, "/nonsense", "/whoami")
    await eventually(lambda: len(im.messages(im.admin)) == 3)
    assert "no command /nonsense" in im.messages(im.admin)[1].text


async def test_a_refused_message_is_answered_before_the_next(world, im):
    await world.start(limits={"max_message_characters": 10})
    await burst(world, im.admin, "far too long a message", "/whoami", "also far too long", "ok")
    await im.wait_for(lambda post: post.text == "echo: ok")
    answers = [post.text.split()[:2] for post in im.messages(im.admin)[1:]]
    assert answers == [["The", "message"], ["You", "are"], ["The", "message"], ["echo:", "ok"]]


async def test_a_refused_burst_shares_a_commit_too(world, im, monkeypatch):
    commits = []
    before_each_commit(world, monkeypatch, lambda: commits.append(1))
    await burst(world, im.admin, *(" " * n for n in range(1, 26)))
    assert len(commits) == 1
    await eventually(lambda: len(im.messages(im.admin)) == 26)


async def test_none_overtakes_a_refusal_that_could_not_be_stored(world, im, monkeypatch):
    def outage(*_):
        raise StoreUnavailable("The disk is full.")

    monkeypatch.setattr(world.gateway.links[0].intake, "_refuse", outage)
    outcomes = await burst(world, im.admin, " ", "second")
    assert [type(outcome) for outcome in outcomes] == [StoreUnavailable] * 2
    assert stored(world) == []


async def test_a_strangers_burst_is_answered_once_without_a_commit_for_each(world, im, monkeypatch):
    commits = []
    before_each_commit(world, monkeypatch, lambda: commits.append(1))
    await burst(world, im.stranger, *map(str, range(25)))
    assert len(commits) <= 4
    await world.all_sent()
    assert len(im.messages(im.stranger)) == 1


async def test_what_a_stranger_says_before_the_admins_code_reaches_no_model(world):
    im = await world.platform("telegram")
    world.channels[im.kind] = im.settings
    await world.start()
    code = world.gateway.links[0].intake.door.claim_code
    await burst(world, im.admin, "before", code, "after")
    await im.wait_for(lambda post: post.text == "echo: after")
    assert world.rows("SELECT content FROM runs") == [("after",)]


async def test_a_batch_that_is_done_again_keeps_its_order_and_its_answers(world, im, monkeypatch):
    tries = []

    def clash_at_first():
        tries.append(1)
        if len(tries) in (1, 3):
            raise RuntimeError

    before_each_commit(world, monkeypatch, clash_at_first)
    await asyncio.gather(burst(world, im.admin, "a", " ", "b"), burst(world, im.stranger, "c", "d"))
    await world.all_sent()
    assert stored(world) == ["a", "b"]
    assert len(im.messages(im.stranger)) == 1
