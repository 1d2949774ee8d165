"""PostgreSQL or Redis fails, for every node or for one."""

import asyncio

from sayso.adapters.store.postgres import engines
from sayso.runtime.core.errors import StoreUnavailable
from tests.fakes.model import Reply
from tests.support.api import at, eventually, shown_text
from tests.support.relay import Relay
from tests.support.team import says
from tests.support.world import allow, mark

CHAT = at("new", "chat")


async def redis_works(node):
    return (await node.health())["data"]["redis"] == "ok"


async def streams_live(world, worker, watcher):
    """Fails unless the watcher's node gets the first half of an answer before the second."""
    session = (await worker.api.chat("hello"))["sessionId"]
    world.model.on("count", Reply("one two", midway=(gate := asyncio.Event())))
    async with watcher.api.watch(at(session, "sse/connect")) as stream:
        await stream.until()
        stream.frames.clear()
        waiting = asyncio.create_task(worker.api.chat("count", session))
        while shown_text(stream.frames) != "one":
            await stream.until("content_delta", "snapshot")
        gate.set()
        await waiting


async def test_work_goes_on_when_redis_is_emptied_or_gone(world, cluster, redis):
    im = await world.platform("telegram")
    holder, other = await cluster.node(), await cluster.node()
    for number in range(3):
        run = await other.api.submit(f"m{number}")
        redis.command("FLUSHALL")
        await holder.api.reaches(run, "COMPLETED")

    redis.stop()
    world.model.on("deploy", mark("deployed"), "Deployed.")
    await im.say(im.admin, "deploy")
    await im.wait_for(lambda post: post.buttons)
    assert await other.api.decide((await other.api.pending())[0]) == 200
    await im.wait_for(says("Deployed."))
    run = await other.api.submit("without")
    assert shown_text(await holder.api.frames(at(run, "sse/connect"))) == "echo: without"
    assert (health := await other.health())["code"] == 200
    assert "cannot be used" in health["data"]["redis"]

    redis.start()
    for node in cluster.nodes:
        await eventually(lambda node=node: redis_works(node))
    await streams_live(world, holder, other)
    assert world.marks("deployed") == 1


async def test_a_node_cut_off_from_redis_works_and_is_heard_again(world, cluster):
    alone, other = await cluster.start(2)
    alone.to_redis.silence()
    world.model.on("hang", Reply("never", before=asyncio.Event()))
    waiting = asyncio.create_task(alone.api.chat("hang"))
    await world.model.asked("hang")
    [(session,)] = world.rows("SELECT id FROM sessions")
    await other.api.data("POST", at(session, "cancel"))
    assert (await waiting)["status"] == "CANCELLED"
    await other.api.reaches(await alone.api.submit("next", session), "COMPLETED")

    alone.to_redis.reset()
    alone.to_redis.mend()
    await streams_live(world, other, alone)


async def test_while_the_database_is_down_nothing_is_acknowledged(world, cluster, postgres):
    telegram, slack = await world.platform("telegram"), await world.platform("slack")
    nodes = await cluster.start(2, guard=[allow("shell")])
    leases = [node.lease for node in nodes]
    wait = "; until [ -e ../../../go ]; do sleep 0.05; done"
    world.model.on("deploy", mark("deployed", wait), "Deployed.")
    run = await nodes[0].api.submit("deploy")
    await eventually(lambda: world.marks("deployed"))

    await asyncio.to_thread(postgres.stop)
    try:
        (world.folder / "go").touch()
        for im in (telegram, slack):
            await im.say(im.member, "meanwhile")
        for node in nodes:
            assert await node.api.code("POST", CHAT, {"content": "refused"}) == 503
            assert (health := await node.health())["code"] == 503
            assert f"PostgreSQL at 127.0.0.1:{node.to_database.port}" in health["msg"]
        for im in (telegram, slack):
            failed = f"{im.kind}: PostgreSQL at"
            await eventually(lambda said=failed: any(said in n.process.output for n in nodes))
            assert im.unacknowledged == 1
    finally:
        await asyncio.to_thread(postgres.start)

    for im in (telegram, slack):
        await im.wait_for(says("echo: meanwhile"))
    await asyncio.gather(*(node.ready() for node in nodes))
    await nodes[1].api.reaches(run, "COMPLETED")
    assert (world.marks("deployed"), [node.lease for node in nodes]) == (1, leases)
    assert world.rows("SELECT count(*) FROM runs") == [(3,)]


async def test_readyz_answers_while_the_database_is_silent(cluster):
    node = await cluster.node()
    node.to_database.reset()
    assert (await node.api.code("POST", CHAT, {"content": "refused"})) == 503
    node.to_database.mend()
    node.to_database.silence()
    async with asyncio.timeout(30):
        assert (await node.health())["code"] == 503


async def test_a_commit_that_is_cut_off_is_neither_lost_nor_repeated(world, cluster):
    node = await cluster.node(guard=[allow("shell")])
    for side, answer in (("request", None), ("answer", b"COMMIT\0")):
        for step in ("said", "called", "answered"):  # Each word is first stored by another commit.
            said, called, answered = (f"{w}-{side}-{step}" for w in ("said", "called", "answered"))
            world.model.on(said, mark(called), answered)
            sprung = node.to_database.trap(f"{step}-{side}-{step}".encode(), answer)
            run = await node.api.chat(said)
            assert sprung.is_set() and (run["status"], world.marks(called)) == ("COMPLETED", 1)
            history = [text for _, text in await node.api.history(run)]
            assert (history.count(said), history.count(answered)) == (1, 1)
    assert world.rows("SELECT count(*), max(crashes) FROM runs") == [(6, 0)]
    budgets = await node.api.data("GET", "/api/v1/agents/1/usage")
    assert {budget["tokens"] for budget in budgets} == {6 * 2 * 15}


async def test_a_connection_that_falls_silent_is_cut_and_its_job_runs_once(
    world, postgres, monkeypatch
):
    monkeypatch.setattr(engines, "SILENCE_SECONDS", 1)
    async with Relay(postgres.port) as relay:
        url = world.database_url.replace(f":{postgres.port}/", f":{relay.port}/")
        api = await world.start(database_url=url)
        for trap in ((b"unanswered",), (b"unanswered", b"COMMIT")):
            sprung = relay.trap(*trap, hang=True)
            assert (await api.chat("unanswered"))["status"] == "COMPLETED"
            assert sprung.is_set()
        assert world.rows("SELECT count(*) FROM runs") == [(2,)]
        await world.stop()


async def test_a_message_that_was_not_stored_is_not_overtaken(world, im, monkeypatch):
    """Or the next would be answered first, and move the chat's cursor past it."""
    await world.start(cluster={"lease": "10m"})
    await im.say(im.member, "m0")
    await im.wait_for(says("echo: m0"))
    link, arrived = world.gateway.channels[0], []
    receive, first_step = link.inbound.message, link.inbound._fetch_thread

    async def counted(incoming, *source):
        arrived.append(incoming.text)
        await receive(incoming, *source)

    async def fails_once(*_):
        monkeypatch.setattr(link.inbound, "_fetch_thread", first_step)
        await eventually(lambda: "m2" in arrived)
        raise StoreUnavailable("The database is restarting.")

    monkeypatch.setattr(link.inbound, "message", counted)
    monkeypatch.setattr(link.inbound, "_fetch_thread", fails_once)
    await im.say(im.member, "m1")
    await im.say(im.member, "m2")
    await im.until(lambda: len(im.messages()) == 3)
    assert [post.text for post in im.messages()] == ["echo: m0", "echo: m1", "echo: m2"]
    assert arrived.count("m1") > 1
