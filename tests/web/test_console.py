"""What the console's pages say, without a browser."""

import asyncio
import json
from itertools import pairwise

import lxml.html
import pytest

from sayso.runtime.execution.graphs import GRAPHS
from sayso.runtime.execution.graphs.graph import END
from sayso.web.console.pages import ROWS
from tests.fakes.model import API_KEY, Reply, call
from tests.support.team import client
from tests.support.world import mark


async def read(api, path):
    async with api.request("GET", path) as response:
        assert response.status == 200, await response.text()
        page = lxml.html.fromstring(await response.text())
    page.make_links_absolute(f"http://sayso{path}")
    return page


def said(page, path):
    return [" ".join(element.text_content().split()) for element in page.xpath(path)]


def links(page, path):
    return [url.removeprefix("http://sayso") for url in page.xpath(f"{path}/@href")]


def timeline(run):
    return f"/console/runs/{run['runId']}"


async def found(api, words):
    return links(await read(api, f"/console/search?q={words}"), "//article//a[.='Timeline']")


async def requests_shown(api, run):
    """Each request of a run, and whether its page calls it exact."""
    shown = []
    for url in links(await read(api, timeline(run)), "//a[.='See the request']"):
        page = await read(api, url)
        values = (json.loads(value.text) for value in page.xpath("//dd//pre"))
        request = dict(zip(said(page, "//dt"), values, strict=True))
        shown.append((request, said(page, "//span[@class='tag good']") == ["Exact"]))
    return shown


async def test_each_request_is_shown_as_it_was_sent_whatever_has_changed_since(world):
    api = await world.start()
    world.model.on("note", call("remember", fact="Likes tea"), "noted")
    world.model.on("时间 </pre>", call("current_time"), "late")
    first = await api.chat("note")
    world.model.requests.clear()
    run = await api.chat("时间 </pre>", first)
    sent = list(world.model.requests)
    await api.data("PUT", "/api/v1/agents/1", {"systemPrompt": "Be another.", "tools": []})
    await api.chat("instead", run, replacesTurnId=run["turnId"])
    assert len(sent) == 2 and "Likes tea" in str(sent)
    assert await requests_shown(api, run) == [(request, True) for request in sent]

    await api.data("DELETE", "/api/v1/memory/all")
    [(again, exact), _] = await requests_shown(api, run)
    assert not exact and "Likes tea" not in again["messages"][-1]["content"]


async def test_a_member_cannot_read_the_system_prompt_in_a_request_of_their_own_run(world):
    api = await world.start()
    await api.data("PUT", "/api/v1/agents/1", {"systemPrompt": "The discount code is TULIP."})
    member = await client(world, "ada")
    run = await member.chat("hi")
    [url] = links(await read(api, timeline(run)), "//a[.='See the request']")
    assert "TULIP" in (await read(api, url)).text_content()
    async with member.request("GET", url) as response:
        assert "TULIP" not in await response.text()
        assert response.status == 403
    assert links(await read(member, timeline(run)), "//a[.='See the request']") == []


async def test_the_waterfall_has_nodes_calls_and_waits_in_order_with_their_cost(world):
    priced = world.model.settings | {"price": {"input": 10, "output": 2000}}
    api = await world.start(models={"default": priced})
    world.model.on("go", Reply(calls=mark("m").calls, tokens=1000), Reply("done", tokens=2000))
    await api.decide(run := await api.chat("go"))
    await api.reaches(run, "COMPLETED")
    page = await read(api, timeline(run))
    assert said(page, "//span[@class='what']") == [
        *("Queued", "reasoning", "Model default 1,005 tokens · 0.0200", "action", "observation"),
        *("Waiting for a decision", "action", "Tool shell echo ran >> m", "observation"),
        *("reasoning", "Model default 2,005 tokens · 0.0300", "final_answer"),
    ]
    assert said(page, "//dl[@id='figures']//dd")[2:] == ["3,000", "10", "0.0500"]
    starts = [float(x.rstrip("%")) for x in page.xpath("//div[@id='bars']//rect/@x")]
    assert starts == sorted(starts) and starts[0] == 0 < starts[-1] <= 100


async def test_a_run_is_found_by_each_of_its_ids_and_by_its_words(world):
    api = await world.start()
    world.model.on("100% 完成", mark("m"), "All Done")
    await api.chat("100 others")
    await api.decide(run := await api.chat("100% 完成", clientMessageId="order-7"))
    await api.reaches(run, "COMPLETED")
    await api.chat("another")
    ids = ("runId", "sessionId", "messageId", "clientMessageId", "turnId", "traceId", "approvalId")
    for words in (*map(run.get, ids), run["approvalId"][:8], "完成 100%25", "完成", "all done"):
        assert await found(api, words) == [timeline(run)], words
    assert await found(api, "0" * 32) == []


async def test_a_sub_agents_run_and_its_parent_lead_to_each_other(world):
    api = await world.start()
    world.model.on("go", call("delegate", agent="assistant", task="part"), "done")
    run = await api.chat("go")
    [child] = links(await read(api, timeline(run)), "//dd/a[.='part']")
    assert timeline(run) in links(await read(api, child), "//dd/a")
    assert await found(api, run["traceId"]) == [child, timeline(run)]


@pytest.mark.parametrize("kind", [kind for kind in GRAPHS if kind != "acp"])
async def test_a_run_goes_only_along_the_arrows_of_its_agents_picture(world, kind):
    api = await world.start()
    await api.data("PUT", "/api/v1/agents/1", {"agentType": kind})

    def reply(request):
        offered = [tool["function"]["name"] for tool in request.get("tools", ())]
        if offered == ["create_plan"]:
            return call("create_plan", steps=["one", "two"])
        return call("current_time") if offered and len(world.model.requests) < 4 else Reply("ok")

    world.model.intercept = reply
    run = await api.chat("Please research the time in two steps, and then write a report on it.")
    assert run["status"] == "COMPLETED"
    nodes = [*said(await read(api, timeline(run)), "//div[@class='bar line node']/span[1]"), END]
    picture = await read(api, "/console/agents/1")
    arrows = said(picture, "//figure[not(@hidden)]//title")
    assert nodes[0] == said(picture, "//figure[not(@hidden)]//text")[0]
    assert {f"{one} → {to}" for one, to in pairwise(nodes)} <= set(arrows)


async def test_lists_go_through_everything_once(world):
    api = await world.start(limits={"messages_per_minute": 1000})
    world.model.intercept = lambda _: Reply("ok")
    runs = await asyncio.gather(*(api.chat(f"word {n}") for n in range(ROWS + 2)))
    for path, row, expected in [
        ("/console/runs", "//td/a", map(timeline, runs)),
        ("/console/search?q=word", "//article//a[.='Timeline']", map(timeline, runs)),
        ("/console/conversations", "//td/a", (f"/?session={run['sessionId']}" for run in runs)),
    ]:
        first = await read(api, path)
        last = await read(api, *links(first, "//a[@rel='next']"))
        assert sorted(links(first, row) + links(last, row)) == sorted(expected)
        assert (len(links(first, row)), links(last, "//a[@rel='next']")) == (ROWS, [])
        again = await read(api, *links(last, "//a[.='First page']"))
        assert links(again, row) == links(first, row)


async def test_each_role_is_shown_its_own_and_is_offered_no_page_that_it_cannot_open(world):
    api = await world.start()
    roles = {role: await client(world, f"an-{role}", role) for role in ("member", "approver")}
    roles["admin"] = await client(world, "an-admin", "admin")
    roles["foreign"] = await client(world, "an-admin", "admin", "acme")
    world.model.on("member's", mark("members"))
    world.model.on("other's", mark("others"))
    await roles["member"].chat("member's")
    await (await client(world, "other")).chat("other's")
    both, asked = ["other's", "member's"], ["echo ran >> members", "echo ran >> others"]
    everywhere = set(links(await read(api, "/"), "//nav//li/a"))
    everywhere.remove("/console/rules")  # Only the operator has it.
    admins = {f"/console/{name}" for name in ("connections", "people", "tokens", "audit")}
    admins |= (hosts := {"/console/settings"})
    for role, runs, calls, buttons, tokens, hidden in [
        ("member", both[1:], asked[:1], 0, "15", admins),
        ("approver", [], asked, 2, "0", admins),
        ("admin", both, asked, 2, "30", set()),
        ("foreign", [], [], 0, "0", hosts),
    ]:
        who = roles[role]
        for path in ("/console/runs", "/console/conversations"):
            assert said(await read(who, path), "//td/a") == runs, (role, path)
        assert len(await found(who, "'s")) == len(runs)
        inbox = await read(who, "/console/approvals")
        assert (said(inbox, "//pre"), len(said(inbox, "//button[.='Approve']"))) == (calls, buttons)
        assert said(await read(who, "/console/usage"), "//figcaption/b") == [tokens]
        assert set(links(inbox, "//nav//li/a")) == everywhere - hidden
        for url in links(inbox, "//article//a"):
            await read(who, url)
        changes = said(await read(who, "/console/models"), "//section//button")
        assert changes == (["Test"] if role == "admin" else [])


async def test_no_page_shows_a_secret(world):
    api = await world.start()
    world.model.on("go", call("shell", command=f"echo {API_KEY}"), f"It is {API_KEY}")
    await api.decide(run := await api.chat(f"{API_KEY}: go"), grant="always")
    await api.reaches(run, "COMPLETED")
    page = await read(api, timeline(run))
    inner = links(page, "//a[.='See the request']")
    assert "echo [secret]" in page.text_content()
    for path in (timeline(run), "/console/search?q=go", *inner, *links(page, "//nav//li/a")):
        assert API_KEY not in (await read(api, path)).text_content(), path
