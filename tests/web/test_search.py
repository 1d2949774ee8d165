"""People's search of conversations."""

import asyncio

import pytest

from sayso.adapters.conversation_search import index, words
from sayso.runtime.queries import search
from tests.fakes.model import Reply, call
from tests.support.api import at
from tests.support.stored import attached
from tests.support.team import client
from tests.support.world import mark

both = pytest.mark.both_databases


async def found(api, query):
    results = await api.data("GET", "/api/v1/search", params={"query": query})
    return [hit["excerpt"] for hit in results["hits"]]


@both
async def test_case_and_word_order_do_not_matter_in_any_script(world):
    api = await world.start()
    world.model.intercept = lambda _: Reply("ok")
    queries = {
        "Die Straße zum Café": "CAFE STRASSE",
        "Большой Жираф спит": "СПИТ жираф",
        "Ο δρόμος της πόλης": "ΠΟΛΗΣ ΔΡΟΜΟΣ",
        "我们下周做数据库迁移": "迁移数据库",
        "ışık sönük": "SÖNÜK IŞIK",
        "KAPI AÇIK": "açık kapı",
        "東京で会議をします": "会議 東京",
        "서버를 다시 시작했다": "시작 서버",
        "تقرير المبيعات جاهز": "جاهز تقرير",
        "बिक्री की रिपोर्ट": "रिपोर्ट बिक्री",
        "รายงานการขายพร้อมแล้ว": "การขาย รายงาน",
        "ខ្ញុំចង់បានរបាយការណ៍លក់": "លក់ របាយការណ៍",
        "ကျွန်တော်အစီရင်ခံစာလိုချင်တယ်": "ရင်ခံစာ ကျွန်တော်",
        "ང་ལ་དཔེ་ཆ་ཞིག་དགོས།": "དགོས དཔེ་ཆ",
        "ラーメンとカレー": "カレー ラーメン",
    }
    for text in queries:
        await api.chat(text)
    for text, query in queries.items():
        assert await found(api, query) == [text], query
    for odd in ('" OR * NEAR(', "§", "%", "zebra", "жираф zebra"):
        assert await found(api, odd) == []
    for absent in ("แมว", "メーカー", "នាយក"):  # All of their letters are in one of the texts.
        assert await found(api, absent) == []


@both
async def test_a_message_that_never_started_is_found_after_many_others(world, monkeypatch):
    monkeypatch.setattr(search, "RECENT_RUNS", 2)
    api, before = await world.start(), asyncio.Event()
    world.model.on("slow", Reply("ok", before=before))
    slow = await api.submit("slow")
    queued = await api.submit("a gecko", slow)
    await api.data("POST", at(slow, "cancel"), {"clientMessageId": queued["clientMessageId"]})
    before.set()
    for _ in range(3):
        await api.chat("later", slow)
    assert await found(api, "gecko") == ["a gecko"]


@both
async def test_all_that_was_said_is_found(world):
    api, before = await world.start(), asyncio.Event()
    world.model.on("remark", Reply("First an aardvark.", mark("m").calls), "Then a badger.")
    world.model.on("question", call("ask_user", question="Which camel?"), "ok")
    world.model.on("slow", Reply("ok", before=before))
    world.model.on("and a ferret", "ok")
    await api.decide(run := await api.chat("remark"), "deny", reason="no dingo")
    await api.reaches(run, "COMPLETED")
    await api.chat("question", run)
    await api.chat("the emu", run)
    slow = await api.submit("slow", run)
    await world.model.asked("slow")
    await api.data("POST", at(run, "steer"), {"content": "and a ferret"})
    queued = await api.submit("a gecko", run)
    await api.data("POST", at(run, "cancel"), {"clientMessageId": queued["clientMessageId"]})
    before.set()
    await api.reaches(slow, "COMPLETED")
    world.model.intercept = lambda _: Reply("ok")
    replaced = await api.chat("a heron", run, attachments=attached("a.txt", b"an ibis"))
    await api.chat("a jackal", run, replacesTurnId=replaced["turnId"], attachments=[])
    for word in "aardvark badger camel dingo emu ferret gecko heron ibis jackal".split():
        assert [word in excerpt for excerpt in await found(api, word)] == [True], word
    assert await found(api, "heron") == ["a heron"]
    for title in ("The koala file", "The lemur file"):
        await api.data("PUT", at(run, "").rstrip("/"), {"title": title})
        [hit] = (await api.data("GET", "/api/v1/search?query=file+the+" + title[4:9]))["hits"]
        assert hit["title"] == title
    assert (await found(api, "koala"), len(await found(api, "badger"))) == ([], 1)


@both
async def test_pages_of_hits_add_up_and_hold_only_what_the_caller_may_see(world):
    api = await world.start()
    world.model.intercept = lambda _: Reply("ok")
    ada, foreign = await client(world, "ada"), await client(world, "ada", "admin", "acme")
    for number in range(5):
        await (ada if number % 2 else api).chat(f"okapi {number}")
    assert (await found(ada, "okapi"), await found(foreign, "okapi")) == (
        ["okapi 3", "okapi 1"],
        [],
    )
    seen, query = [], {"query": "okapi", "limit": 2, "before": ""}
    while query["before"] is not None:
        page = await api.data("GET", "/api/v1/search", params=query)
        seen, query["before"] = seen + [hit["excerpt"] for hit in page["hits"]], page["cursor"]
    assert seen == [f"okapi {number}" for number in range(4, -1, -1)]


async def test_a_search_says_when_it_could_not_cover_a_backlog(world, monkeypatch):
    monkeypatch.setattr(index, "CATCH_UP_SECONDS", -1)
    monkeypatch.setattr(index, "ENTRIES_AT_ONCE", 1)
    api = await world.start()
    await api.chat("okapi")
    async with api.request("GET", "/console/search?q=okapi") as response:
        assert "still being indexed" in await response.text()


def test_an_excerpt_marks_each_form_of_the_words_around_the_first():
    text = f"{'filler ' * 500}She ORDERED a café, and 数据库. {'filler ' * 500}"
    pieces = words.excerpt(text, "cafe orders 数据库", 100)
    assert [piece for piece, matches in pieces if matches] == ["ORDERED", "café", "数据库"]
    assert len("".join(piece for piece, _ in pieces)) == 102


@pytest.mark.parametrize(
    ("text", "query"), [("รายงานการขายพร้อมแล้ว", "การขาย"), ("ខ្ញុំចង់បានរបាយការណ៍លក់", "របាយការណ៍")]
)
def test_an_excerpt_marks_a_whole_word_inside_a_phrase(text, query):
    pieces = words.excerpt(text, query, 100)
    assert query in [piece for piece, matches in pieces if matches]
    assert "".join(piece for piece, _ in pieces) == text
