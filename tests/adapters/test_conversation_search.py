"""`search_conversations` finds what everyone in the present chat may see, and nothing else."""

import itertools
from urllib.parse import urlencode

import pytest

from sayso.adapters.conversation_search import index
from sayso.runtime.core.values import OPERATOR
from sayso.runtime.ports import search
from tests.fakes.model import call, texts
from tests.support.api import eventually

both = pytest.mark.both_databases
EVERYTHING = search.tenant_scope("default")
_numbers = itertools.count()


def script(world, query):
    message = f"job {next(_numbers)}"
    world.model.on(message, call("search_conversations", query=query), f"did {message}.")
    return message


def last_result(world):
    return texts(world.model.requests[-1], "tool")[-1]


async def search_over_http(world, query):
    await world.api.chat(script(world, query))
    return last_result(world)


async def say(world, im, user, text, **where):
    await im.say(user, text, mention="group" in where, **where)
    await world.model.asked(text)
    await eventually(lambda: not world.rows("SELECT 1 FROM runs WHERE status <> 'COMPLETED'"))


async def search_in(world, im, user, query, **where):
    await say(world, im, user, script(world, query), **where)
    return last_result(world)


def found(result):
    return sorted({word for word in result.split() if word.startswith("#")})


async def test_a_group_finds_only_its_own_threads_and_a_person_only_their_own_turns(world, im):
    await world.start()
    ann, bob, ours, theirs = *im.members[:2], im.group(1), im.group(2)
    await say(world, im, ann, "okapi #ann-direct")
    await say(world, im, bob, "okapi #bob-direct")
    await say(world, im, ann, "okapi #ann-ours", group=ours)
    await say(world, im, bob, "okapi #bob-ours", group=ours)
    await say(world, im, ann, "okapi #ann-theirs", group=theirs)
    await world.api.chat("okapi #admin")
    assert found(await search_in(world, im, ann, "okapi", group=ours)) == ["#ann-ours", "#bob-ours"]
    assert found(await search_in(world, im, bob, "okapi")) == ["#bob-direct", "#bob-ours"]
    assert found(await search_over_http(world, "okapi")) == ["#admin"]


async def test_a_private_thread_is_not_found_from_its_channel(world):
    im = await world.platform("discord")
    await world.start()
    threads = [await im.open_thread(im.member, im.group(), "root") for _ in range(2)]
    await im.make_private(threads[0])
    for thread, tag in zip(threads, ("#private", "#open"), strict=True):
        await say(world, im, im.member, f"okapi {tag}", group=im.group(), thread=thread)
    assert found(await search_in(world, im, im.member, "okapi", group=im.group())) == ["#open"]
    inside = await search_in(world, im, im.member, "okapi", group=im.group(), thread=threads[0])
    assert found(inside) == ["#open", "#private"]


async def test_the_people_behind_one_token_cannot_search_each_other(world):
    api = await world.start()

    async def complete(text):
        body = {"model": "assistant", "messages": [{"role": "user", "content": text}]}
        async with api.request("POST", "/v1/chat/completions", body) as response:
            assert response.status == 200

    async def search_as(name, text=None):
        query = urlencode({"conversationId": name, "message": text or script(world, "okapi")})
        await api.frames(f"/api/v1/agents/1/chat/stream?{query}")
        return text or found(last_result(world))

    await search_as("ann", "okapi #named")
    await complete("okapi #openai")
    await complete(script(world, "okapi"))
    assert found(last_result(world)) == []
    assert (await search_as("bob"), await search_as("ann")) == ([], ["#named"])


@both
async def test_words_match_in_any_order_case_and_script(world):
    api = await world.start()
    world.model.on("Which one?", "We chose PostgreSQL for the Café's orders. #answer")
    for text in ("Which one?", "我们决定下周迁移数据库 #chinese", "Orders are late. #late"):
        await api.chat(text)
    await api.chat(f"{'filler ' * 3000}ЖИРАФ #long {'filler ' * 3000}")
    assert found(await search_over_http(world, "数据库迁移的决定是什么？")) == ["#chinese"]
    result = await search_over_http(world, "what did we decide on cafe ORDER?")
    assert result.index("Which one?") < result.index("#answer") < result.index("#late")
    result = await search_over_http(world, "жираф")
    assert found(result) == ["#long"] and len(result) < 1500
    for odd in ('" OR * NEAR(', "§", "' --", "zebra"):
        assert "Nothing in" in await search_over_http(world, odd)


@both
async def test_a_backlog_is_indexed_once_and_erased_text_leaves_the_index(world, monkeypatch):
    monkeypatch.setattr(index, "ENTRIES_AT_ONCE", 3)
    im, run = await world.platform("telegram"), "new"
    api = await world.start()
    for number in range(4):
        run = await api.chat(f"okapi {number}", run)
    await say(world, im, im.member, "okapi quagga", group=im.group())
    assert await world.engine.search.catch_up() and await world.engine.search.catch_up()
    assert len(await world.engine.search.find(EVERYTHING, "okapi", 100)) == 10
    await world.engine.erase(f"telegram:{im.member}", OPERATOR)
    assert world.rows("SELECT count(*) FROM message_terms") == [(8,)]
    assert await world.engine.search.find(EVERYTHING, "quagga", 100) == []
    if not world.database_url:
        assert b"quagga" not in (world.data / "sayso.db").read_bytes()


@both
async def test_text_that_is_erased_while_it_is_being_indexed_is_not_stored(world):
    im = await world.platform("telegram")
    await world.start()
    await say(world, im, im.member, "quagga", group=im.group())
    batches = await world.engine.read(index._next_batches)
    await world.engine.erase(f"telegram:{im.member}", OPERATOR)
    await world.engine.store.write(lambda tx: index._store_batches(batches, tx))
    assert batches[0].rows and world.rows("SELECT 1 FROM message_terms") == []
