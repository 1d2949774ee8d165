"""Listing, reading, naming and archiving sessions over HTTP."""

import asyncio

import pytest

from sayso.runtime.queries import turns
from sayso.runtime.runs import titles
from tests.fakes.model import Reply, asks_title, call, texts
from tests.support.api import at
from tests.support.stored import attached
from tests.support.team import client
from tests.support.world import allow, mark

both = pytest.mark.both_databases


def path(run):
    return at(run, "").rstrip("/")


async def listed(api, **query):
    return [one["title"] for one in await api.data("GET", "/api/v1/sessions", params=query)]


@pytest.mark.parametrize(
    ("message", "title"),
    [
        ("Fix the build", "Fix the build"),
        ("Hi, could you please fix the **build**? It fails.", "Fix the build? It fails."),
        ("Summarise the last quarter. Use the sheet that I sent.", "Summarise the last quarter."),
        ("# Release notes for 1.4\n\nLots of text", "Release notes for 1.4"),
        ("```py\nraise Odd\n```\nWhy does `this` fail", "Why does this fail"),
        ("```\nls\n```", "ls"),
        ("word " * 400, "word " * 8 + "word…"),
        ("x" * 400, "x" * 47 + "…"),
        ("你好，请帮我把上个季度的销售数据整理成表格。谢谢", "把上个季度的销售数据整理成表格。"),
        ("Hi-fi systems", "Hi-fi systems"),
        ("hello!", "hello!"),
    ],
)  # fmt: skip
def test_a_title_is_made_from_the_first_sentence(message, title):
    assert titles.from_message(message) == title


async def test_a_greeting_or_a_file_gives_a_title_without_a_model_request(world):
    api = await world.start()
    run = await api.chat("Hello!")
    for text in ("Plan the offsite", "And the budget"):
        await api.chat(text, run)
    await api.chat("", attachments=attached("figures.txt", b"1"))
    assert await listed(api) == ["figures.txt", "Plan the offsite"]
    assert len(world.model.requests) == 4


async def test_the_model_names_a_session_once_on_request_and_within_the_budget(world):
    api, replies = await world.start(), [Reply("one\ntwo"), Reply('Title: "Offsite budget".')]
    world.model.intercept = lambda request: replies.pop(0) if asks_title(request) else None
    run = await api.chat("long " * 5000)
    [(before,)] = world.rows("SELECT sum(tokens) FROM spending WHERE holder = 'web:admin'")
    assert await api.code("POST", at(run, "title")) == 409
    for _ in range(2):
        assert (await api.data("POST", at(run, "title")))["title"] == "Offsite budget"
    request = world.model.requests[-1]
    assert len(texts(request, "user")[0]) < 1500 and "tools" not in request
    assert world.rows("SELECT sum(tokens) FROM spending WHERE holder = 'web:admin'")[0][0] > before
    other = await api.chat("another")
    world.rows("UPDATE spending SET tokens = 90000000")
    assert await api.code("POST", at(other, "title")) == 429


async def test_many_requests_for_a_title_cannot_overrun_a_budget_together(world):
    api = await world.start()
    run = await api.chat("hi")
    world.model.intercept = lambda _: Reply("Greetings")
    await asyncio.gather(*(api.data("POST", at(run, "title")) for _ in range(10)))
    assert sum(map(asks_title, world.model.requests)) == 1


async def test_a_persons_title_wins_over_the_models(world):
    api, before = await world.start(), asyncio.Event()
    run = await api.chat("hi")
    world.model.intercept = lambda _: Reply("Late", before=before)
    asking = asyncio.create_task(api.data("POST", at(run, "title")))
    await world.model.asked("echo: hi")
    await api.data("PUT", path(run), {"title": "hello"})
    before.set()
    assert (await asking)["title"] == "hello"
    await api.chat("Something else", run)
    assert await listed(api) == ["hello"]


@both
async def test_renaming_and_archiving(world):
    api = await world.start()
    run, _ = await api.chat("first"), await api.chat("second")
    for title in ("", " \n", "\0", "\u200b \u200b", "x" * 81):
        refusal = await api.ask("PUT", path(run), {"title": title, "archived": True})
        assert (refusal["code"], refusal["data"]) == (400, {"field": "title"})
    assert (await api.data("PUT", path(run), {"title": " The\n\x1b\u202efirst "}))[
        "title"
    ] == "The first"
    assert await listed(api) == ["second", "The first"]
    await api.data("PUT", path(run), {"archived": True})
    assert (await listed(api), await listed(api, archived="true")) == (["second"], ["The first"])
    await api.chat("more", run)
    assert await listed(api) == ["The first", "second"]


@both
async def test_pages_of_sessions_add_up_through_ties_and_a_deleted_cursor(world):
    api = await world.start()
    ada = await client(world, "ada")
    for number in range(7):
        await (ada if number % 2 else api).chat(f"n{number}")
    assert await listed(ada) == ["n5", "n3", "n1"]
    assert await listed(api, mine="true") == ["n6", "n4", "n2", "n0"]
    assert await api.data("GET", "/v1/chatbot/2/sessions") == []
    world.rows("UPDATE sessions SET active_at = 1700000000.25 WHERE title > 'n0' AND title < 'n6'")
    whole, found, query = await listed(api), [], {"limit": 2}
    while page := await api.data("GET", "/api/v1/sessions", params=query):
        found += [one["title"] for one in page]
        query["before"] = page[-1]["cursor"]
        await api.data("DELETE", path(page[-1]))
    assert found == whole and len(whole) == 7
    assert await api.code("GET", "/api/v1/sessions?before=nan") == 400


@both
async def test_a_conversation_is_found_and_continued_by_its_name(world):
    api = await world.start()
    ada = await client(world, "ada")
    first = await ada.chat("one", conversationId="a/b")
    await ada.frames("/api/v1/agents/1/chat/stream?message=two&conversationId=a/b")
    await api.chat("the admin's", conversationId="a/b")
    await ada.data("PUT", path(first), {"archived": True})
    for route in ("/api/v1/sessions", "/v1/chatbot/1/sessions"):
        [found] = await ada.data("GET", f"{route}?conversationId=a/b")
        assert (found["sessionId"], found["conversationId"]) == (first["sessionId"], "a/b")
        assert found["turns"] == 2
    assert await listed(api, conversationId="a/b") == ["the admin's"]
    assert await listed(ada, conversationId="a") == []
    assert await ada.code("POST", at(first, "chat"), {"content": "x", "conversationId": "c"}) == 400


async def test_a_session_names_its_unfinished_runs(world):
    api, before = await world.start(), asyncio.Event()
    world.model.on("slow", Reply("done", before=before))
    run = await api.submit("slow")
    await world.model.asked("slow")
    await api.submit("next", run)
    found = (await api.data("GET", path(run)))["unfinishedRuns"]
    assert [(r["message"], r["status"]) for r in found] == [("slow", "RUNNING"), ("next", "QUEUED")]


async def test_a_message_is_what_the_person_wrote_with_its_files(world):
    api, before = await world.start(guard=[allow("write_file")]), asyncio.Event()
    write, send = call("write_file", path="b", content="made"), call("send_file", path="b")
    world.model.on("Read it twice", write, send, "Here.")
    world.model.intercept = lambda _: None if before.is_set() else Reply("Hm.", before=before)
    run = await api.submit("Read it", attachments=attached("a.txt", b"inside"))
    await api.reaches(run, "RUNNING")
    await world.model.asked("")
    await api.data("POST", at(run, "steer"), {"content": "Read it twice"})
    before.set()
    await api.reaches(run, "COMPLETED")
    assert "inside" in texts(world.model.requests[0], "user")[0]
    whole = await api.data("GET", at(run, "messages"))
    asked, steered = (message for message in whole if message["role"] == "user")
    assert (asked["content"], asked["sender"]) == ("Read it", "web:admin")
    assert (steered["content"], steered["attachments"]) == ("Read it twice", [])
    for message, name, content in ((asked, "a.txt", "inside"), (whole[-1], "b", "made")):
        [file] = message["attachments"]
        async with api.request("GET", file["url"]) as response:
            assert (file["name"], await response.text()) == (name, content)
    after_steering = {"before": steered["seq"] + 1, "limit": 1}
    assert await api.data("GET", at(run, "messages"), params=after_steering) == [steered]


async def test_a_groups_message_has_no_speakers_name_added(world):
    im = await world.platform("telegram")
    api = await world.start()
    await im.say(im.member, "hello all", group=im.group(), mention=True)
    await world.model.asked("hello all")
    [session] = await api.data("GET", "/api/v1/sessions")
    first = (await api.data("GET", at(session, "messages")))[0]
    assert (first["content"], first["sender"]) == ("hello all", f"telegram:{im.member}")
    assert (session["owner"], session["conversationId"]) == (None, None)


@both
async def test_a_plan_has_its_goal_and_status_during_and_after_its_run(world):
    api = await world.start()
    world.model.on("Tidy up", call("create_plan", steps=["look", "sweep"]))

    async def plan_of(run):
        plan = await api.data("GET", f"/api/v1/plans/{run['plan']['planId']}")
        assert (plan["goal"], plan["runId"]) == ("Tidy up", run["runId"])
        assert plan == (await api.run(run))["plan"]
        return plan["status"]

    done = await api.chat("Tidy up", command="plan")
    assert await plan_of(done) == "completed"
    assert (await api.data("GET", at(done, "messages")))[0]["planId"] == done["plan"]["planId"]
    world.model.intercept = lambda r: mark("m") if "sweep\nThen" in texts(r, "user")[-1] else None
    waiting = await api.chat("Tidy up", command="plan")
    assert await plan_of(waiting) == "running"
    await api.data("POST", at(waiting, "cancel"))
    assert await plan_of(waiting) == "cancelled"
    await api.data("PUT", "/api/v1/agents/1", {"approvePlan": True})
    asking = await api.chat("Tidy up", command="plan")
    assert await plan_of(asking) == "pending"
    await api.decide(asking, "deny")
    await api.reaches(asking, "COMPLETED")
    assert await plan_of(asking) == "cancelled"


@both
async def test_old_turns_are_read_whole_though_one_ended_after_later_ones(world, monkeypatch):
    monkeypatch.setattr(turns, "FIRST_RANGE", 2)
    api = await world.start()
    world.model.on("ask", mark("m"), "done")
    late, second = (run := await api.chat("ask")), await api.chat("second", run)
    await api.chat("third", run)
    await api.decide(late)
    await api.reaches(late, "COMPLETED")
    await api.chat("fourth", run)

    def read(tx):
        for ids in ([late["runId"]], [second["runId"]], [late["runId"], second["runId"]]):
            for turn in turns.load(tx, tx.runs.find(id=tuple(ids), order="created_at")):
                own = {"run_id": turn.run.id, "order": "seq"}
                yield (turn.entries, turn.events) == (tx.entries.find(**own), tx.events.find(**own))

    assert await world.engine.read(lambda tx: list(read(tx))) == [True] * 4
