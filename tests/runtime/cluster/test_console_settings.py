"""A change in the console reaches every node."""

import pytest

from tests.support.api import eventually
from tests.support.cluster import Cluster
from tests.support.team import answer
from tests.support.world import mark

RULE = "/api/v1/settings/guard/all"


@pytest.mark.parametrize("with_redis", [True, False])
async def test_models_and_rules_reach_running_nodes_and_later_ones(world, redis, with_redis):
    async def has_models(node, *names):
        return tuple(m["name"] for m in await node.api.data("GET", "/api/v1/models")) == names

    world.model.on("go", mark("m"), "done")
    async with Cluster(world, redis if with_redis else None) as cluster:
        first, second = await cluster.start(2)
        await first.api.data("POST", RULE, {"tool": "shell", "action": "allow"})
        await first.api.data("POST", "/api/v1/settings/models/spare", world.model.settings)
        await eventually(lambda: has_models(second, "default", "spare"))
        for node in (second, await cluster.node()):
            assert (await node.api.chat("go"))["status"] == "COMPLETED"
        await second.api.data("DELETE", RULE)
        await second.api.data("DELETE", "/api/v1/settings/models/spare")
        await eventually(lambda: has_models(first, "default"))
        assert (await first.api.chat("go"))["approvalId"] and world.marks("m") == 2


async def test_one_node_holds_a_new_channel_and_another_takes_it_over(world, cluster):
    im, table = await world.platform("telegram"), world.channels.pop("telegram")
    nodes = await cluster.start(2)
    await nodes[0].api.data("POST", "/api/v1/settings/channels/chat", table)
    assert "echo" in await answer(im, im.member, "hello")
    holder = cluster.holder("chat")
    [other] = (node for node in nodes if node is not holder)
    await holder.process.terminate()
    assert "echo" in await answer(im, im.member, "again")
    await other.api.data("DELETE", "/api/v1/settings/channels/chat")
    await eventually(lambda: not (im.online or other.holds))
