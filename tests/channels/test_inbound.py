"""Messages of one chat that arrive together."""

import asyncio
import itertools
import time

import psycopg
import pytest

from sayso import Address, Incoming, StoreUnavailable
from sayso.adapters.store.postgres.sql import PostgresSql
from tests.fakes.model import Reply
from tests.support.api import eventually

both = pytest.mark.both_databases


@pytest.fixture
async def im(world):
    fake = await world.platform("telegram")
    await world.start()
    await fake.say(fake.admin, "hello")
    await fake.wait_for(lambda post: post.text == "echo: hello")
    await world.all_sent()
    return fake


def burst(world, user, *texts):
    [link], address = world.gateway.channels, Address("telegram", user, private=True)
    said = (Incoming(f"m{t}", address, user, "Ann", t, time.time(), True) for t in texts)
    return asyncio.gather(*map(link.message, said), return_exceptions=True)


def stored(world):
    return [text for [text] in world.rows("SELECT content FROM runs ORDER BY position")][1:]


def count_commits(world, monkeypatch):
    """Only SQLite has group commit. On PostgreSQL the list stays empty."""
    commits, store = [], world.engine.store
    if not world.database_url:
        commit = store._make_durable
        monkeypatch.setattr(store, "_make_durable", lambda: commits.append(commit()))
    return commits


@both
async def test_a_burst_is_stored_in_order_without_a_commit_for_each(world, im, monkeypatch):
    commits, texts = count_commits(world, monkeypatch), [str(number) for number in range(25)]
    assert await burst(world, im.admin, *texts) == [None] * 25
    assert len(commits) <= 3
    assert stored(world) == texts


@both
async def test_none_overtakes_one_that_could_not_be_stored(world, im, monkeypatch):
    [link], take = world.gateway.channels, world.gateway.channels[0].inbound._handle_message

    def fails_once(*_):
        monkeypatch.setattr(link.inbound, "_handle_message", take)
        raise StoreUnavailable("The disk is full.")

    if not world.database_url:
        monkeypatch.setattr(world.engine.store, "max_batch", 1)
    monkeypatch.setattr(link.inbound, "_handle_message", fails_once)
    outcomes = await burst(world, im.admin, "first", "second", "third")
    assert [type(outcome) for outcome in outcomes] == [StoreUnavailable] * 3
    assert stored(world) == []


@both
async def test_a_command_does_not_overtake_a_message(world, im):
    world.model.on("do it", Reply(before=asyncio.Event()))
    await burst(world, im.admin, "do it", "/stop")
    assert world.rows("SELECT status FROM runs WHERE content = 'do it'") == [("CANCELLED",)]


@both
async def test_a_refused_command_is_answered_before_the_next(world, im):
    await burst(world, im.admin, "/nonsense", "/whoami")
    await eventually(lambda: len(im.messages(im.admin)) == 3)
    assert "no command /nonsense" in im.messages(im.admin)[1].text


@both
async def test_a_refused_message_is_answered_before_the_next(world, im):
    await world.start(limits={"max_message_characters": 10})
    await burst(world, im.admin, "far too long a message", "/whoami", "also far too long", "ok")
    await im.wait_for(lambda post: post.text == "echo: ok")
    answers = [post.text.split()[:2] for post in im.messages(im.admin)[1:]]
    assert answers == [["The", "message"], ["You", "are"], ["The", "message"], ["echo:", "ok"]]


@both
async def test_a_refused_burst_shares_a_commit_too(world, im, monkeypatch):
    commits = count_commits(world, monkeypatch)
    await burst(world, im.admin, *(" " * n for n in range(1, 26)))
    assert len(commits) <= 1
    await eventually(lambda: len(im.messages(im.admin)) == 26)


@both
async def test_none_overtakes_a_refusal_that_could_not_be_stored(world, im, monkeypatch):
    def outage(*_):
        raise StoreUnavailable("The disk is full.")

    monkeypatch.setattr(world.gateway.channels[0].inbound, "_refuse", outage)
    outcomes = await burst(world, im.admin, " ", "second")
    assert [type(outcome) for outcome in outcomes] == [StoreUnavailable] * 2
    assert stored(world) == []


@both
async def test_a_strangers_burst_is_answered_once_without_a_commit_for_each(world, im, monkeypatch):
    commits = count_commits(world, monkeypatch)
    await burst(world, im.stranger, *map(str, range(25)))
    assert len(commits) <= 4
    await world.all_sent()
    assert len(im.messages(im.stranger)) == 1


@both
async def test_what_a_stranger_says_before_the_admins_code_reaches_no_model(world):
    im = await world.platform("telegram")
    world.channels[im.kind] = im.settings
    await world.start()
    code = world.gateway.channels[0].inbound.access_gate.claim_code
    await burst(world, im.admin, "before", code, "after")
    await im.wait_for(lambda post: post.text == "echo: after")
    assert world.rows("SELECT content FROM runs") == [("after",)]


@pytest.mark.database("postgres")
async def test_jobs_that_are_run_again_keep_their_order_and_their_answers(world, im, monkeypatch):
    tries, flush = itertools.count(), PostgresSql.flush

    def deadlock_every_other_time(sql, last=None):
        if last and next(tries) % 2 == 0:
            raise psycopg.errors.DeadlockDetected
        return flush(sql, last)

    monkeypatch.setattr(PostgresSql, "flush", deadlock_every_other_time)
    await asyncio.gather(burst(world, im.admin, "a", " ", "b"), burst(world, im.stranger, "c", "d"))
    await eventually(lambda: not world.rows("SELECT 1 FROM deferred_events"))
    await world.all_sent()
    assert stored(world) == ["a", "b"]
    assert len(im.messages(im.stranger)) == 1
