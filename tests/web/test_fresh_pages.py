"""A page that stays open shows what a newly opened one does."""

import contextlib
import re
from functools import partial

from playwright.async_api import expect

from sayso.runtime.queries import turns
from tests.fakes.model import call
from tests.support.api import eventually
from tests.support.browser import button, enter
from tests.support.team import client
from tests.support.world import allow, mark

COMPLETED = "SELECT 1 FROM runs WHERE status = 'COMPLETED'"
WORDS = """() => document.title + " " + [...document.querySelectorAll("main, #places")]
  .map((part) => part.innerText).join(" ")"""


async def test_every_open_page_catches_up_after_saves_an_erasure_and_a_restart(world, page):
    async def words(tab):
        await tab.evaluate("document.querySelectorAll('details.panel').forEach(d => d.open = true)")
        # Durations and the preview of a schedule's runs depend on the moment.
        return re.sub(
            r"Next runs.*?(?=Make the|Save)|[\d.]+ (m?s|min)\b",
            "",
            await tab.evaluate(WORDS),
            flags=re.S,
        ).split()

    async def is_fresh(tab):
        return await words(tab) == await words(page)

    await enter(world, page, guard=[allow("remember")])
    api, ada = world.api, await client(world, "ada")
    world.model.on("secret", call("remember", fact="a fact"), mark("m"), "done")
    await api.decide(hers := await ada.chat("secret"), grant="always")
    await api.reaches(hers, "COMPLETED")
    own = await api.chat("hi")
    await api.data("PUT", "/api/v1/agents/1/knowledge/documents/a.txt", "words")
    timed = await api.data("POST", "/api/v1/schedules", {"prompt": "Old", "cron": "0 9 1 1 *"})
    listed = await page.locator("#places li a").evaluate_all("all => all.map(a => a.pathname)")
    inner = f"agents/1 schedules/{timed['scheduleId']} runs/{own['runId']} search?q=secret"
    paths = [*listed, f"/?session={own['sessionId']}", *(f"/console/{p}" for p in inner.split())]
    context = await page.context.browser.new_context(
        storage_state=await page.context.storage_state()
    )
    tabs = {path: await context.new_page() for path in paths}
    for path, tab in tabs.items():
        await tab.goto(api.url + path)

    await api.data("PUT", "/api/v1/agents/1", {"name": "renamed", "tools": ["shell"]})
    await api.data("POST", "/api/v1/agents", {"name": "second"})
    await api.data("PUT", f"/api/v1/schedules/{timed['scheduleId']}", {"prompt": "New"})
    await api.data("DELETE", "/api/v1/people/web:ada")
    await client(world, "bo", "admin", "acme")
    await world.stop()
    await expect(tabs["/"].locator("#offline")).to_be_visible()
    await world.start(
        models={"default": world.model.settings | {"name": "newer"}},
        mcp={"gone": {"command": "no-such-program"}},
    )
    for path, tab in tabs.items():
        if path.startswith("/console"):  # Some pages look again only when one returns to them.
            await tab.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
        await page.goto(api.url + path)
        await expect(tab.locator("#offline")).to_be_hidden()
        with contextlib.suppress(TimeoutError):
            await eventually(partial(is_fresh, tab))
        assert await words(tab) == await words(page), path


async def test_an_erased_persons_turns_leave_an_open_shared_conversation(world, page):
    im = await world.platform("telegram")
    await enter(world, page)
    group, (stays, goes) = im.group(), im.members[:2]
    # The first of the erased turns is above the latest page, and the second is on it.
    speakers = [stays, goes, *[stays] * turns.PAGE, goes, stays]
    for number, user in enumerate(speakers):
        await im.say(
            user, f"{'private' if user == goes else 'public'} {number}", mention=True, group=group
        )
        await eventually(lambda n=number: len(world.rows(COMPLETED)) > n)
    [session] = await world.api.data("GET", "/api/v1/sessions")
    await page.goto(f"{world.api.url}/?session={session['sessionId']}")
    await page.locator("#earlier").click()
    await expect(page.locator(".bubble", has_text="private")).to_have_count(2)
    await world.api.data("DELETE", f"/api/v1/people/telegram:{goes}")
    await expect(page.locator(".bubble", has_text="private")).to_have_count(0)
    await page.locator("#earlier").click()
    await expect(page.locator(".bubble")).to_have_count(len(speakers) - 2)


async def test_the_settings_page_shows_an_error_once_and_then_reloads(world, page):
    await enter(world, page)
    world.configure(guard=[{"tool": "shel", "action": "deny"}])
    await page.goto(f"{world.api.url}/console/settings")
    await button(page, "Reload").click()
    await expect(page.get_by_text("Has an error")).to_be_visible()
    await expect(page.get_by_text("no tool matches 'shel'")).to_have_count(1)
    world.configure(guard=[{"tool": "shell", "action": "deny"}])
    await expect(page.get_by_text("no tool matches 'shel'")).to_have_count(0)
    await button(page, "Reload").click()
    await expect(page.get_by_text("Up to date")).to_be_visible()
    assert len(world.engine.guard.rules) == 1
