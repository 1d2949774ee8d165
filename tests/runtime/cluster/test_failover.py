"""A node dies, freezes or leaves, and another takes over."""

import asyncio
import time

import pytest

from tests.fakes.model import Reply, call
from tests.support.api import eventually
from tests.support.cluster import SHORT
from tests.support.team import says
from tests.support.world import PLATFORMS, allow, mark


@pytest.fixture
async def platforms(world):
    return [await world.platform(kind) for kind in PLATFORMS]


async def say(platforms, text):
    for im in platforms:
        await im.say(im.member, text)


async def hear(platforms, text):
    for im in platforms:
        await im.wait_for(says(f"echo: {text}"), timeout=60)


def shown(im):
    return [post.text.removeprefix("echo: ") for post in im.messages(im.member)]


async def test_one_node_holds_each_channel_and_another_takes_over(world, cluster, platforms):
    await cluster.start(3)
    await cluster.settles(1, 1, 1)
    await say(platforms, "before")
    await hear(platforms, "before")

    world.model.on("during", Reply("echo: during", before=(gate := asyncio.Event())))
    await say(platforms, "during")
    await world.model.asked("during", 3)
    await (holder := cluster.holder("slack")).process.kill()
    await say(platforms, "after")
    gate.set()
    holder.end_lease()
    await hear(platforms, "after")
    assert [shown(im) for im in platforms] == [["before", "during", "after"]] * 3


async def test_a_node_cut_off_from_the_database_lets_go_and_comes_back(world, cluster, platforms):
    node = await cluster.node(SHORT)
    await say(platforms, "before")
    await hear(platforms, "before")
    await world.all_sent()

    node.to_database.silence()
    await say(platforms, "during")  # Each is being stored when the lease ends.
    await eventually(lambda: not any(im.online for im in platforms[1:]))  # Those with a socket.
    assert (health := await node.health())["code"] == 503 and "PostgreSQL at" in health["msg"]
    assert all(im.unacknowledged for im in platforms[:2])

    other = await cluster.node()
    await hear(platforms, "during")
    assert other.holds == sorted(PLATFORMS)
    node.to_database.mend()
    await node.ready()
    await world.all_sent()
    assert await other.process.terminate() == 0
    await say(platforms, "after")
    await hear(platforms, "after")
    assert [list(dict.fromkeys(shown(im))) for im in platforms] == [
        ["before", "during", "after"]
    ] * 3


async def test_a_side_effect_cut_short_by_a_kill_is_asked_about_and_not_repeated(world, cluster):
    im = await world.platform("telegram")
    world.configure(guard=[allow("shell")])
    holder, _ = await cluster.node(), await cluster.node()
    world.model.on("deploy", mark("deployed", "; sleep 600"), "Deployed.")
    await im.say(im.admin, "deploy")
    await eventually(lambda: world.marks("deployed"))
    await holder.process.kill()
    holder.end_lease()

    card = await im.wait_for(lambda post: post.buttons == ["Run again", "It ran", "Abandon"])
    await im.click(im.admin, card, "It ran")
    await im.wait_for(says("Deployed."))
    assert world.marks("deployed") == 1


async def test_a_node_that_wakes_from_a_freeze_commits_nothing(world, cluster):
    world.configure(guard=[allow("shell")])
    sleeper = await cluster.node(SHORT)
    world.model.on("go", Reply(calls=mark("stale").calls, before=(gate := asyncio.Event())))
    run = await sleeper.api.submit("go")
    await world.model.asked("go")
    sleeper.freeze()
    old = sleeper.lease
    world.model.on("go", "The other node's answer.")
    other = await cluster.node()
    gate.set()  # The call waits in the sleeper's socket.
    await other.api.reaches(run, "COMPLETED")
    stored = "SELECT type, data FROM events UNION ALL SELECT kind, message FROM entries"
    before = sorted(world.rows(stored))

    sleeper.thaw()
    await eventually(lambda: sleeper.lease not in (None, old))
    await sleeper.ready()
    assert (await sleeper.api.run(run))["content"] == "The other node's answer."
    assert (sorted(world.rows(stored)), world.marks("stale")) == (before, 0)


async def test_the_database_refuses_a_node_that_trusts_an_ended_lease(world, cluster):
    """As after a suspended machine, whose own clock has stood still."""
    world.configure(guard=[allow("shell")])
    node = await cluster.node()
    world.model.on("go", Reply(calls=mark("stale").calls, before=(gate := asyncio.Event())))
    run = await node.api.submit("go")
    await world.model.asked("go")
    world.model.on("go", "Under the next lease.")
    node.end_lease()
    gate.set()
    await world.model.asked("go", 2)
    await node.ready()
    assert (await node.api.reaches(run, "COMPLETED"))["content"] == "Under the next lease."
    assert world.marks("stale") == 0


async def test_a_node_that_falls_silent_while_it_joins_holds_nobody_up(world, cluster):
    working, joining = await cluster.node(), await cluster.add(SHORT)
    sprung = joining.to_database.trap(b"pg_advisory_xact_lock_shared", b"SELECT", hang=True)
    joining.launch()
    await eventually(sprung.is_set)
    async with asyncio.timeout(30):
        await working.api.data("POST", "/api/v1/agents", {"name": "second"})


async def test_a_rolling_restart_drops_nothing_and_waits_for_no_lease(world, cluster, platforms):
    nodes, said = await cluster.start(2), ["first"]
    await say(platforms, "first")
    await hear(platforms, "first")

    async def talk():
        while len(said) < 30:
            said.append(f"m{len(said):02}")
            world.model.on(said[-1], Reply(f"echo: {said[-1]}", pace=0.01))
            await say(platforms, said[-1])
            await asyncio.sleep(0.15)

    talking = asyncio.create_task(talk())
    for node in sorted(nodes, key=lambda node: not node.holds):
        assert await node.process.terminate() == 0
        await node.start()
    talking.cancel()
    await say(platforms, "last")
    await hear(platforms, "last")
    for im in platforms:  # Telegram cannot tell whether a send that was cut short arrived.
        assert list(dict.fromkeys(t for t in shown(im) if "…" not in t)) == [*said, "last"]
    assert world.rows("SELECT max(crashes) FROM runs") == [(0,)]


async def test_a_skewed_clock_changes_nothing(world, cluster):
    true, fast = await cluster.add(), await cluster.add()
    fast.skew.value = 3 * 86_400
    await asyncio.gather(true.start(), fast.start())
    leases = true.lease, fast.lease
    world.model.on("deploy", mark("deployed"), "Deployed.")
    run = await true.api.chat("deploy")
    await true.api.data("POST", "/api/v1/schedules", {"prompt": "tick", "inSeconds": 3600})

    world.model.on("time?", call("current_time"), "Now.")
    for skew in (-86_400, 86_400, 7 * 86_400):  # It jumps while the node runs.
        fast.skew.value = skew
        await fast.api.chat("time?", run["sessionId"])
    assert await fast.api.decide(run) == 200
    await true.api.reaches(run, "COMPLETED")

    [(first, last)] = world.rows("SELECT min(created_at), max(created_at) FROM events")
    assert time.time() - 600 < first < last < time.time() + 1
    told = [m["content"] for m in world.model.about("time?")[-1]["messages"] if m["role"] == "tool"]
    days = {time.strftime("%Y-%m-%d", time.localtime(moment)) for moment in (first, last)}
    assert all(any(day in text for day in days) for text in told[:3])
    assert (world.rows("SELECT * FROM occurrences"), (true.lease, fast.lease)) == ([], leases)


async def test_a_node_that_loses_its_lease_in_mid_preview_joins_again(world, cluster):
    im = await world.platform("telegram")
    node = await cluster.node(SHORT)
    world.model.on("count", Reply("one two", midway=(gate := asyncio.Event())))
    await im.say(im.member, "count")
    await im.wait_for(says("one …"))
    await eventually(lambda: world.rows("SELECT 1 FROM outbox"))
    node.end_lease()
    await world.model.asked("count", 2)
    gate.set()
    await im.wait_for(says("one two"))
    assert shown(im) == ["one two"]


async def test_another_node_takes_over_an_encrypted_room_and_its_card(world, cluster, synapse):
    im = await world.matrix(synapse)
    await cluster.start(2)
    await cluster.settles(0, 1)
    world.model.on("go", mark("m"), "done")
    await im.say(im.admin, "go")
    card = await im.wait_for(lambda post: "Approve" in post.buttons)

    await (holder := cluster.holder("matrix")).process.kill()
    await im.press(im.admin, card, "Approve")
    await im.say(im.admin, "with the same key")
    holder.end_lease()
    await im.wait_for(says("done"))
    await im.wait_for(says("echo: with the same key"))
    assert world.marks("m") == 1 and not im.undecrypted
