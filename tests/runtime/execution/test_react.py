"""The ReAct graph: its routes and its four ways to finish."""

import itertools

import pytest

from sayso.runtime.execution.graphs import react
from tests.fakes.model import Reply, call, texts
from tests.runtime.execution.test_agent_types import offered
from tests.support.api import at
from tests.support.world import allow

pytestmark = pytest.mark.both_databases


async def traced(api, content, agent=1):
    frames = await api.frames(at("new", "chat?stream=true", agent), {"content": content})
    return frames[-1].data, [f.data["phase"] for f in frames if f.type == "phase"]


def forever(world, reply):
    numbers = itertools.count()
    world.model.intercept = lambda r: reply(next(numbers)) if offered(r) else Reply("the gist")


async def test_small_talk_is_one_model_call(world):
    run, phases = await traced(await world.start(), "hi")
    assert (run["finishReason"], phases) == ("NORMAL", ["reasoning", "final_answer"])
    assert len(world.model.requests) == 1
    assert run["usage"] == {"promptTokens": 10, "completionTokens": 5, "cachedTokens": 0, "cost": 0}


async def test_a_tools_own_error_is_an_observation(world):
    world.model.on("go", call("read_file", path="absent"), "it is not there")
    run, phases = await traced(await world.start(), "go")
    assert phases == ["reasoning", "action", "observation", "reasoning", "final_answer"]
    assert run["finishReason"] == "NORMAL"
    [result] = texts(world.model.requests[1], "tool")
    assert result.startswith("Error: absent: No such file or directory. Use list_files")


async def test_at_the_limit_it_asks_once_more_without_tools(world):
    api = await world.start()
    await api.data("PUT", "/api/v1/agents/1", {"maxIterations": 3})
    forever(world, lambda n: call("list_files", path="./" * n or "."))
    run, phases = await traced(api, "go")
    assert (run["finishReason"], run["content"]) == ("MAX_ITERATIONS_REACHED", "the gist")
    assert phases[-2:] == ["limit_exceeded", "final_answer"]
    assert [bool(offered(request)) for request in world.model.requests] == [True] * 3 + [False]


async def test_a_long_lawful_run_is_not_cut_short(world):
    api = await world.start(limits={"summarize_after_results": 1})
    await api.data("PUT", "/api/v1/agents/1", {"maxIterations": 40})
    forever(world, lambda n: call("current_time"))
    run, phases = await traced(api, "go")
    assert (run["finishReason"], phases.count("action")) == ("MAX_ITERATIONS_REACHED", 40)


async def test_a_routing_bug_cannot_spin(world, monkeypatch):
    monkeypatch.setattr(react, "after_observation", lambda state, turn: react.observation)
    world.model.on("go", call("current_time"))
    run, _ = await traced(await world.start(), "go")
    assert run["status"] == "FAILED" and "Sayso itself failed" in run["error"]


async def test_the_same_failing_call_is_stopped_after_a_few_tries(world):
    api = await world.start()
    forever(world, lambda n: call("lookup", query=n))
    run, _ = await traced(api, "go")
    assert (run["finishReason"], len(world.model.requests)) == ("ERROR_FALLBACK", 3)
    assert "no tool called 'lookup'" in run["content"]


async def test_a_check_may_fail_again_and_again_between_fixes(world):
    api = await world.start(guard=[allow("shell")])
    steps = [call("shell", command="false"), call("current_time")] * 4 + [Reply("fixed")]
    forever(world, steps.__getitem__)
    assert (await traced(api, "go"))[0]["content"] == "fixed"


async def test_long_results_are_cut_and_then_summarised(world):
    limits = {"max_result_characters": 1000, "summarize_after_characters": 1500}
    api = await world.start(limits=limits, guard=[allow("shell")])
    counting = call("shell", command="seq 5000")
    forever(world, [counting, counting, Reply("it counts")].__getitem__)
    run, phases = await traced(api, "go")
    assert run["finishReason"] == "SUMMARIZED" and "summarizing" in phases
    [cut] = texts(world.model.requests[1], "tool")
    assert cut.startswith("1\n2\n") and "5000\n[The whole output" in cut and len(cut) < 1100
    last = world.model.requests[-1]
    assert texts(last, "tool") == [] and texts(last, "user")[-1].endswith("the gist")
    assert [role for role, _ in await api.history(run)] == ["user", "tool", "tool", "assistant"]


async def test_an_empty_summary_is_not_kept(world):
    api = await world.start(limits={"summarize_after_results": 1})
    world.model.on("go", call("list_files"), "nothing there")
    world.model.intercept = lambda request: None if offered(request) else Reply("")
    assert (await traced(api, "go"))[0]["finishReason"] == "NORMAL"
    assert texts(world.model.requests[-1], "tool") == ["The folder is empty."]


async def test_an_empty_reply_is_a_failure_that_the_user_sees(world):
    world.model.on("go", "")
    run, _ = await traced(await world.start(), "go")
    assert (run["status"], run["error"]) == ("FAILED", "The model's reply was empty.")


async def test_requests_share_their_prefix(world):
    api = await world.start()
    world.model.on("two", call("current_time"), "late")
    run = "new"
    for text in ("one", "two", "three"):
        run = await api.chat(text, run)
    for earlier, later in itertools.pairwise(world.model.requests):
        assert later["tools"] == earlier["tools"]
        assert later["messages"][: len(earlier["messages"])] == earlier["messages"]
