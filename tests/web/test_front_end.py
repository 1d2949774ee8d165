"""The example front end, served from another origin, in a real browser."""

import asyncio
from pathlib import Path

import pytest
from aiohttp import test_utils, web
from playwright.async_api import expect

from tests.fakes.model import Reply
from tests.support.browser import button, say
from tests.support.stored import attached
from tests.support.team import client
from tests.support.world import mark

EXAMPLE = Path(__file__).parents[2] / "examples" / "front-end"


@pytest.fixture
async def origin():
    app = web.Application()
    app.router.add_static("/", EXAMPLE)
    async with test_utils.TestServer(app, host="127.0.0.1") as server:
        yield f"http://127.0.0.1:{server.port}"


async def connect(page, origin, api):
    await page.goto(f"{origin}/index.html")
    await page.get_by_label("Gateway").fill(api.url)
    await page.get_by_label("Token").fill(api.token)
    await button(page, "Connect").click()


async def test_it_streams_approves_reconnects_and_shows_the_history(world, origin, page):
    midway, history = asyncio.Event(), page.locator("#history p:not(.tool)")
    world.model.on("<b>hi</b>", Reply("one two three four", midway=midway))
    world.model.on("go", mark("m"), "done")
    await world.start(server={"allowed_origins": [origin]})
    ada = await client(world, "ada", "approver")
    await connect(page, origin, ada)
    await say(page, "<b>hi</b>")
    await expect(page.locator("#draft")).to_contain_text("one")
    midway.set()
    await expect(history).to_have_text(["<b>hi</b>", "one two three four"])
    await say(page, "go")
    await expect(page.locator(".card")).to_contain_text("echo ran >> m")

    await world.stop()
    await expect(page.get_by_role("status")).to_have_text("Reconnecting…")
    await world.start()
    await ada.chat("meanwhile", conversationId="example")
    await expect(history.last).to_have_text("echo: meanwhile")
    await expect(page.get_by_role("status")).to_have_text("Connected")
    await button(page, "Approve").click()
    await expect(history.last).to_have_text("done")
    await expect(page.locator(".card")).to_have_count(0)
    assert world.marks("m") == 1

    await ada.chat("a file", conversationId="example", attachments=attached("a.txt", b"inside"))
    await connect(page, origin, ada)
    await expect(page.locator(".user")).to_have_text(
        ["<b>hi</b>", "go", "meanwhile", "a filea.txt"]
    )
    async with page.expect_download() as download:
        await button(page, "a.txt").click()
    assert Path(await (await download.value).path()).read_bytes() == b"inside"


async def test_it_goes_on_in_a_new_session_after_a_deletion(world, origin, page):
    api = await world.start(server={"allowed_origins": [origin]})
    other = await page.context.browser.new_page()  # The browser logs the 404 as an error.
    await connect(other, origin, api)
    await say(other, "one")
    await expect(other.locator("#history p")).to_have_text(["one", "echo: one"])
    [session] = await api.data("GET", "/api/v1/sessions")
    await api.data("DELETE", f"/v1/chatbot/1/sessions/{session['sessionId']}")
    await expect(other.get_by_role("status")).to_have_text("Disconnected")
    await say(other, "two")
    await expect(other.locator("#history p")).to_have_text(["two", "echo: two"])
    await expect(other.get_by_role("status")).to_have_text("Connected")


async def test_neither_an_unlisted_origin_nor_the_sign_in_cookie_gets_in(world, origin, page):
    api = await world.start()
    other = await page.context.browser.new_page()  # The browser logs each refusal as an error.
    await other.goto(world.said[-1].strip())
    await connect(other, origin, api)
    await expect(other.get_by_role("alert")).to_contain_text("allowed_origins")
    await world.start(server={"allowed_origins": [origin]})
    attempt = "(url) => fetch(url, { credentials: 'include' }).then(() => 'read', () => 'refused')"
    for path in ("/console/conversations", "/api/v1/sessions"):
        assert await other.evaluate(attempt, api.url + path) == "refused"
