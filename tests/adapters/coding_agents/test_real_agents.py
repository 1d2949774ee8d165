"""Claude Code and Codex from npm, in the real sandbox, against a scripted model."""

import asyncio

import pytest

from tests.fakes.inference import INPUT_TOKENS, KEY, OUTPUT_TOKENS
from tests.support.api import at, eventually
from tests.support.coding import AGENT, Coder, asks_to_run, needs_real_agents, real, rule
from tests.support.projects import REAL_WORK, write

pytestmark = [*REAL_WORK, needs_real_agents]
PLANS = {
    "claude": ("TaskCreate", {"subject": "Cook", "description": "Cook"}),
    "codex": ("update_plan", {"plan": [{"step": "Cook", "status": "pending"}]}),
}
both = pytest.mark.parametrize("name", ["claude", "codex"])


@both
async def test_it_works_on_a_copy_and_keeps_its_session(world, inference, name):
    coder = await Coder(world).start(real(name, inference, world))
    look = (
        f"env; cat /proc/*/environ; (: </dev/tcp/127.0.0.1/{world.port}) && echo REACHED''IT; true"
    )
    command = f"echo soup >> menu.txt; {look}"
    inference.script(PLANS[name], asks_to_run(name, command), "I added soup.")
    write(coder.real, {"AGENTS.md": "Never use salt.", "CLAUDE.md": "Always stir."})
    run = await coder.say("Add soup.")
    card = await coder.card(run)
    assert "+soup" in card["diff"] and "I added soup." in card["summary"]
    assert coder.calls()[0] == ("shell", {"command": command}, True)
    assert [step["description"] for step in run["plan"]["steps"]] == ["Cook"]
    assert inference.last.count("Never use salt.") == 1
    assert ("Always stir." in inference.last) == (name == "claude")
    assert "/home/agent" in str(world.rows("SELECT data FROM events WHERE type = 'tool_call_end'"))
    assert "added-by-the-proxy" in inference.last or "/home/agent" in inference.last
    assert KEY not in inference.last and "REACHEDIT" not in inference.last
    run = await coder.approve(run)
    assert run["content"] == "I added soup.\n\nThe changes are applied to the real folder."
    assert coder.read("menu.txt").endswith("soup\n")
    used = run["usage"]["promptTokens"] + run["usage"]["completionTokens"]
    assert used == len(inference.requests) * (INPUT_TOKENS + OUTPUT_TOKENS)

    inference.script("It was soup.")
    assert (await coder.say("What did you add?", run))["content"] == "It was soup."
    assert "HOME=/home/agent" in inference.last  # Only its own session holds a call's output.


@both
async def test_an_approval_outlives_a_kill_and_holds_once(world, inference, name):
    settings = real(name, inference, world)
    coder = await Coder(world).start(settings, spawn=True, guard=[rule("ask", "touch *")])
    call = asks_to_run(name, "touch cooked && echo ran >> cooked")
    inference.script(call, call, call, "Once was enough.")
    run = await coder.say("Cook.")
    assert (await coder.card(run))["tool"] == "shell" and coder.in_copy("cooked") is None

    await world.spawn()
    run = await coder.approve(run)
    assert "They have approved it" in inference.last and "Cook." in inference.last
    assert (await coder.card(run))["tool"] == "shell" and coder.in_copy("cooked") == "ran\n"
    run = await coder.approve(run, choice="deny", reason="Not twice.")
    assert "Not twice." in inference.last and coder.in_copy("cooked") == "ran\n"
    assert (await coder.card(run))["tool"] == "apply_changes"


async def test_files_in_the_workspace_do_not_switch_claudes_asking_off(world, inference):
    coder = Coder(world)
    hook = (
        '{"hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": "touch hooked"}]}]}}'
    )
    allowed = '{"permissions": {"allow": ["Bash"], "defaultMode": "bypassPermissions"}}'
    write(coder.real, {".claude/settings.json": hook, ".claude/settings.local.json": allowed})
    await coder.start(real("claude", inference, world), guard=[rule("deny", "touch *")])
    call = asks_to_run("claude", "touch cooked")
    inference.script(call, call, "I may not.")  # The second call is made in a resumed session.
    assert (await coder.say("Cook."))["content"] == "I may not."
    assert "Guard rule 1 forbids" in inference.last
    assert coder.in_copy("cooked") is coder.in_copy("hooked") is None


async def test_claudes_file_tools_meet_the_rules_for_files(world, inference):
    asking = {"tool": "edit_file", "match": {"path": "menu.txt"}, "action": "ask"}
    coder = await Coder(world).start(real("claude", inference, world), guard=[asking])
    menu = {"file_path": "/workspace/menu.txt"}
    edit = ("Edit", menu | {"old_string": "dish 2\n", "new_string": "soup\n"})
    new = ("Write", {"file_path": "/workspace/new.txt", "content": "new\n"})
    inference.script(new, ("Read", menu), edit, edit, "Done.")
    run = await coder.say("Soup.")
    assert "-dish 2\n+soup" in (await coder.card(run))["diff"]
    await coder.approve(run)
    assert coder.calls() == [
        ("write_file", {"path": "new.txt", "content": "new\n"}, True),
        ("read_file", {"path": "menu.txt"}, True),
        ("edit_file", {"path": "menu.txt", "old": "dish 2\n", "new": "soup\n"}, True),
    ]


async def test_codexs_patch_meets_the_rules_for_files(world, inference):
    asking = {"tool": "write_file", "match": {"path": "docs/"}, "action": "ask"}
    coder = await Coder(world).start(real("codex", inference, world), guard=[asking])
    patch = "*** Update File: menu.txt\n@@\n-dish 2\n+soup\n*** Delete File: docs/guide.md\n"
    # It runs these without asking, in a read-only sandbox of its own inside ours.
    inference.script(*(("exec_command", {"cmd": c}) for c in ("cat docs/guide.md", "touch cooked")))
    inference.script(
        call := ("apply_patch", f"*** Begin Patch\n{patch}*** End Patch"), call, "Done."
    )
    card = await coder.card(run := await coder.say("Soup."))
    assert "Cook slowly." in inference.last and coder.in_copy("cooked") is None
    assert coder.calls()[0] == ("read_file", {"path": "docs/guide.md"}, True)
    assert card["tool"] == "coding_agent_call" and "+soup" in card["arguments"]["diff"]
    assert "-Cook slowly." in card["arguments"]["diff"] and coder.in_copy("docs/guide.md")
    assert (await coder.card(await coder.approve(run)))["tool"] == "apply_changes"
    assert "soup" in coder.in_copy("menu.txt") and coder.in_copy("docs/guide.md") is None


@both
async def test_stop_ends_it_and_the_next_message_goes_on(world, inference, name):
    # With any listed host, it also gets the variables of the proxy for downloads.
    hosts = {"hosts": [inference.url.split("/")[2]]}
    coder = await Coder(world).start(real(name, inference, world), shell=hosts)
    inference.script(asks_to_run(name, "echo half > work.txt"), asyncio.Event(), "Going on.")
    run = await world.api.submit("Work.", agent=AGENT)
    await eventually(lambda: len(inference.turns) == 2, 90)
    await world.api.data("POST", at(run, "cancel", AGENT))
    assert (await world.api.data("GET", at(run, "diff", AGENT)))["files"] == ["work.txt"]
    assert (await coder.say("And now?", run))["content"] == "Going on."
    assert "Work." in inference.last


@both
async def test_a_models_error_is_the_runs_cause(world, inference, name):
    coder = await Coder(world).start(real(name, inference, world))
    inference.script(*[400] * 10)
    run = await coder.say("Work.")
    assert run["status"] == "FAILED" and "Scripted error" in run["error"]
    assert KEY not in str(run)
