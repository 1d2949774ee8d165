"""A failure says what had run, and its retry repeats none of it."""

import asyncio

import pytest

from tests.fakes.model import Reply, call, texts
from tests.runtime.graphs.test_agent_types import become, planner
from tests.support.api import at
from tests.support.team import says
from tests.support.world import allow, mark

DOWN = Reply("It is down.", status=400)


def fail_after(world, results):
    """The model fails once, when it is shown so many results."""
    usual, failed = world.model.intercept, []

    def reply(request):
        if len(texts(request, "tool")) == results and not failed:
            failed.append(request)
            return DOWN
        return usual(request)

    world.model.intercept = reply


async def retry(api, run, **more):
    return await api.data("POST", at(run, "chat"), {"replacesTurnId": run["turnId"]} | more)


@pytest.mark.both_databases
async def test_a_retry_goes_on_after_the_calls_that_ran(world):
    api = await world.start(guard=[allow("shell")])
    world.model.on("go", mark("a"), call("list_files"), mark("b"), mark("c"), "done")
    fail_after(world, 3)
    run = await api.chat("go")
    ran = "2 of its calls had run: shell(echo ran >> a), shell(echo ran >> b)."
    assert run["status"] == "FAILED" and ran in run["error"]
    api = await world.start()
    fail_after(world, 4)
    run = await retry(api, run)
    assert "3 of its calls had run" in run["error"]
    assert (await retry(api, run))["content"] == "done"
    assert [world.marks(name) for name in "abc"] == [1, 1, 1]
    assert [role for role, _ in await api.history(run)] == ["user", *["tool"] * 4, "assistant"]


async def test_retry_in_a_chat(world):
    im = await world.platform("telegram")
    await world.start(guard=[allow("shell")])
    world.model.on("go", mark("a"), "done")
    fail_after(world, 1)
    await im.say(im.admin, "go")
    await im.wait_for(says("shell(echo ran >> a). A retry goes on from there."))
    await im.say(im.admin, "/retry")
    await im.wait_for(says("done"))
    assert world.marks("a") == 1


@pytest.mark.parametrize("kind", ["plan_execute", "domain_expert"])
async def test_a_retry_goes_on_in_the_middle_of_a_plan(world, kind):
    api = await world.start(guard=[allow("shell")])
    await become(world, kind)
    planner(world, {"one": [mark("a")], "two": [mark("b"), mark("c")]})
    fail_after(world, 2)
    run = await retry(api, await api.chat("go"))
    assert [step["status"] for step in run["plan"]["steps"]] == ["completed"] * 2
    assert [world.marks(name) for name in "abc"] == [1, 1, 1]


@pytest.mark.parametrize("state", ["stopped", "waiting"])
async def test_a_retry_of_an_unfinished_job_repeats_nothing_either(world, state):
    api = await world.start(guard=[allow("shell", command="echo ran >> a")])
    held = Reply("half an answer", midway=asyncio.Event())
    world.model.on("go", mark("a"), held if state == "stopped" else mark("b"), "done")
    run = await api.submit("go")
    await world.model.asked("go", 2)
    if state == "stopped":
        await api.data("POST", at(run, "cancel"), {})
        held.midway.set()
    await api.reaches(run, "CANCELLED" if state == "stopped" else "PAUSED")
    await retry(api, run)
    assert world.marks("a") == 1 and world.model.requests[-1]["messages"][-1]["role"] == "tool"


async def test_an_edited_message_starts_afresh(world):
    api = await world.start(guard=[allow("shell")])
    world.model.on("go", mark("a"), DOWN)
    run = await retry(api, await api.chat("go"), content="never mind")
    assert await api.history(run) == [("user", "never mind"), ("assistant", "echo: never mind")]
