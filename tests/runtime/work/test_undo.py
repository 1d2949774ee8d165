"""`/diff` and `/undo`."""

import asyncio

import pytest

from tests.fakes.model import Reply, call, texts
from tests.support.api import at, eventually
from tests.support.projects import (
    ALLOW_CONTAINED,
    APPLY,
    FIX,
    REAL_WORK,
    Kitchen,
    git,
    sh,
    tree,
    write,
)
from tests.support.team import answer, client

pytestmark = REAL_WORK


@pytest.fixture
async def shared(world):
    return await Kitchen(world).open("shared", guard=[ALLOW_CONTAINED])


async def refusal(api, run):
    envelope = await api.ask("POST", at(run, "undo"))
    assert envelope["code"] == 409
    return envelope["msg"]


async def test_undo_restores_everything_and_can_itself_be_undone(shared):
    (shared.real / "empty").mkdir(mode=0o750)
    before = tree(shared.real)
    wreck = (
        "rm -r .env empty docs; ln -s /tmp docs; chmod 700 menu.txt; mkdir -p a/b; echo x > a/b/c;"
        "touch \"$(printf 'odd\\n\\377')\""
    )
    run = await shared.do(FIX, sh(wreck))
    after, diff = tree(shared.real), await shared.diff(run)
    assert "+soup" in diff["diff"] and "OVEN_KEY" not in diff["diff"] and diff["hidden"] == 1
    assert diff["runId"] == run["runId"] and len(diff["files"]) == 5

    assert "menu.txt" in (await shared.undo(run))["content"]
    assert tree(shared.real) == before
    await shared.undo(run)
    assert tree(shared.real) == after


async def test_the_model_is_told(shared, world):
    run = await shared.do(FIX)
    await shared.undo(run)
    await world.api.chat("and now?", run)
    assert "I undid" in texts(world.model.requests[-1], "assistant")[-1]


async def test_undo_keeps_what_others_changed_during_and_after_the_run(shared, world):
    thinking = asyncio.Event()
    second = Reply(calls=sh("touch second").calls, before=thinking)
    run = await world.api.submit(message := shared.script(FIX, second))
    await world.model.asked(message, 2)
    write(shared.real, {"docs/guide.md": "Typed meanwhile.\n"})
    thinking.set()
    await world.api.reaches(run, "COMPLETED")
    write(shared.real, {"menu.txt": shared.read("menu.txt").replace("dish 11", "cake")})
    await shared.do(sh("touch theirs"))

    await shared.undo(run)
    assert git(shared.real, "status", "-s") == " M docs/guide.md\n M menu.txt\n?? theirs\n"
    assert "cake" in shared.read("menu.txt") and "soup" not in shared.read("menu.txt")


@pytest.mark.parametrize("later", [{"menu.txt": "rewritten\n"}, {"new": "edited\n"}])
async def test_undo_changes_nothing_if_it_would_destroy_a_later_change(shared, later):
    run = await shared.do(FIX, sh("echo x > new; echo y > other"))
    write(shared.real, later)
    before = tree(shared.real)
    assert next(iter(later)) in await refusal(shared.api, run)
    assert tree(shared.real) == before


async def test_runs_that_change_nothing_or_only_caches_are_passed_over(shared):
    before = tree(shared.real)
    run = await shared.api.chat("hi")
    assert (await shared.diff(run))["runId"] is None
    assert "nothing to undo" in await refusal(shared.api, run)
    await shared.do(FIX, session=run)
    await shared.do(sh("mkdir __pycache__; touch __pycache__/a.pyc"), session=run)
    await shared.do(sh("ls"), session=run)
    await shared.undo(run)
    assert tree(shared.real) == before


@pytest.mark.parametrize("how", ["stop", "crash"])
async def test_an_interrupted_command_can_be_undone(world, how):
    kitchen = await Kitchen(world).open("shared", spawn=True, guard=[ALLOW_CONTAINED])
    before = tree(kitchen.real)
    run = await world.api.submit(kitchen.script(sh("rm menu.txt; touch begun; sleep 600")))
    await eventually((kitchen.real / "begun").exists)
    if how == "crash":
        await world.spawn()
        await world.api.reaches(run, "RECOVERY_BLOCKED")
    await world.api.data("POST", at(run, "cancel"))
    await kitchen.undo(run)
    assert tree(kitchen.real) == before


async def test_a_command_that_overfills_the_workspace_can_be_undone(world):
    kitchen = Kitchen(world)
    await kitchen.open("shared", workspace={"max_megabytes": 1}, guard=[ALLOW_CONTAINED])
    before = tree(kitchen.real)
    run = await kitchen.do(sh("rm menu.txt; truncate -s 900M big"), sh("ls"))
    card = await kitchen.card(run)
    assert "task" not in card["offers"] and "largest part is big" in card["reason"]
    await kitchen.undo(run)
    assert tree(kitchen.real) == before


async def test_undo_in_a_copy_takes_back_commits_too(world):
    kitchen = await Kitchen(world).open()
    run = await kitchen.do(FIX, sh("git commit -qam Soup"))
    await kitchen.undo(run)
    await kitchen.do(sh("git log --format=%s; git status -s"), session=run)
    assert kitchen.results()[-1] == "Open the kitchen"


async def test_undoing_an_apply_needs_the_same_approval(world):
    rule = {"tool": "write_file", "match": {"path": "menu.txt"}, "action": "ask"}
    kitchen = await Kitchen(world).open(guard=[rule | {"approvers": ["web:chef"]}])
    chef, before = await client(world, "chef", "approver"), tree(kitchen.real)

    async def chef_decides(run, choice="approve"):
        assert await world.api.decide(run) == 403
        assert await chef.decide(run, choice) == 200
        return await kitchen.settled(run)

    run = await chef_decides(await kitchen.do(FIX, APPLY))
    applied = tree(kitchen.real)
    undo = await kitchen.undo(run)
    assert "-soup\n+dish 2" in (await kitchen.card(undo))["diff"]
    assert "Nothing was undone" in (await chef_decides(undo, "deny"))["content"]
    assert tree(kitchen.real) == applied != before

    await chef_decides(await kitchen.undo(run))
    assert tree(kitchen.real) == before
    assert "soup" not in (kitchen.copies()[0] / "menu.txt").read_text()
    await chef_decides(await kitchen.undo(run))
    assert tree(kitchen.real) == applied


async def test_work_whose_apply_was_undone_can_be_applied_again(world):
    kitchen = await Kitchen(world).open()
    run = await kitchen.do(FIX)
    await kitchen.approve(await kitchen.do(APPLY, session=run))
    await kitchen.approve(await kitchen.undo(run))
    again = await kitchen.do(call("apply_changes", summary="Again"), session=run)
    assert "+soup" in (await kitchen.card(again))["diff"]


async def test_diff_obeys_the_rules_for_reading(world):
    rules = [{"tool": "read_file", "match": {"path": "docs/"}, "action": "deny"}, ALLOW_CONTAINED]
    kitchen = await Kitchen(world).open("shared", guard=rules)
    diff = await kitchen.diff(await kitchen.do(sh("rm docs/guide.md")))
    assert diff["files"] == ["docs/guide.md"] and "Cook slowly" not in diff["diff"]


async def test_undo_needs_no_rule_and_no_budget(world):
    rules = [{"tool": "edit_file", "action": "allow"}, {"tool": "*", "action": "deny"}]
    kitchen = await Kitchen(world).open("shared", guard=rules)
    cook = await client(world, "cook", "admin")
    run = await kitchen.do(FIX, api=cook)
    await kitchen.open("shared", guard=rules, limits={"daily_tokens_per_user": 1})
    assert (await cook.data("POST", at(run, "undo")))["status"] == "COMPLETED"
    assert git(kitchen.real, "status", "-s") == ""


async def test_the_commands_work_in_a_chat(world, im):
    kitchen = await Kitchen(world).open("shared", guard=[ALLOW_CONTAINED])
    await im.say(im.member, kitchen.script(FIX))
    await im.wait_for(lambda post: post.text == "done")
    assert "+soup" in await answer(im, im.member, "!diff")
    assert "I undid" in await answer(im, im.member, "!undo")
    assert git(kitchen.real, "status", "-s") == ""


async def test_a_colleague_cannot_undo_in_a_group(world):
    im = await world.platform("telegram")
    kitchen = await Kitchen(world).open("shared", guard=[ALLOW_CONTAINED])
    group = im.group()
    await im.say(im.member, kitchen.script(FIX), group=group, mention=True)
    await im.wait_for(lambda post: post.text == "done")
    await im.command(im.members[1], "/undo", group=group)
    await im.wait_for(lambda post: "Only the person who asked" in post.text)
    await im.command(im.admin, "/undo", group=group)
    await im.wait_for(lambda post: "I undid" in post.text)
