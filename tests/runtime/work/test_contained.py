"""Contained calls: the grant for a task, rules about them, and the writer's turn."""

import asyncio

import pytest

from tests.fakes.model import Reply, call
from tests.support.api import at, eventually
from tests.support.projects import ALLOW_CONTAINED, FIX, REAL_WORK, Kitchen, git, sh
from tests.support.team import audited

pytestmark = REAL_WORK
ASK_RM = {"tool": "shell", "match": {"command": "rm *"}, "action": "ask"}


@pytest.fixture
def kitchen(world):
    return Kitchen(world)


async def test_a_tasks_grant_covers_its_contained_calls_until_it_ends(kitchen, world):
    await kitchen.open("shared")
    run = await kitchen.do(sh("touch a"), FIX, sh("touch b"), call("forget", id="x"), sh("touch c"))
    assert (await kitchen.card(run))["offers"] == ["task", "session", "always"]
    run = await kitchen.approve(run, grant="task")
    card = await kitchen.card(run)
    assert card["tool"] == "forget" and "task" not in card["offers"]
    assert [grant["scope"] for grant in await world.api.data("GET", "/api/v1/grants")] == ["task"]
    assert (await kitchen.do(sh("touch other"), session=run))["status"] == "PAUSED"

    await kitchen.open("shared")  # The grant outlasts a restart.
    assert (await kitchen.approve(run))["status"] == "COMPLETED"
    assert git(kitchen.real, "status", "-s") == " M menu.txt\n?? a\n?? b\n?? c\n"
    assert await world.api.data("GET", "/api/v1/grants") == []
    bases = [facts["basis"].partition(":")[0] for _, facts in audited(world, "execution")]
    assert bases == ["request", "grant", "grant", "request", "grant"]


async def test_a_tasks_grant_covers_sub_agents_and_can_be_revoked(kitchen, world):
    await kitchen.open("shared")
    thinking = asyncio.Event()
    task = call("delegate", agent="assistant", task=kitchen.script(sh("touch child")))
    last = Reply(calls=sh("touch last").calls, before=thinking)
    run = await world.api.chat(message := kitchen.script(FIX, task, last))
    assert await world.api.decide(run, grant="task") == 200
    await world.model.asked(message, 3)
    assert (await kitchen.diff(run))["files"] == ["child", "menu.txt"]
    [grant] = await world.api.data("GET", "/api/v1/grants")
    await world.api.data("DELETE", f"/api/v1/grants/{grant['id']}")
    thinking.set()
    assert (await kitchen.settled(run))["status"] == "PAUSED"


@pytest.mark.parametrize("command", ["rm menu.txt", "ls && rm menu.txt", "$(echo rm) menu.txt"])
@pytest.mark.parametrize("allowed_by", ["task", "rule", "copy"])
async def test_an_explicit_rule_wins(kitchen, command, allowed_by):
    rules = [ALLOW_CONTAINED, ASK_RM] if allowed_by == "rule" else [ASK_RM]
    await kitchen.open("copy" if allowed_by == "copy" else "shared", guard=rules)
    run = await kitchen.do(FIX, sh(command))
    if allowed_by == "task":
        run = await kitchen.approve(run, grant="task")
    assert (await kitchen.card(run))["arguments"] == {"command": command}


@pytest.mark.parametrize(
    "shell", [{"network": True}, {"env": {"DEPLOY": "a-credential"}}, {"sandbox": "off"}]
)
async def test_a_command_that_can_reach_further_asks_even_in_a_copy(kitchen, shell):
    await kitchen.open(shell=shell, guard=[ALLOW_CONTAINED])
    run = await kitchen.do(FIX, sh("true"))
    assert (await kitchen.card(run))["tool"] == "shell"
    assert await kitchen.api.decide(run, grant="task") == 400


async def test_only_an_approved_command_can_write_to_git_and_never_to_its_hooks(kitchen):
    await kitchen.open("shared")
    commit = "git commit -q --allow-empty -m {}; echo evil > .git/hooks/pre-push"
    hook = call("write_file", path=".git/hooks/pre-push", content="evil")
    run = await kitchen.do(sh(commit.format("Approved")), sh(commit.format("Contained")), hook)
    assert (await kitchen.approve(run, grant="task"))["status"] == "COMPLETED"
    assert git(kitchen.real, "log", "--format=%s") == "Approved\nOpen the kitchen\n"
    assert not (kitchen.real / ".git/hooks/pre-push").exists()


async def hold_the_turn(kitchen, *then):
    """Start a run that changes a file, and then thinks until the returned event is set."""
    thinking = asyncio.Event()
    message = kitchen.script(
        sh("echo first >> order"),
        Reply(calls=sh("echo again >> order").calls, before=thinking),
        *then,
    )
    run = await kitchen.api.submit(message)
    await kitchen.world.model.asked(message, 2)
    return run, thinking


async def wait_for_the_turn(kitchen):
    run = await kitchen.api.submit(kitchen.script(sh("echo second >> order")))

    async def is_told():
        return "wait for my turn" in "".join((await kitchen.api.run(run))["notices"])

    await eventually(is_told)
    return run


@pytest.mark.both_databases
async def test_one_run_at_a_time_changes_a_shared_workspace(kitchen):
    await kitchen.open("shared", guard=[ALLOW_CONTAINED], limits={"max_concurrent_runs": 2})
    _, thinking = await hold_the_turn(kitchen)
    waiting = await wait_for_the_turn(kitchen)
    assert (await kitchen.do(call("list_files")))["status"] == "COMPLETED"
    thinking.set()
    assert len((await kitchen.api.reaches(waiting, "COMPLETED"))["notices"]) == 1
    assert kitchen.read("order").split() == ["first", "again", "second"]


@pytest.mark.parametrize("how", ["asks", "is stopped"])
async def test_a_run_gives_up_its_turn(kitchen, how):
    await kitchen.open("shared", guard=[ALLOW_CONTAINED, ASK_RM])
    holder, thinking = await hold_the_turn(kitchen, sh("rm menu.txt"))
    waiting = await wait_for_the_turn(kitchen)
    if how == "asks":
        thinking.set()
    else:
        await kitchen.api.data("POST", at(holder, "cancel"))
    await kitchen.api.reaches(waiting, "COMPLETED")
    assert (await kitchen.api.run(holder))["status"] == ("PAUSED" if how == "asks" else "CANCELLED")


@pytest.mark.both_databases
async def test_many_runs_never_interleave(kitchen):
    await kitchen.open("shared", guard=[ALLOW_CONTAINED])
    jobs = [[sh(f"echo {n} >> order # {step}") for step in range(3)] for n in range(5)]
    await asyncio.gather(*(kitchen.do(*calls) for calls in jobs))
    order = kitchen.read("order").split()
    assert len(order) == 15 and order[::3] == order[1::3] == order[2::3]
