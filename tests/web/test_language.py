"""The console in the reader's language."""

from types import SimpleNamespace

import pytest
from playwright.async_api import expect

from sayso.runtime.core import i18n
from sayso.web.auth import PAGE_HEADER
from sayso.web.page import markdown
from tests.fakes.model import API_KEY, Reply
from tests.support.api import eventually
from tests.support.browser import button, enter
from tests.support.team import card
from tests.support.world import mark


async def test_the_browser_chooses_until_the_person_does(world, page):
    world.model.on("go", mark("m"), "done")
    await page.set_extra_http_headers({"Accept-Language": "fr, zh-CN;q=0.8, en;q=0.5"})
    await enter(world, page)
    await page.get_by_role("textbox", name="消息").fill("go")
    await button(page, "发送").click()
    await expect(page.get_by_role("group", name="需要审批")).to_contain_text("没有规则允许此调用")
    await page.get_by_label("语言").select_option("en")
    await button(page, "Approve").click()
    await expect(page.locator(".settled summary")).to_have_text("Approved by admin")


async def test_other_clients_are_refused_in_english(world):
    api = await world.start(language="zh")
    headers = {"Authorization": f"Bearer {api.token}", "Accept-Language": "zh"}
    url = f"{api.url}/api/v1/agents/77"
    async with api.http.get(url, headers=headers) as plain:
        assert "There is no agent" in await plain.text()
    async with api.http.get(url, headers=headers | {PAGE_HEADER: "1"}) as pages:
        assert "没有智能体" in await pages.text()


@pytest.mark.both_databases
async def test_a_stored_error_is_masked_and_in_the_viewers_language_after_a_restart(world):
    api = await world.start()
    world.model.on("go", Reply(f"Expired {API_KEY}", status=400))
    await api.submit("go")
    await eventually(lambda: world.rows("SELECT id FROM runs WHERE status = 'FAILED'"))
    [(run_id, error, values)] = world.rows("SELECT id, error, error_templates FROM runs")
    assert error.endswith("answered with an error (400): Expired [secret]")
    assert API_KEY not in values + str(world.rows("SELECT data_templates FROM events"))
    await world.stop()
    api = await world.start()

    async def page(language):
        headers = {"Authorization": f"Bearer {api.token}", "Accept-Language": language}
        async with api.http.get(f"{api.url}/console/runs/{run_id}", headers=headers) as response:
            return await response.text()

    # The page shows the run's error, and that of the model call.
    assert (await page("en")).count(error) == 2
    assert (await page("zh")).count("（400）：Expired [secret]") == 2


async def test_english_reads_no_translation(world, monkeypatch):
    read = []
    i18n.catalogue.cache_clear()
    monkeypatch.setattr(i18n, "tomllib", SimpleNamespace(loads=read.append))
    world.model.on("go", mark("m"), "done")
    im = await world.platform("slack")
    api = await world.start()
    await im.say(im.admin, "go")
    await im.wait_for(card)
    async with api.http.get(api.url) as response:
        assert "Sign in" in await response.text()
    assert read == []


def test_bold_and_addresses_end_at_chinese_punctuation():
    [html] = markdown.blocks("**注意：**请看https://example.com/a，谢谢")
    assert "<strong>注意：</strong>" in html and "/a</a>，谢谢" in html
