"""Pages of any size add up to the whole list."""

from tests.fakes.model import call
from tests.support.api import at
from tests.support.team import client
from tests.support.world import mark
from tests.web.test_access import Things


async def paged(api, path, key, limit, cursor="after"):
    found, query = [], {"limit": limit}
    while True:
        page = await api.data("GET", path, params=query)
        assert len(page) <= limit
        found = found + page if cursor == "after" else page + found
        if len(page) < limit:
            return found
        query[cursor] = page[-1 if cursor == "after" else 0][key]


async def test_lists_that_page_forward(world):
    api = await world.start()
    things = Things(world, api)
    for name in "abc":
        await api.data("PUT", f"/api/v1/agents/1/knowledge/documents/{name}.txt", "words")
        for make in (things.spare, things.token, things.grant, things.post, things.schedule):
            await make()
    keys = {"audit": "seq", "schedules": "scheduleId", "agents/1/knowledge": "name"}
    keys |= dict.fromkeys(("agents", "tokens", "people", "grants", "outbox"), "id")
    for name, key in keys.items():
        whole = await api.data("GET", path := f"/api/v1/{name}")
        assert len(whole) > 2 and await paged(api, path, key, 2) == whole, name
    for query in ("limit=0", "limit=1001", "limit=many", "after=unknown"):
        refusal = await api.ask("GET", f"/api/v1/tokens?{query}")
        assert refusal["code"] == 400 and refusal["msg"].startswith(query.partition("=")[0])


async def test_approvals_page_back_past_other_peoples_and_through_one_instant(world):
    api = await world.start()
    ada = await client(world, "ada")
    world.model.on("go", mark("a"))
    runs = [await who.chat("go") for who in (ada, ada, api, api, api, ada, ada)]
    ids = [run["approvalId"] for run in runs]
    found = await paged(ada, "/api/v1/approvals", "approvalId", 1, "before")
    assert [one["approvalId"] for one in found] == ids[:2] + ids[5:]
    world.rows("UPDATE decisions SET created_at = 1")
    found = await paged(api, "/api/v1/approvals", "approvalId", 2, "before")
    assert [one["approvalId"] for one in found] == sorted(ids)


async def test_messages_page_back_with_each_results_call(world):
    api = await world.start()
    world.model.on("time?", call("current_time"), "It is late.")
    run = await api.chat("time?")
    edited = await api.chat("typo", run)
    await api.chat("time?", run, replacesTurnId=edited["turnId"])
    whole = await api.data("GET", path := at(run, "messages"))
    assert [message.get("tool") for message in whole] == [None, "current_time", None] * 2
    for limit in (1, 2, 4):
        assert await paged(api, path, "seq", limit, "before") == whole
