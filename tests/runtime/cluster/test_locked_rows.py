"""A row that another program keeps locked holds up only the work that needs it."""

import asyncio
import contextlib

import psycopg
import pytest

from sayso.adapters.store.postgres import store
from tests.fakes.model import texts
from tests.support.api import at, eventually
from tests.support.team import card, says
from tests.support.world import allow, mark


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(store, "RETRY_SECONDS", 1)
    monkeypatch.setattr(store, "URGENT_RETRY_SECONDS", 1)


@contextlib.asynccontextmanager
async def locked(world, rows):
    async with await psycopg.AsyncConnection.connect(world.database_url) as holder:
        assert (await holder.execute(f"SELECT FROM {rows} FOR UPDATE")).rowcount
        yield


@contextlib.asynccontextmanager
async def locked_table(world, table):
    async with await psycopg.AsyncConnection.connect(world.database_url) as holder:
        await holder.execute(f"LOCK TABLE {table}")
        yield


def waiting_backends(world):
    waiting = "wait_event_type = 'Lock' AND datname = current_database()"
    return world.rows(f"SELECT count(*) FROM pg_stat_activity WHERE {waiting}")[0][0]


def deferred(world):
    return [event for [event] in world.rows("SELECT event FROM deferred_events")]


async def lock_waits(api):
    return (await api.data("GET", "/readyz")).get("locks")


def answers(im, user):
    return [post.text for post in im.messages(user)]


async def test_requests_for_a_locked_session_fail_and_leave_the_pool_to_others(world):
    api = await world.start(cluster={"lease": "10m", "connections": 2})
    run = await api.chat("first")
    async with locked(world, "sessions"):
        stuck = asyncio.gather(
            *(api.ask("POST", at(run, "chat"), {"content": "x"}) for _ in "abcde")
        )
        world.model.on("deploy", mark("deployed"), "Deployed.")
        await api.decide(other := await api.chat("deploy"))
        await api.reaches(other, "COMPLETED")
        assert "a lock on sessions" in await eventually(lambda: lock_waits(api))
        told = {(answer["code"], answer["msg"].partition(".")[0]) for answer in await stuck}
        assert told == {(503, "Another transaction holds a lock on sessions")}
    assert (await api.chat("second", run))["status"] == "COMPLETED"
    assert [text for role, text in await api.history(run) if role == "user"] == ["first", "second"]

    async def cleared():
        return not await lock_waits(api)

    await eventually(cleared)


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_locked_chat_holds_up_no_other_and_keeps_its_order(world, im, restarts):
    await world.start()
    await im.say(im.admin, "first")
    await im.wait_for(says("echo: first"))
    await world.all_sent()
    async with locked(world, "sessions"):
        for text in ("second", "third 漢字", "fourth"):
            await im.say(im.admin, text)
        await im.say(im.member, "meanwhile")
        await im.wait_for(says("echo: meanwhile"), im.member)
        await eventually(lambda: world.rows("SELECT count(*) FROM deferred_events")[0][0] >= 3)
        await eventually(lambda: not getattr(im, "unacknowledged", 0))
        if restarts:
            await world.all_sent()
            await world.start(ready=False)
    await im.say(im.admin, "last")
    await im.wait_for(says("echo: last"))
    expected = ["first", "second", "third 漢字", "fourth", "last"]
    assert answers(im, im.admin) == [f"echo: {text}" for text in expected]
    await eventually(lambda: not world.rows("SELECT 1 FROM deferred_events"))


async def test_a_lock_that_is_met_only_at_the_commit_defers_the_message_too(world):
    im = await world.platform("telegram")
    api = await world.start()
    await im.say(im.member, "first")
    await im.wait_for(says("echo: first"), im.member)
    await world.all_sent()
    async with await psycopg.AsyncConnection.connect(world.database_url) as holder:
        # Locking the existing rows is not enough: the next try may add to a new stripe.
        await holder.execute("LOCK TABLE spending IN EXCLUSIVE MODE")
        await im.say(im.member, "second")
        await eventually(lambda: world.rows("SELECT 1 FROM deferred_events"))
        assert await api.code("GET", "/readyz") == 200
    await im.wait_for(says("echo: second"), im.member)


async def test_a_deferred_message_can_be_deleted_and_a_damaged_one_is_set_aside(world):
    im = await world.platform("slack")
    api = await world.start()
    await im.say(im.admin, "first")
    await im.wait_for(says("echo: first"))
    async with locked(world, "sessions"):
        await im.say(im.admin, "kept")
        await im.say(im.admin, "damaged")
        await eventually(lambda: len(world.rows("SELECT 1 FROM deferred_events")) == 2)
        world.rows("UPDATE deferred_events SET event = '{' WHERE event LIKE '%damaged%'")
        world.model.on("regretted", mark("regretted"))
        await im.delete(await im.say(im.admin, "regretted"))
        await eventually(lambda: len(world.rows("SELECT 1 FROM deferred_events")) == 4)
    await im.wait_for(says("echo: kept"))
    await im.wait_for(says("Stopped, as its message was deleted."))
    assert "could not be handled" in str(await api.data("GET", "/api/v1/outbox"))


async def test_a_press_on_a_locked_request_says_so_and_works_later(world):
    im = await world.platform("telegram")
    await world.start()
    world.model.on("deploy", mark("deployed"), "Deployed.")
    await im.say(im.admin, "deploy")
    shown = await im.wait_for(card)
    async with locked(world, "sessions"):
        assert "nothing was decided" in await im.click(im.admin, shown, "Approve")
    await im.click(im.admin, shown, "Approve")
    await im.wait_for(says("Deployed."))
    assert world.marks("deployed") == 1


async def test_other_requests_expire_and_other_schedules_fire(world):
    api = await world.start()
    world.model.on("deploy", mark("deployed"))
    stuck, free = await api.chat("deploy"), await api.chat("deploy")
    for prompt in ("stuck", "free"):
        await api.data("POST", "/api/v1/schedules", {"prompt": prompt, "inSeconds": 3600})
    fired = "SELECT content FROM runs WHERE schedule_id IS NOT NULL ORDER BY content"
    async with (
        locked(world, f"sessions WHERE id = '{stuck['sessionId']}'"),
        locked(
            world, "sessions WHERE id = (SELECT session_id FROM schedules WHERE prompt = 'stuck')"
        ),
    ):
        for run, prompt in ((stuck, "stuck"), (free, "free")):
            world.rows(f"UPDATE decisions SET expires_at = 1 WHERE run_id = '{run['runId']}'")
            world.rows(f"UPDATE schedules SET next_at = 1 WHERE prompt = '{prompt}'")
            await eventually(lambda: lock_waits(api))
        await api.reaches(free, "CANCELLED")
        assert await eventually(lambda: world.rows(fired)) == [("free",)]
    await api.reaches(stuck, "CANCELLED")
    await eventually(lambda: world.rows(fired) == [("free",), ("stuck",)])


async def test_no_act_waits_for_the_audit_chain(world):
    api = await world.start()
    world.model.on("deploy", mark("deployed"), "Deployed.")
    await world.audit_linked()
    with world.transaction(write=True) as tx:
        await asyncio.to_thread(tx.lock, "audit")  # The gateway may first have to release it.
        await api.decide(run := await api.chat("deploy"))
        await api.reaches(run, "COMPLETED")
        assert len(world.rows("SELECT 1 FROM audit_queue")) == 5
    kinds = [entry["kind"] for entry in await api.data("GET", "/api/v1/audit")]
    assert kinds[-5:] == ["request", "vote", "settled", "execution", "result"]
    assert await api.code("POST", "/api/v1/audit/verify", {}) == 200


async def test_a_deferred_message_that_is_deleted_during_downtime_does_not_run(world):
    im = await world.platform("discord")
    await world.start(guard=[allow("shell")])
    world.model.on("regretted", mark("regretted"))
    await im.say(im.admin, "first")
    await im.wait_for(says("echo: first"))
    await world.all_sent()
    async with locked(world, "sessions"):
        post = await im.say(im.admin, "regretted")
        await eventually(lambda: deferred(world))
        await world.stop()
    await im.delete(post)
    await world.start()
    await im.wait_for(says("Stopped, as its message was deleted."))
    assert not world.model.about("regretted")


async def test_messages_wait_for_their_groups_deferred_move_and_other_talk_is_not_stored(world):
    im = await world.platform("telegram")
    new = im.group()
    await world.start()
    await im.say(im.admin, "walrus", group="-55", mention=True)
    await im.wait_for(says("walrus"), "-55")
    await world.all_sent()
    async with locked(world, "sessions"):
        im.upgrade(im.admin, "-55", new)
        for user in (im.stranger, im.member):
            await im.say(user, "private chatter", group=new)
        await im.say(im.admin, "afterwards", group=new, mention=True)
        await eventually(lambda: "afterwards" in str(deferred(world)))
        assert "private chatter" not in str(deferred(world))
    await im.wait_for(says("afterwards"), new)
    assert "walrus" in texts(world.model.requests[-1], "user")[0]


async def test_a_message_behind_a_blocked_catch_up_is_deferred_without_a_reconnect(world, caplog):
    im = await world.platform("discord")
    await world.start()
    await im.say(im.admin, "first")
    await im.wait_for(says("echo: first"))
    await world.all_sent()
    await world.stop()
    await im.say(im.admin, "missed")
    async with locked(world, "sessions"):
        await world.start(ready=False)
        await eventually(lambda: waiting_backends(world))
        await im.say(im.admin, "live")
        await eventually(lambda: deferred(world))
    await im.wait_for(says("echo: live"))
    assert answers(im, im.admin) == ["echo: first", "echo: missed", "echo: live"]
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


async def test_reads_of_a_locked_table_fail_and_leave_the_pool_to_others(world):
    api = await world.start(cluster={"lease": "10m", "connections": 2})
    async with locked_table(world, "tokens"):
        reads = asyncio.gather(*(api.ask("GET", "/api/v1/tokens") for _ in "abc"))
        assert (await api.chat("other"))["status"] == "COMPLETED"
        told = {(answer["code"], answer["msg"].partition(".")[0]) for answer in await reads}
    assert told == {(503, "Another transaction holds a lock on tokens")}


async def test_a_blocked_poll_shows_in_health_and_leaves_no_connection_waiting(world):
    api = await world.start(cluster={"lease": "4s"})
    async with locked_table(world, "pairings"):
        assert "pairings" in await eventually(lambda: lock_waits(api))
        await eventually(lambda: not waiting_backends(world))
        assert (await api.chat("hello"))["status"] == "COMPLETED"
