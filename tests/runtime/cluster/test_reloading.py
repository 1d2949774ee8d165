"""A reload reaches every node, and each reads its own file."""

from tests.support.api import eventually

RELOAD, STATUS = "/api/v1/settings/reload", "/api/v1/settings"


def set_timeout(node, timeout):
    node.own_settings["approvals"] = {"timeout": timeout}
    node.write_settings()


async def test_every_node_reloads_and_one_that_cannot_is_shown(world, cluster):
    first, second = await cluster.start(2, approvals={"timeout": "1h"})
    for node in (first, second):
        set_timeout(node, "2h")
    assert (await second.api.data("GET", STATUS))["changed"] == ["approvals.timeout"]
    await first.api.data("POST", RELOAD)
    await eventually(lambda: "Changed: approvals.timeout." in second.process.output)

    set_timeout(second, "soon")
    await first.api.data("POST", RELOAD)

    async def is_shown():
        async with first.api.request("GET", "/console/settings") as response:
            return "could not reload its file" in await response.text()

    await eventually(is_shown)


async def test_a_channel_is_added_replaced_and_removed_on_every_node(world, cluster):
    nodes = await cluster.start(2)
    im = await world.platform("telegram")

    async def reload():
        counts = [node.process.output.count("were reloaded") for node in nodes]
        for node in nodes:
            node.write_settings()
        await nodes[0].api.data("POST", RELOAD)
        for node, count in zip(nodes, counts, strict=True):
            await eventually(lambda n=node, c=count: n.process.output.count("were reloaded") > c)

    for number in range(2):
        world.channels["telegram"]["overhear"] = number
        await reload()
        world.model.on(f"hello {number}", f"Hello {number}.")
        await im.say(im.admin, f"hello {number}")
        await im.wait_for(lambda post, n=number: post.text == f"Hello {n}.")
    del world.channels["telegram"]
    await reload()
    await eventually(lambda: not world.rows("SELECT 1 FROM channel_leases"))
    await eventually(lambda: world.rows("SELECT DISTINCT channels FROM nodes") == [("[]",)])
