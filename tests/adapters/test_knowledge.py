"""Knowledge bases through a running gateway, and the cutting and ranking beneath them."""

import asyncio
import io
import os
import shutil
import threading
from urllib.parse import quote

import docx
import pytest
from aiohttp import web

from sayso import config
from sayso.adapters.knowledge import bm25, chunks, indexer, vector_search
from sayso.adapters.store import database
from tests.fakes.model import call, texts
from tests.support.api import eventually
from tests.support.world import World

LEAVE = "# Leave\n\n## Holidays\n\nEveryone gets 28 paid holidays.\n\n## Illness\n\nPhone by nine."
KEY = "sk-embed-93b1c07d55"


class Base:
    def __init__(self, api, agent=1):
        self.api, self.path = api, f"/api/v1/agents/{agent}/knowledge"

    async def put(self, name, content, **options):
        data = io.BytesIO(content.encode() if isinstance(content, str) else content)
        return await self.api.ask("PUT", self.at(name), data=data, **options)

    def at(self, name):
        return f"{self.path}/documents/{quote(name)}"

    async def search(self, query, **more):
        return await self.api.data("GET", f"{self.path}/search", params={"query": query} | more)

    async def sources(self, query, **more):
        return [hit["source"] for hit in (await self.search(query, **more))["results"]]

    async def listed(self, field="status"):
        return {d["name"]: d[field] for d in await self.api.data("GET", self.path)}

    async def finds(self, query, *sources):
        async def found():
            return await self.sources(query) == list(sources)

        await eventually(found)


async def used(world, query, agent=1):
    """Whether the tool was offered, and what it gave."""
    world.model.on(f"find {query}", call("search_knowledge", query=query), "done")
    await world.api.chat(f"find {query}", agent=agent)
    request = world.model.about(f"find {query}")[-1]
    offered = any(tool["function"]["name"] == "search_knowledge" for tool in request["tools"])
    return offered, texts(request, "tool")[-1]


async def problems(api):
    return {p["name"]: p["problem"] for p in (await api.data("GET", "/api/v1/tools"))["parts"]}


def leftovers(world):
    index = ("fts", "fts_sample") if world.database_url else ("seen",)
    if not world.database_url:
        world.rows("CREATE VIRTUAL TABLE IF NOT EXISTS seen USING fts5vocab(fts, row)")
    tables = ("documents", "passages", "vectors", *index)
    return [table for table in tables if world.rows(f"SELECT 1 FROM {table} LIMIT 1")]


def filler(count, text="The team has a meeting about the plan"):
    return "".join(f"# Part {number}\n{text} {number}.\n" for number in range(count))


@pytest.mark.both_databases
async def test_uploads_are_added_found_replaced_and_deleted(world):
    base = Base(api := await world.start())
    assert await used(world, "holidays") == (
        False,
        "Found nothing: this agent's knowledge base is empty.",
    )
    assert (await base.put("hr/leave.md", LEAVE))["data"]["passages"] == 2
    offered, result = await used(world, "how many holiday days do I get?")
    assert offered and result.startswith("[1] Source: hr/leave.md (Leave › Holidays)\n")
    assert "28 paid" in result and "nine" not in result
    assert (await used(world, "what is the wifi password"))[1].startswith("Found nothing in")

    saved = ("\ufeff" + LEAVE.replace("\n", "\r\n")).encode()
    before = await base.search("illness")
    await base.put(" hr/leave.md ", saved)
    assert await base.search("illness") == before

    await base.put("hr/leave.md", "Everyone gets 30 holidays.")
    assert await base.sources("illness") == []
    for content, why in [(b"%PDF-1.7 cut", "damaged"), (b" \n", "no text")]:
        refusal = await base.put("hr/leave.md", content)
        assert refusal["code"] == 400 and why in refusal["msg"]
    assert [hit["text"] for hit in (await base.search("holidays"))["results"]] == [
        "Everyone gets 30 holidays."
    ]
    assert (await base.put("a\nb", "text"))["code"] in (400, 404)
    assert (await base.put("n" * 256, "text"))["code"] == 400
    form = {"Content-Type": "multipart/form-data; boundary=x"}
    assert "curl -T" in (await base.put("form.txt", "--x", headers=form))["msg"]
    for asked in ("", "?query=+", "?query=" + "a" * 2001, "?query=a&limit=0", "?query=a&limit=x"):
        assert await api.code("GET", f"{base.path}/search{asked}") == 400

    assert [await api.code("DELETE", base.at("hr/leave.md")) for _ in "12"] == [200, 404]
    assert await base.listed() == {} and leftovers(world) == []
    assert not (await used(world, "leave"))[0]


@pytest.mark.both_databases
async def test_any_script_is_found_and_a_query_is_only_text(world):
    base = Base(await world.start())
    for name, text in {
        "zh": "我的猫喜欢吃鱼。公司在北京，报销需要发票，用iPhone拍照即可。",
        "ja": "東京のオフィスでは犬とりんごが人気です。経費は月末に精算します。",
        "ko": "휴가는 매년 15일입니다.",
        "hi": "कर्मचारियों को छुट्टी मिलती है।",
        "fr": "Le Café de la Straße ouvre à ７ heures. Error E-4711 in max_retries, NEAR the end.",
    }.items():
        await base.put(name, text)
    for source, queries in {
        "zh": ["猫", "北京", "发票", "报销需要什么？", "猫吃什么", "IPHONE"],
        "ja": ["犬", "東京", "ｵﾌｨｽ", "りんご", "経費の精算はいつですか", "犬はいますか"],
        "ko": ["휴가", "휴가가 며칠인가요"],
        "hi": ["छुट्टी"],
        "fr": ["cafe", "STRASSE", "7", "e-4711", "retry", '"café', "near(", "terms:caf* OR end"],
    }.items():
        for query in queries:
            assert await base.sources(query) == [source], query
    for query in (
        "南京",
        "量子计算机的公式",
        "*",
        '""',
        "AND",
        "caf*",
        "'; --",
        "\0",
        "😀",
        "1tcafe",
    ):
        assert await base.sources(query) == [], query


@pytest.mark.both_databases
async def test_a_base_is_its_agents_alone_and_goes_with_it(world):
    api = await world.start()
    second = (await api.data("POST", "/api/v1/agents", {"name": "second"}))["id"]
    base = Base(api, second)
    await base.put("leave.md", LEAVE + "\n" + filler(70))
    assert await Base(api).sources("holidays") == []
    assert "28 paid" in (await used(world, "holidays", second))[1]

    requests = [("GET", base.path), ("GET", f"{base.path}/search?query=a")]
    requests += [(method, base.at("leave.md")) for method in ("PUT", "DELETE")]
    for who, codes in [
        ({"role": "member", "agents": ["second"]}, [200, 200, 403, 403]),
        ({"role": "member"}, [404] * 4),
        ({"role": "admin", "tenant": "other"}, [404] * 4),
    ]:
        token = (await api.data("POST", "/api/v1/tokens", {"user": "pat"} | who))["token"]
        assert [await api.code(*request, token=token) for request in requests] == codes

    await api.data("DELETE", f"/api/v1/agents/{second}")
    await eventually(lambda: leftovers(world) == [])


@pytest.mark.both_databases
async def test_a_folder_is_followed_and_what_cannot_be_read_is_listed(world):
    (folder := world.folder / "handbook" / "hr").mkdir(parents=True)
    top = folder.parent
    (folder / "leave.md").write_text(LEAVE)
    (word := docx.Document()).add_paragraph("Trains are booked by the office.")
    word.save(top / "travel.docx")
    (top / ".env").write_text("holidays")
    (top / "Logo.PNG").write_bytes(b"\x89PNG\r\n\x1a\n")
    (top / "huge.txt").write_text("x " * 2**20)
    (world.folder / "outside.txt").write_text("holidays")
    (top / "link.txt").symlink_to(world.folder / "outside.txt")
    (top / "dangling.txt").symlink_to(top / "nowhere")
    os.mkfifo(top / "pipe")
    folders = {"book": {"path": "handbook"}, "later": {"path": "handbook/hr", "agent": "Helper"}}
    api = await world.start(
        knowledge={"folders": folders, "rescan": "20ms"}, files={"max_megabytes": 1}
    )
    base = Base(api)
    await base.finds("train", "book/travel.docx")
    assert await base.sources("holidays") == ["book/hr/leave.md"]
    assert await base.listed("problem") == {
        "book/dangling.txt": "It cannot be opened: No such file or directory.",
        "book/hr/leave.md": None,
        "book/huge.txt": "It is over the limit of 1 MB.",
        "book/link.txt": "It is a link that leads out of the folder.",
        "book/pipe": "It holds no text.",
        "book/travel.docx": None,
    }
    told = await problems(api)
    assert "huge.txt: It is over" in told["book"] and "no agent 'Helper'" in told["later"]
    assert await api.code("DELETE", base.at("book/travel.docx")) == 409
    assert (await base.put("big.txt", "x " * 2**20))["code"] == 413

    helper = Base(api, (await api.data("POST", "/api/v1/agents", {"name": "helper"}))["id"])
    await helper.finds("holidays", "later/leave.md")
    (top / "huge.txt").write_text("Bicycles go in the cellar.")
    (top / "travel.docx").unlink()
    (folder / "leave.md").write_text("Sabbaticals come after five years.")
    await base.finds("bicycle", "book/huge.txt")
    await base.finds("sabbatical", "book/hr/leave.md")
    assert await base.sources("train holidays") == []

    ids = world.rows("SELECT id FROM passages WHERE agent_id = 1")
    top.rename(away := world.folder / "away")
    await eventually(lambda: noted(base, "cannot be opened"))
    assert await base.sources("bicycle") == ["book/huge.txt"]
    await world.stop()
    shutil.copytree(away, top, ignore=shutil.ignore_patterns("pipe"), symlinks=True)
    await world.start(knowledge={"folders": {"book": {"path": "handbook"}}})
    await helper.finds("sabbatical")
    assert await base.sources("bicycle") == ["book/huge.txt"]
    assert world.rows("SELECT id FROM passages") == ids  # Nothing was read in again.


async def noted(base, words, query="anything"):
    return any(words in note for note in (await base.search(query))["notes"])


@pytest.mark.database("sqlite")
async def test_chats_searches_and_backups_see_a_document_whole_while_it_is_replaced(
    world, monkeypatch
):
    base = Base(api := await world.start())
    await base.put("plan.md", filler(40, "The old plan"))
    store, halfway, go_on = world.engine.store, asyncio.Event(), asyncio.Event()
    write = store.write

    async def pausing(job, **how):
        result = await write(job, **how)
        if how.get("in_thread"):
            halfway.set()
            await go_on.wait()
        return result

    monkeypatch.setattr(store, "write", pausing)
    putting = asyncio.create_task(base.put("plan.md", filler(6 * indexer.BATCH, "The new plan")))
    await halfway.wait()
    assert (await api.chat("hello"))["content"] == "echo: hello"
    assert await base.sources("new") == [] and len(await base.sources("old", limit=50)) == 40
    database.backup(world.data / "sayso.db", saved := world.folder / "saved.db")
    go_on.set()
    await putting
    assert await base.sources("old") == [] and await base.sources("new 95", limit=1) == ["plan.md"]

    await world.stop()
    saved.replace(world.data / "sayso.db")
    await world.start()
    assert await base.sources("new") == [] and len(await base.sources("old", limit=50)) == 40
    await eventually(lambda: world.rows("SELECT count(*) FROM passages") == [(40,)])
    await api.data("DELETE", base.at("plan.md"))
    assert leftovers(world) == []


@pytest.mark.both_databases
async def test_the_best_passage_is_found_behind_many_with_common_words(world, monkeypatch):
    monkeypatch.setattr(bm25, "COMMON", 40)
    monkeypatch.setattr(bm25, "MAX_SCORED", 8)
    base = Base(await world.start())
    await base.put("a.md", filler(100) + filler(60, "The budget") + filler(30, "A zebra"))
    await base.put("both.md", "The team sets a budget.")
    await base.put("rare.md", "The zebra joins the meeting.")
    assert await base.sources("team budget", limit=1) == ["both.md"]
    assert await base.sources("zebra meeting", limit=1) == ["rare.md"]
    await base.put("meetings.md", "Meetings begin on time. A meeting needs a room.")
    assert await base.sources("meeting", limit=1) == ["meetings.md"]
    assert len(await base.sources("the", limit=5)) == 5


class Embeddings:
    """A strict endpoint, whose vectors have one dimension for each group of like words."""

    GROUPS = ("car automobile", "holidays vacation", "team", "nine")

    def __init__(self):
        self.inputs, self.spoil = [], None

    async def answer(self, request):
        body = await request.json()
        assert request.headers["Authorization"] == f"Bearer {KEY}" and body["model"]
        assert 0 < len(body["input"]) <= 10 and all(body["input"])
        if self.spoil:
            return self.spoil()
        if any("poison" in text for text in body["input"]):
            return web.json_response({"error": {"message": "too long"}}, status=400)
        self.inputs += body["input"]
        rows = [{"index": n, "embedding": self.vector(t)} for n, t in enumerate(body["input"])]
        return web.json_response({"data": rows[::-1]})

    def vector(self, text):
        found = [float(any(word in text for word in group.split())) for group in self.GROUPS]
        return [*found, float(not any(found))]


@pytest.fixture
async def endpoint():
    fake, app = Embeddings(), web.Application()
    app.router.add_post("/v1/embeddings", fake.answer)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    fake.settings = {"model": "first", "base_url": url, "api_key": KEY}
    yield fake
    await runner.cleanup()


@pytest.mark.both_databases
async def test_embeddings_find_by_meaning_and_their_failure_is_told(endpoint, world, monkeypatch):
    monkeypatch.setattr(vector_search, "FIRST_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(vector_search, "COMPARED", 8)
    monkeypatch.setattr(vector_search, "PAGE", 16)
    base = Base(api := await world.start())
    await base.put("bad.txt", "poison")
    await base.put("team.md", filler(25))
    await base.put("parking.txt", "Leave the car behind the hall.")
    assert await base.sources("automobile") == []

    await world.start(knowledge={"embeddings": endpoint.settings})
    await base.finds("automobile", "parking.txt")
    await eventually(lambda: noted(base, "400: too long"))
    assert await base.listed() == {
        "bad.txt": "embedding",
        "team.md": "ready",
        "parking.txt": "ready",
    }
    assert "too long" in (await problems(api))["embeddings"]
    await api.data("DELETE", base.at("bad.txt"))
    await base.put("leave.md", "Everyone gets 28 holidays.")
    await base.finds("vacation", "leave.md")
    assert await base.search("spaceship") == {"results": [], "notes": []}
    assert await base.sources("28") == ["leave.md"]

    for endpoint.spoil in (
        lambda: web.json_response({"error": {"message": f"bad key {KEY}"}}, status=401),
        lambda: web.Response(text="<html>", content_type="text/html"),
        lambda: web.json_response({"data": []}),
        lambda: web.json_response({"data": [{"embedding": [1, 2]}]}),
        lambda: web.json_response({"data": [{"embedding": "AAAA"}]}),
    ):
        found = await base.search("holidays")
        assert found["results"][0]["source"] == "leave.md" and KEY not in str(found)
        assert found["notes"][0].startswith("Searched by words only.")
    assert (await used(world, "holidays"))[1].startswith("Note: Searched by words only.")

    endpoint.spoil, endpoint.inputs = None, []
    await world.start()
    await base.finds("vacation", "leave.md")
    assert not any("28" in text for text in endpoint.inputs)
    await world.start(knowledge={"embeddings": endpoint.settings | {"model": "second"}})
    await eventually(lambda: not world.rows("SELECT 1 FROM vectors WHERE model LIKE 'first%'"))
    await base.finds("vacation", "leave.md")
    for name in await base.listed():
        await api.data("DELETE", base.at(name))
    assert leftovers(world) == []


@pytest.mark.extended
async def test_a_local_model_that_cannot_load_leaves_search_by_words(world):
    (world.folder / "empty").mkdir()
    base = Base(await world.start(knowledge={"embeddings": {"path": "empty"}}))

    async def told():
        return ((await problems(world.api))["embeddings"] or "").startswith("fastembed failed")

    await eventually(told)
    await base.put("leave.md", LEAVE)
    assert await noted(base, "fastembed failed")
    assert await base.sources("holidays") == ["leave.md"]


@pytest.mark.parametrize(
    ("table", "told"),
    [
        ({"folders": {"a": {"path": "nowhere"}}}, "does not exist"),
        ({"folders": {"a/b": {"path": "."}}}, "letters and digits"),
        ({"folders": {"a": {"path": ".", "tenant": "other"}}}, "name the agent"),
        ({"embeddings": {"base_url": "http://127.0.0.1:1/v1"}}, "name the model"),
        ({"embeddings": {"api_key": KEY}}, "needs a base_url"),
    ],
)
async def test_unclear_settings_are_explained(world, table, told):
    world.configure(knowledge=table)
    with pytest.raises(config.SettingsError, match=f"knowledge.*{told}"):
        config.load(world.config, {})


@pytest.mark.parametrize("text", ["word " * 999, "字" * 999, "一句话。" * 999, "A line.\n\n" * 999])
def test_cutting_keeps_everything_and_fits_the_size(text):
    pieces = [piece for _, piece in chunks.passages("a.txt", text)]
    assert "".join("".join(pieces).split()) == "".join(text.split())
    assert all(500 < len(piece.encode()) <= chunks.PASSAGE_BYTES for piece in pieces[:-1])


def test_a_passage_knows_its_page_or_headings_but_not_a_comment():
    def sections(name, text):
        return [section for section, _ in chunks.passages(name, text)]

    text = "Intro\n# A\n## B\n```\n# comment\n```\n## C\nc\n# D\nd"
    assert sections("a.MD", text) == sections("a.md", text.replace("\n", "\r"))
    assert sections("a.md", text) == ["", "A › B", "A › C", "D"]
    assert sections("a.py", text) == [""]
    assert len(sections("a.md", "# a\n" * 200_000)) < 21_000
    assert sections("a.pdf", "[Page 1]\none\n\n[Page 2]\ntwo") == ["Page 1", "Page 2"]


@pytest.mark.extended
async def test_a_model_that_is_slow_to_download_or_fails_to_is_told(world, monkeypatch):
    fastembed, given_up = pytest.importorskip("fastembed"), threading.Event()

    def download(*_, **__):
        given_up.wait(20)
        raise ValueError("Could not load model from any source.")

    monkeypatch.setattr(fastembed.TextEmbedding, "__init__", download)
    api = await world.start(knowledge={"embeddings": {}})
    await (base := Base(api)).put("parking.txt", "Leave the car behind the hall.")
    assert "downloaded" in (await problems(api))["embeddings"]
    assert await noted(base, "downloaded")
    given_up.set()
    await eventually(lambda: noted(base, "[knowledge.embeddings] path"))
    assert "any source" in (await problems(api))["embeddings"]


@pytest.mark.database("postgres")
async def test_nodes_read_a_folder_once_and_each_finds_what_is_current(endpoint, world):
    (folder := world.folder / "book").mkdir()
    (folder / "parking.txt").write_text("Leave the car behind the hall.")
    (folder / "team.md").write_text(filler(40))
    folders = {"book": {"path": str(folder)}}
    knowledge = {"folders": folders, "rescan": "20ms", "embeddings": endpoint.settings}
    (elsewhere := world.folder / "second").mkdir()
    world.data.mkdir()
    (elsewhere / "data").symlink_to(world.data)
    async with World(elsewhere, world.database_url) as second:
        starts = (node.start(knowledge=knowledge) for node in (world, second))
        one, other = bases = [Base(api) for api in await asyncio.gather(*starts)]
        for base in bases:
            await base.finds("automobile", "book/parking.txt")
            await eventually(lambda base=base: settled(base))
        assert world.rows("SELECT max(id) FROM passages") == [(41,)]
        assert sum("meeting" in text or "hall" in text for text in endpoint.inputs) == 41

        for writer, reader, city in [(one, other, "東京"), (other, one, "大阪")]:
            await writer.put("office.txt", f"事務所は{city}にあります。")
            [hit] = (await reader.search("事務所"))["results"][:1]
            assert city in hit["text"]
        await asyncio.gather(
            one.put("both.md", filler(50, "red")), other.put("both.md", filler(50))
        )
        kept = "SELECT count(*) FROM passages JOIN documents d ON d.id = document_id"
        assert world.rows(f"{kept} WHERE name = 'both.md'") == [(50,)]
        await one.api.data("DELETE", one.at("both.md"))
        assert "both.md" not in await other.sources("red meeting", limit=50)

        [[first]] = world.rows("SELECT name FROM nodes ORDER BY started_at LIMIT 1")
        leader, left = (world, other) if first.endswith(f":{world.port}") else (second, one)
        await leader.stop()
        (folder / "parking.txt").write_text("Everyone gets 28 holidays.")
        await left.finds("vacation", "book/parking.txt")
        assert await left.sources("automobile") == []


async def settled(base):
    return not (await base.search("anything"))["notes"]
