"""A background command runs on one node, and its conversation may go on at another."""

import os

from tests.fakes.model import call, texts
from tests.support.api import at, eventually
from tests.support.commands import running
from tests.support.world import allow

SLEEP = f"sleep 602.{os.getpid()}"


async def test_another_node_tells_the_truth_stops_a_command_and_reports_a_lost_one(world, cluster):
    world.model.on("serve", call("shell", command=SLEEP, wake=True), "Started.")
    first, second = await cluster.start(2, guard=[allow("shell")])
    run = await first.api.chat("serve")
    await second.api.chat("hello", run)
    assert "runs on another node" in texts(world.model.requests[-1], "user")[-2]
    assert running(SLEEP)
    await second.api.data("POST", at(run, "cancel"), {})
    await eventually(lambda: not running(SLEEP))

    await first.api.chat("serve")
    await first.process.kill()
    first.end_lease()
    await eventually(lambda: "It is gone" in texts(world.model.requests[-1], "user")[-1])
    assert not running(SLEEP)
    assert world.rows("SELECT count(*) FROM runs WHERE client_message_id LIKE 'wake%'") == [(1,)]
