"""A failure says what had run, and its retry repeats none of it."""

import asyncio

import pytest

from tests.fakes.model import Reply, call, texts
from tests.runtime.execution.test_agent_types import become, planner
from tests.support.api import at, eventually
from tests.support.team import card, says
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


async def test_a_retry_that_never_began_hides_nothing_from_the_next(world):
    api = await world.start(guard=[allow("shell")])
    world.model.on("go", mark("a"), "done")
    fail_after(world, 1)
    run = await api.chat("go")
    world.model.on("slow", held := Reply("x", before=asyncio.Event()))
    slow = await api.submit("slow", run["sessionId"])
    await world.model.asked("slow")
    queued = await api.submit(None, run["sessionId"], replacesTurnId=run["turnId"])
    await api.data("POST", at(run, "cancel"), {"clientMessageId": queued["clientMessageId"]})
    held.before.set()
    await api.reaches(slow, "COMPLETED")
    assert ((await retry(api, queued))["status"], world.marks("a")) == ("COMPLETED", 1)


async def test_a_second_retry_of_the_first_attempt_follows_both(world):
    api = await world.start(guard=[allow("shell")])
    world.model.on("go", mark("a"), mark("b"), "done")
    fail_after(world, 1)
    run = await api.chat("go")
    fail_after(world, 2)
    assert [(await retry(api, run))["status"] for _ in range(2)] == ["FAILED", "COMPLETED"]
    assert [world.marks(name) for name in "ab"] == [1, 1]


async def test_an_openai_client_that_sends_its_first_message_again_repeats_no_call(world):
    api = await world.start(guard=[allow("shell")])
    world.model.on("go", mark("a"), "done")
    fail_after(world, 1)
    body = {"model": "assistant", "messages": [{"role": "user", "content": "go"}]}
    codes = []
    for _ in range(2):
        async with api.request("POST", "/v1/chat/completions", body) as response:
            codes.append(response.status)
    assert (codes[0] > 400, codes[1], world.marks("a")) == (True, 200, 1)


async def test_a_retry_keeps_an_instruction_given_meanwhile(world):
    im = await world.platform("telegram")
    await world.start()
    held = Reply(calls=[("list_files", {})], before=asyncio.Event())
    world.model.on("deploy", held, "done")
    fail_after(world, 1)
    await im.say(im.admin, "deploy")
    await world.model.asked("deploy")
    await im.say(im.admin, "/steer to staging")
    await im.wait_for(says("take that in"))
    held.before.set()
    await im.wait_for(says("could not answer"))
    asked = len(world.model.requests)
    await im.say(im.admin, "/retry")
    await eventually(lambda: len(world.model.requests) > asked)
    assert "to staging" in str(world.model.requests[asked]["messages"])


async def test_a_message_that_was_edited_is_not_retried_with_its_old_words(world):
    im = await world.platform("slack")
    await world.start()
    world.model.on("scale to 20", call("list_files"), mark("m"), "done")
    said = await im.say(im.admin, "scale to 20")
    await im.wait_for(card)
    await im.edit(said, "scale to 6")
    await im.wait_for(says("was edited"))
    await im.say(im.admin, "!retry")
    await im.wait_for(says("edited or deleted since"))
    assert len(world.model.requests) == 2


async def test_a_retry_after_a_restore_asks_before_a_call_that_may_have_run(world):
    api = await world.start(guard=[allow("shell")])
    world.model.on("go", mark("a"), mark("b"), "done")
    fail_after(world, 1)
    run = await api.chat("go")
    await world.command("backup", backup := world.folder / "copy")
    await retry(api, run)
    await world.stop()
    await world.command("restore", backup)
    await world.start()
    assert ((await retry(api, run))["status"], world.marks("b")) == ("PAUSED", 1)
