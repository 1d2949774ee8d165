"""The console, in a real browser."""

import asyncio
import re

from axe_playwright_python.async_playwright import Axe
from playwright.async_api import expect

from tests.fakes.model import Reply, call, delta, texts
from tests.support.browser import answers, button, enter, say
from tests.support.team import ask, client, says
from tests.support.world import allow, mark

MARKUP = "<img src=/healthz class=planted><script class=planted></script>"
AXE = """async (options) => (await axe.run(options.context, options)).violations
  .map(({ id, nodes }) => `${id}: ${nodes[0].html}`)"""
OVERFLOWS = """() => [...document.querySelectorAll("html, #content, #scroller, .table")]
  .some((box) => box.scrollWidth > box.clientWidth)"""


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


async def follow(page, name):
    await link(page, name).click()
    await page.wait_for_load_state()


def field(page, name):
    return page.get_by_label(name, exact=True)


async def expect_fault(control, typed, words):
    await expect(control).to_have_attribute("aria-invalid", "true")
    await expect(control).to_have_accessible_error_message(re.compile(words))
    await expect(control).to_be_focused()
    await expect(control).to_have_value(typed)
    await expect(control.page.locator("[aria-invalid]")).to_have_count(1)


async def test_every_page_is_accessible_fits_a_phone_and_keeps_text_as_text(world, page):
    guard = [allow("remember"), ask(quorum=2, approvers=["web:admin", "web:ada"])]
    await enter(world, page, guard=guard, mcp={"gone": {"command": "no-such-program"}})
    api, writing = world.api, call("write_file", path="a.txt", content=MARKUP)
    await client(world, "ada", "approver")
    await api.data("PUT", "/api/v1/agents/1", {"description": MARKUP})
    await api.data("PUT", "/api/v1/agents/1/knowledge/documents/a.txt", MARKUP)
    timed = await api.data("POST", "/api/v1/schedules", {"prompt": MARKUP, "cron": "0 9 1 1 *"})
    world.model.on(MARKUP, call("remember", fact=MARKUP), writing, f"{MARKUP} ![a](/healthz)")
    world.model.on("wait", mark("m", f" # {MARKUP}"))
    await api.decide(run := await api.chat(MARKUP), grant="always")
    await api.reaches(run, "COMPLETED")
    await api.chat("wait", run)
    [[seq]] = world.rows("SELECT min(seq) FROM events WHERE type = 'model_call'")
    inner = (
        f"runs/{run['runId']} runs/{run['runId']}/calls/{seq} schedules/{timed['scheduleId']} "
        "agents/1 search?q=img knowledge?q=planted"
    )
    listed = await page.locator("#places li a").evaluate_all("all => all.map(a => a.pathname)")
    paths = [f"/?session={run['sessionId']}", *listed, *(f"/console/{p}" for p in inner.split())]
    faults, script = [], Axe().axe_script

    async def check(path):
        """The navigation is the same everywhere, and a few pages have all of the colours."""
        await page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        await page.evaluate(script)
        context = {"exclude": [] if path == "/" else ["#places"]}
        options = {"context": context, "resultTypes": ["violations"], "preload": False}
        found = await page.evaluate(AXE, options)
        await page.set_viewport_size({"width": 360, "height": 800})
        if await page.evaluate(OVERFLOWS):
            found.append("too wide for a phone")
        if re.search("session=|approvals|connections|runs$|usage", path):
            await page.emulate_media(color_scheme="dark")
            found += await page.evaluate(AXE, options)
            await page.emulate_media(color_scheme="light")
        await page.set_viewport_size({"width": 1280, "height": 800})
        found += await page.locator(".planted, main img[src='/healthz']").all()
        faults.extend((path, fault) for fault in found)

    for path in paths:
        await page.goto(api.url + path)
        if "session=" in path:
            await expect(button(page, "Approve")).to_be_visible()
        await check(path)
    await page.context.clear_cookies()
    await page.reload()
    await check("the sign-in")
    assert len(paths) > 20 and not faults, "\n".join(map(str, faults))


async def test_the_first_page_is_under_150_kb(world, page):
    """The `page` fixture fails a test that makes an outside request."""
    await enter(world, page)
    await say(page, "hi")
    await expect(answers(page)).to_have_text(["echo: hi"])
    sizes = await page.evaluate("performance.getEntries().map(e => e.decodedBodySize ?? 0)")
    assert 20_000 < sum(sizes) < 150_000


async def test_what_is_typed_before_the_scripts_arrive_is_kept(world, page):
    await enter(world, page)
    arrived = asyncio.Event()

    async def hold(route):
        await arrived.wait()
        await route.continue_()

    await page.route("**/static/api.js", hold)
    for path, label, press in (
        ("/", "Message", "Send"),
        ("/console/tokens", "For whom", "Make a token"),
    ):
        arrived.clear()
        await page.goto(world.api.url + path, wait_until="commit")
        await field(page, label).fill("early")
        await button(page, press).click()
        arrived.set()
        await page.wait_for_load_state()
        await expect(field(page, label)).to_have_value("early")


async def test_the_inbox_follows_requests_and_votes_and_catches_up_after_an_outage(world, page):
    await enter(world, page, guard=[ask(quorum=2, approvers=["web:admin", "web:ada"])])
    ada = await client(world, "ada", "approver")
    world.model.on("run", mark("m"), "done")
    world.model.on("write", call("write_file", path="a.txt", content="new\n"), "done")
    await follow(page, "Approvals")
    await expect(page.get_by_text("Nothing waits for your decision")).to_be_visible()
    run = await ada.chat("run")
    await expect(page.locator("#waiting")).to_have_text("1")
    await page.get_by_label("Reason").fill("half typed")
    await ada.decide(run)
    await expect(page.locator(".votes b")).to_have_text("1 of 2 approvals")
    await expect(page.get_by_label("Reason")).to_have_value("half typed")
    await expect(page.get_by_label("Reason")).to_be_focused()
    await button(page, "Approve").click()
    await expect(page.locator(".card .problem")).to_contain_text("Nothing was approved")
    await page.get_by_label("Reason").clear()

    await world.stop()
    await expect(page.get_by_text("The connection is lost")).to_be_visible()
    await button(page, "Approve").click()
    await expect(page.locator(".card .problem")).to_contain_text("could not be reached")
    await world.start()
    await ada.chat("write")
    await expect(page.locator(".card .added")).to_have_text("+new")
    await expect(page.get_by_text("The connection is lost")).to_be_hidden()
    await button(page, "Approve").first.click()
    await expect(page.locator("#decided .verdict")).to_contain_text("Approved by ada")
    await ada.reaches(run, "COMPLETED")
    assert (world.marks("m"), len(await world.api.pending())) == (1, 1)


async def test_an_agent_is_made_tried_and_deleted_and_its_form_marks_each_fault(world, page):
    await enter(world, page)
    await follow(page, "Agents")
    await follow(page, "New agent")
    name, tools, make = field(page, "Name"), field(page, "Tools"), button(page, "Make the agent")
    await name.fill("assistant")
    await tools.fill("shell, nonsense")
    await field(page, "Instructions").fill("Be curt.")
    await field(page, "Type").select_option("tool_call")
    await expect(page.locator("figure:visible b")).to_have_text("tool_call")
    await make.click()
    await expect_fault(name, "assistant", "already an agent")
    await name.fill("curt")
    await make.click()
    await expect_fault(tools, "shell, nonsense", "'nonsense' is not supported")
    await tools.fill("shell")
    await make.click()
    await follow(page, "Try it")
    await say(page, "hi")
    await expect(answers(page)).to_have_text(["echo: hi"])
    [request] = world.model.requests
    assert texts(request, "system")[0].startswith("Be curt.") and len(request["tools"]) == 1
    await follow(page, "Agents")
    await follow(page, "curt")
    page.once("dialog", lambda dialog: dialog.accept())
    await button(page, "Delete this agent").click()
    await expect(page.locator("#agents .main a")).to_have_text(["assistant"])


async def test_a_model_is_tested_and_becomes_the_default_at_once_and_for_good(world, page):
    spare = world.model.settings | {"name": "other"}
    await enter(world, page, models={"default": world.model.settings, "spare": spare})
    await follow(page, "Models")
    tile = page.locator(".tile", has_text="other")
    for reply, told in [
        (Reply("No credit", status=402), "No credit"),
        (call("ping"), "calls tools"),
    ]:
        world.model.on("Call the ping tool.", reply)
        await button(tile, "Test").click()
        await expect(tile.locator(".outcome p:visible")).to_contain_text([told])
    await world.api.chat("hi")
    await button(tile, "Use by default").click()
    await expect(tile.get_by_role("heading")).to_have_text("spare In use From the file")
    await world.api.chat("hi")
    await (await world.start()).chat("hi")
    assert [request["model"] for request in world.model.about("hi")] == ["fake", "other", "other"]


async def test_a_schedule_a_document_and_a_token_are_made_and_the_token_signs_in(world, page):
    await enter(world, page)
    await follow(page, "Schedules")
    await page.get_by_text("New schedule").click()
    await field(page, "What should the agent do?").fill("Report")
    await field(page, "When").select_option("cron")
    await field(page, "Cron line").fill("0 25 * * *")
    await button(page, "Make the schedule").click()
    await expect_fault(field(page, "Cron line"), "0 25 * * *", "hour")
    await field(page, "Cron line").fill("0 9 1 1 *")
    await button(page, "Make the schedule").click()
    await button(page, "Pause").click()
    await expect(page.locator("#schedules")).to_contain_text(re.compile("Report.*Paused", re.S))

    await follow(page, "Knowledge")
    (document := world.folder / "café #1.md").write_text("The kettle is in the cellar.")
    await field(page, "Add documents").set_input_files(document)
    await button(page, "Upload").click()
    await expect(page.locator("#documents bdi")).to_have_text([document.name])
    await page.get_by_label("Search the documents").fill("kettle")
    await button(page, "Search").click()
    await expect(page.locator(".hit")).to_contain_text("in the cellar")

    await follow(page, "Tokens")
    await field(page, "For whom").fill("ada l")
    await button(page, "Make a token").click()
    await expect_fault(field(page, "For whom"), "ada l", "without spaces")
    await field(page, "For whom").fill("ada")
    await button(page, "Make a token").click()
    token = await page.locator(".secret code:visible").text_content()
    await button(page, "Sign out").click()
    await page.get_by_label("Or use a token").fill(token)
    await page.wait_for_load_state()
    await button(page, "Sign in").click()
    await expect(page.locator("nav footer span")).to_have_text("ada")
    await expect(link(page, "Tokens")).to_have_count(0)


async def test_thinking_and_earlier_branches_show_and_a_timeline_grows(world, page):
    go = asyncio.Event()
    world.model.on("one", Reply(raw=[delta(reasoning_content="Hm."), delta("stop", content="1")]))
    world.model.on("uno", Reply("un o", before=go))
    await enter(world, page)
    await say(page, "one")
    await expect(page.locator(".thinking .gist")).to_have_text("Hm.")
    await expect(button(page, "Retry")).to_be_visible()
    await button(page, "Edit").click()
    await say(page, "uno")
    await follow(page, "Earlier branch")
    await expect(page.locator(".bubble, .prose")).to_have_text(["one", "1"])
    await follow(page, "Back to the current one")
    await follow(page, "Timeline")
    await expect(page.locator("#figures .tag")).to_have_text("Running")
    go.set()
    await expect(page.locator("#figures .tag")).to_have_text("Completed")
    await expect(page.locator(".bar").last).to_contain_text("final_answer")


async def test_people_are_let_in_linked_and_removed_and_the_log_of_it_is_verified(world, page):
    im = await world.platform("telegram")
    await enter(world, page)
    page.on("dialog", lambda dialog: dialog.accept())
    await follow(page, "People")
    await im.say(im.stranger, "Hello?")
    await button(page.locator("#pairings"), "Let in").click()
    row = page.locator("#people tr", has_text=(newcomer := f"telegram:{im.stranger}")).first
    await expect(row).to_contain_text("Member")

    await page.get_by_text("Link two accounts").click()
    await field(page, "The other").fill("ada")
    for one, at_fault, typed in [("bo", "One account", "bo"), (newcomer, "The other", "ada")]:
        await field(page, "One account").fill(one)
        await button(page, "Link").click()
        await expect_fault(field(page, at_fault), typed, "CHANNEL:ID")
    await field(page, "The other").fill("web:ada")
    await button(page, "Link").click()
    await expect(row).to_contain_text("Also web:ada")
    await button(row, "Remove").click()
    await expect(row).to_contain_text("Removed")

    await follow(page, "Audit log")
    await page.get_by_text("Verify the chain", exact=True).click()
    await button(page, "Verify").click()
    await expect(page.get_by_text("The chain is whole")).to_be_visible()
    world.rows("DELETE FROM audit WHERE kind = 'linked'")
    await button(page, "Verify").click()
    await expect(page.locator(".submit .problem")).not_to_be_empty()
    await expect(page.get_by_text("The chain is whole")).to_be_hidden()


async def test_an_undeliverable_message_is_sent_again(world, page):
    im = await world.platform("telegram")
    await enter(world, page)
    await follow(page, "Connections")
    im.blocked.add(im.member)
    await im.say(im.member, "one")
    await expect(page.locator("#dead")).to_contain_text(re.compile("echo: one.*blocked", re.S))
    im.blocked.clear()
    await button(page, "Send again").click()
    await im.wait_for(says("echo: one"))
    await expect(page.get_by_text("Nothing was set aside")).to_be_visible()


async def test_a_call_is_granted_and_the_grant_revoked_by_keyboard_alone(world, page):
    async def press(control):
        await page.wait_for_load_state()
        await expect(control).to_be_visible()
        for _ in range(60):
            await page.keyboard.press("Tab")
            if await control.evaluate("one => one.matches(':focus-visible')"):
                return await page.keyboard.press("Enter")
        raise AssertionError(f"Tab never reaches {control}")

    world.model.on("go", mark("m"), "done")
    await enter(world, page)
    page.on("dialog", lambda dialog: dialog.accept())
    await press(link(page, "Skip to the message box"))
    await page.keyboard.type("go\n")
    await press(button(page, "Always allow"))
    await expect(answers(page)).to_have_text(["done"])
    await press(link(page, "Grants"))
    await expect(page.locator("#grants")).to_contain_text("echo ran >> m")
    await press(button(page, "Revoke"))
    await expect(page.locator("#grants .empty")).to_be_visible()
    assert (await world.api.chat("go"))["status"] == "PAUSED"
