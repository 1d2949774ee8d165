"""An unforeseen error in background work stays local, and shows in health."""

import asyncio
import contextlib
import inspect
import pkgutil
import sqlite3
import time

import pytest

from sayso.adapters.redis import RedisBroker
from sayso.adapters.store import sqlite
from sayso.runtime.execution import worker
from sayso.runtime.node import dispatcher
from tests.support.api import eventually
from tests.support.stored import SCHEDULES, faults
from tests.support.team import says
from tests.support.world import mark

both = pytest.mark.both_databases
FAILED = "failed with ZeroDivisionError; see the log"


def fail_once(monkeypatch, target):
    """Make a function raise at its first call. Gives the list of its calls."""
    owner, _, name = target.rpartition(".")
    real, calls = getattr(owner := pkgutil.resolve_name(owner), name), []

    def failing(*arguments, **more):
        calls.append(arguments)
        if len(calls) == 1:
            raise ZeroDivisionError("private words")
        return real(*arguments, **more)

    async def failing_later(*arguments, **more):
        return await failing(*arguments, **more)

    monkeypatch.setattr(
        owner, name, failing_later if inspect.iscoroutinefunction(real) else failing
    )
    return calls


@pytest.mark.database("sqlite")
async def test_every_task_of_a_single_node_is_restarted(world, redis, monkeypatch):
    tasks = {
        "queue": "adapters.redis.RedisBroker.take",
        "sweep": "runtime.engine.Engine.sweep",
        "deadlines": "runtime.admin.deadlines._due",
        "clean-up": "runtime.admin.retention._expired_keys",
        "schedules": "runtime.schedules.scheduler._due",
        "clock": "runtime.admin.clock_jumps.ClockWatch._check_clock",
        "node": "runtime.node.local.LocalNode.run",
        "the channel telegram": "channels.runner.ChannelRunner.run",
        "knowledge": "adapters.knowledge.indexer.Indexer.count",
        "counting knowledge": "adapters.knowledge.service.KnowledgeService._keep_count",
        "tidying knowledge": "adapters.knowledge.indexer.Indexer.tidy",
        "the knowledge folder docs": "adapters.knowledge.folders.Folder._list",
        "embedding": "adapters.knowledge.vector_search.VectorSearch.keep_up",
        "the web server": "app._create_web_server",
    }
    calls = {name: fail_once(monkeypatch, f"sayso.{target}") for name, target in tasks.items()}
    await world.platform("telegram")
    (world.folder / "docs").mkdir()
    embeddings = {"model": "m", "base_url": world.model.settings["base_url"]}
    knowledge = {"folders": {"docs": {"path": "docs"}}, "embeddings": embeddings}
    await world.start(redis_url=redis.url(), knowledge=knowledge)
    with contextlib.suppress(TimeoutError):  # The next line says which were not.
        await eventually(lambda: all(len(made) > 1 for made in calls.values()))
    assert [name for name in tasks if len(calls[name]) < 2] == []
    assert await faults(world.api) == dict.fromkeys(tasks, FAILED)
    await world.api.reaches(await world.api.submit("hi"), "COMPLETED")
    async with world.api.request("GET", "/metrics") as response:
        assert f"sayso_faults {len(tasks)}.0" in await response.text()


@pytest.mark.database("postgres")
async def test_every_task_of_a_cluster_node_is_restarted(world, redis, monkeypatch, caplog):
    await world.platform("telegram")
    tasks = {
        "signals": "adapters.redis.RedisBroker.listen",
        "the lease": "adapters.store.postgres.registry.PostgresRegistry.renew",
        "the channel telegram": "channels.runner.ChannelRunner.start",
    }
    calls = [fail_once(monkeypatch, f"sayso.{target}") for target in tasks.values()]
    api = await world.start(redis_url=redis.url())
    calls.append(fail_once(monkeypatch, "sayso.runtime.cluster.shared_hub.SharedHub.reconcile"))
    await eventually(lambda: all(len(made) > 1 for made in calls))
    assert all(f"{name} failed" in caplog.text for name in (*tasks, "the database poll"))
    assert (await faults(api))["signals"] == FAILED
    await api.reaches(await api.submit("hi"), "COMPLETED")


async def test_redis_goes_on_sending_after_a_signal_that_cannot_be_encoded(redis):
    broker = RedisBroker(redis.url())
    broker.send([object()], None)
    await eventually(lambda: broker.problem)
    broker.offer("session")
    assert (await broker.take(), broker.problem) == ("session", None)
    await broker.close()


async def test_a_measurement_that_fails_harms_no_run(world, monkeypatch):
    api = await world.start()
    fail_once(monkeypatch, "sayso.adapters.telemetry.spans._model_call")
    assert (await api.chat("hi"))["status"] == "COMPLETED"
    assert await faults(api) == {"telemetry": FAILED}


async def test_a_file_that_breaks_the_reader_keeps_no_other_out_of_the_knowledge(
    world, monkeypatch
):
    (docs := world.folder / "docs").mkdir()
    for name in "ab":
        (docs / f"{name}.txt").write_text("words")
    fail_once(monkeypatch, "sayso.adapters.knowledge.folders.text_in")
    await world.start(knowledge={"folders": {"docs": {"path": "docs"}}})
    query = "SELECT passages, problem IS NULL FROM documents WHERE current ORDER BY name"
    await eventually(lambda: world.rows(query) == [(0, False), (1, True)])


@both
async def test_a_damaged_request_or_schedule_stops_no_other(world):
    api = await world.start()
    world.model.on("go", mark("m"), "done")
    bad, good = await api.chat("go"), await api.chat("go")
    body = {"prompt": "tick", "cron": "0 9 1 1 *"}
    broken, _ = [(await api.data("POST", SCHEDULES, body))["scheduleId"] for _ in range(2)]
    await world.stop()
    world.rows(f"UPDATE decisions SET votes = 'x' WHERE id = '{bad['approvalId']}'")
    world.rows(f"UPDATE schedules SET creator = 'x' WHERE id = '{broken}'")
    world.rows("UPDATE decisions SET expires_at = 1")
    world.rows(f"UPDATE schedules SET next_at = {time.time() - 1}")
    await world.start()
    await api.reaches(good, "CANCELLED")
    await eventually(lambda: world.rows("SELECT 1 FROM runs WHERE answer LIKE '%tick'"))
    names = {f"expiring the request {bad['approvalId']}", f"the schedule {broken}"}
    assert names <= set(await faults(api))
    assert world.rows(f"SELECT status FROM schedules WHERE id = '{broken}'") == [("paused",)]


@both
@pytest.mark.parametrize("damage", [None, "checkpoint", "sender"])
async def test_a_run_that_cannot_be_claimed_fails_and_its_lane_goes_on(world, monkeypatch, damage):
    monkeypatch.setattr(dispatcher, "RETRY_SECONDS", (0,))
    im = await world.platform("telegram")
    api = await world.start()
    world.engine.node.dispatcher.draining = True
    await im.say(im.admin, "stuck")
    await eventually(lambda: world.rows("SELECT 1 FROM runs"))
    await world.stop()
    if damage:
        world.rows(f"UPDATE runs SET {damage} = 'x'")
    else:
        claim = worker.claim

        def failing(work, session_id):
            if work.tx.runs.count(status="QUEUED", content="stuck"):
                raise ZeroDivisionError
            return claim(work, session_id)

        monkeypatch.setattr(worker, "claim", failing)
    await world.start()
    await im.wait_for(says("Sayso itself failed"))
    await im.say(im.admin, "next")
    await im.wait_for(says("echo: next"))
    assert [name[:20] for name in await faults(api)] == ["a run of the session"]


@pytest.mark.database("sqlite")
async def test_another_programs_lock_holds_up_only_the_writes(world, monkeypatch):
    api = await world.start()
    with contextlib.closing(sqlite3.connect(world.data / "sayso.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        waiting = asyncio.ensure_future(
            world.engine.write(lambda work: work.record_first_delivery("a"))
        )
        await api.data("GET", "/api/v1/agents")  # Were the loop frozen, the write would fail first.
        assert not waiting.done()
        other.rollback()
        assert await waiting
        monkeypatch.setattr(sqlite, "LOCK_SECONDS", 0)
        other.execute("BEGIN IMMEDIATE")
        assert await api.code("POST", "/api/v1/agents", {"name": "poet"}) == 503
        assert "locked" in (await api.ask("GET", "/readyz"))["msg"]
    assert await api.is_ready()
