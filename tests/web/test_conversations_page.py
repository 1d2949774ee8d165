"""Managing, searching and copying from conversations, and typed commands, in a real browser."""

import asyncio
import re

from playwright.async_api import expect

from sayso.channels.commands import MENU
from sayso.runtime.queries.turns import PAGE
from sayso.web.page import feed
from tests.fakes.model import Reply, asks_title
from tests.support.api import eventually
from tests.support.browser import answers, button, enter, say
from tests.support.world import mark

LONG = "I would like to know how the numbers of the last quarter compare with those before"


async def choose(within, action):
    await button(within, "Rename, archive or delete").click()
    await button(within, action).click()


async def refused(page, text, why):
    box = page.get_by_role("textbox", name="Message")
    await box.fill(text)
    await box.press("Enter")
    await expect(page.locator("#problem")).to_contain_text(why)
    await expect(box).to_have_value(text)


def sidebar(page):
    return page.locator("#conversations a")


async def test_a_conversation_is_renamed_archived_and_deleted_on_the_chat_page(world, page):
    await enter(world, page)
    await say(page, "first")
    await expect(page.locator("#conversations time")).to_have_text(re.compile(r"20\d\d"))
    await choose(page, "Rename")
    title = page.get_by_label("Title")
    await expect(title).to_have_value("first")
    await title.fill("x" * 81)
    await title.press("Enter")
    await expect(title).to_have_accessible_description(re.compile("1 to 80"))
    await expect(title).to_have_attribute("aria-invalid", "true")
    await expect(title).to_have_value("x" * 81)
    await title.fill("<b>Mine</b>")
    await title.press("Enter")
    await expect(sidebar(page)).to_have_text(["<b>Mine</b>"])
    await expect(page).to_have_title("<b>Mine</b> · Sayso")
    await choose(page, "Archive")
    await expect(sidebar(page)).to_have_count(0)
    await expect(page.locator("#archived")).to_be_visible()
    await choose(page, "Unarchive")
    await expect(sidebar(page)).to_have_count(1)
    await choose(page, "Delete")
    await button(page.get_by_role("dialog"), "Cancel").click()
    assert world.rows("SELECT 1 FROM sessions")
    await choose(page, "Delete")
    await button(page.get_by_role("dialog"), "Delete").click()
    await expect(page.locator("#welcome")).to_be_visible()
    assert world.rows("SELECT 1 FROM sessions") == []


async def test_the_conversations_page_does_the_same(world, page):
    await enter(world, page)
    for text in ("one", "two", "three"):
        await world.api.chat(text)
    await page.goto(f"{world.api.url}/console/conversations")
    rows, titles = page.locator("#sessions tr"), page.locator("#sessions .main a")
    await choose(rows.nth(0), "Rename")
    await page.get_by_label("Title").fill("third")
    await button(page, "Save").click()
    await expect(titles).to_have_text(["third", "two", "one"])
    await choose(rows.nth(1), "Archive")
    await expect(titles).to_have_text(["third", "one"])
    await choose(rows.nth(1), "Delete")
    await expect(page.locator("#deleting-title")).to_have_text("one")
    await button(page.get_by_role("dialog"), "Delete").click()
    await expect(titles).to_have_text(["third"])
    await page.get_by_role("link", name="Archived").click()
    await expect(titles).to_have_text(["two"])


async def test_the_sidebar_shows_more_on_request(world, page):
    await enter(world, page)
    await asyncio.gather(*(world.api.chat(f"n{number}") for number in range(feed.LISTED + 3)))
    await page.reload()
    await expect(sidebar(page)).to_have_count(feed.LISTED)
    await button(page, "Show more").click()
    await expect(sidebar(page)).to_have_count(feed.LISTED + 3)
    await expect(button(page, "Show more")).to_be_hidden()


async def test_the_model_is_asked_only_for_a_title_that_was_cut_short(world, page):
    await enter(world, page)
    await say(page, "short")
    await expect(button(page, "Retry")).to_be_visible()
    await page.goto(world.api.url)
    await say(page, LONG)
    await expect(page.locator("#title")).to_have_text("A title from the model")
    await expect(sidebar(page)).to_have_text(["A title from the model", "short"])
    await world.start(server={"model_titles": False})
    await page.goto(world.api.url)
    await say(page, LONG)
    await expect(button(page, "Retry")).to_be_visible()
    await say(page, "more")
    await expect(answers(page)).to_have_count(2)
    assert sum(map(asks_title, world.model.requests)) == 1


async def test_a_hit_names_its_conversation_and_opens_at_the_message(world, page):
    await enter(world, page)
    world.model.on("which?", "Filler.\n\n" * 60 + "The Okapis win.")
    run = await world.api.chat("Zoo plans")
    await world.api.chat("which?", run)
    for number in range(2 * PAGE):
        last = await world.api.chat(f"n{number}", run)
    await world.api.chat("edited", run, replacesTurnId=last["turnId"])

    async def open_hit(words):
        await page.get_by_role("searchbox").fill(words)
        await page.get_by_role("searchbox").press("Enter")
        await page.locator(".hit").get_by_role("link", name="Zoo plans").last.click()

    await open_hit("WIN okapi")
    await expect(page.get_by_text("The Okapis win.")).to_be_in_viewport()
    marked = "[...CSS.highlights.get('found')].map(String)"
    assert await page.evaluate(marked) == ["Okapis", "win"]
    await page.get_by_role("link", name="Show what follows").click()
    await expect(page.locator(".sought .bubble")).to_have_text(f"n{PAGE // 2 - 1}")
    await open_hit(f"n{2 * PAGE - 1}")  # It is on a branch that was set aside.
    await expect(page.locator(".sought .bubble")).to_have_text(f"n{2 * PAGE - 1}")
    await open_hit(f"n{PAGE + 2}")
    await expect(page.locator(".sought .bubble")).to_be_in_viewport()
    await say(page, "still here")


async def test_an_answer_and_a_code_block_are_copied_with_or_without_the_clipboard_api(world, page):
    answer = 'Run **this**:\n\n```sh\necho "<a>"\nls\n```'
    world.model.on("how", answer)
    await enter(world, page)
    await page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    await say(page, "how")
    for _ in range(2):
        for name, text in (("Copy", answer), ("Copy the code", 'echo "<a>"\nls')):
            await button(page, name).click()
            await expect(button(page, name)).to_have_class(re.compile("copied"))
            assert await page.evaluate("navigator.clipboard.readText()") == text
        await page.reload()
        await page.evaluate("navigator.clipboard.writeText = undefined")


async def test_typed_votes_decide_the_card_and_never_reach_the_model(world, page):
    world.model.on("go", mark("m"), "finished")
    await enter(world, page)
    await refused(page, "/deny no", "No such request")
    await say(page, "go")
    await expect(button(page, "Approve")).to_be_visible()
    await refused(page, "/approve but only once", "Nothing was approved")
    await refused(page, "/approve 0123abcd", "No such request")
    await say(page, "/Deny no")
    await expect(page.locator(".verdict")).to_have_text("Denied by admin: no")
    await expect(answers(page)).to_have_count(1)
    for count in (1, 2):
        await say(page, "go")
        await expect(button(page, "Approve")).to_have_count(count)
    await refused(page, "/approve", "Several requests")
    await say(page, f"!approve {(await world.api.pending())[0]['approvalId'][:20]}")
    await eventually(lambda: world.marks("m") == 1)
    assert world.rows("SELECT DISTINCT content FROM runs") == [("go",)]


async def test_typed_commands_control_a_run(world, page):
    before = asyncio.Event()
    world.model.on("slow", Reply("done", before=before))
    await enter(world, page)
    await say(page, "slow")
    await world.model.asked("slow")
    await say(page, "/status")
    await expect(page.locator("#reply")).to_contain_text("Working…: slow")
    await say(page, "/pause")
    await expect(page.locator(".state")).to_contain_text("Pausing")
    await say(page, "/resume")
    await say(page, "/stop")
    await expect(page.locator(".why")).to_have_text("Stopped by admin.")
    await say(page, "/retry")
    await world.model.asked("slow", 2)
    await say(page, "/steer faster")
    before.set()
    await expect(answers(page).last).to_have_text("echo: faster")
    for text, sent in (("//stop", "/stop"), ("/etc/hosts is odd", "/etc/hosts is odd")):
        await say(page, text)
        await expect(answers(page).last).to_have_text(f"echo: {sent}")
    await say(page, "/new")
    await expect(page.locator("#welcome")).to_be_visible()


async def test_the_message_box_knows_every_chat_command(world, page):
    await enter(world, page)
    unknown = """async (names) => {
      const { parse } = await import("/static/commands.js");
      return names.filter((name) => !parse(`/${name} words`));
    }"""
    assert await page.evaluate(unknown, [*MENU, "constructor"]) == ["constructor"]
    await refused(page, "/model other", "works only in Telegram")
    await refused(page, "/nonsense", "There is no command /nonsense")
    await refused(page, "/memory forget all", "by itself")
    await say(page, "/help")
    await expect(page.locator("#reply")).to_contain_text("/approve /deny")
    await page.get_by_role("textbox", name="Message").fill("/memory")
    await page.keyboard.press("Enter")
    await expect(page).to_have_url(re.compile("/console/memory"))
    assert world.model.requests == []
