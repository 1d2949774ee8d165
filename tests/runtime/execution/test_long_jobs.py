"""A long job keeps its cached prefix, reads a bounded history, and fits the default budget."""

import itertools
import json

import pytest

from sayso.runtime.history import ledger
from tests.fakes import anthropic
from tests.fakes.model import Reply, call, delta, texts
from tests.support.api import eventually
from tests.support.caching import may_call, repeated_share
from tests.support.world import allow


def play(world, steps):
    steps = iter(steps)
    world.model.intercept = lambda r: next(steps, Reply("done")) if may_call(r) else Reply("gist")


@pytest.fixture
def read(world):
    """A call with a result of 14 KB, in the workspace `p`."""
    (project := world.folder / "project").mkdir()
    (project / "f").write_text("Some words in a file.\n" * 640)
    world.configure(workspaces={"p": {"path": str(project)}})
    return call("read_file", path="f")


def with_window(world, tokens):
    return {"default": world.model.settings | {"context_tokens": tokens}}


@pytest.mark.parametrize(
    ("kind", "window", "share"),
    [("react", 128_000, 0.9), ("chatbot", 128_000, 0.9), ("react", 32_768, 0.65)],
)
async def test_forty_large_results_mostly_repeat_the_prefix(world, read, kind, window, share):
    api = await world.start(models=with_window(world, window))
    await api.data("PUT", "/api/v1/agents/1", {"agentType": kind})
    play(world, [read] * 40)
    assert (await api.chat("go", workspace="p"))["content"] == "done"
    assert repeated_share(world.model.requests) >= share
    assert "characters left out" not in json.dumps(world.model.requests)


async def test_an_explicit_threshold_is_the_only_one_for_length(world, read):
    limits = {"summarize_after_characters": 10**9}
    api = await world.start(models=with_window(world, 16_000), limits=limits)
    play(world, [read] * 5)
    assert (await api.chat("go", workspace="p"))["finishReason"] == "NORMAL"
    assert len(world.model.requests) == 6


async def test_earlier_turns_are_compacted_when_a_run_needs_their_room(world, read):
    api = await world.start(models=with_window(world, 48_000))
    play(world, [read] * 5 + [Reply("first answer")] + [read] * 4)
    run = await api.chat("two", await api.chat("one", workspace="p"))
    last = world.model.requests[-1]
    assert (run["notices"], len(texts(last, "tool"))) == ([], 4)
    assert texts(last, "user")[0].endswith("gist")


async def test_anthropics_cache_serves_each_request_the_summary_included(world, read):
    async with anthropic.FakeAnthropic() as claude:
        for _ in range(6):
            claude.will(anthropic.use("read_file", {"path": "f"}))
        api = await world.start(
            models={"default": claude.settings}, limits={"summarize_after_results": 6}
        )
        await api.chat("go", workspace="p")
    events = world.rows("SELECT data FROM events WHERE type = 'model_call' ORDER BY seq")
    *usages, _ = (json.loads(data)["usage"] for [data] in events)
    assert (len(usages), claude.refusals) == (7, [])
    for earlier, later in itertools.pairwise(usages):
        assert later["cachedTokens"] == earlier["promptTokens"] - 3


async def test_words_that_introduce_a_forbidden_call_are_no_summary(world, read):
    api = await world.start(limits={"summarize_after_results": 4})
    eager = Reply("Let me look.", calls=[("list_files", {})])
    replies = iter([*[read] * 4, eager, Reply("gist"), Reply("done")])
    world.model.intercept = lambda request: next(replies)
    assert (await api.chat("go", workspace="p"))["content"] == "done"
    assert texts(world.model.requests[-1], "user")[-1].endswith("gist")


@pytest.mark.both_databases
async def test_a_resumed_run_does_not_read_what_its_summaries_cover(world, monkeypatch):
    monkeypatch.setattr(ledger, "PAGE", 4)
    api = await world.start(limits={"summarize_after_results": 3})
    loaded, recent = [], ledger.recent
    monkeypatch.setattr(ledger, "recent", lambda *a: loaded.append(len(e := recent(*a))) or e)
    play(world, (call("write_file", path="n", content=str(number)) for number in range(14)))
    run = await api.chat("the job")
    for number in range(14):
        [request] = await eventually(api.pending)
        if number == 4:  # Another turn comes between the calls that one summary covers.
            job, world.model.intercept = world.model.intercept, lambda request: None
            await api.chat("meanwhile", run)
            world.model.intercept = job
        await api.decide(request)
    await api.reaches(run, "COMPLETED")
    last = world.model.requests[-1]
    assert {"the job", "meanwhile"} <= set(texts(last, "user")) and len(texts(last, "tool")) == 2
    assert loaded[-1] == loaded[-4] == loaded[-7] and max(loaded) < 15
    assert [role for role, _ in await api.history(run)].count("tool") == 14


@pytest.mark.parametrize(
    ("price", "counted"),
    [(None, 20_000), ({"input": 4, "output": 4, "cached": 1}, 33_500)],
)
async def test_cached_tokens_count_at_their_lower_price(world, price, counted):
    model = world.model.settings | ({"price": price} if price else {})
    api = await world.start(models={"default": model})
    usage = {"prompt_tokens": 100_000, "completion_tokens": 1000}
    usage["prompt_tokens_details"] = {"cached_tokens": 90_000}
    chunks = [delta(content="ok"), delta("stop"), {"choices": [], "usage": usage}]
    world.model.on("one", Reply(raw=[*chunks, b"data: [DONE]\n\n"]))
    run = await api.chat("one")
    assert run["usage"]["promptTokens"] == 100_000
    world.model.on("x", Reply("ok", pace=60))
    await api.submit("x", run)
    budget, *_ = await api.data("GET", "/api/v1/agents/1/usage")
    assert (budget["tokens"], budget["reservedTokens"]) == (counted, counted + 1000)
    assert budget["cost"] == (0.134 if price else 0)


async def test_only_the_first_agent_gets_more_rounds(world):
    api = await world.start()
    await api.data("POST", "/api/v1/agents", {"name": "other"})
    assert [one["maxIterations"] for one in await api.data("GET", "/api/v1/agents")] == [100, 10]


async def test_a_test_may_fail_after_each_fix_but_two_failing_calls_may_not_alternate(world):
    api = await world.start(guard=[allow("shell")])
    check = call("shell", command="false")
    fixes = [call("shell", command=f"echo {number} > f && false") for number in range(4)]
    play(world, [step for fix in fixes for step in (check, fix)])
    assert (await api.chat("go"))["content"] == "done"
    play(world, [check, fixes[0]] * 10)
    assert (await api.chat("go"))["finishReason"] == "ERROR_FALLBACK"
