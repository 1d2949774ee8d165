"""What a killed or stopped gateway takes up again, and what it leaves to a person."""

import asyncio
import os
import shutil
from dataclasses import replace

import pytest

from sayso.adapters.tools.clock import CurrentTime
from sayso.runtime.execution.graphs import react
from sayso.runtime.ports.tool import ToolError
from tests.fakes.model import Reply, call, texts
from tests.support.api import at, eventually
from tests.support.commands import running
from tests.support.world import allow, mark

SLOW_AT_FIRST = "; [ $(wc -l < m) -gt 1 ] || sleep 600"


def says(text):
    return lambda post: text in post.text


async def recover(api, run, action):
    return await api.code("POST", f"/api/v1/runs/{run['runId']}/recover", {"action": action})


async def test_waiting_chats_and_what_they_say_while_we_are_down_are_answered_in_order(world, im):
    await world.spawn()
    go = asyncio.Event()
    for user in im.members:
        world.model.on(f"{user}-0", Reply(f"echo: {user}-0", before=go))
        await im.say(user, f"{user}-0")
    await eventually(lambda: len(world.model.requests) == len(im.members))
    await world.process.kill()
    await im.until(lambda: not im.online)
    for user in im.members:
        await im.say(user, f"{user}-1")
    im.expire()
    go.set()
    await world.spawn()
    for user in im.members:  # These arrive live, perhaps before the past has been read.
        await im.say(user, f"{user}-2")
    for user in im.members:
        await im.wait_for(says(f"{user}-2"), user)
        assert [post.text for post in im.messages(user)] == [f"echo: {user}-{n}" for n in range(3)]


@pytest.mark.parametrize("kind", ["slack", "discord"])
async def test_a_thread_begun_while_we_were_down_is_read_too(world, kind):
    im = await world.platform(kind)
    await world.start()
    group = im.group()
    await im.say(im.member, "hello", group=group, mention=True)
    thread = (await im.wait_for(says("hello"))).thread
    await world.stop()
    await im.say(im.member, "follow-up", group=group, thread=thread)
    await im.say(im.member, "not for the bot", group=group)
    fresh = await im.say(im.member, "new topic", group=group, mention=True)
    im.expire()
    await world.start()
    assert (await im.wait_for(says("follow-up"))).thread == thread
    assert (await im.wait_for(says("new topic"))).thread == fresh.id
    assert len(world.model.requests) == 3


@pytest.mark.parametrize("then", [Reply("the real answer"), mark("m")], ids=["answer", "card"])
async def test_a_half_streamed_preview_is_replaced(world, im, then):
    await world.spawn()
    world.model.on("go", Reply("stale words and more", midway=asyncio.Event()))
    await im.say(im.admin, "go")
    await im.wait_for(says("stale"))
    await eventually(lambda: world.rows("SELECT 1 FROM outbox WHERE status = 'standing'"))
    world.model.on("go", then)
    await world.spawn()
    last = await im.wait_for(lambda post: post.buttons or post.text == "the real answer")
    assert im.messages() == [last]


@pytest.mark.both_databases
async def test_a_finished_call_is_not_run_again(world):
    api = await world.spawn(guard=[allow("shell")])
    world.model.on("go", mark("m", "; echo RESULT"), Reply("done", before=(go := asyncio.Event())))
    run = await api.submit("go")
    await world.model.asked("go", 2)
    await world.spawn()
    go.set()
    await api.reaches(run, "COMPLETED")
    assert (world.marks("m"), texts(world.model.requests[-1], "tool")) == (1, ["RESULT"])


@pytest.mark.parametrize(
    ("action", "status", "marks"),
    [("retry", "COMPLETED", 2), ("done", "COMPLETED", 1), ("abandon", "CANCELLED", 1)],
)
async def test_a_side_effect_of_unknown_outcome_waits_for_a_person(world, action, status, marks):
    api = await world.spawn(guard=[allow("shell")])
    world.model.on("go", mark("m", SLOW_AT_FIRST), "done")
    run = await api.submit("go")
    await eventually(lambda: running("sleep 600", world.data))
    await world.spawn()
    blocked = await api.reaches(run, "RECOVERY_BLOCKED")
    await world.spawn()
    assert (await api.chat("aside", run))["status"] == "COMPLETED"
    assert [await recover(api, run, "continue"), await api.decide(blocked)] == [400, 400]
    assert await api.code("POST", at(run, "resume")) == 409
    assert world.marks("m") == 1
    assert [await recover(api, run, action) for _ in range(2)] == [200, 409]
    await api.reaches(run, status)
    assert world.marks("m") == marks


@pytest.mark.parametrize("sandbox", ["off", pytest.param("required", marks=pytest.mark.extended)])
async def test_a_command_dies_with_its_gateway(world, sandbox):
    if sandbox == "required" and not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed")
    api = await world.spawn(guard=[allow("shell")], shell={"sandbox": sandbox})
    sleep = f"sleep 601.{os.getpid()}"
    world.model.on("go", call("shell", command=f"{sleep} & {sleep}"))
    await api.submit("go")
    await eventually(lambda: len(running(sleep)) == 2)
    await world.process.kill()
    await eventually(lambda: not running(sleep))


async def test_crashing_three_times_blocks_the_run(world):
    api = await world.spawn()
    world.model.on("go", Reply("done", before=(go := asyncio.Event())))
    run = await api.submit("go")
    for times in (1, 2, 3):
        await world.model.asked("go", times)
        await world.spawn()
    await api.reaches(run, "RECOVERY_BLOCKED")
    go.set()
    assert (len(world.model.requests), await recover(api, run, "continue")) == (3, 200)
    await api.reaches(run, "COMPLETED")


async def test_orderly_stops_do_not_count_as_crashes(world):
    api = await world.start()
    world.model.on("go", Reply("done", before=(go := asyncio.Event())))
    run = await api.submit("go")
    for times in (1, 2, 3, 4):
        await world.model.asked("go", times)
        await world.start()
    go.set()
    await api.reaches(run, "COMPLETED")


@pytest.mark.both_databases
async def test_a_pause_that_a_crash_overtook_still_holds(world):
    api = await world.spawn()
    world.model.on("go", Reply("done", before=asyncio.Event()))
    run = await api.submit("go")
    await world.model.asked("go")
    await api.data("POST", at(run, "pause"))
    await world.spawn()
    assert (await api.reaches(run, "PAUSED"))["pauseReason"] == "user"


async def test_sigterm_finishes_what_runs_and_starts_no_side_effect(world, im):
    await world.spawn(guard=[allow("shell")], server={"drain": "30s"})
    go = asyncio.Event()
    world.model.on("talk", Reply("talked", before=go))
    world.model.on("act", Reply(calls=mark("m").calls, before=go), "acted")
    await im.say(im.admin, "talk")
    await im.say(im.admin, "queued")
    await im.say(im.member, "act")
    await eventually(lambda: len(world.model.requests) == 2)
    stopping = asyncio.create_task(world.process.terminate())
    await eventually(lambda: "Stopping" in world.process.output)
    go.set()
    assert await stopping == 0
    assert ([post.text for post in im.messages()], world.marks("m")) == (["talked"], 0)
    await world.spawn()
    await im.wait_for(says("acted"))
    await im.wait_for(says("echo: queued"))
    assert (world.marks("m"), len(world.model.about("act"))) == (1, 2)


async def test_a_changed_agent_blocks_the_run_and_its_icon_does_not(world):
    api = await world.start()
    world.model.on("go", mark("a"), mark("b"), mark("c"), "done")
    run = await api.chat("go")
    await api.data("PUT", "/api/v1/agents/1", {"icon": "🤖", "description": "New."})
    await api.decide(run)
    await eventually(lambda: world.marks("a"))
    run = await api.reaches(run, "PAUSED")
    await api.data("PUT", "/api/v1/agents/1", {"systemPrompt": "Be someone else."})
    await api.decide(run)
    await api.reaches(run, "RECOVERY_BLOCKED")
    assert (world.marks("b"), await recover(api, run, "done")) == (0, 400)
    await recover(api, run, "continue")
    await api.reaches(run, "PAUSED")
    assert (world.marks("b"), world.marks("c")) == (1, 0)


async def test_a_changed_tool_blocks_the_run_and_continuing_approves_nothing(world):
    api = await world.start()
    world.model.on("go", mark("m"), "done")
    run = await api.chat("go")
    world.engine.config.tools["shell"].version += 1
    await api.decide(run)
    await api.reaches(run, "RECOVERY_BLOCKED")
    await recover(api, run, "continue")
    assert ((await api.reaches(run, "PAUSED"))["pauseReason"], world.marks("m")) == ("approval", 0)


async def test_a_changed_graph_blocks_the_run_and_then_starts_from_the_ledger(world, monkeypatch):
    api = await world.start()
    world.model.on("go", mark("m"), "done")
    run = await api.chat("go")
    monkeypatch.setattr(react.GRAPH, "signature", "react/999")
    await api.decide(run)
    await api.reaches(run, "RECOVERY_BLOCKED")
    await recover(api, run, "continue")
    await api.reaches(run, "COMPLETED")
    assert "did not run" in texts(world.model.requests[-1], "tool")[0] and world.marks("m") == 0


@pytest.mark.parametrize(("repeatable", "attempts"), [(True, 3), (False, 1)])
async def test_only_a_repeatable_tool_is_tried_again(world, repeatable, attempts):
    api, tried = await world.start(), []

    class Flaky(CurrentTime):
        async def call(self, arguments, context):
            tried.append(context.session_id)
            raise ToolError("The clock is busy.", transient=True)

    world.engine.config.tools.supply("", [tool := Flaky()])
    tool.spec = replace(tool.spec, repeatable=repeatable)
    world.model.on("go", call("current_time"), "done")
    run = await api.chat("go")
    assert (run["content"], tried) == ("done", [run["sessionId"]] * attempts)


async def test_a_repeatable_tool_is_run_again_after_a_stop_but_three_times_at_most(
    world, monkeypatch
):
    tried = []

    async def hang(self, arguments, context):
        tried.append(1)
        await asyncio.Event().wait()

    monkeypatch.setattr(CurrentTime, "call", hang)
    api = await world.start()
    world.model.on("go", call("current_time"), "done")
    run = await api.submit("go")
    for times in (1, 2, 3):
        stored = f"""SELECT 1 FROM runs WHERE checkpoint LIKE '%"attempts":{times}%'"""
        await eventually(lambda stored=stored: world.rows(stored))
        await world.start()
    await api.reaches(run, "COMPLETED")
    assert len(tried) == 3 and "given up" in texts(world.model.requests[-1], "tool")[0]


@pytest.mark.database("sqlite")
async def test_a_full_disk_refuses_without_acknowledging_and_recovers(world, im):
    api = await world.spawn(guard=[allow("shell")])
    await im.say(im.admin, "hello")
    await im.wait_for(says("echo: hello"))
    world.model.on("go", Reply(calls=mark("m").calls, before=(go := asyncio.Event())), "done")
    run = await api.submit("go")
    await world.model.asked("go")
    await eventually(lambda: not world.rows("SELECT 1 FROM outbox"))
    world.process.limit_file_size(4096)
    go.set()
    assert await api.code("POST", at("new", "chat"), {"content": "refused"}) == 503
    await im.say(im.admin, "meanwhile")

    async def channel_knows():
        health = await api.ask("GET", "/readyz")
        return health["code"] == 503 and "database" in health["data"]["channels"][im.kind]

    await eventually(channel_knows)
    assert world.marks("m") == 0
    world.process.limit_file_size(None)
    await im.wait_for(says("echo: meanwhile"))
    await api.reaches(run, "COMPLETED")
    await eventually(api.is_ready)
    assert (world.marks("m"), len(im.messages()), world.model.about("refused")) == (1, 2, [])
