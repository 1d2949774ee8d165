"""Channels spread evenly over the nodes, and move without losing a message."""

import asyncio
import itertools
import random
from dataclasses import replace

import pytest

from sayso.runtime.cluster.channels import lease_to_ask_for, share_of_free
from sayso.runtime.core.records import ChannelLease, NodeLease
from tests.fakes.model import Reply
from tests.support.api import eventually
from tests.support.team import says
from tests.support.world import PLATFORMS


def node(name, channels):
    return NodeLease(id=name, tenant="t", name=name, version="", channels=tuple(channels))


@pytest.mark.parametrize("seed", range(30))
def test_any_start_settles_evenly_with_the_fewest_moves(seed):
    chance = random.Random(seed)
    channels = [f"c{n}" for n in range(chance.randint(1, 12))]
    nodes = [node(f"n{n}", channels) for n in range(chance.randint(1, 6))]
    held = chance.sample(channels, chance.randint(0, len(channels)))
    leases = [ChannelLease(channel=name, tenant="t", node="n0") for name in held]
    leases += [
        ChannelLease(channel=name, tenant="t", node=one.id)
        for one in nodes
        for name in share_of_free(one.id, nodes, leases)
    ]
    assert sorted(lease.channel for lease in leases) == sorted(channels)
    moves = 0
    while asks := [(n.id, a) for n in nodes if (a := lease_to_ask_for(n.id, channels, leases))]:
        asker, lease = chance.choice(asks)
        leases[leases.index(lease)] = replace(lease, node=asker)
        moves += 1
    loads = [sum(lease.node == one.id for lease in leases) for one in nodes]
    assert max(loads) - min(loads) <= 1 and moves <= 2 * len(held)


def test_a_node_gets_only_channels_that_are_in_its_settings():
    nodes = [node("all", "abc"), node("few", "c")]
    assert [share_of_free(one.id, nodes, []) for one in nodes] == [["a", "b"], ["c"]]
    leases = [ChannelLease(channel=name, tenant="t", node="all") for name in "ab"]
    assert lease_to_ask_for("few", "c", leases) is None


async def test_channels_move_under_traffic_as_nodes_join_and_leave(world, cluster):
    platforms, said = [await world.platform(kind) for kind in PLATFORMS], []
    first = await cluster.node()

    async def talk():
        for number in itertools.count():
            world.model.on(text := f"m{number:03}", Reply(f"echo: {text}", pace=0.01))
            for im in platforms:
                await im.say(im.member, text)
            said.append(text)
            if done.is_set():
                return
            await asyncio.sleep(0.2)

    done = asyncio.Event()
    talking = asyncio.create_task(talk())
    await cluster.node()
    await cluster.settles(2, 1)
    await cluster.node()
    await cluster.settles(1, 1, 1)
    assert await first.process.terminate() == 0
    await cluster.settles(2, 1)
    done.set()
    await talking
    for im in platforms:
        await im.wait_for(says(f"echo: {said[-1]}"), timeout=60)
        assert [post.text for post in im.messages(im.member)] == [f"echo: {text}" for text in said]
    assert world.rows("SELECT max(crashes) FROM runs") == [(0,)]


async def test_a_run_goes_on_where_it_is_when_its_channel_moves(world, cluster):
    platforms = [await world.platform(kind) for kind in ("slack", "telegram")]
    await cluster.node()
    world.model.on("slow", Reply("one two", midway=(gate := asyncio.Event())))
    for im in platforms:
        await im.say(im.member, "slow")
        await im.wait_for(says("one …"))
    await cluster.node()
    await cluster.settles(1, 1)
    for im in platforms:
        await im.say(im.member, "next")
    await eventually(lambda: len(world.rows("SELECT 1 FROM runs")) == 4)
    gate.set()
    for im in platforms:
        await im.wait_for(says("echo: next"))
        assert [post.text for post in im.messages(im.member)] == ["one two", "echo: next"]
    assert len(world.model.about("slow")) == 2
