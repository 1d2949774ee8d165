"""What a person does on the chat page."""

from playwright.async_api import expect

from tests.support.api import PATIENCE

expect.set_options(timeout=PATIENCE * 1000)


async def enter(world, page, **settings):
    await world.start(**settings)
    await page.goto(world.said[-1].strip())


async def say(page, text, press="Enter"):
    await page.wait_for_load_state()
    box = page.get_by_role("textbox", name="Message")
    await box.fill(text)
    await (box.press(press) if press == "Enter" else button(page, press).click())
    await expect(box).to_have_value("")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def answers(page):
    return page.locator(".prose")
