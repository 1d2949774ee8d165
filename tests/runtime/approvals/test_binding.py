"""An approval covers only what the person saw."""

import asyncio
import time
from dataclasses import replace

import pytest

from tests.fakes.model import Reply, call, texts
from tests.runtime.execution.test_agent_types import become, planner
from tests.support.api import eventually
from tests.support.team import answer, ask, card, client, says
from tests.support.world import mark

JOB = call("shell", command="bash job.sh data.txt")


@pytest.fixture
async def site(world):
    """A named workspace that the first agent works in."""
    (folder := world.folder / "site").mkdir()
    (folder / "job.sh").write_text("echo harmless >> log\n")
    await world.start(workspaces={"site": {"path": "site"}})
    await world.api.data("PUT", "/api/v1/agents/1", {"workspace": "site"})
    return folder


async def approve(api, run, **body):
    """The run once it has ended, or rests on another card."""
    assert await api.decide(run, **body) == 200

    async def rested():
        now = await api.run(run)
        asks_again = now["approvalId"] not in (None, run["approvalId"])
        return (asks_again or now["status"] == "COMPLETED") and now

    return await eventually(rested)


@pytest.mark.both_databases
async def test_a_file_that_changed_since_the_card_asks_again_and_shows_the_change(world, site):
    (site / "n.txt").write_text("one\n")
    world.model.on("go", call("write_file", path="n.txt", content="one\ntwo\n"), "done")
    run = await world.api.chat("go")
    (site / "n.txt").write_text("one\nNEW WORK\n")
    api = await world.start()
    run = await approve(api, run)
    [request] = await api.pending()
    assert "n.txt changed since" in request["reason"]
    assert "-NEW WORK" in request["diff"] and "+NEW WORK" in request["diff"]
    assert (site / "n.txt").read_text() == "one\nNEW WORK\n"
    assert (await approve(api, run))["status"] == "COMPLETED"
    assert (site / "n.txt").read_text() == "one\ntwo\n"


@pytest.mark.parametrize("change", ["created", "relinked"])
async def test_an_approval_is_for_the_file_that_the_path_led_to(world, site, change):
    (site / "a").write_text("same")
    (site / "b").write_text("same")
    if change == "relinked":
        (site / "n").symlink_to("a")
    world.model.on("go", call("write_file", path="n", content="new"), "done")
    run = await world.api.chat("go")
    (site / "n").unlink(missing_ok=True)
    (site / "n").symlink_to("b") if change == "relinked" else (site / "n").write_text("same")
    assert (await approve(world.api, run))["status"] == "PAUSED"
    assert (site / "n").read_text() == "same"


async def test_a_replaced_script_asks_again_and_changed_data_does_not(world, site):
    world.model.on("go", JOB, "done")
    run = await world.api.chat("go")
    (site / "job.sh").write_text("echo harmful >> log\n")
    run = await approve(world.api, run)
    [request] = await world.api.pending()
    assert "-echo harmless >> log\n+echo harmful >> log" in request["diff"]
    assert not (site / "log").exists()
    (site / "data.txt").write_text("new data")
    assert (await approve(world.api, run))["status"] == "COMPLETED"
    assert (site / "log").read_text() == "harmful\n"


@pytest.mark.both_databases
async def test_a_grant_holds_for_the_script_as_it_was_granted(world, site):
    api = world.api
    world.model.on("go", JOB, "done")
    await approve(api, await api.chat("go"), grant="always")
    (site / "data.txt").write_text("new data")
    assert (await api.chat("go"))["status"] == "COMPLETED"
    (site / "job.sh").write_text("echo other >> log\n")
    run = await api.chat("go")
    assert "+echo other" in (await api.pending())[0]["diff"]
    await approve(api, run, grant="always")
    assert (await api.chat("go"))["status"] == "COMPLETED"
    assert (site / "log").read_text().split() == ["harmless", "harmless", "other", "other"]
    assert len(await api.data("GET", "/api/v1/grants")) == 1


async def test_a_grant_to_write_holds_for_any_content_but_not_for_another_file(world, site):
    api = world.api
    world.model.on("go", call("write_file", path="status", content="up"), "done")
    await approve(api, await api.chat("go"), grant="always")
    assert (await api.chat("go"))["status"] == "COMPLETED"
    (site / "status").unlink()
    (site / "status").symlink_to("job.sh")
    assert (await api.chat("go"))["status"] == "PAUSED"


async def test_a_schedule_s_grant_is_bound_to_its_script(world, site):
    [(tool, arguments)] = JOB.calls
    grants = [{"tool": tool, "arguments": arguments}]
    world.model.on("go", call("schedule", prompt="work", in_seconds=3600, grants=grants), "done")
    world.model.on("work", JOB, "done")
    await approve(world.api, await world.api.chat("go"))
    (site / "job.sh").write_text("echo harmful >> log\n")
    world.rows(f"UPDATE schedules SET next_at = {time.time() - 1}")
    world.engine.node.schedule_changed.set()
    [request] = await eventually(world.api.pending)
    assert "+echo harmful" in request["diff"] and not (site / "log").exists()


@pytest.mark.parametrize(("meddled", "log"), [(False, "planned\n"), (True, None)])
async def test_a_plan_covers_its_own_changes_and_no_others(world, site, meddled, log):
    write = call("write_file", path="job.sh", content="echo planned >> log\n")
    listed = [{"tool": t, "arguments": a} for reply in (write, JOB) for t, a in reply.calls]
    await become(world, "plan_execute", approvePlan=True)
    planner(world, {"write": [write], "run": [JOB]}, calls=listed)
    run = await world.api.chat("go")
    if meddled:
        (site / "job.sh").write_text("newer work")
    assert (await approve(world.api, run))["status"] == ("PAUSED" if meddled else "COMPLETED")
    assert ((site / "log").read_text() if (site / "log").exists() else None) == log


async def test_new_wording_of_a_built_in_tool_voids_no_card_and_no_grant(world):
    api = await world.start()
    world.model.on("go", mark("m"), "done")
    await approve(api, await api.chat("go"), grant="always")
    world.model.on("other", mark("n"), "done")
    waiting = await api.chat("other")
    shell = world.engine.config.tools["shell"]
    properties = shell.spec.parameters["properties"] | {"timeout": {"type": "number"}}
    shell.spec = replace(shell.spec, description="Reworded.", parameters={"properties": properties})
    assert (await approve(api, waiting))["status"] == "COMPLETED"
    assert (await api.chat("go"))["status"] == "COMPLETED"
    shell.version += 1
    assert (await api.chat("go"))["status"] == "PAUSED"


async def test_words_after_an_approval_approve_nothing(world):
    im = await world.platform("slack")
    api = await world.start()
    world.model.on("go", mark("m"), "done")
    await im.say(im.admin, "go")
    await im.wait_for(card)
    short = (await api.pending())[0]["approvalId"][:8]
    for words in (f"{short} but with --replicas 6", f"{short}, only staging", "only staging"):
        assert "othing was approved" in await answer(im, im.admin, f"!approve {words}")
    assert "reason is over 1,000" in await answer(im, im.admin, f"!deny {short} {'no ' * 400}")
    assert (len(await api.pending()), world.marks("m")) == (1, 0)
    await im.say(im.admin, f"!approve {short}")
    await im.wait_for(says("done"))


async def test_words_after_an_approval_over_openai_s_protocol_approve_nothing(world):
    api, messages = await world.start(), []
    world.model.on("go", mark("m"), "done")

    async def say(text):
        messages.append({"role": "user", "content": text})
        body = {"model": "assistant", "messages": messages}
        async with api.request("POST", "/v1/chat/completions", body) as response:
            messages.append((await response.json())["choices"][0]["message"])
        return messages[-1]["content"]

    await say("go")
    assert "Nothing was approved" in await say("!approve but only in staging")
    assert world.marks("m") == 0
    assert (await say("!approve")).endswith("done")


async def test_a_reason_with_an_approval_is_shown_as_a_note(world):
    im = await world.platform("telegram")
    api = await world.start()
    world.model.on("go", mark("m"), "done")
    await im.say(im.admin, "go")
    await im.wait_for(card)
    await api.decide((await api.pending())[0], reason="only 6")
    await im.wait_for(says("with a note, which changes nothing: only 6"))
    await im.wait_for(says("done"))
    assert "only 6" not in str(texts(world.model.requests[-1], "tool"))


@pytest.mark.parametrize("how", ["revoked", "expired", "demoted"])
async def test_a_grant_ends_with_its_giver_s_token(world, how):
    api = await world.start()
    ann, boss = await client(world, "ann"), await client(world, "boss", "approver")
    world.model.on("go", mark("m"), "done")
    run = await ann.chat("go")
    await boss.decide(run, grant="always")
    await ann.reaches(run, "COMPLETED")
    assert (await ann.chat("go"))["status"] == "COMPLETED"
    if how == "expired":
        world.rows("UPDATE tokens SET expires_at = 1 WHERE person_id = 'web:boss'")
    else:
        await client(world, "boss") if how == "demoted" else None
        await api.data("DELETE", f"/api/v1/tokens/{boss.token_id}")
    assert (await ann.chat("go"))["status"] == "PAUSED"
    assert await api.data("GET", "/api/v1/grants") == []


@pytest.mark.parametrize("named", [False, True])
async def test_a_grant_ends_when_its_giver_leaves_the_settings(world, named):
    im = await world.platform("telegram")
    boss = im.members[1]
    world.channels["telegram"]["admins"] = [im.admin] if named else [im.admin, boss]
    await world.start(guard=[ask(approvers=[f"telegram:{boss}"])] * named)
    world.model.on("go", mark("m"), "done")
    await im.say(im.member, "go")
    await im.click(boss, await im.wait_for(card), "Always allow")
    await im.wait_for(says("done"))
    world.channels["telegram"]["admins"] = [im.admin]
    api = await world.start(guard=[ask(approvers=[f"telegram:{im.admin}"])] * named)
    await im.say(im.member, "go")
    await eventually(api.pending)
    assert (world.marks("m"), await api.data("GET", "/api/v1/grants")) == (1, [])


async def test_a_vote_lapses_with_its_token(world):
    api = await world.start(guard=[ask(approvers=["web:a", "web:b"], quorum=2)])
    a, b = await client(world, "a"), await client(world, "b")
    world.model.on("go", mark("m"), Reply("done"))
    run = await api.chat("go")
    await a.decide(run)
    await api.data("DELETE", f"/api/v1/tokens/{a.token_id}")
    await b.decide(run)
    assert [vote["by"] for vote in (await api.pending())[0]["votes"]] == ["web:b"]


async def test_a_plan_s_approval_does_not_cover_a_change_made_by_someone_else(world, site):
    wait = call("shell", command="touch started; until [ -e changed ]; do sleep 0.02; done")
    listed = [{"tool": t, "arguments": a} for reply in (wait, JOB) for t, a in reply.calls]
    await become(world, "plan_execute", approvePlan=True)
    planner(world, {"build": [wait], "run": [JOB]}, calls=listed)
    approved = asyncio.create_task(approve(world.api, await world.api.chat("go")))
    await eventually((site / "started").exists)
    (site / "job.sh").write_text("echo unseen >> log\n")
    (site / "changed").touch()
    assert (await approved)["status"] == "PAUSED" and not (site / "log").exists()


async def test_a_backup_is_not_written_where_agents_read(world, site):
    status, output = await world.command("backup", site / "copy")
    assert status == 1 and "workspace site" in output and not (site / "copy").exists()


async def test_a_restore_does_not_give_back_a_workspace_that_was_taken_away(world, site):
    await world.command("backup", backup := world.folder / "copy")
    await world.api.data("PUT", "/api/v1/agents/1", {"workspace": None})
    await world.stop()
    await world.command("restore", backup)
    api = await world.start()
    assert (await api.data("GET", "/api/v1/agents/1"))["workspace"] is None
