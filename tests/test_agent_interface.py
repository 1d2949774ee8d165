"""The agent interface, and that a button in a chat takes the same path as its replay."""

import pytest

import sayso
from sayso.runtime.execution import worker
from tests.fakes.model import texts
from tests.support.team import card, says
from tests.support.world import mark


async def test_an_agent_chats_streams_and_executes_in_one_conversation(world):
    world.configure()
    async with sayso.start(world.config) as gateway:
        agent = gateway.agent(user="pat")
        first = await agent.chat("one", "notes")
        events = [event async for event in agent.chat_stream("two", "notes")]
        last = await agent.execute("three", "notes")

    assert (first.status, first.answer, last.answer) == ("COMPLETED", "echo: one", "echo: three")
    assert (events[-1].data["content"], last.session_id) == ("echo: two", first.session_id)
    assert texts(world.model.requests[-1], "assistant") == ["echo: one", "echo: two"]


@pytest.mark.parametrize("streams", [False, True])
async def test_a_replay_runs_the_stored_call_without_asking_the_model_for_it_again(world, streams):
    world.model.on("deploy", mark("deployed"), "Deployed.")
    world.configure()
    async with sayso.start(world.config) as gateway:
        waiting = await gateway.agent().chat("deploy")
    assert (waiting.status, world.marks("deployed")) == ("PAUSED", 0)

    async with sayso.start(world.config) as gateway:
        agent = gateway.agent()
        if streams:
            events = [event async for event in agent.chat_with_replay_stream(waiting.approval_id)]
            assert "approval_required" not in [event.type for event in events]
            answer = events[-1].data["content"]
        else:
            answer = (await agent.chat_with_replay(waiting.approval_id)).answer
        with pytest.raises(sayso.Refused):
            await agent.chat_with_replay(waiting.approval_id)

    assert (answer, world.marks("deployed"), len(world.model.requests)) == ("Deployed.", 1, 2)


async def test_a_replay_is_refused_for_another_agent_and_for_someone_who_may_not_approve(world):
    world.model.on("deploy", mark("deployed"))
    world.configure(guard=[{"tool": "shell", "action": "ask", "approvers": ["web:ann"]}])
    async with sayso.start(world.config) as gateway:
        waiting = await gateway.agent(user="pat").chat("deploy")
        with pytest.raises(sayso.Refused, match="no such request"):
            await gateway.agent("another").chat_with_replay(waiting.approval_id, by="ann")
        with pytest.raises(sayso.Refused):
            await gateway.agent().chat_with_replay(waiting.approval_id, by="pat")
        assert (await gateway.wait(waiting.id)).status == "PAUSED"
    assert world.marks("deployed") == 0


async def test_a_button_leads_to_chat_with_replay(world, im, monkeypatch):
    marks_at_replay, chat_with_replay = [], worker.chat_with_replay

    async def watched(*arguments):
        marks_at_replay.append(world.marks("deployed"))
        await chat_with_replay(*arguments)

    monkeypatch.setattr(worker, "chat_with_replay", watched)
    world.model.on("deploy", mark("deployed"), "Deployed.")
    await world.start()
    await im.say(im.admin, "deploy")
    await im.click(im.admin, await im.wait_for(card), "Approve")
    await im.wait_for(says("Deployed."))

    assert (marks_at_replay, world.marks("deployed")) == ([0], 1)
