"""Allowing an exact call for a session, or always."""

import asyncio
import re

from tests.fakes.model import Reply, call
from tests.support.api import eventually
from tests.support.team import answer, ask, audited, card, client, says
from tests.support.world import mark


async def test_a_button_grants_and_a_command_lists_and_revokes(world, im):
    await world.start()
    world.model.on("go", mark("m"), "done")
    await im.say(im.admin, "go")
    shown = await im.wait_for(card)
    assert shown.buttons[2:] == ["Edit", "Allow in this session", "Always allow"]
    await im.click(im.admin, shown, "Always allow")
    await im.wait_for(says("done"))
    assert "allowed always" in shown.text
    await answer(im, im.admin, "!new")
    said = await im.say(im.admin, "go")
    await im.until(lambda: any(post.text == "done" for post in im.answers(said)))
    assert world.marks("m") == 2
    assert await answer(im, im.member, "!grants") == "There are no grants."
    [grant] = re.findall(r"\b[0-9a-f]{12}\b", await answer(im, im.admin, "!grants"))
    assert audited(world, "execution")[-1][1]["basis"] == f"grant:{grant}"
    assert "no grant" in await answer(im, im.member, f"!grants revoke {grant}")
    assert "Revoked" in await answer(im, im.admin, f"!grants revoke {grant}")
    assert "Approval needed" in await answer(im, im.admin, "go")


async def granted(api, scope, **more):
    run = await api.chat("go", **more)
    assert await api.decide(run, grant=scope) == 200
    return await api.reaches(run, "COMPLETED")


async def test_a_grant_covers_one_call_of_one_person_where_it_was_given(world):
    (site := world.folder / "site").mkdir()
    api = await world.start(workspaces={"site": {"path": str(site)}})
    other_agent = (await api.data("POST", "/api/v1/agents", {"name": "other"}))["id"]
    world.model.on("go", mark("m"), "done")
    world.model.on("nearly", mark("m", " "), "done")
    run = await granted(api, "session")
    assert (await api.chat("go", run))["status"] == "COMPLETED"
    assert (await api.chat("nearly", run))["status"] == "PAUSED"
    await granted(api, "always")
    assert (await api.chat("go"))["status"] == "COMPLETED"
    assert (await api.chat("go", workspace="site"))["status"] == "PAUSED"
    assert (await api.chat("go", agent=other_agent))["status"] == "PAUSED"
    assert (await (await client(world, "ada")).chat("go"))["status"] == "PAUSED"
    assert world.marks("m") == 4


async def test_a_grant_yields_to_a_deny_and_to_a_stricter_rule(world):
    api = await world.start()
    world.model.on("go", mark("m"), "done")
    await granted(api, "always")
    await client(world, "ada", "approver")
    await world.start(guard=[{"tool": "shell", "action": "deny"}])
    assert (await api.chat("go"))["status"] == "COMPLETED"
    await world.start(guard=[ask(quorum=2)])
    run = await api.chat("go")
    assert (await api.pending())[0]["offers"] == []
    assert await api.decide(run, grant="always") == 400
    assert world.marks("m") == 1


async def test_revoking_reaches_a_run_that_is_under_way(world):
    api = await world.start()
    world.model.on("go", mark("m"), "done")
    await granted(api, "always")
    world.model.on("slow", Reply(calls=mark("m").calls, before=(gate := asyncio.Event())), "done")
    run = await api.submit("slow")
    await world.model.asked("slow")
    [grant] = await api.data("GET", "/api/v1/grants")
    await api.data("DELETE", f"/api/v1/grants/{grant['id']}")
    gate.set()
    await api.reaches(run, "PAUSED")
    assert world.marks("m") == 1 and len(audited(world, "grant_revoked")) == 1


async def test_revoking_reaches_a_call_that_waits_behind_a_sub_agent(world):
    api = await world.start()
    world.model.on("go", mark("m"), "done")
    await granted(api, "always")
    both = call("delegate", agent="assistant", task="slow").calls + mark("m").calls
    world.model.on("both", Reply(calls=both), "done")
    world.model.on("slow", Reply("at last", before=(gate := asyncio.Event())))
    await api.submit("both")
    await world.model.asked("slow")
    [grant] = await api.data("GET", "/api/v1/grants")
    await api.data("DELETE", f"/api/v1/grants/{grant['id']}")
    gate.set()
    await eventually(lambda: len(audited(world, "request")) + world.marks("m") > 2)
    assert world.marks("m") == 1
    assert "stricter" not in (await api.pending())[0]["reason"]
