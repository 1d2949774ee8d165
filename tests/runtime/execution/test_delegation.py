"""Sub-agents: side by side, within their originator's rights, and as durable as any run."""

import asyncio

from sayso.runtime.execution import delegation
from tests.fakes.model import Reply, call, texts
from tests.support.api import at, eventually
from tests.support.commands import running
from tests.support.world import allow, mark


def hand(*tasks, agent="assistant"):
    return Reply(calls=[("delegate", {"agent": agent, "task": task}) for task in tasks])


def offered(request):
    return {tool["function"]["name"] for tool in request["tools"]}


async def test_children_work_side_by_side_in_sessions_of_their_own(world):
    api = await world.start()
    go = asyncio.Event()
    world.model.on("go", hand("left", "right"), "both done")
    for task in ("left", "right"):
        world.model.on(task, Reply(f"{task} result", before=go))
    waiting = asyncio.ensure_future(api.chat("go"))
    await world.model.asked("left")
    await world.model.asked("right")
    go.set()
    assert (await waiting)["content"] == "both done"
    assert texts(world.model.about("left")[0], "user") == ["left"]
    assert texts(world.model.requests[-1], "tool") == ["left result", "right result"]
    assert "- assistant: A general assistant" in texts(world.model.requests[0], "system")[0]


async def test_a_child_has_only_the_tools_and_the_workspace_of_its_parent(world, tmp_path):
    (tmp_path / "site").mkdir()
    api = await world.start(workspaces={"site": {"path": "site"}}, guard=[allow("*")])
    child = {"name": "ops", "tools": ["shell", "write_file"], "workspace": "site"}
    await api.data("POST", "/api/v1/agents", child)
    await api.data("PUT", "/api/v1/agents/1", {"tools": ["delegate", "write_file", "read_file"]})
    world.model.on("go", hand("task", agent="ops"), call("read_file", path="f"), "done")
    world.model.on("task", mark("m"), call("write_file", path="f", content="shared"), "written")
    await api.chat("go")
    assert offered(world.model.about("task")[0]) == {"write_file"} and world.marks("m") == 0
    assert texts(world.model.requests[-1], "tool") == ["written", "shared"]
    assert list((tmp_path / "site").iterdir()) == []


async def test_a_grandchilds_card_comes_to_the_chat_and_outlives_a_kill(world, im):
    await world.spawn()
    world.model.on("go", hand("middle"), "all done")
    world.model.on("middle", hand("bottom"), "middle done")
    world.model.on("bottom", mark("m"), "bottom done")
    await im.say(im.member, "go")
    card = await im.wait_for(lambda post: post.buttons, im.admin)
    assert "sub-agent" in card.text and "delegate" not in offered(world.model.about("bottom")[0])
    await im.say(im.member, "aside")
    await im.wait_for(lambda post: post.text == "echo: aside")
    await world.all_sent()
    await world.spawn()
    await im.click(im.admin, card, "Approve")
    await im.wait_for(lambda post: post.text == "all done", im.member)
    assert world.marks("m") == 1 and len(im.messages(im.member)) == 4


async def test_over_http_the_parent_shows_each_of_its_childrens_requests_in_turn(world):
    api = await world.start()
    world.model.on("go", hand("a", "b"), "done")
    for name in "ab":
        world.model.on(name, mark(name), f"{name} done")
    run = await api.chat("go")
    assert (run["status"], run["pauseReason"]) == ("PAUSED", "approval")

    async def both():
        return len(await api.pending()) == 2

    await eventually(both)
    assert {asked["runId"] for asked in await api.pending()} == {run["runId"]}
    await api.decide(run)
    await api.decide(await api.run(run), "deny")
    await api.reaches(run, "COMPLETED")
    assert world.marks("a") + world.marks("b") == 1


async def test_cancel_reaches_the_childrens_commands_and_cards(world):
    api = await world.start(guard=[allow("shell", command="sleep 6003")])
    world.model.on("go", hand("sleep", "ask"), "done")
    world.model.on("sleep", call("shell", command="sleep 6003"))
    world.model.on("ask", mark("m"))
    run = await api.chat("go")
    await eventually(lambda: running("sleep 6003", world.data))
    await api.data("POST", at(run, "cancel"))
    await eventually(lambda: not running("sleep 6003", world.data))
    assert world.rows("SELECT DISTINCT status FROM runs") == [("CANCELLED",)]
    assert await api.pending() == [] and (await api.chat("hi", run))["content"] == "echo: hi"


async def test_a_childs_doubtful_side_effect_is_decided_through_its_parent(world):
    api = await world.spawn(guard=[allow("shell")])
    world.model.on("go", hand("task"), "done")
    world.model.on("task", mark("m", "; sleep 600"), "task done")
    run = await api.submit("go")
    await eventually(lambda: world.marks("m"))
    await world.spawn()
    await eventually(api.pending)
    await api.data("POST", f"/api/v1/runs/{run['runId']}/recover", {"action": "done"})
    await api.reaches(run, "COMPLETED")
    assert (world.marks("m"), world.rows("SELECT count(*) FROM runs")) == (1, [(2,)])


async def test_what_goes_wrong_is_a_result_that_the_parent_reads(world):
    api = await world.start()
    world.model.on("broken", Reply("It broke", status=400))
    crowd = [f"task {number}" for number in range(delegation.MAX_FAN_OUT + 1)]
    for reply, told in [
        (hand("broken"), "sub-agent failed"),
        (hand("task", agent="nobody"), "There is: assistant"),
        (call("delegate", agent="assistant"), "Invalid arguments"),
        (hand(*crowd), "At most 8"),
    ]:
        world.model.on("go", reply, "noted")
        assert (await api.chat("go"))["content"] == "noted"
        assert told in texts(world.model.requests[-1], "tool")[-1]


async def test_children_spend_their_originators_allowance(world):
    api = await world.start(limits={"daily_tokens_per_user": 1000})
    world.model.on("go", hand("costly"), hand("more"), "noted")
    world.model.on("costly", Reply("phew", tokens=5000))
    run = await api.chat("go")
    assert (run["pauseReason"], len(world.model.requests)) == ("budget", 2)


async def test_a_child_without_tools_is_told_that_its_parent_was_switched_off(world):
    api = await world.start()
    await api.data("POST", "/api/v1/agents", {"name": "writer", "agentType": "generation"})
    world.model.on("go", hand("task", agent="writer"))
    world.model.on("task", Reply("never", before=asyncio.Event()))
    await api.submit("go")
    await world.model.asked("task")
    await world.stop()
    world.rows("UPDATE agents SET enabled = false WHERE id = 1")
    await world.start()
    failed = "SELECT error FROM runs WHERE content = 'task' AND status = 'FAILED'"
    [[error]] = await eventually(lambda: world.rows(failed))
    assert "switched off" in error
