"""Connecting one's own account from the console's chat, in a real browser."""

from playwright.async_api import expect

from tests.fakes.tickets import Tickets
from tests.support.browser import answers, button, enter, say
from tests.support.connecting import CONNECT, WHOAMI, last_result


async def test_someone_connects_from_the_chat_page_and_disconnects_again(world, page):
    async with Tickets() as tickets:
        await enter(world, page, mcp={"tickets": tickets.settings})
        world.model.on("who am I", CONNECT, WHOAMI, "You are Ann.")
        await say(page, "who am I")
        async with page.expect_popup() as opened:
            await page.get_by_role("link", name="Connect", exact=True).click()
        tab = await opened.value
        await expect(tab.locator(".person")).to_contain_text("web:admin")
        await button(tab, "That is me. Sign in").click()
        await tab.locator("[name=user]").fill("ann")
        await button(tab, "Allow").click()
        await expect(tab.get_by_role("heading")).to_contain_text("is connected")
        await expect(answers(page).last).to_have_text("You are Ann.")
        assert last_result(world).startswith("ann,")

        chat, box = page.url, page.get_by_role("textbox", name="Message")
        await box.fill("/connections")
        await box.press("Enter")
        await expect(button(page, "Disconnect")).to_be_visible()
        await page.goto(chat)
        await box.fill("/connections end tickets")
        await box.press("Enter")
        await expect(page.get_by_text("Not yet.")).to_be_visible()
        await world.stop()
