"""The console's form for editing a call, in a real browser."""

from playwright.async_api import expect

from tests.fakes.model import call
from tests.support.browser import answers, button, enter, say


async def test_a_call_is_edited_from_its_card_and_untouched_text_stays_exact(world, page):
    await enter(world, page)
    content = "\n</textarea><b>one</b>\r\ntwo\r"
    world.model.on("go", call("write_file", path="a.txt", content=content), "done")
    await say(page, "go")
    await page.get_by_role("link", name="Edit", exact=True).click()
    await page.wait_for_load_state()
    path = page.get_by_label("path", exact=True)
    await path.fill("../outside")
    await button(page, "Save").click()
    await expect(page.locator(".submit .problem")).to_contain_text("cannot work")
    await path.fill("b.txt")
    await button(page, "Save").click()
    await expect(page.locator(".card")).to_contain_text("Edited by admin")
    [request] = await world.api.pending()
    assert request["arguments"] == {"path": "b.txt", "content": content}
    await button(page, "Approve").click()
    await expect(answers(page).last).to_have_text("done")
