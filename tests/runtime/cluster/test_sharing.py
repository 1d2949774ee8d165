"""Any node serves anything, and what must happen once does."""

import asyncio
from pathlib import Path

import pytest

from tests.fakes.model import Reply, texts
from tests.fakes.webhooks import SIGNING_SECRET, PostingSlack, PostingTelegram
from tests.support import world as worlds
from tests.support.api import at, eventually, shown_text
from tests.support.team import ask, audited, card, says
from tests.support.world import mark

ANSWER = "one two three four five six"


def with_and_without_redis(test):
    return pytest.mark.parametrize("signals", ["redis", "none"])(test)


@pytest.fixture
async def pair(cluster, signals):
    if signals == "none":
        cluster.redis = None
    return await cluster.start(2)


@with_and_without_redis
async def test_a_session_keeps_its_order_across_nodes(world, pair):
    world.model.on("m0", Reply("echo: m0", before=(gate := asyncio.Event())))
    session = (await pair[0].api.submit("m0"))["sessionId"]
    await world.model.asked("m0")
    for number in range(1, 12):
        last = await pair[number % 2].api.submit(f"m{number}", session)
        if number == 5:
            assert len(world.model.requests) == 1
            gate.set()
    await pair[0].api.reaches(last, "COMPLETED")

    said = [f"m{number}" for number in range(12)]
    assert [texts(request, "user")[-1] for request in world.model.requests] == said
    turns = [line for text in said for line in (("user", text), ("assistant", f"echo: {text}"))]
    assert await pair[1].api.history(session) == turns


@with_and_without_redis
async def test_a_run_is_decided_paused_and_cancelled_from_another_node(world, pair):
    here, there = (node.api for node in pair)
    world.model.on("deploy", mark("deployed"), "Deployed.")
    run = await here.chat("deploy")
    assert sorted(await asyncio.gather(here.decide(run), there.decide(run))) == [200, 409]
    await here.reaches(run, "COMPLETED")
    assert world.marks("deployed") == 1

    first = Reply(calls=[("current_time", {})], before=(gate := asyncio.Event()))
    world.model.on("slow", first, "Done.")
    waiting = asyncio.create_task(here.chat("slow", run["sessionId"]))
    await world.model.asked("slow")
    assert (await there.data("POST", at(run, "pause")))["status"] == "PAUSE_REQUESTED"
    gate.set()
    assert (paused := await waiting)["status"] == "PAUSED"
    await there.data("POST", at(run, "resume"))
    assert (await here.reaches(paused, "COMPLETED"))["content"] == "Done."

    world.model.on("hang", worlds.call("shell", command="echo $$ > pid; exec sleep 600"))
    hanging = await here.chat("hang")
    assert await here.decide(hanging) == 200
    pid = await eventually(lambda: "".join(f.read_text() for f in world.data.glob("**/pid")))
    await there.data("POST", at(hanging, "cancel"))
    await eventually(lambda: not Path(f"/proc/{int(pid)}").exists())
    assert (await here.run(hanging))["status"] == "CANCELLED"


async def test_tokens_reach_watchers_on_other_nodes_live_and_late(world, cluster):
    worker, early, late = await cluster.start(3)
    session = (await worker.api.chat("hello"))["sessionId"]
    world.model.on("count", Reply(ANSWER, midway=(gate := asyncio.Event())))

    async def half(stream):
        while shown_text(stream.frames) != "one two three":
            await stream.until("content_delta", "snapshot")

    async with early.api.watch(at(session, "sse/connect")) as first:
        await first.until()
        first.frames.clear()
        waiting = asyncio.create_task(worker.api.chat("count", session))
        await half(first)
        async with late.api.watch(at(session, "sse/connect")) as second:
            await half(second)
            gate.set()
            for stream in (first, second):
                frames = await stream.until()
                assert (shown_text(frames), frames[-1].type) == (ANSWER, "complete")
                ids = [frame.id for frame in frames if frame.id]
                assert ids == list(range(ids[0], ids[-1] + 1))
    assert (await waiting)["content"] == ANSWER


async def test_without_redis_a_watcher_elsewhere_still_gets_the_answer(world, cluster):
    cluster.redis = None
    worker, watcher = await cluster.start(2)
    session = (await worker.api.chat("hello"))["sessionId"]
    async with watcher.api.watch(at(session, "sse/connect")) as stream:
        await stream.until()
        stream.frames.clear()
        await worker.api.chat("again", session)
        assert shown_text(await stream.until()) == "echo: again"


async def test_a_schedule_and_an_expiry_fire_once_though_their_node_has_gone(world, cluster):
    maker, *others = await cluster.start(3, approvals={"timeout": "1h"})
    world.model.on("deploy", mark("deployed"))
    asking = await maker.api.chat("deploy")
    made = await maker.api.data("POST", "/api/v1/schedules", {"prompt": "tick", "inSeconds": 3600})
    assert await maker.process.terminate() == 0
    world.rows("UPDATE schedules SET next_at = next_at - 3600")
    world.rows("UPDATE decisions SET expires_at = expires_at - 3600")

    await others[0].api.reaches(asking, "CANCELLED")
    await eventually(lambda: world.rows("SELECT 1 FROM runs WHERE answer LIKE 'echo: %tick%'"))
    for node in others:  # Whatever either had begun is done when it has stopped.
        assert await node.process.terminate() == 0
    assert world.rows("SELECT schedule_id FROM occurrences") == [(made["scheduleId"],)]
    assert world.rows("SELECT count(*) FROM runs") == [(2,)]
    assert world.rows("SELECT count(*) FROM events WHERE type = 'approval_resolved'") == [(1,)]
    assert world.marks("deployed") == 0


async def test_a_budget_holds_across_nodes(world, cluster):
    nodes = await cluster.start(3, limits={"daily_tokens_per_user": 40_000})
    world.model.on("go", Reply("done", tokens=3995, before=(gate := asyncio.Event())))
    path = at("new", "chat?stream=true&sse=async")
    asked = (node.api.ask("POST", path, {"content": "go"}) for node in nodes * 20)
    answers = await asyncio.gather(*asked)
    assert sorted(one["code"] for one in answers) == [200] * 10 + [429] * 50
    gate.set()
    for one in answers:
        if one["code"] == 200:
            await nodes[0].api.reaches(one["data"], "COMPLETED")
    for budget in await nodes[1].api.data("GET", "/api/v1/agents/1/usage"):
        assert (budget["tokens"], budget["reservedTokens"]) == (40_000, 0)


async def test_webhooks_are_taken_by_a_node_that_does_not_hold_them(world, cluster, monkeypatch):
    monkeypatch.setattr(worlds, "PLATFORMS", {"telegram": PostingTelegram, "slack": PostingSlack})
    telegram = await world.platform("telegram", webhook=True)
    slack = await world.platform("slack", webhook=True, signing_secret=SIGNING_SECRET)
    world.configure(server={"public_url": world.api.url})
    await cluster.start(2)
    await cluster.settles(1, 1)
    holder, other = cluster.holder("telegram"), cluster.holder("slack")
    holder.skew.value = 3600  # Slack's signatures are good for five minutes.

    for im, node in ((telegram, other), (slack, holder)):
        im.hook = f"{node.api.url}/api/v1/channels/{im.kind}/events"
        await im.say(im.admin, "hello", redeliver=True)
        await im.wait_for(says("echo: hello"))
    assert world.rows("SELECT count(*) FROM runs") == [(2,)]

    other.freeze()
    assert (await slack.post("{}", {}))[0] == 401  # What is not signed goes no further.
    other.thaw()
    holder.freeze()
    assert (await telegram.post("{}", {}))[0] == 401
    await telegram.say(telegram.admin, "again")
    await telegram.until(lambda: 503 in telegram.statuses)
    holder.thaw()
    await telegram.wait_for(says("echo: again"))
    assert world.rows("SELECT count(*) FROM runs") == [(3,)]


async def test_two_nodes_remind_and_escalate_once(world, cluster):
    im = await world.platform("telegram")
    first, second = im.user(50), im.user(51)
    later = {"after": "3s", "to": [f"telegram:{second}"]}
    rules = [ask(approvers=[f"telegram:{first}"], remind="2s", escalate=later)]
    nodes = await cluster.start(2, guard=rules)
    await cluster.settles(0, 1)
    world.model.on("deploy", mark("deployed"), "Deployed.")
    # Each node makes a request of its own, so both watch the deadlines.
    runs = await asyncio.gather(*(node.api.chat("deploy") for node in nodes))
    due = "SELECT 1 FROM decisions WHERE remind_at IS NOT NULL OR escalated_at IS NULL"
    await eventually(lambda: not world.rows(due), 30)
    await world.all_sent()
    copies = list(filter(card, im.messages(second)))
    for copy in copies:
        await im.click(second, copy, "Approve")
    for run in runs:
        await nodes[0].api.reaches(run, "COMPLETED")
    await world.all_sent()
    assert len(copies) == len(im.messages(second)) == len(runs)
    assert sum(map(says("Reminder"), im.messages(first))) == len(runs)
    assert len(audited(world, "escalated")) == len(runs)
