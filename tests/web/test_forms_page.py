"""The console's forms, in a real browser: several tabs, old state, uploads and a phone."""

from playwright.async_api import expect

from tests.support.browser import button, enter
from tests.web.test_console_page import expect_fault, field

AGENT = "/api/v1/agents/1"


async def open_agent(world, page, **settings):
    """Open the first agent's form, with the clock stopped so that the page does not poll."""
    await enter(world, page, **settings)
    await page.clock.install(time=0)
    await page.clock.pause_at(1000)
    await page.goto(world.api.url + "/console/agents/1")


async def save(page):
    await button(page, "Save").click()
    await expect(page.locator(".done")).to_be_visible()


async def test_saving_an_old_form_keeps_what_was_changed_elsewhere_and_shows_it(world, page):
    await open_agent(world, page)
    await world.api.data("PUT", AGENT, {"enabled": False, "systemPrompt": "Theirs."})
    await field(page, "Name").fill("  mine ")
    await save(page)
    agent = await world.api.data("GET", AGENT)
    assert (agent["name"], agent["enabled"], agent["systemPrompt"]) == ("mine", False, "Theirs.")
    await expect(field(page, "Instructions")).to_have_value("Theirs.")
    await expect(field(page, "Switched on")).not_to_be_checked()
    await expect(field(page, "Name")).to_have_value("mine")
    await expect(page.locator("h1")).to_have_text("Agents mine")
    await expect(page).to_have_title("mine · Sayso")
    await expect(page.get_by_role("link", name="Try it")).to_have_count(0)

    await field(page, "Name").fill("assistant")
    await save(page)
    assert (await world.api.data("GET", AGENT))["name"] == "assistant"


async def test_a_field_changed_on_both_sides_is_replaced_only_after_showing_theirs(world, page):
    await open_agent(world, page)
    await field(page, "Instructions").fill("Mine.")
    await world.api.data("PUT", AGENT, {"systemPrompt": "Theirs.", "icon": "x"})
    await page.clock.run_for(6000)
    await expect(field(page, "Emoji")).to_have_value("x")
    await button(page, "Save").click()
    await expect_fault(field(page, "Instructions"), "Mine.", "changed elsewhere to: Theirs.")
    assert (await world.api.data("GET", AGENT))["systemPrompt"] == "Theirs."
    await save(page)
    assert (await world.api.data("GET", AGENT))["systemPrompt"] == "Mine."
