"""Every type of agent, on the one driver."""

import asyncio
import json
import re

import pytest

from sayso.runtime.execution.graphs import GRAPHS
from sayso.runtime.tools.typed import Arguments, TypedTool
from tests.fakes.model import Reply, call, texts
from tests.support.api import at, eventually
from tests.support.world import allow, mark

OWN_LOOPS = [kind for kind in GRAPHS if kind != "acp"]  # Coding agents have their own tests.
PLANNERS = ["plan_execute", "domain_expert"]


def offered(request):
    tools = () if request.get("tool_choice") == "none" else request.get("tools", ())
    return [tool["function"]["name"] for tool in tools]


def of(frames, kind):
    return [frame.data for frame in frames if frame.type == kind]


async def become(world, kind, **fields):
    await world.api.data("PUT", "/api/v1/agents/1", {"agentType": kind} | fields)


def planner(world, steps, *, calls=None, revised=None):
    """A model that plans these steps. Each is a name, and the calls that it makes in turn."""

    def reply(request):
        last = texts(request, "user")[-1]
        if offered(request) == ["create_plan"]:
            if "That step failed" in last:
                return call("create_plan", steps=revised) if revised else Reply("keep")
            first = [name for name in steps if name not in (revised or ())]
            return call("create_plan", steps=first, **({"calls": calls} if calls else {}))
        order = next((t for t in reversed(texts(request, "user")) if "Do step" in t), None)
        if order is None or "The work is over" in last or "best answer" in last:
            return Reply("the summary")
        name = re.search(r"only: (.*)", order)[1]
        since = request["messages"][[m["content"] for m in request["messages"]].index(order) :]
        made = sum("tool_calls" in message for message in since)
        return (
            steps[name][made]
            if offered(request) and made < len(steps[name])
            else Reply(f"{name} is done")
        )

    world.model.intercept = reply


async def streamed(world, content="go", **more):
    return await world.api.frames(at("new", "chat?stream=true"), {"content": content} | more)


def statuses(run):
    return [step["status"] for step in run["plan"]["steps"]]


@pytest.mark.parametrize("kind", OWN_LOOPS)
async def test_small_talk_costs_one_model_call(world, kind):
    api = await world.start()
    await become(world, kind)
    frames = await streamed(world, "hi")
    assert (frames[-1].data["content"], len(world.model.requests)) == ("echo: hi", 1)
    assert of(frames, "content_delta") and not of(frames, "plan_created")
    listed = {t["agentType"]: t["nodes"] for t in await api.data("GET", "/api/v1/agent-types")}
    assert {phase["phase"] for phase in of(frames, "phase")} <= set(listed[kind])


@pytest.mark.parametrize("kind", [kind for kind in OWN_LOOPS if kind != "generation"])
async def test_approval_pause_and_restart_come_with_the_driver(world, kind):
    api = await world.start()
    await become(world, kind)
    go = asyncio.Event()
    world.model.intercept = lambda r: Reply("done", before=go) if texts(r, "tool") else mark("m")
    run = await api.chat("go")
    await world.start()
    await api.decide(run)
    await eventually(lambda: texts(world.model.requests[-1], "tool"))
    await api.data("POST", at(run, "pause"))
    go.set()
    await api.reaches(run, "PAUSED")
    asked = len(world.model.requests)
    await api.data("POST", at(run, "resume"))
    assert (await api.reaches(run, "COMPLETED"))["content"] == "done"
    assert (world.marks("m"), len(world.model.requests)) == (1, asked)


@pytest.mark.parametrize("kind", PLANNERS)
async def test_a_plan_goes_on_in_mid_step_after_an_approval_and_a_kill(world, kind):
    api = await world.spawn(guard=[allow("shell", command="echo ran >> a")])
    await become(world, kind)
    planner(world, {"Gather": [mark("a")], "Change": [mark("b")], "Check": []})
    run = await api.chat("go")
    assert statuses(run) == ["completed", "running", "pending"]
    await world.spawn()
    await api.decide(run)
    run = await api.reaches(run, "COMPLETED")
    assert [s["result"] for s in run["plan"]["steps"]] == [
        "Gather is done",
        "Change is done",
        "Check is done",
    ]
    assert (run["content"], world.marks("a"), world.marks("b")) == ("the summary", 1, 1)
    assert "Gather is done" in texts(world.model.requests[-2], "assistant")
    async with api.watch(at(run, "trace")) as trace:
        frames = await trace.until("complete")
    kinds = [frame.type for frame in frames if frame.type.startswith(("plan", "step"))]
    assert kinds == ["plan_created", *["step_start", "step_end"] * 3]
    assert [role for role, _ in await api.history(run)] == ["user", "tool", "tool", "assistant"]


@pytest.mark.parametrize("kind", PLANNERS)
async def test_a_step_makes_five_calls_at_most(world, kind):
    await world.start(guard=[allow("shell")])
    await become(world, kind)
    three = Reply(calls=mark("m").calls * 3)
    planner(world, {"Hammer": [three] * 9, "Rest": []})
    assert (await streamed(world))[-1].data["content"] == "the summary"
    assert world.marks("m") == 5


@pytest.mark.parametrize("kind", PLANNERS)
@pytest.mark.parametrize("steps", [[], ["one"], list("abcdefg"), "do it", ["a", " "], [{}, {}]])
async def test_an_invalid_plan_is_asked_for_once_more_and_then_done_without(world, kind, steps):
    await world.start()
    await become(world, kind)
    world.model.intercept = lambda r: (
        call("create_plan", steps=steps) if offered(r) == ["create_plan"] else None
    )
    run = (await streamed(world))[-1].data
    assert (run["content"], run["plan"], len(world.model.requests)) == ("echo: go", None, 3)
    assert "not valid" in texts(world.model.requests[1], "user")[-1]


@pytest.mark.parametrize("kind", PLANNERS)
async def test_a_step_that_loops_on_a_failing_call_ends_the_plan(world, kind):
    await world.start()
    await become(world, kind)
    planner(world, {"Read": [call("read_file", path="absent")] * 9, "Use": []})
    run = (await streamed(world))[-1].data
    assert (run["finishReason"], statuses(run)) == ("ERROR_FALLBACK", ["failed", "pending"])
    assert "failed 3 times" in run["plan"]["steps"][0]["result"]


async def test_an_expert_revises_the_rest_of_its_plan_after_a_failed_step(world):
    await world.start()
    await become(world, "domain_expert")
    steps = {"Read": [call("read_file", path="absent")], "Use": [], "Guess": []}
    planner(world, steps, revised=["Guess"])
    frames = await streamed(world)
    first, second = of(frames, "plan_created")
    assert first["planId"] == second["planId"] and statuses(frames[-1].data) == [
        "failed",
        "completed",
    ]
    assert [start["description"] for start in of(frames, "step_start")] == ["Read", "Guess"]


async def test_an_expert_keeps_to_its_iterations(world):
    await world.start()
    await become(world, "domain_expert", maxIterations=2)
    planner(world, {"Look": [call("current_time")] * 9, "Use": []})
    run = (await streamed(world))[-1].data
    assert (run["finishReason"], statuses(run)) == ("MAX_ITERATIONS_REACHED", ["failed", "pending"])


async def test_an_expert_whose_configuration_fails_to_load_asks_no_model(world):
    await world.start(models={"default": world.model.settings, "big": world.model.settings})
    await become(world, "domain_expert", model="big")
    await world.start(models={"default": world.model.settings})
    frames = await streamed(world)
    assert "the model 'big'" in frames[-1].data["error"] and world.model.requests == []
    assert of(frames, "phase")[-1]["phase"] == "task_end"


async def test_the_prefetch_honours_the_web_search_mode(world):
    class Query(Arguments):
        query: str

    class Search(TypedTool):
        async def call(self, arguments, context):
            return f"found: {arguments.query}"

    await world.start(web={"search": "off"})
    await become(world, "chatbot")
    await streamed(world, webSearch=True)
    assert "no search tool" in texts(world.model.requests[-1], "user")[-1]
    others = [t for name, t in world.engine.config.tools.items() if name != "web_search"]
    world.engine.config.tools.supply(
        "", [*others, Search("web_search", "Search.", Query, read_only=True)]
    )
    for mode, found, offers in (
        ("ON", ["found: go"], True),
        ("auto", [], True),
        (False, [], False),
    ):
        await streamed(world, webSearch=mode)
        request = world.model.requests[-1]
        assert (texts(request, "tool"), "web_search" in offered(request)) == (found, offers)


@pytest.mark.parametrize("kind", PLANNERS)
async def test_approving_a_plan_covers_each_listed_call_once_and_no_other(world, kind):
    api = await world.start()
    await become(world, kind, approvePlan=True)
    foreseen = [
        {"tool": t, "arguments": a}
        for t, a in [*mark("a").calls, *mark("b").calls, ("list_files", {})]
    ]
    planner(world, {"One": [mark("a"), mark("b")], "Two": [mark("a"), mark("c")]}, calls=foreseen)
    run = await api.chat("go")
    [card] = await api.pending()
    assert (card["kind"], card["arguments"]) == (
        "plan",
        {"steps": ["One", "Two"], "calls": foreseen[:2]},
    )
    assert statuses(run) == ["pending", "pending"]
    await world.start()
    for command in ("echo ran >> a", "echo ran >> c"):
        await api.decide(card, "approve" if card["kind"] == "plan" else "deny")
        [card] = await eventually(api.pending)
        assert card["arguments"] == {"command": command}
        assert [world.marks(name) for name in "abc"] == [1, 1, 0]


async def test_a_plans_card_takes_the_strictest_rule_and_leaves_out_what_it_cannot_cover(world):
    rules = [
        allow("shell", command="*>> a") | {"action": "ask", "approvers": ["web:admin"]},
        allow("shell", command="*>> c") | {"action": "deny"},
    ]
    api = await world.start(guard=rules)
    await become(world, "plan_execute", approvePlan=True)
    foreseen = [{"tool": t, "arguments": a} for name in "abc" for t, a in mark(name).calls]
    planner(world, {"One": [], "Two": []}, calls=foreseen)
    await api.chat("go")
    assert (await api.pending())[0]["arguments"]["calls"] == foreseen[:1]


async def test_a_denied_plan_does_nothing(world):
    api = await world.start()
    await become(world, "plan_execute", approvePlan=True)
    planner(world, {"One": [mark("a")], "Two": []})
    run = await api.chat("go")
    await api.decide(run, "deny", reason="too soon")
    assert statuses(await api.reaches(run, "COMPLETED")) == ["pending", "pending"]
    assert "too soon" in texts(world.model.requests[-1], "tool")[0] and world.marks("a") == 0


async def test_in_chat_a_plan_is_one_checklist_and_one_card(world, im):
    await world.start()
    await become(world, "react", approvePlan=True)
    foreseen = [{"tool": "shell", "arguments": {"command": "echo ran >> a"}}]
    planner(world, {"Gather": [], "Change": [mark("a")], "Check": [mark("b")]}, calls=foreseen)
    await im.say(im.admin, "!plan tidy up", redeliver=True)
    card = await im.wait_for(lambda post: post.buttons)
    assert "echo ran >> a" in card.text and "Change" in card.text
    await im.click(im.admin, card, "Approve")
    await im.wait_for(lambda post: post.buttons and ">> b" in post.text)
    checklist = im.messages()[0]
    assert "✓ Gather\n✓ Change\n▸ Check" in checklist.text
    await im.say(im.admin, "!stop")
    await im.wait_for(lambda post: "✗ Check" in post.text)
    assert [post for post in im.messages() if "✓" in post.text] == [checklist]
    await eventually(lambda: not world.rows("SELECT 1 FROM outbox"))


async def test_generation_gives_json_by_its_schema_or_says_why_not(world):
    api = await world.start()
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    await become(world, "generation", outputSchema=schema)
    replies = iter(["Sure!", '```json\n{"n": 1}\n```', '{"n": "one"}', "{}"])
    world.model.intercept = lambda request: Reply(next(replies))
    assert json.loads((await api.chat("go"))["content"]) == {"n": 1}
    assert "'n' is a required property" in (await api.chat("go"))["error"]
    assert not any(map(offered, world.model.requests))
    for broken in ({"type": "thing"}, {"$schema": 5}, {"$schema": "http://[x"}):
        assert await api.code("PUT", "/api/v1/agents/1", {"outputSchema": broken}) == 400


@pytest.mark.parametrize("pattern", ["^(a+)+$", "^(?!.*b)a"])
async def test_a_schemas_pattern_is_enforced_without_backtracking_for_ever(world, pattern):
    api = await world.start()
    await become(world, "generation", outputSchema={"type": "string", "pattern": pattern})
    world.model.on("good", '"aaa"')
    assert (await api.chat("good"))["content"] == '"aaa"'
    world.model.intercept = lambda request: Reply(json.dumps("a" * 60 + "b"))
    assert "does not match" in (await api.chat("bad"))["error"]


DRAFT = "https://json-schema.org/draft/2020-12/schema"
SLOW, LONG = "^(?=a)(a|aa|aaa)+$", "a" * 60 + "b"


@pytest.mark.parametrize(
    ("schema", "reply"),
    [
        ({"pattern": SLOW}, LONG),
        ({"patternProperties": {SLOW: True}}, {LONG: 1}),
        ({"additionalProperties": False, "patternProperties": {SLOW: True}}, {LONG: 1}),
        ({"$schema": DRAFT, "pattern": SLOW, "items": {"$ref": "#"}}, [LONG]),
    ],
)
async def test_a_pattern_that_would_take_hours_is_named(world, schema, reply):
    api = await world.start()
    await become(world, "generation", outputSchema=schema)
    world.model.on("go", json.dumps(reply))
    assert "takes too long to match" in (await api.chat("go"))["error"]


@pytest.mark.parametrize(
    ("reply", "fault"),
    [({"x1": 1, "own": ""}, None), ({"x1": ""}, "at $.x1"), ({"y": 1}, "'y' was unexpected")],
)
async def test_keys_are_checked_by_their_patterns(world, reply, fault):
    api = await world.start()
    known = {"properties": {"own": {}}, "patternProperties": {"^x": {"type": "number"}}}
    await become(world, "generation", outputSchema=known | {"additionalProperties": False})
    world.model.intercept = lambda request: Reply(json.dumps(reply))
    error = (await api.chat("go"))["error"]
    assert fault in error if fault else error is None


async def test_a_schema_fetches_nothing(world):
    api = await world.start()
    await become(world, "generation", outputSchema={"$ref": f"{api.url}/healthz"})
    world.model.on("go", "{}")
    assert "$ref that leads outside" in (await api.chat("go"))["error"]


async def test_tool_call_is_one_round(world):
    await world.start()
    await become(world, "tool_call")
    world.model.intercept = lambda request: Reply("the report", call("list_files").calls)
    assert (await streamed(world))[-1].data["content"] == "the report"
    assert [bool(offered(request)) for request in world.model.requests] == [True, False]


async def test_a_stored_workflow_is_refused_and_an_unknown_type_runs_as_an_expert(world):
    api = await world.start()
    world.rows("UPDATE agents SET agent_type = 'workflow'")
    assert "'workflow' are not supported" in (await api.chat("hi"))["error"]
    world.rows("UPDATE agents SET agent_type = 'oracle'")
    assert of(await streamed(world), "phase")[0]["phase"] == "load_config"
    assert "runs as domain_expert" in (await api.data("GET", "/api/v1/agents/1"))["warning"]


async def test_an_agents_state_comes_from_its_runs(world):
    api = await world.start()

    async def state(query=""):
        return (await api.data("GET", f"/api/v1/agents/1/state{query}"))["state"]

    assert await state() == "IDLE"
    done = await api.chat("hi")
    assert await state() == "DONE"
    await become(world, "plan_execute")
    plan, act = asyncio.Event(), asyncio.Event()
    replies = iter(
        [
            Reply(calls=[("create_plan", {"steps": ["a", "b"]})], before=plan),
            Reply(calls=mark("m").calls, before=act),
            Reply(status=400),
        ]
    )
    world.model.intercept = lambda request: next(replies)
    run = await api.submit("go")
    for expected, go_on in (
        ("PLANNING", plan.set),
        ("EXECUTING", act.set),
        ("WAITING_USER_INPUT", lambda: None),
    ):

        async def reached(expected=expected):
            return await state() == expected

        await eventually(reached)
        go_on()
    assert await state(f"?sessionId={done['sessionId']}") == "DONE"
    await api.decide(await api.run(run))
    assert statuses(await api.reaches(run, "FAILED")) == ["failed", "pending"]
    assert await state() == "FAILED"


async def test_planning_gives_a_generation_agent_no_tools(world):
    await world.start(guard=[allow("shell")])
    await become(world, "generation")
    planner(world, {"One": [mark("m")], "Two": []})
    assert (await streamed(world, command="plan"))[-1].data["content"] == "the summary"
    assert world.marks("m") == 0


@pytest.mark.parametrize("kind", PLANNERS)
async def test_a_pause_during_planning_still_leads_to_the_plans_card(world, kind):
    api = await world.start()
    await become(world, kind, approvePlan=True)
    go = asyncio.Event()
    world.model.on("go", Reply(calls=[("create_plan", {"steps": ["a", "b"]})], before=go))
    run = await api.submit("go")
    await world.model.asked("go")
    await api.data("POST", at(run, "pause"))
    go.set()
    await api.reaches(run, "PAUSED")
    await api.data("POST", at(run, "resume"))
    assert (await eventually(api.pending))[0]["kind"] == "plan"


async def test_a_denied_plan_stays_undone_when_its_graph_starts_over(world):
    api = await world.start(guard=[allow("shell")])
    await become(world, "domain_expert", approvePlan=True)
    planner(world, {"One": [mark("m")], "Two": []})
    run = await api.chat("go")
    await become(world, "chatbot")
    await api.decide(run, "deny")
    await api.reaches(run, "RECOVERY_BLOCKED")
    await api.data("POST", f"/api/v1/runs/{run['runId']}/recover", {"action": "continue"})
    assert statuses(await api.reaches(run, "COMPLETED")) == ["failed", "failed"]
    assert world.marks("m") == 0


async def test_a_plans_card_goes_where_its_calls_card_would(world):
    im = await world.platform("slack")
    api = await world.start(
        guard=[{"tool": "shell", "action": "ask", "notify": f"slack:{im.group()}"}]
    )
    await become(world, "plan_execute", approvePlan=True)
    foreseen = [{"tool": tool, "arguments": arguments} for tool, arguments in mark("m").calls]
    planner(world, {"One": [], "Two": []}, calls=foreseen)
    await api.chat("go")
    assert "echo ran >> m" in (await im.wait_for(lambda post: post.buttons, im.group())).text


async def test_an_approved_plan_is_not_revised(world):
    api = await world.start()
    await become(world, "domain_expert", approvePlan=True)
    planner(
        world, {"Read": [call("read_file", path="no")], "Use": [], "Guess": []}, revised=["Guess"]
    )
    await api.decide(run := await api.chat("go"))
    steps = (await api.reaches(run, "COMPLETED"))["plan"]["steps"]
    assert [step["description"] for step in steps] == ["Read", "Use"]


async def test_a_step_that_recovers_within_a_batch_is_not_called_stuck(world):
    await world.start()
    await become(world, "plan_execute")
    bad = call("read_file", path="absent")
    planner(world, {"Try": [bad, bad, Reply(calls=[*bad.calls, ("list_files", {})])], "Use": []})
    assert (await streamed(world))[-1].data["content"] == "the summary"
