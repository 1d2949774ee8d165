"""The console's forms, in a real browser: several tabs, old state, uploads and a phone."""

import re

from playwright.async_api import expect

from tests.support.browser import answers, button, enter, say
from tests.support.team import client
from tests.web.test_console_page import expect_fault, field, follow

AGENT = "/api/v1/agents/1"
MIB = 2**20


async def open_agent(world, page, **settings):
    """Open the first agent's form, with the clock stopped so that the page does not poll."""
    await enter(world, page, **settings)
    await page.clock.install(time=0)
    await page.clock.pause_at(1000)
    await page.goto(world.api.url + "/console/agents/1")


def file(name, data):
    return {"name": name, "mimeType": "", "buffer": data}


async def save(page):
    await button(page, "Save").click()
    await expect(page.locator(".done:visible")).to_contain_text("Saved.")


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


async def test_a_form_stays_in_its_tenant_when_another_tab_switches(world, page):
    await enter(world, page)
    await follow(page, "Tokens")
    await client(world, "bo", "admin", "acme")
    await expect(page.locator("#tenants option")).to_have_text(["acme", "default"])
    await follow(page, "Agents")
    await follow(page, "New agent")
    await page.evaluate("document.cookie = 'sayso_tenant=acme; path=/'")
    await field(page, "Name").fill("helper")
    async with page.expect_response("**/api/v1/agents"):
        await page.route("**/console/agents/2", lambda route: route.fulfill(body=""))
        await button(page, "Make the agent").click()
    assert world.rows("SELECT tenant FROM agents WHERE name = 'helper'") == [("default",)]


async def test_an_agent_is_switched_off_while_its_server_is_down_and_warns_of_dead_parts(
    world, page
):
    await open_agent(world, page, mcp={"git": {"command": "no-such-program"}})
    await field(page, "Tools").fill("git__log")
    await save(page)
    await expect(page.locator("#warnings")).to_have_text(
        "These tools are not available now: git__log."
    )
    await expect(page.locator(".done:visible")).to_contain_text("See the warning")
    await field(page, "Switched on").uncheck()
    await field(page, "Type").select_option("acp")
    await expect(page.get_by_text("A coding agent has its own model and tools")).to_be_visible()
    await field(page, "Type").select_option("generation")
    await expect(page.get_by_text("It uses no tools, documents")).to_be_visible()
    await save(page)
    await expect(page.locator("#warnings")).to_contain_text("the listed tools are ignored")
    assert (await world.api.data("GET", AGENT))["enabled"] is False
    await follow(page, "Knowledge")
    await expect(page.locator("#about")).to_contain_text("cannot read its documents")


async def test_a_bad_document_is_named_and_the_others_are_uploaded(world, page):
    await enter(world, page, files={"max_megabytes": 1})
    await follow(page, "Knowledge")
    broken, large = (
        file("broken.docx", b"PK\x03\x04" + bytes(99)),
        file("big.txt", b"x" * (MIB + 1)),
    )
    picker = field(page, "Add documents")
    await picker.set_input_files([file("a.txt", b"kettle"), broken, large, file("z.txt", b"two")])
    await button(page, "Upload").click()
    await expect(page.locator("#documents bdi")).to_have_text(["a.txt", "z.txt"])
    told = re.compile("Uploaded 2 of 4.*broken.docx was not added.*big.txt: .*1 MiB", re.S)
    await expect(picker).to_have_accessible_error_message(told)
    left = await picker.evaluate("input => [...input.files].map(file => file.name)")
    assert left == ["broken.docx", "big.txt"]

    await page.get_by_label("Search the documents").fill("kettle")
    await button(page, "Search").click()
    await expect(page.locator(".hit")).to_have_count(1)
    page.once("dialog", lambda dialog: dialog.accept())
    await button(page, "Remove").first.click()
    await expect(page.locator("#hits")).to_contain_text("Nothing was found")


async def test_the_files_that_a_message_accepts_can_be_sent_together(world, page):
    await enter(world, page, files={"max_megabytes": 3})
    await page.wait_for_load_state()
    files = [file(f"{name}.bin", bytes(3 * MIB)) for name in "abc"]
    await page.locator("#picker").set_input_files(files)
    await expect(page.locator("#problem")).to_contain_text(
        "c.bin was not attached: a message takes 6 MiB"
    )
    await expect(page.locator("#attached span")).to_have_text(["a.bin", "b.bin"])
    await say(page, "hi")
    await expect(answers(page).first).to_be_visible()


async def test_an_error_about_the_connection_goes_when_the_connection_is_back(world, page):
    await enter(world, page)
    for path, label, press in (("/", "Message", "Send"), ("/console/agents/1", "Name", "Save")):
        await page.goto(world.api.url + path)
        await field(page, label).fill("typed")
        await world.stop()
        await button(page, press).click()
        await expect(page.get_by_text("could not be reached")).to_be_visible()
        await expect(page.locator("#offline")).to_be_visible()
        await world.start()
        await expect(page.get_by_text("could not be reached")).to_have_count(0)
        await expect(field(page, label)).to_have_value("typed")


async def test_the_menu_shows_every_page_at_once_and_a_phone_hides_no_column(world, page):
    await enter(world, page)
    await world.api.data(
        "POST", "/api/v1/tokens", {"user": "bo", "tenant": "acme", "expiresIn": 999}
    )
    await follow(page, "Tokens")
    for width, height in ((1280, 720), (390, 664), (360, 600)):
        await page.set_viewport_size({"width": width, "height": height})
        if width < 800:
            await button(page, "Menu").click()
        for item in await page.locator("#places :is(a, button, select):visible").all():
            await expect(item).to_be_in_viewport(ratio=0.95)
        await expect(page.locator("#places li:not(:visible)")).to_have_count(0)
        if width < 800:
            await button(page, "Close the menu").click()
    await expect(page.locator("[data-label=Expires] time")).to_be_visible()
    await expect(page.locator("#tokens .minor:not(:visible)")).to_have_count(0)
