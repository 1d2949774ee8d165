"""Changing a person's role, and the People and Tokens pages."""

import asyncio

import pytest
from playwright.async_api import expect

from tests.fakes.model import call
from tests.support.api import at
from tests.support.browser import button, enter
from tests.support.team import answer, ask, audited, client
from tests.support.world import mark
from tests.web.test_console_page import expect_fault, field, follow, link

PEOPLE, TOKENS = "/api/v1/people", "/api/v1/tokens"


def give(api, person, role, **options):
    return api.ask("PUT", f"{PEOPLE}/{person}/role", {"role": role}, **options)


async def token_roles(api):
    return [token["role"] for token in await api.data("GET", TOKENS)]


@pytest.mark.both_databases
async def test_live_tokens_follow_the_role_but_a_weaker_one_is_never_raised(world):
    api = await world.start()
    main, script = await client(world, "ada", "approver"), await client(world, "ada")
    assert (await give(api, "web:ada", "admin"))["data"]["role"] == "admin"
    assert [await who.code("GET", PEOPLE) for who in (main, script)] == [200, 403]
    assert (await give(main, "web:ada", "member"))["msg"].startswith("You cannot change your own")
    assert (await give(main, "web:admin", "member"))["code"] == 409
    await give(api, "web:ada", "member")
    assert await token_roles(api) == ["member", "member"]
    await api.data("GET", "/api/v1/audit")
    assert audited(world, "role_changed") == [
        ("web:admin", {"person": "web:ada", "role": "admin", "before": "approver"}),
        ("web:admin", {"person": "web:ada", "role": "member", "before": "admin"}),
    ]


@pytest.mark.both_databases
async def test_two_admins_cannot_lower_each_other_at_once(world):
    await world.start()
    ada, bo = [await client(world, name, "admin", "acme") for name in ("ada", "bo")]
    await asyncio.gather(give(ada, "web:bo", "member"), give(bo, "web:ada", "member"))
    assert sorted(await token_roles(world.api)) == ["admin", "member"]


async def test_a_role_gives_no_access_back_and_lifts_no_limit_on_agents(world):
    api = await world.start()
    await api.data("POST", TOKENS, {"user": "bo", "agents": [1]})
    await api.data("DELETE", f"{TOKENS}/{(await client(world, 'cy')).token_id}")
    for person in ("web:bo", "web:cy", "web:nobody"):
        refusal = await give(api, person, "admin")
        assert (refusal["code"], refusal["data"]) == (409, {"field": "role"})
    assert await token_roles(api) == ["member", "member"]


async def test_a_lower_role_ends_the_votes_grants_and_streams_that_needed_the_higher(
    world, monkeypatch
):
    monkeypatch.setattr("sayso.web.auth.RECHECK_SECONDS", 0)
    api = await world.start(guard=[{"tool": "write_file", "action": "ask", "quorum": 2}, ask()])
    ada, bo = await client(world, "ada", "admin"), await client(world, "bo")
    await client(world, "cy", "approver")
    world.model.on("run", mark("m"), "done")
    world.model.on("write", call("write_file", path="a", content="a"), "done")
    await ada.decide(granted := await bo.chat("run"), grant="always")
    await bo.reaches(granted, "COMPLETED")
    await ada.decide(await bo.chat("write"))
    assert (
        len((await api.pending())[0]["votes"]) == len(await api.data("GET", "/api/v1/grants")) == 1
    )
    async with ada.request("GET", at(granted["sessionId"], "sse/connect")) as stream:
        await give(api, "web:ada", "member")
        await bo.chat("private words", granted)
        assert b"private words" not in await stream.read()
    await give(api, "web:ada", "admin")
    assert (await api.pending())[0]["votes"] == await api.data("GET", "/api/v1/grants") == []


@pytest.mark.both_databases
async def test_a_chat_member_is_made_an_admin_beside_those_of_the_settings(world):
    im = await world.platform("telegram")
    api, member = await world.start(), f"telegram:{im.member}"
    assert "channels.telegram.admins" in (await give(api, f"telegram:{im.admin}", "member"))["msg"]
    assert "name it in a rule" in (await give(api, member, "approver"))["msg"]
    await give(api, member, "admin")
    await world.start()
    assert "You are an admin" in await answer(im, im.member, "/whoami")
    await give(world.api, member, "member")
    assert "You are a member" in await answer(im, im.member, "/whoami")
    assert world.rows("SELECT * FROM members") == []  # The settings alone give them access again.


async def test_a_role_is_changed_on_the_command_line(world):
    await world.start()
    await client(world, "ada")
    await world.command("people", "role", "web:ada", "approver")
    assert await token_roles(world.api) == ["approver"]


async def test_a_channel_keeps_its_last_admin(world):
    im = await world.platform("telegram", admins=[])
    api, first, second = await world.start(), f"telegram:{im.member}", f"telegram:{im.stranger}"
    await give(api, first, "admin")
    assert "the only admin of telegram" in (await give(api, first, "member"))["msg"]
    await api.data("PUT", f"{PEOPLE}/{second}/access")
    await give(api, second, "admin")
    assert (await give(api, first, "member"))["data"]["role"] == "member"


async def test_people_shows_names_changes_roles_and_says_all_that_a_removal_ends(world, page):
    im = await world.platform("telegram")
    await enter(world, page)
    await client(world, "ada")
    asked, newcomer = [], f"telegram:{im.stranger}"
    page.on("dialog", lambda dialog: asked.append(dialog.message) or dialog.accept())
    await im.say(im.stranger, "Hello?")
    await follow(page, "People")
    await expect(page.locator("#pairings p")).to_be_visible()
    [pairing] = await world.api.data("GET", "/api/v1/pairings")
    await button(page.locator("#pairings"), "Let in").click()
    row = page.locator(f"#people [data-key='{newcomer}']")
    await expect(row.locator("td").first).to_have_text(f"{pairing['name']} {newcomer}")

    ada = page.locator("#people [data-key='web:ada']")
    await field(page, "Role of web:ada").select_option("approver")
    await button(ada, "Change").click()
    await expect(ada.locator("[selected]")).to_have_text("Approver")
    assert await token_roles(world.api) == ["approver"]

    # The page has not heard of this link, so its dialog cannot mention it.
    await page.route("**/console/people", lambda route: route.abort())
    await world.api.data("PUT", f"{PEOPLE}/web:ada/link", {"account": newcomer})
    await button(ada, "Remove").click()
    await expect(page.locator("#problem")).to_contain_text("changed elsewhere")
    await page.unroute("**/console/people")
    await expect(ada).to_contain_text("Also")
    await button(ada, "Remove").click()
    await expect(row).to_contain_text("Removed")
    assert f"linked accounts, {pairing['name']} ({newcomer})?" in asked[-1]
    await button(ada, "Erase").click()
    await expect(ada.locator(".tag")).to_have_text(["Removed", "Erased"])
    await expect(row).not_to_contain_text("Also")


async def test_a_signed_in_browser_follows_its_role(world, page):
    api = await world.start()
    ada = await client(world, "ada")
    await page.goto((await ada.data("POST", "/api/v1/login-links"))["url"])
    await follow(page, "Schedules")
    for role, links in (("admin", 1), ("approver", 0)):
        await give(api, "web:ada", role)
        await expect(link(page, "People")).to_have_count(links)


async def test_a_tenant_is_chosen_from_a_list_and_made_only_on_purpose(world, page):
    await enter(world, page)
    await world.api.data("POST", "/api/v1/agents", {"name": "help desk"})
    await follow(page, "Tokens")
    tenant, name = page.locator("#tenant"), field(page, "Name of the new tenant")
    await field(page, "For whom").fill("bo")
    await field(page, "Agents").and_(page.locator("input")).fill("help desk, assistant")
    await button(page, "Make a token").click()
    await expect(page.locator("#tokens")).to_contain_text("Only for assistant, help desk")
    await expect(name).to_be_hidden()
    await field(page, "For whom").fill("cy")
    await tenant.select_option(label="A new tenant…")
    await name.fill("a b")
    await button(page, "Make a token").click()
    await expect_fault(name, "a b", "without spaces")
    await name.fill("acme")
    await button(page, "Make a token").click()
    await expect(tenant.locator("option")).to_have_text(["acme", "default", "A new tenant…"])
    await expect(tenant).to_have_value("default")
