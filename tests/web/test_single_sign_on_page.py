"""Single sign-on in a real browser, at a real provider."""

import pytest
from playwright.async_api import expect

from tests.support import servers
from tests.support.api import ADMIN_TOKEN
from tests.support.browser import button
from tests.support.world import mark


@pytest.fixture
def sso(world):
    try:
        with servers.OpenIdProvider(f"{world.api.url}/login/sso/callback") as provider:
            client = {"client_id": "sayso", "client_secret": "client-secret-51d2"}
            yield {"issuer": f"http://127.0.0.1:{provider.port}", "members": "staff"} | client
    except servers.Missing as missing:
        pytest.skip(str(missing))


async def sign_in(page, url, name):
    await page.goto(url)
    await page.get_by_role("link", name="Continue with single sign-on").click()
    await page.locator("[name=login]").fill(name)
    await page.locator("[name=password]").fill("any")
    await button(page, "Sign-in").click()
    await button(page, "Continue").click()


async def test_someone_signs_in_and_approves_as_one_of_their_group(world, page, sso):
    rule = {"tool": "shell", "action": "ask", "approvers": ["sso:sre"]}
    api = await world.start(sso=sso, guard=[rule])
    world.model.on("go", mark("ran"), "Done.")
    run = await api.chat("go")
    await sign_in(page, f"{api.url}/console/approvals", "ann")
    await expect(page).to_have_url(f"{api.url}/console/approvals")
    await expect(page.locator("nav footer")).to_contain_text("ann")
    await page.wait_for_load_state()
    await button(page, "Approve").click()
    await api.reaches(run, "COMPLETED")
    assert world.marks("ran") == 1


async def test_someone_without_a_group_is_told_so(world, page, sso):
    api = await world.start(sso=sso)
    await sign_in(page, api.url, "bob")
    await expect(page.get_by_role("alert").first).to_contain_text("names these: guests")


async def test_a_token_still_signs_in_while_the_provider_is_down(world, page):
    api = await world.start(sso={"issuer": world.model.url, "client_id": "a", "members": "*"})
    await page.goto(api.url)
    await page.get_by_role("link", name="Continue with single sign-on").click()
    await expect(page.get_by_role("alert").first).to_contain_text("provider failed")
    await page.wait_for_load_state()
    await page.get_by_text("Other ways to sign in").click()
    await page.get_by_label("Or use a token").fill(ADMIN_TOKEN)
    await button(page, "Sign in").click()
    await expect(page.get_by_role("textbox", name="Message")).to_be_visible()
