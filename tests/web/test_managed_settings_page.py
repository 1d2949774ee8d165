"""Adding models, MCP servers, channels and rules in a real browser."""

import re

import pytest
from axe_playwright_python.async_playwright import Axe
from playwright.async_api import expect

from sayso.adapters.models import embedded
from sayso.config import stored
from sayso.config.schema import Settings
from sayso.web.console.managed_settings import model_presets
from tests.fakes.mcp_http import FakeMcp
from tests.fakes.model import API_KEY, call
from tests.support.api import eventually
from tests.support.browser import answers, button, enter, say
from tests.support.team import answer
from tests.web.test_console_page import AXE, MARKUP, OVERFLOWS, expect_fault, field, follow

SETTINGS = "/api/v1/settings"


async def values(world, kind):
    return (await world.api.data("GET", f"{SETTINGS}/{kind}"))[-1]["values"]


async def save(page):
    async with page.expect_navigation():
        await button(page, "Save").click()


def test_every_preset_is_a_valid_entry():
    file = Settings(models={"default": {"provider": "embedded"}})
    for preset in model_presets():
        table = {"provider": preset["provider"], "base_url": preset["base_url"], "api_key": "a"}
        settings = stored.combine(file, [stored.Entry("models", preset["entry"], table)])
        assert settings.models[preset["entry"]].address == preset["base_url"]


async def test_the_first_page_leads_to_a_model_that_answers(world, page, monkeypatch):
    monkeypatch.setattr(embedded, "PACKAGES", ("a_package_that_is_absent",))
    world.model.listed = ["small", MARKUP]
    world.model.on("Call the tool ping now.", call("ping"))
    await enter(world, page, models={})
    await follow(page, "Add a model")
    await field(page, "API key").fill("sk-meant-for-another")
    await field(page, "Provider").select_option("Anthropic")
    await expect(field(page, "Address")).to_have_value("https://api.anthropic.com")
    await expect(field(page, "API key")).to_have_value("")
    await field(page, "Provider").select_option(index=0)

    await field(page, "Address").fill("nowhere")
    await button(page, "List models").click()
    await expect_fault(field(page, "Address"), "nowhere", "not an address")
    await field(page, "Address").fill(world.model.url)
    await button(page, "List models").click()
    await field(page, "Models at this server").select_option("small")
    await expect(field(page, "Model")).to_have_value("small")
    await button(page, "Test").click()
    await expect(page.locator("#findings")).to_contain_text("refused the API key")
    await field(page, "API key").fill(API_KEY)
    await button(page, "Test").click()
    await expect(page.locator("#findings")).to_contain_text("small answers, and calls tools.")
    await save(page)
    await say(page, "hello")
    await expect(answers(page)).to_have_text("echo: hello")

    await follow(page, "Models")
    await follow(page, "Change default")
    await expect(field(page, "API key")).to_have_value("")
    await field(page, "Model").fill("large")
    await save(page)
    await button(page, "Test").click()  # With the key that was kept.
    await expect(page.locator(".tile")).to_contain_text(re.compile("large.*did not call", re.S))


async def test_a_rule_is_tried_saved_and_removed(world, page):
    await enter(
        world, page, guard=[{"tool": "shell", "match": {"command": "rm *"}, "action": "deny"}]
    )
    await follow(page, "Rules")
    await expect(page.locator("#rules tr")).to_contain_text("From the file")
    await follow(page, "Add a rule")
    await field(page, "Tool").fill("shel")
    await field(page, "Action").select_option("Allow")
    await field(page, "Only if the arguments match").fill("command=*")
    await field(page, "With the arguments").fill("command=ls")
    await button(page, "Try").click()
    await expect_fault(field(page, "Tool"), "shel", "no tool matches")
    await field(page, "Name").fill("anything")
    await button(page, "Save").click()
    await expect_fault(field(page, "Tool"), "shel", "no tool matches")
    await field(page, "Tool").fill("shell")
    for command, verdict in (
        ("ls", "AllowedThis rule decides."),
        ("rm x", "DeniedRule 1 decides."),
    ):
        await field(page, "With the arguments").fill(f"command={command}")
        await button(page, "Try").click()
        await expect(page.locator("#verdict p")).to_have_text(verdict)
    assert len(world.engine.guard.rules) == 1
    await save(page)
    await field(page, "With the arguments").fill("command=ls")
    await button(page, "Try").click()
    await expect(page.locator("#verdict p")).to_have_text("AllowedRule 2 decides.")
    await follow(page, "Change anything")
    page.once("dialog", lambda dialog: dialog.accept())
    await button(page, "Remove").click()
    await expect(page.locator("#rules tr")).to_have_count(1)


async def test_an_open_form_does_not_undo_a_change_made_elsewhere(world, page):
    await enter(world, page)
    rule, path = {"tool": "shell", "action": "ask"}, f"{SETTINGS}/guard/a"
    await world.api.data("POST", path, rule)
    await page.goto(f"{world.api.url}/console/rules/edit?name=a")
    await field(page, "Only if the arguments match").fill("command=mine")
    await world.api.data("PUT", path, rule | {"quorum": 2, "match": {"command": "theirs"}})
    await button(page, "Save").click()
    await expect_fault(field(page, "Only if the arguments match"), "command=mine", "theirs")
    await save(page)
    saved = await values(world, "guard")
    assert (saved["quorum"], saved["match"]) == (2, {"command": "mine"})


async def test_a_server_and_a_channel_are_tested_and_added(world, page):
    im = await world.platform("slack")
    world.channels.clear()
    await enter(world, page)
    async with FakeMcp() as server:
        server.tokens = {"desk-token-5be1c07a"}
        await follow(page, "Connections")
        await follow(page, "Add an MCP server")
        await field(page, "Name").fill("desk")
        await field(page, "Address").fill(server.url)
        await field(page, "Headers").fill("Authorization: Bearer desk-token-5be1c07a")
        await button(page, "Test").click()
        await expect(page.locator("#findings")).to_contain_text("8 tools")
        await save(page)
        await expect(page.locator("#servers")).to_contain_text("Connected")
        await follow(page, "Change desk")
        await field(page, "Offer its tools").uncheck()
        await save(page)
        await expect(page.locator("#servers")).to_contain_text("Switched off")

    await follow(page, "Add a channel")
    await follow(page, "Slack")
    await page.get_by_text("More settings").click()
    for key in ("api_base", "bot_token"):
        await field(page, key).fill(im.settings[key])
    await button(page, "Save").click()
    await expect_fault(field(page, "app_token"), "", "needs app_token")
    await field(page, "app_token").fill(im.settings["app_token"])
    await button(page, "Test").click()
    await expect(page.locator("#findings")).to_contain_text("opens Socket Mode")
    await save(page)
    await im.connected()
    code = await page.locator("#channels code").inner_text()
    assert "now this bot's admin" in await answer(im, im.admin, code)


@pytest.mark.parametrize("kind", ["models", "mcp", "channels", "guard"])
async def test_a_form_has_every_key_and_is_accessible_and_fits_a_phone(world, page, kind):
    im = await world.platform("telegram")
    other, _ = await world.platform("discord"), world.channels.pop("discord")
    price = {"input": 1, "output": 2.5, "cached": 0, "cache_write": 3}
    person, chat = f"telegram:{im.admin}", f"telegram:{im.group()}"
    path, table = {
        "models": ("models/edit", world.model.settings | {
            "provider": "openai", "api": "chat", "fallback": "default", "price": price,
            "parameters": {"top_k": 5}, "thinking": "low", "vision": False, "timeout": "9s",
            "context_tokens": 9000, "max_tokens": 900, "headers": {"X-Team": "ops"},
        }),
        "mcp": ("connections/server", {
            "url": world.model.url, "transport": "sse", "enabled": False, "tools": ["a*", "b"],
            "tenants": ["acme"], "timeout": "9s", "headers": {"X-Team": "ops"},
        }),
        "channels": ("connections/channel", other.settings | {
            "agent": "1", "admins": [other.admin], "allow": ["*"], "language": "zh", "proxy": "off",
        }),
        "guard": ("rules/edit", {
            "tool": "shell", "action": "ask", "match": {"command": f"{MARKUP}\n*"}, "words": "a b",
            "contained": False, "approvers": [person, "web:ann"], "quorum": 2, "notify": chat,
            "self_approval": False, "remind": "1m", "escalate": {"after": "2m", "to": ["web:bob"]},
            "person": [person], "agent": ["On call"], "channel": ["web"], "chat": [chat],
            "tenant": ["acme"],
        }),
    }[kind]  # fmt: skip
    assert set(table) == set(stored.keys_for(kind, table))
    await enter(world, page)
    before = await world.api.data("POST", f"{SETTINGS}/{kind}/a", table)
    await page.set_viewport_size({"width": 360, "height": 700})
    await page.goto(f"{world.api.url}/console/{path}?name=a")
    for then in (save(page), page.wait_for_load_state()):  # The form, and then the list.
        await page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        await page.evaluate(Axe().axe_script)
        assert await page.evaluate(AXE, {"context": "main", "preload": False}) == []
        assert not await page.evaluate(OVERFLOWS) and not await page.locator(".planted").count()
        await then
    assert await world.api.data("PUT", f"{SETTINGS}/{kind}/a", await values(world, kind)) == before


async def test_matrix_is_added_with_its_homeserver_and_token(world, page, synapse):
    im = await world.matrix(synapse)
    del world.channels["matrix"]
    await enter(world, page)
    await page.goto(f"{world.api.url}/console/connections/channel?type=matrix")
    await field(page, "token").fill(im.token)
    await button(page, "Save").click()
    await expect(page.get_by_text("matrix needs homeserver")).to_be_visible()
    await field(page, "homeserver").fill(im.settings["homeserver"])
    await button(page, "Test").click()
    await expect(page.locator("#findings")).to_contain_text(im.bot)
    await save(page)
    await eventually(world.api.is_ready)
    await im.say(im.admin, await page.locator("#channels code").inner_text())
    await im.wait_for(lambda post: "now this bot's admin" in post.text)
