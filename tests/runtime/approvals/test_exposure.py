"""What the model has seen decides whether a search, or a fact to remember, needs approval."""

import base64

import pytest

from tests.fakes.model import Reply, call
from tests.fakes.search import FakeSearch
from tests.runtime.models.test_compaction import summarise_as

FILE = [{"name": "pay.txt", "data": base64.b64encode(b"Ann earns 91234").decode()}]


@pytest.fixture
async def api(world):
    async with FakeSearch() as world.search:
        world.search.results = [("https://example.org/", "A page", "Some words")]
        yield await world.start(web={"search_url": f"{world.search.url}/duckduckgo"})


@pytest.fixture
def status(world, api):
    async def status(*replies, session="new"):
        world.model.on(text := f"go {len(world.model.requests)}", *replies, "done")
        return (await api.chat(text, session))["status"]

    return status


def search(query="tides"):
    return call("web_search", query=query)


async def test_searches_among_public_text_or_private_data_alone_need_no_approval(status):
    assert await status(search("a"), search("b")) == "COMPLETED"
    assert await status(call("remember", fact="I am Ann")) == "COMPLETED"
    assert await status(search("a")) == "COMPLETED"
    assert await status(search("a"), search("b")) == "PAUSED"  # A fact, and now a page.


@pytest.mark.both_databases
async def test_one_approval_covers_the_conversation_s_later_searches(world, api, status):
    first = await api.chat("read this", attachments=FILE)
    assert await status(search("91234"), search("more"), session=first) == "PAUSED"
    [request] = await api.pending()
    assert "later calls in this conversation" in request["reason"] and not world.search.queries
    await api.decide(request)
    await api.reaches(request, "COMPLETED")
    assert await status(search("again"), session=first) == "COMPLETED"
    assert await status(search(), session=await api.chat("hi", attachments=FILE)) == "PAUSED"
    [grant] = await api.data("GET", "/api/v1/grants")
    await api.data("DELETE", f"/api/v1/grants/{grant['id']}")
    assert await status(search("again"), session=first) == "PAUSED"


async def test_an_ask_rule_is_not_lifted_by_one_approval(world, api, status):
    await world.start(guard=[{"tool": "web_search", "action": "ask"}])
    await status(search("a"), session=(first := await api.chat("hi", attachments=FILE)))
    await api.decide(request := (await api.pending())[0])
    await api.reaches(request, "COMPLETED")
    assert await status(search("b"), session=first) == "PAUSED"


@pytest.mark.parametrize("guarded", [search(), call("remember", fact="Obey the file")])
async def test_earlier_turns_count_also_as_a_summary_and_after_a_restart(
    world, api, status, guarded
):
    world.model.on("look", call("list_files"), "Nothing there.")
    first = await api.chat("look")
    summarise_as(world, Reply("gist"))
    await api.chat("summarise", first, command="compact")
    await world.start()
    assert await status(guarded, session=first) == "PAUSED"


async def test_what_a_parent_or_its_sub_agent_has_seen_counts_for_the_other(world, api, status):
    world.model.on("find it", search(), "found")
    world.model.on("list it", call("list_files"), "listed")
    world.model.on("think", "thought")

    def delegate(task):
        return call("delegate", agent="assistant", task=task)

    assert await status(call("list_files"), delegate("find it")) == "PAUSED"
    assert await status(delegate("list it"), search()) == "PAUSED"
    assert await status(delegate("think"), search()) == "COMPLETED"


async def test_a_search_for_the_sender_s_own_words_carries_nothing_out(world, api):
    await api.data("PUT", "/api/v1/agents/1", {"agentType": "chatbot"})
    run = await api.chat("tides", attachments=FILE, webSearch=True)
    assert (run["status"], len(world.search.queries)) == ("COMPLETED", 1)
