"""A risky call runs only on someone's say-so: that very call, once."""

import asyncio

import pytest

from sayso import Gateway
from tests.fakes.model import Reply, call, texts
from tests.support.api import at
from tests.support.world import allow, mark

pytestmark = pytest.mark.both_databases


async def test_a_call_waits_and_then_runs_once_for_two_approvals(world):
    api = await world.start()
    world.model.on("go", mark("m"), "done")
    run = await api.chat("go")
    assert (run["status"], run["pauseReason"], world.marks("m")) == ("PAUSED", "approval", 0)
    [asked] = await api.pending()
    assert (asked["tool"], asked["arguments"]) == ("shell", {"command": "echo ran >> m"})
    assert sorted(await asyncio.gather(api.decide(run), api.decide(run))) == [200, 409]
    assert (await api.reaches(run, "COMPLETED"))["content"] == "done"
    assert (world.marks("m"), len(world.model.requests)) == (1, 2)
    assert await api.pending() == []


async def test_a_denial_reaches_the_model_with_its_reason(world):
    api = await world.start()
    world.model.on("go", mark("m"), "as you wish")
    run = await api.chat("go")
    assert await api.decide(run, "deny", reason="not on a Friday") == 200
    assert await api.decide(run) == 409
    await api.reaches(run, "COMPLETED")
    assert "not on a Friday" in texts(world.model.requests[-1], "tool")[0]
    assert world.marks("m") == 0


async def test_other_messages_decide_nothing_and_a_late_result_comes_last(world):
    api = await world.start()
    world.model.on("go", mark("m"), "done")
    run = await api.chat("go")
    assert (await api.chat("yes, approved", run))["content"] == "echo: yes, approved"
    assert "waits for a person" in texts(world.model.requests[-1], "tool")[0]
    assert world.marks("m") == 0
    await api.decide(run)
    await api.reaches(run, "COMPLETED")
    roles = [message["role"] for message in world.model.requests[-1]["messages"]]
    assert roles == ["system", "user", "user", "assistant", "assistant", "tool"]


async def test_a_batch_stops_at_each_call_that_needs_approval(world):
    api = await world.start(guard=[allow("shell", command="echo ran >> free")])
    calls = [*mark("free").calls, *mark("a").calls, ("list_files", {}), *mark("b").calls]
    world.model.on("go", Reply(calls=calls), "done")
    run = await api.chat("go")
    assert [world.marks(name) for name in ("free", "a", "b")] == [1, 0, 0]
    run = await Gateway(world.gateway).agent().chat_with_replay(run["approvalId"])
    assert [world.marks(name) for name in ("free", "a", "b")] == [1, 1, 0]
    run = await Gateway(world.gateway).agent().chat_with_replay(run.approval_id)
    assert [world.marks(name) for name in ("free", "a", "b")] == [1, 1, 1]
    assert (run.answer, texts(world.model.requests[-1], "tool")[2]) == ("done", "a\nfree")


async def test_an_approval_covers_one_call_and_not_its_twin(world):
    api = await world.start()
    world.model.on("go", Reply(calls=mark("m").calls * 2), "done")
    first = await api.chat("go")
    second = await Gateway(world.gateway).agent().chat_with_replay(first["approvalId"])
    assert (second.status, world.marks("m")) == ("PAUSED", 1)


async def test_a_request_that_nobody_decides_expires(world):
    api = await world.start(approvals={"timeout": "200ms"})
    world.model.on("go", mark("m"), "done")
    run = await api.chat("go")
    assert "in time" in (await api.reaches(run, "CANCELLED"))["error"]
    assert (await api.decide(run), world.marks("m")) == (409, 0)
    assert (await api.chat("hello", run))["status"] == "COMPLETED"


async def test_a_rule_that_now_forbids_the_call_beats_its_approval(world):
    api = await world.start()
    world.model.on("go", mark("m"), "done")
    run = await api.chat("go")
    await world.start(guard=[{"tool": "shell", "action": "deny"}])
    await api.decide(run)
    await api.reaches(run, "COMPLETED")
    assert "forbids" in texts(world.model.requests[-1], "tool")[0] and world.marks("m") == 0


async def test_a_stricter_rule_asks_again(world):
    api = await world.start()
    world.model.on("go", mark("m"), "done")
    run = await api.chat("go")
    await world.start(guard=[{"tool": "shell", "action": "ask", "approvers": ["web:boss"]}])
    again = await Gateway(world.gateway).agent().chat_with_replay(run["approvalId"])
    [asked] = await api.pending()
    assert "stricter" in asked["reason"] and asked["approvalId"] == again.approval_id
    assert (await api.decide(asked), world.marks("m")) == (403, 0)


@pytest.mark.parametrize("approvers", [["web:admin"], []])
async def test_a_quorum_that_cannot_be_reached_is_a_denial_that_says_why(world, approvers):
    rule = {"tool": "shell", "action": "ask", "approvers": approvers, "self_approval": False}
    api = await world.start(guard=[rule])
    world.model.on("go", mark("m"), "done")
    assert (await api.chat("go"))["status"] == "COMPLETED"
    assert "only 0 may" in texts(world.model.requests[-1], "tool")[0]


async def test_a_call_that_cannot_run_asks_nobody(world):
    api = await world.start()
    for bad, told in [
        (call("launch_rockets"), "no tool called"),
        (call("write_file", path="a"), "content: Field required"),
        (call("write_file", path="../a", content=""), "outside the workspace"),
        (call("shell", command="ls", cwd="/"), "cwd: Extra inputs"),
    ]:
        world.model.on("go", bad, "sorry")
        assert (await api.chat("go"))["content"] == "sorry"
        assert told in texts(world.model.requests[-1], "tool")[0]


async def test_cancelling_voids_the_request(world):
    api = await world.start()
    world.model.on("go", mark("m"), "done")
    run = await api.chat("go")
    assert (await api.data("POST", at(run, "cancel")))["status"] == "CANCELLED"
    assert (await api.pending(), await api.decide(run), world.marks("m")) == ([], 409, 0)


async def test_the_agents_five_calls_are_views_of_one_stream(world):
    await world.start()
    agent = Gateway(world.gateway).agent()
    assert (await agent.chat("one", "c")).answer == "echo: one"
    assert (await agent.execute("two", "c")).answer == "echo: two"
    assert texts(world.model.requests[-1], "user") == ["one", "two"]
    world.model.on("go", mark("m"), "done")
    asking = [event async for event in agent.chat_stream("go")]
    assert [event.type for event in asking[-3:]] == ["approval_required", "_usage_final", "paused"]
    replay = [e async for e in agent.chat_with_replay_stream(asking[-1].data["approvalId"])]
    assert (replay[0].type, replay[-1].type) == ("approval_resolved", "complete")
    assert (replay[-1].data["content"], world.marks("m")) == ("done", 1)
