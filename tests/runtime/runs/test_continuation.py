"""A run that reached its limit of rounds can be continued, once, by the person who asked."""

import asyncio

import pytest

from sayso.runtime.runs import continuation
from tests.fakes.model import Reply, call, texts
from tests.runtime.execution.test_agent_types import offered
from tests.support.team import client


async def start_job(world, rounds, **agent):
    """A gateway whose agent has two rounds a run, for a job that needs this many."""
    api = await world.start()
    await api.data("PUT", "/api/v1/agents/1", {"maxIterations": 2} | agent)

    def reply(request):
        done = len(texts(request, "tool"))
        if offered(request) == ["create_plan"]:
            return call("create_plan", steps=["Look.", "Report."])
        if not offered(request):
            return Reply(f"{done} so far")
        return call("list_files", path="./" * done or ".") if done < rounds else Reply("finished")

    world.model.intercept = reply
    return api


def path(run):
    return f"/api/v1/runs/{run['runId']}/continue"


@pytest.mark.both_databases
@pytest.mark.parametrize("kind", ["react", "chatbot", "domain_expert"])
async def test_the_job_goes_on_with_a_fresh_allowance_through_a_restart(world, kind):
    api = await start_job(world, 5, agentType=kind)
    run = await api.chat("the job")
    for done in (2, 4):
        assert (run["finishReason"], run["content"]) == ("MAX_ITERATIONS_REACHED", f"{done} so far")
        await world.start()
        first, second = await asyncio.gather(*(api.data("POST", path(run)) for _ in range(2)))
        assert first["runId"] == second["runId"] != run["runId"]
        run = await api.reaches(first, "COMPLETED")
    last = world.model.requests[-1]
    assert (run["finishReason"], len(texts(last, "tool"))) == ("NORMAL", 5)
    assert texts(last, "user").count(f"{continuation.GO_ON}\nthe job") == 2
    assert await api.code("POST", path(run)) == 409


async def test_only_the_asker_continues_and_only_a_turn_that_still_stands(world):
    admin = await start_job(world, 9)
    ada, bo = await client(world, "ada"), await client(world, "bo")
    run = await ada.chat("the job")
    assert [await who.code("POST", path(run)) for who in (bo, admin)] == [404, 403]
    await ada.chat("another job", run, replacesTurnId=run["turnId"])
    assert "gone back" in (await ada.ask("POST", path(run)))["msg"]


@pytest.mark.parametrize("in_group", [False, True])
async def test_the_button_in_a_chat(world, im, in_group):
    await start_job(world, 3)
    where = {"group": im.group(), "mention": True} if in_group else {}
    await im.say(im.member, "the job", **where)
    offer = await im.wait_for(lambda post: "Continue" in post.buttons)
    await world.all_sent()
    await world.start()
    await im.connected()
    if in_group:
        await im.click(im.members[1], offer, "Continue")
        assert len(world.rows("SELECT 1 FROM runs")) == 1
    await im.click(im.member, offer, "Continue")
    answer = await im.wait_for(lambda post: post.text == "finished")
    assert (answer.chat, answer.thread) == (offer.chat, offer.thread)
    await im.wait_for(lambda post: post.id == offer.id and not post.buttons)
    assert len(world.rows("SELECT 1 FROM runs")) == 2


async def test_the_button_does_not_reach_into_a_newer_conversation(world):
    im = await world.platform("telegram")
    await start_job(world, 3)
    await im.say(im.member, "the job")
    offer = await im.wait_for(lambda post: "Continue" in post.buttons)
    await im.say(im.member, "/new")
    await im.wait_for(lambda post: "fresh" in post.text)
    assert "closed" in await im.click(im.member, offer, "Continue")
