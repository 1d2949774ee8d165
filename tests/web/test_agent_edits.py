"""Changing an agent over HTTP: versions, things that have gone, and warnings."""

import pytest

from tests.support.team import client

AGENT = "/api/v1/agents/1"


async def etag(api, path):
    async with api.request("GET", path) as response:
        return response.headers.get("ETag")


@pytest.mark.both_databases
async def test_a_change_that_is_based_on_an_old_version_is_refused(world):
    api = await world.start()
    first = await etag(api, AGENT)
    async with api.request("PUT", AGENT, {"icon": "a"}, headers={"If-Match": first}) as response:
        second = response.headers["ETag"]
    assert first != second == await etag(api, AGENT)
    assert await api.code("PUT", AGENT, {"icon": "b"}, headers={"If-Match": first}) == 412
    assert (await api.data("GET", AGENT))["icon"] == "a"
    for accepted in (f"W/{second}", "*"):
        await api.data("PUT", AGENT, {"icon": "a"}, headers={"If-Match": accepted})
    # The version depends on the prompt, which a member may not see.
    assert await etag(await client(world, "ada"), AGENT) is None


async def test_what_has_gone_from_the_settings_blocks_no_other_change(world):
    (world.folder / "site").mkdir()
    api = await world.start(
        mcp={"git": {"command": "no-such-program"}},
        workspaces={"site": {"path": "site"}},
        models={"default": world.model.settings, "spare": world.model.settings},
    )
    named = {"tools": ["git__log"], "model": "spare", "workspace": "site", "workspaces": ["site"]}
    await api.data("PUT", AGENT, named)
    api = await world.start(mcp={}, workspaces={}, models={"default": world.model.settings})
    agent = await api.data("GET", AGENT) | {"enabled": False, "tools": ["git__log", "shell"]}
    assert (await api.data("PUT", AGENT, agent))["warning"] == (
        "The model spare is no longer set up. The workspace site is no longer in the settings. "
        "These tools are not available now: git__log."
    )
    refusal = await api.ask("PUT", AGENT, {"tools": ["git__log", "git__diff"]})
    assert (refusal["code"], refusal["data"]) == (400, {"field": "tools"})


@pytest.mark.parametrize(
    ("fields", "warned_of"),
    [
        ({"tools": ["search_*"]}, None),
        ({"tools": ["shell"]}, "until its tools include search_knowledge"),
        ({"agentType": "generation"}, "cannot read its documents"),
        ({"agentType": "generation", "tools": ["shell"]}, "the listed tools are ignored"),
        ({"outputSchema": {"type": "object"}}, "follows a JSON Schema"),
        ({"approvePlan": True}, "only after /plan"),
        ({"approvePlan": True, "agentType": "plan_execute"}, None),
    ],
)
async def test_a_part_that_has_no_effect_is_warned_of(world, fields, warned_of):
    api, document = await world.start(), f"{AGENT}/knowledge/documents/a.txt"
    assert (await api.data("PUT", document, "words"))["warning"] is None
    warning = (await api.data("PUT", AGENT, fields))["warning"]
    assert warned_of in warning if warned_of else warning is None
    on_upload = (await api.data("PUT", document, "words"))["warning"]
    assert bool(on_upload) == ("documents" in (warning or ""))
