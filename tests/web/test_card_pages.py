"""Long cards, the order of a turn, a run's buttons and the audit search, in a real browser."""

import re

from playwright.async_api import expect

from tests.fakes.model import Reply, call
from tests.support.browser import button, enter, say
from tests.support.team import ask, client
from tests.support.world import mark

PHONE = {"width": 360, "height": 740}
LINES = "".join(f"line {number}\n" for number in range(1, 301))


async def test_a_long_card_is_short_and_keeps_its_file_in_view_when_unfolded(world, page):
    await page.set_viewport_size(PHONE)
    await enter(world, page)
    path = "deeply/nested/folders/of/a/large/project/settings.py"
    world.model.on("go", call("write_file", path=path, content=LINES), "done")
    await say(page, "go")
    card, approve = page.locator(".card"), button(page, "Approve")
    await expect(card.get_by_text("+line 300")).to_be_hidden()
    assert (await card.bounding_box())["height"] < 1000
    await button(page, "Unfold all").click()
    await expect(page.get_by_text("Part of this request is folded.")).to_be_hidden()
    await card.get_by_text("+line 150").scroll_into_view_if_needed()
    await expect(card.locator(".changed > summary")).to_be_in_viewport(ratio=1)
    await approve.scroll_into_view_if_needed()
    await expect(card.locator("h3 .subject")).to_have_text(path)
    await expect(card.locator("h3")).to_be_in_viewport(ratio=0.99)
    await expect(card.get_by_text("+line 300")).to_have_attribute("data-new", "300")


async def test_a_long_command_shows_its_end_and_stays_unfolded_when_a_vote_arrives(world, page):
    await enter(world, page, guard=[ask(quorum=2, approvers=["web:admin", "web:ada"])])
    ada = await client(world, "ada", "approver")
    command = LINES.replace("line", "echo") + "rm -rf build"
    world.model.on("go", call("shell", command=command), "done")
    run = await ada.chat("go")
    await page.goto(f"{world.api.url}/console/approvals")
    await expect(page.locator(".excerpt")).to_contain_text("rm -rf build")
    await page.get_by_text("Show all 301 lines").click()
    await ada.decide(run)
    await expect(page.locator(".votes b")).to_have_text("1 of 2 approvals")
    assert await page.locator(".card pre:visible").all_text_contents() == [command]


async def test_words_come_before_their_call_and_each_call_says_how_it_ended(world, page):
    await enter(world, page)
    world.model.on(
        "go",
        Reply("One.", call("current_time").calls),
        Reply("Two.", call("read_file", path="absent").calls),
        Reply("Three.", mark("denied").calls),
        Reply("Four.", (*mark("withdrawn").calls, *mark("never asked").calls)),
    )
    await say(page, "go")
    await button(page, "Deny").click()
    await expect(page.locator(".card")).to_contain_text("withdrawn")
    await button(page, "Cancel").click()
    await expect(page.locator(".prose, .tool .badge")).to_have_text(
        ["One.", "Done", "Two.", "Failed", "Three.", "Denied", "Four.", "Not run", "Not run"]
    )


async def test_a_run_is_stopped_retried_and_approved_on_its_page(world, page):
    await enter(world, page)
    world.model.on("go", mark("m"), "done")
    run = await world.api.chat("go")
    await page.goto(f"{world.api.url}/console/runs/{run['runId']}")
    await expect(page.get_by_text("observation")).to_be_hidden()
    await page.get_by_label("Show the agent's internal steps").check()
    await expect(page.get_by_text("observation")).to_be_visible()
    await expect(button(page, "Retry")).to_have_count(0)
    await button(page, "Stop").click()
    await expect(page.locator("#figures")).to_contain_text("Cancelled")
    await button(page, "Retry").click()
    await button(page, "Approve").click()
    await expect(page.locator("#figures")).to_contain_text("Completed")
    await expect(page.locator("#bars")).to_contain_text("Approved by admin")
    assert run["runId"] not in page.url and world.marks("m") == 1


async def test_who_approved_that_command_takes_one_search_and_is_exported(world, page):
    await enter(world, page)
    ada = await client(world, "ada", "approver")
    for name in ("wanted", "other"):
        world.model.on("go", mark(name), "done")
        await ada.decide(run := await world.api.chat("go"))
        await world.api.reaches(run, "COMPLETED")
    await page.goto(f"{world.api.url}/console/audit")
    await page.get_by_label("Text").fill("WANTED")
    await button(page, "Yesterday").click()
    await expect(page.get_by_text("Nothing matches")).to_be_visible()
    await page.wait_for_load_state()
    await button(page, "Today").click()
    row = page.locator("#entries > details > summary")
    await expect(row).to_contain_text(
        re.compile(r"echo ran >> wanted\s+Done.*Approved\s+✓ web:ada", re.S)
    )
    async with page.expect_download() as download:
        await page.get_by_role("link", name="Export CSV").click()
    text = (await (await download.value).path()).read_text()
    assert "wanted" in text and "other" not in text

    await page.goto(f"{world.api.url}/console/usage")
    async with page.expect_download() as download:
        await page.locator("#by-person").get_by_role("link", name="Export CSV").click()
    assert "web:admin" in (await (await download.value).path()).read_text()
