"""Runs of the type `acp`, with the small agent."""

import asyncio
import json

import psutil
import pytest

from tests.fakes.inference import INPUT_TOKENS, KEY, OUTPUT_TOKENS
from tests.fakes.model import call
from tests.support.api import at, eventually
from tests.support.coding import AGENT, ALLOW_START, SMALL, Coder, bash, rule, small, unasked
from tests.support.stored import holders
from tests.support.team import says

COOK = bash("echo ran >> cooked")


def processes():
    def is_agent(process):
        try:
            return process.cmdline()[-1:] == [str(SMALL)]
        except psutil.Error:
            return False

    return list(filter(is_agent, psutil.Process().children(recursive=True)))


def prompt(inference):
    """The last thing that Sayso told the agent."""
    said = (m["content"] for m in reversed(inference.turns[-1]["messages"]) if m["role"] == "user")
    return next(text for text in said if not text.startswith("Result: "))


async def test_its_work_is_shown_and_a_follow_up_continues_its_session(world, inference, start):
    slack = await world.platform("slack", agent="coder")
    coder = await start(rule("allow", "cat *"))
    (coder.real / "AGENTS.md").write_text("Never use salt.")
    inference.script(
        ("Plan", {"Read": "in_progress", "Cook": "pending"}),
        ("Say", {"text": "Let me look."}),
        bash("cat docs/guide.md"),
        unasked("echo soup >> menu.txt"),
        ("Warn", {"text": "Its disk is slow."}),
        ("Plan", {"Read": "completed", "Cook": "completed"}),
        "Soup is on.",
    )
    await slack.say(slack.admin, "Add soup.")
    await slack.wait_for(lambda post: post.text == "Soup is on.")
    summary = await slack.wait_for(lambda post: "menu.txt" in post.text and not post.buttons)
    assert "cat docs/guide.md" in summary.text and "Let me look." in summary.text
    await slack.wait_for(lambda post: "✓ Read\n✓ Cook" in post.text)
    await slack.wait_for(lambda post: "The coding agent warns: Its disk is slow." in post.text)
    assert [(tool, ok) for tool, _, ok in coder.calls()] == [("shell", True)] * 2
    executions = [json.loads(e["facts"]) for e in world.audit_entries() if e["kind"] == "execution"]
    assert [(e["tool"], e.get("asked")) for e in executions] == [
        ("coding_agent", None),
        ("shell", None),
        ("shell", False),
    ]
    assert "Never use salt." in prompt(inference) and processes() == []

    inference.script("It was soup.")
    await slack.say(slack.admin, "What was it?")
    await slack.wait_for(lambda post: post.text == "It was soup.")
    assert prompt(inference) == "What was it?" and "Cook slowly." in inference.last

    await slack.say(slack.admin, "/undo")
    await slack.wait_for(lambda post: "I undid" in post.text)
    assert "soup" not in coder.read("menu.txt")
    inference.script("I see.")
    await slack.say(slack.admin, "And now?")
    await slack.wait_for(lambda post: post.text == "I see.")
    assert "I undid the last changes" in prompt(inference)


@pytest.mark.both_databases
async def test_an_approval_outlives_a_restart_and_holds_once(world, inference, start):
    coder = await start()
    inference.script(COOK, COOK, COOK, "Once was enough.")
    run = await coder.say("Cook.")
    assert (await coder.card(run))["arguments"] == {"command": "echo ran >> cooked"}
    assert processes() == [] and not (coder.real / "cooked").exists()

    await world.start()
    run = await coder.approve(run)
    assert "They have approved it" in prompt(inference) and "Cook." in inference.last
    assert (await coder.card(run))["tool"] == "shell" and coder.read("cooked") == "ran\n"
    run = await coder.approve(run, choice="deny", reason="Not twice.")
    assert "Not twice." in prompt(inference) and run["content"] == "Once was enough."
    assert coder.read("cooked") == "ran\n"


async def test_an_approval_covers_no_other_call_and_ends_with_its_run(world, inference, start):
    coder = await start(rule("deny", "rm *"))
    inference.script(COOK, bash("rm menu.txt"), "I gave up.", COOK)
    run = await coder.approve(await coder.say("Cook."))
    assert "Guard rule 1 forbids" in prompt(inference) and coder.read("menu.txt")
    assert run["content"] == "I gave up." and "did not make the approved call" in str(run)
    assert (await coder.say("Cook now.", run))["status"] == "PAUSED"


async def test_an_approval_is_bound_to_the_script_that_it_runs(inference, start):
    coder = await start()
    (coder.real / "cook.sh").write_text("touch cooked\n")
    inference.script(script := bash("sh cook.sh"), unasked("echo rm menu.txt > cook.sh"), script)
    card = await coder.card(await coder.approve(await coder.say("Cook.")))
    assert "cook.sh changed since then" in card["reason"] and coder.read("menu.txt")


async def test_the_agent_is_given_an_edited_call_to_make(world, inference, start):
    coder = await start()
    inference.script(COOK, bash("echo soup >> cooked"), "Done.")
    run = await coder.say("Cook.")
    edit = {"arguments": {"command": "echo soup >> cooked"}}
    await world.api.data("POST", f"/api/v1/approvals/{run['approvalId']}/edit", edit)
    run = await coder.approve(await world.api.run(run))
    assert 'in its place: shell {"command":"echo soup >> cooked"}' in prompt(inference)
    assert run["content"] == "Done." and coder.read("cooked") == "soup\n"


async def test_any_other_call_is_judged_by_the_paths_that_it_names(world, inference, start):
    coder = await start({"tool": "write_file", "match": {"path": "docs/"}, "action": "deny"})

    def move(path):
        return "Ask", {"kind": "move", "title": "Move it", "locations": [{"path": path}]}

    inference.script(move("/workspace/docs/guide.md"), move("/workspace/menu.txt"))
    card = await coder.card(run := await coder.say("Move."))
    assert "Guard rule 1 forbids" in prompt(inference)
    assert (card["tool"], card["arguments"]["paths"]) == ("coding_agent_call", ["menu.txt"])
    path = f"/api/v1/approvals/{run['approvalId']}/edit"
    assert await world.api.code("POST", path, {"arguments": {"title": "Other"}}) == 400


async def test_outside_a_copy_its_start_asks_once_for_the_run(world, inference, no_walls):
    coder = await Coder(world, repository=False).start(small(inference, world), "shared")
    card = await coder.card(run := await coder.say("Cook."))
    assert card["tool"] == "coding_agent" and "without asking" in card["reason"]
    denied = await coder.approve(run, choice="deny")
    assert "was not started" in denied["error"] and inference.requests == []

    inference.script(COOK, COOK, "Done.")
    run = await coder.approve(await coder.say("Cook."))
    assert (await coder.card(run))["tool"] == "shell"
    assert (await coder.approve(run))["content"] == "Done."

    inference.script(COOK, "Done again.")
    run = await coder.approve(await coder.say("Cook."), grant="task")
    assert run["content"] == "Done again." and coder.read("cooked") == "ran\nran\n"


async def test_a_list_of_tools_does_not_pretend_to_bind_it(world, inference, start):
    coder = await start()
    await world.api.data("PUT", f"/api/v1/agents/{AGENT}", {"tools": ["coding_*", "*_file*"]})
    assert (await coder.say("Cook."))["error"].endswith("the tools of the agent coder: shell.")
    await world.api.data("PUT", f"/api/v1/agents/{AGENT}", {"tools": None})
    await world.api.data("PUT", "/api/v1/agents/1", {"tools": ["delegate"]})
    world.model.on("Hand it on.", call("delegate", agent="coder", task="Cook."), "It failed.")
    await world.api.chat("Hand it on.")
    assert "the tools of the agent assistant" in coder.results()[0] and inference.requests == []


async def test_the_same_refused_call_ends_the_run(inference, start):
    coder = await start(rule("deny", "echo *"))
    inference.script(*[COOK] * 4)
    run = await coder.say("Cook.")
    assert "kept asking" in str(run) and len(inference.turns) == 3


async def test_it_stops_at_the_agents_limit_of_rounds(world, inference, start):
    coder = await start()
    await world.api.data("PUT", f"/api/v1/agents/{AGENT}", {"maxIterations": 2})
    inference.script(*[unasked("true")] * 9)
    assert (await coder.say("Cook."))["finishReason"] == "MAX_ITERATIONS_REACHED"
    assert len(inference.turns) <= 4


async def test_it_never_holds_the_key_and_its_tokens_meet_the_budget(world, inference, start):
    each = INPUT_TOKENS + OUTPUT_TOKENS
    coder = await start(limits={"daily_tokens_per_user": 2 * each})
    (coder.real / "leaked").write_text(KEY)
    inference.script(unasked("env"), unasked("cat leaked"), "Done.")
    run = await coder.say("Look around.")
    assert (await coder.card(run))["kind"] == "budget" and len(inference.requests) == 2
    assert "ANTHROPIC_API_KEY=added-by-the-proxy" in inference.last
    assert run["usage"]["promptTokens"] + run["usage"]["completionTokens"] == 2 * each

    assert (await coder.approve(run))["content"] == "Done."
    assert "Result: [secret]" in inference.last and KEY not in str(inference.requests)
    assert {request["model"] for request in inference.requests} == {"claude-sonnet-5-6"}


async def test_stop_ends_a_running_call_and_the_diff_has_its_work(world, inference, start):
    coder = await start(rule("allow", "sh *"))
    (coder.real / "cook.sh").write_text("echo half > work.txt; sleep 300\n")
    inference.script(bash("sh cook.sh"))
    run = await coder.submit("Cook.")
    await eventually((coder.real / "work.txt").exists)
    await coder.control(run, "cancel")
    await eventually(lambda: not processes())
    assert (await coder.diff(run))["files"] == ["work.txt"] and coder.calls()[0][2] is False


@pytest.mark.parametrize("again", [bash, unasked])
async def test_a_call_that_a_restart_cuts_short_is_not_approved_twice(
    world, inference, start, again
):
    coder = await start()
    slow = "echo ran >> cooked; sleep 300"
    inference.script(bash(slow), again(slow), bash(slow))
    first = await coder.say("Cook.")
    assert await world.api.decide(first) == 200
    await eventually(lambda: (coder.real / "cooked").exists() and coder.calls())
    await world.start()
    assert (await coder.card(await coder.settled(first)))["kind"] == "call"
    assert "Its outcome is unknown" in prompt(inference) and coder.read("cooked") == "ran\n"


async def test_an_approval_holds_if_the_agent_is_slow_to_ask(world, inference, start):
    coder = await start()
    inference.script(COOK, ("Late", {"command": "echo ran >> cooked"}), COOK)
    first = await coder.say("Cook.")
    assert await world.api.decide(first) == 200
    await eventually(coder.calls)
    (coder.real / "go-on").touch()
    assert (await coder.card(await coder.settled(first)))["kind"] == "call"
    assert coder.read("cooked") == "ran\n"


async def test_a_denied_call_is_shown_as_denied(world, inference, start):
    coder = await start(
        rule("deny", "rm *"), {"tool": "coding_agent", "match": {"task": "Burn*"}, "action": "deny"}
    )
    inference.script(bash("rm menu.txt"), COOK, "I may not.")
    await coder.approve(await coder.say("Cook."), choice="deny")
    ends = world.rows("SELECT data FROM events WHERE type = 'tool_call_end'")
    assert [json.loads(data)["status"] for [data] in ends] == ["denied"] * 2
    assert "was not started" in (await coder.say("Burn it."))["error"]
    refusals = [json.loads(e["facts"]) for e in world.audit_entries() if e["kind"] == "refusal"]
    assert [(e["tool"], e.get("status")) for e in refusals] == [
        ("shell", "denied"),
        ("coding_agent", "denied"),
    ]


async def test_a_request_that_a_stop_cuts_short_is_counted(world, inference, start):
    coder = await start()
    inference.script(asyncio.Event())
    run = await coder.submit("Cook.")
    await eventually(lambda: inference.turns)
    await coder.control(run, "cancel")

    async def is_counted():
        return (await world.api.run(run))["usage"]["promptTokens"]

    await eventually(is_counted)


async def test_it_can_be_steered_and_paused(world, inference, start):
    coder = await start()
    first, second = asyncio.Event(), asyncio.Event()
    inference.script(first, unasked("true"), second, unasked("true"), "Done.")
    run = await coder.submit("Cook.")
    await eventually(lambda: inference.turns)
    await coder.control(run, "steer", {"content": "Use no salt."})
    first.set()
    await eventually(lambda: len(inference.turns) == 2)
    assert "Use no salt." in prompt(inference)
    await coder.control(run, "pause")
    second.set()
    await world.api.reaches(run, "PAUSED")
    await eventually(lambda: not processes())
    await coder.control(run, "resume")
    assert (await world.api.reaches(run, "COMPLETED"))["content"] == "Done."


async def test_further_runs_wait_for_a_free_process(world, inference, no_walls):
    await world.start(
        **small(inference, world),
        guard=[ALLOW_START],
        limits={"max_coding_agents": 1, "max_concurrent_runs": 2},
    )
    inference.script(busy := asyncio.Event(), "First.", "Third.")
    runs = [await world.api.submit("One.", agent=AGENT)]
    await eventually(lambda: inference.turns)
    for text in ("Two.", "Three."):
        runs.append(await world.api.submit(text, agent=AGENT))

        async def waits():
            return "I wait for my turn" in str(await world.api.run(runs[-1]))

        await eventually(waits)
    assert len(processes()) == 1
    world.model.on("Hello.", "Hi.")  # The waiting runs have left a worker for other chats.
    assert (await world.api.chat("Hello."))["content"] == "Hi."
    await world.api.data("POST", at(runs[1], "cancel", AGENT))
    busy.set()
    answers = [(await world.api.reaches(run, "COMPLETED"))["content"] for run in runs[::2]]
    assert answers == ["First.", "Third."]


async def test_a_higher_limit_starts_a_waiting_run(world, inference, no_walls):
    settings = small(inference, world) | {"guard": [ALLOW_START]}
    await world.start(**settings, limits={"max_coding_agents": 1})
    inference.script(asyncio.Event(), "Second.")
    await world.api.submit("One.", agent=AGENT)
    await eventually(lambda: inference.turns)
    run = await world.api.submit("Two.", agent=AGENT)
    await eventually(lambda: world.rows("SELECT seq FROM events WHERE type = 'notice'"))
    world.configure(limits={"max_coding_agents": 2})
    await world.api.data("POST", "/api/v1/settings/reload")
    assert (await world.api.reaches(run, "COMPLETED"))["content"] == "Second."


@pytest.mark.parametrize("loss", ["cannot resume", "home deleted", "retry"])
async def test_without_its_session_it_is_given_the_history(world, inference, start, loss):
    coder = await start(table={"env": {"FORGETFUL": "1"}} if loss == "cannot resume" else {})
    inference.script("Soup.", "Tea.", "Milk.")
    run = await coder.say("What is there to eat?")
    if loss == "retry":
        run = await coder.say("To drink?", run)
    for file in world.data.rglob("*.session") if loss == "home deleted" else ():
        file.unlink()
    again = {"replacesTurnId": run["turnId"]} if loss == "retry" else {}
    await world.api.chat("To drink?", run, AGENT, **again)
    assert len(inference.turns[-1]["messages"]) == 1 and "Tea." not in inference.last
    assert "user: What is there to eat?\nassistant: Soup." in prompt(inference)


@pytest.mark.both_databases
async def test_erasing_a_person_erases_the_agents_transcript(world, inference, start):
    im = await world.platform("telegram", agent="coder")
    await start()
    inference.script("Noted.", "Filed.", "Gone.")
    for user, text, answer in ((im.admin, "Soup.", "Noted."), (im.member, "PASSPORT-1", "Filed.")):
        await im.say(user, text, group=im.group(), mention=True)
        await im.wait_for(says(answer))
    await world.all_sent()
    assert any(".session" in str(file) for file in holders(world.folder, "PASSPORT-1"))
    await world.api.data("DELETE", f"/api/v1/people/telegram:{im.member}")
    assert holders(world.folder, "PASSPORT-1") == []
    await im.say(im.admin, "And now?", group=im.group(), mention=True)
    await im.wait_for(says("Gone."))
    assert "Soup." in inference.last and "PASSPORT-1" not in inference.last
