"""What Sayso finds out about a server: its address, window, prices and habits."""

import asyncio
import json

import pytest

from sayso.adapters.models import catalog
from sayso.config.models import ModelSettings
from sayso.runtime.core import clock
from sayso.runtime.core.values import Usage
from sayso.runtime.models import adaptations, router
from sayso.runtime.ports.model import ModelError
from sayso.wiring.models import FactFinder, stated_price
from tests.fakes import providers
from tests.fakes.model import API_KEY, Reply, call, delta, texts
from tests.support.api import at
from tests.support.asking import askers


@pytest.fixture
async def server():
    async with providers.FakeProvider() as server:
        yield server


@pytest.fixture
async def make(server):
    async with askers(server) as make:
        yield make


def finder(**settings):
    return FactFinder(ModelSettings.model_validate(settings), adaptations.Adaptations())


# Addresses


@pytest.mark.parametrize(
    "pasted", [" {}/v1/chat/completions ", "{}", "{}/v1/v1/", "{}/chat/completions", "{}/api/chat"]
)
async def test_a_pasted_address_works(server, make, pasted):
    ask = await make(base_url=pasted.format(server.url.removesuffix("/v1")))
    assert (await ask()).content == "echo: hi"


async def test_azures_deployment_address_keeps_its_query_and_gets_its_header(server, make):
    path = "/openai/deployments/d/chat/completions?api-version=2024-10-21"
    ask = await make(base_url=server.url.replace("/v1", path))
    assert (await ask()).content == "echo: hi"


async def test_a_404_names_the_settings(server, make):
    with pytest.raises(ModelError, match=r"\(404\).*base_url and name"):
        await (await make(base_url=f"{server.url}/wrong"))()


async def test_a_header_is_sent_and_its_value_is_a_secret(world, server):
    given = {"authorization": f"Bearer {API_KEY}"}
    api = await world.start(models={"default": {"base_url": server.url, "headers": given}})
    server.on("go", Reply(f"Not for {API_KEY}", status=403))
    assert "Not for [secret]" in (await api.chat("go"))["error"]


# Windows


@pytest.mark.parametrize("kind", ["ollama", "llama.cpp", "vllm", "lm studio"])
async def test_a_local_server_is_asked_for_its_window(server, kind, caplog):
    server.kind, server.window = kind, 8192
    assert await finder(**server.settings)(True) == router.ModelFacts(8192, None)
    assert (await finder(**server.settings, context_tokens=2048)(True)).context_tokens == 2048
    assert (await finder(**server.settings, context_tokens=32_000)(True)).context_tokens == 8192
    assert "in place of context_tokens = 32000" in caplog.text


async def test_ollama_loads_a_model_only_for_a_request_and_may_change_its_window(
    server, monkeypatch
):
    server.kind, server.window, find = "ollama", None, finder(**server.settings)
    await find(False)
    assert not server.loaded
    assert (await find(True)).context_tokens == 4096  # This version does not say.
    server.window, later = 16_384, clock.now() + 61
    monkeypatch.setattr(clock, "now", lambda: later)
    assert (await find(True)).context_tokens == 16_384


async def test_the_question_reaches_ollama_beside_a_long_result(world, server):
    server.kind, server.window = "ollama", 4096
    server.rules = lambda r: len(json.dumps(r)) > 4 * 4096 and "no user query found in messages"
    api = await world.start(models={"default": server.settings})
    run = await api.chat("words " * 4000 + "\nso?")
    assert (run["status"], server.refusals) == ("COMPLETED", [])


# Prices


def test_cache_writes_and_long_prompts_cost_more():
    price = stated_price(ModelSettings(price={"input": 4, "output": 10, "cached": 1}))
    usage = Usage(3_000_000, 1_000_000, 1_000_000, cache_write_tokens=1_000_000)
    assert price.cost(usage) == 4 + 10 + 1 + 5
    tiered = router.Price(1, 0, 0, 0, tiers=(router.Price(2, 0, 0, 0, above=10**6),))
    assert [tiered.cost(Usage(n * 10**6)) for n in (1, 2)] == [1, 4]


@pytest.mark.parametrize(
    ("name", "address"),
    [
        ("gpt-5.4-mini", "https://api.openai.com/v1"),
        ("gpt-6.1-sol", "https://r.openai.azure.com/openai/v1"),
        ("claude-sonnet-5-6", "https://api.anthropic.com"),
        ("anthropic.claude-sonnet-5-6", "https://bedrock-mantle.us-east-1.api.aws/anthropic"),
        ("qwen-plus", "https://dashscope.aliyuncs.com/compatible-mode/v1"),
    ],
)
def test_the_catalog_knows_the_usual_models(name, address):
    listing = json.loads(catalog.answer(json.dumps([name, address, clock.now()]).encode()))
    assert 0 < listing["tiers"][0]["input"] < listing["tiers"][0]["output"]
    assert listing["context_tokens"] > 100_000 and listing["until"] > clock.now()


async def test_the_money_budget_works_without_a_typed_price(world, server):
    api = await world.start(
        models={"default": server.settings | {"name": "gpt-5.4-mini"}},
        limits={"daily_cost_per_user": 0.5},
    )
    server.on("go", Reply("Costly.", tokens=1_000_000))
    await api.chat("go")
    response = await api.request("POST", at("new", "chat"), {"content": "again"})
    assert response.status == 429 and "daily_cost_per_user" in await response.text()


# Lessons


async def test_lessons_outlast_a_restart_but_not_a_change_of_settings(world, server):
    server.rules = providers.minimal
    server.on("go", Reply(raw=[delta(content="Whole.")]))  # It never marks the end.
    api = await world.start(models={"default": server.settings})
    await api.chat("go")
    assert (len(server.refusals), len(server.requests)) == (2, 2)
    await world.start()
    assert (await api.chat("go"))["content"] == "Whole."
    assert (len(server.refusals), len(server.requests)) == (2, 3)
    await world.start(models={"default": server.settings | {"name": "another"}})
    await api.chat("hi")
    assert len(server.refusals) == 3


async def test_a_lesson_lapses_when_it_causes_a_refusal(server, make):
    server.rules, ask = providers.openai, await make(thinking="high")
    await ask()
    server.rules = lambda r: r.get("reasoning_effort") != "high" and "This model must think."
    await ask()
    server.refusals.clear()
    await ask()
    assert (server.requests[-1]["reasoning_effort"], server.refusals) == ("high", [])


async def test_a_lesson_expires(server, make, monkeypatch):
    server.rules, ask = providers.minimal, await make()
    await asyncio.gather(ask(), ask())
    server.rules, later = lambda request: None, clock.now() + adaptations.WEEK
    monkeypatch.setattr(clock, "now", lambda: later)
    await ask()
    assert ["stream_options" in request for request in server.requests] == [False, False, True]


async def test_a_model_that_needs_the_responses_api_says_so_and_teaches_nothing(server, make):
    server.rules, ask = providers.newest_openai, await make(thinking="high")
    with pytest.raises(ModelError, match='Set api = "responses"'):
        await ask()
    server.rules = lambda request: None
    await ask()
    assert server.requests[-1]["reasoning_effort"] == "high"


# Tools


async def test_a_failed_call_is_marked(world):
    api = await world.start()
    world.model.on("go", call("read_file", path="absent"), "Sorry.")
    await api.chat("go")
    assert texts(world.model.requests[-1], "tool")[0].startswith("Error: ")


async def test_trying_a_model_that_calls_no_tool_gives_a_problem(world):
    api = await world.start()
    trial = await api.data("POST", "/api/v1/models/test", {"name": "default"})
    assert not trial["callsTools"] and "did not call the tool" in trial["problem"]
    world.model.on("Call the ping tool.", call("ping"))
    trial = await api.data("POST", "/api/v1/models/test", {"name": "default"})
    assert (trial["callsTools"], trial["problem"]) == (True, None)
