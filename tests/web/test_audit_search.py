"""Searching and exporting the audit log, and the usage that adds up."""

import csv
import io
from datetime import UTC, datetime, timedelta

import pytest

from sayso.adapters.audit_search import index, matching
from sayso.runtime.audit import chain
from sayso.runtime.core import spreadsheet
from sayso.runtime.queries import audit_search
from tests.fakes.model import Reply, call
from tests.support.api import at, eventually
from tests.support.stored import holders, set_clock
from tests.support.team import ask, client
from tests.support.world import allow, mark
from tests.web.test_console import links, read, said

SEARCH = "/api/v1/audit/search"
both = pytest.mark.both_databases


async def search(api, **filters):
    return await api.data("GET", SEARCH, params=filters)


async def table(api, path):
    async with api.request("GET", path) as response:
        assert (response.status, response.content_type) == (200, "text/csv")
        assert response.headers["Transfer-Encoding"] == "chunked"
        body = await response.read()
    assert body.startswith(b"\xef\xbb\xbf")
    return list(csv.DictReader(io.StringIO(body.decode("utf-8-sig"), newline="")))


async def settled(api, run, choice="approve", **body):
    assert await api.decide(run, choice, **body) == 200
    await api.reaches(run, "COMPLETED")


@both
async def test_one_search_says_who_approved_a_command_and_how_it_ended(world):
    api = await world.start(guard=[ask(quorum=2, approvers=["web:bo", "web:cy"])])
    ada, bo, cy = [await client(world, name) for name in ("ada", "bo", "cy")]
    world.model.on("go", call("shell", command="cd .\necho Ünïcode 删除缓存 > out"), "done")
    world.model.on("other", mark("other"), "done")
    run = await ada.chat("go")
    await bo.decide(run, reason="fine by me")
    [waiting] = await search(api, q="ÜNÏCODE echo")
    assert (waiting["decision"], waiting["status"]) == ("pending", "waiting")
    await cy.decide(run)
    await bo.decide(other := await ada.chat("other"), "deny")
    for each in (run, other):
        await api.reaches(each, "COMPLETED")

    [found] = await search(api, q="缓存 echo", person="web:cy", tool="shell")
    assert (found["person"], found["decision"], found["status"]) == (
        "web:ada",
        "approved",
        "succeeded",
    )
    assert [(v["person"], v["reason"]) for v in found["votes"]] == [
        ("web:bo", "fine by me"),
        ("web:cy", None),
    ]
    kinds = [entry["kind"] for entry in found["entries"]]
    assert kinds == ["request", "vote", "vote", "settled", "execution", "result"]
    for filters in ({"q": run["approvalId"][:8]}, {"q": run["runId"]}, {"q": "fine"}):
        assert await search(api, **filters) == [found]
    assert [g["status"] for g in await search(api, person="BO", kind="vote")] == [
        "succeeded",
        "denied",
    ]
    for absent in ({"q": "nowhere"}, {"tool": "read_file"}, {"person": "cy", "q": "other"}):
        assert await search(api, **absent) == []
    assert await search(await client(world, "boss", "admin", "acme"), q="echo") == []


@both
async def test_a_call_under_a_grant_or_an_edit_names_those_who_allowed_it(world):
    api = await world.start(
        guard=[ask(match={"command": "*two*"}, quorum=2, approvers=["web:bo", "web:admin"])]
    )
    ada, bo = await client(world, "ada"), await client(world, "bo", "approver")
    world.model.on("go", mark("granted"), "done")
    world.model.on("two", mark("two"), "done")
    await bo.decide(run := await ada.chat("go"), grant="always")
    await api.reaches(run, "COMPLETED")
    await search(api)  # So that the grant must be found in the stored index.
    await ada.chat("go")
    asked, granted = await search(api, q="granted", person="web:bo")
    assert (asked["grantedBy"], granted["grantedBy"], granted["decision"]) == (None, "web:bo", None)

    await bo.decide(run := await ada.chat("two"))
    edit = {"arguments": {"command": "echo two safer"}}
    edited = await api.data("POST", f"/api/v1/approvals/{run['approvalId']}/edit", edit)
    await api.decide(edited, "deny")
    [found] = await search(api, q="two", tool="shell")
    assert "safer" in found["text"] and found["status"] == "denied"
    assert [(v["person"], v["counts"]) for v in found["votes"]] == [
        ("web:bo", False),
        ("web:admin", True),
    ]


async def test_each_way_that_a_call_ends_is_told_apart(world):
    deny = {"tool": "shell", "action": "deny", "match": {"command": "rm *"}}
    api = await world.start(guard=[deny, ask(match={"command": "echo *"}), allow("shell")])
    for command in ("rm x", "false", "echo withdrawn"):
        world.model.on("go", call("shell", command=command), "done")
        run = await api.chat("go")
    await api.data("POST", at(run, "cancel"), {})
    world.model.on("go", call("shell", command="sleep 60"), "done")
    run = await api.submit("go")
    [running] = await eventually(lambda: search(api, q="sleep"))
    assert running["status"] == "running"
    await api.data("POST", at(run, "cancel"), {})
    statuses = [group["status"] for group in await search(api, tool="shell")]
    assert statuses == ["denied", "failed", "not_run", "unknown"]


@both
async def test_days_are_those_of_the_zone_and_a_call_belongs_to_each_that_it_touches(
    world, monkeypatch
):
    api = await world.start()
    now = datetime.now(UTC)

    async def enter(moment, kind, **facts):
        def job(tx):
            with monkeypatch.context() as patch:
                set_clock(patch, (datetime.fromisoformat(moment) - now).total_seconds())
                chain.append(tx, "default", kind, "web:ada", facts)

        await world.engine.store.write(job)

    await enter("2020-03-01T22:30Z", "request", request="late")
    await enter("2020-03-02T09:00Z", "vote", request="late", choice="approve")
    await enter("2020-03-02T23:30Z", "request", request="night")

    async def requests(**filters):
        found = await search(api, person="ada", **filters)
        return [group["entries"][0]["facts"]["request"] for group in found]

    assert await requests(since="2020-03-02", until="2020-03-02") == ["late", "night"]
    assert await requests(since="2020-03-02", until="2020-03-02", zone="Europe/Berlin") == ["late"]
    assert await requests(until="2020-03-01") == ["late"]
    assert await requests(until="2020-03-01", zone="Asia/Shanghai") == []
    assert await requests(since="2020-03-02T11:00+01:00") == ["night"]
    assert await requests(since=str((now + timedelta(days=2)).date())) == []


@pytest.mark.parametrize(
    ("query", "field"),
    [
        ("since=yesterday", "since"),
        ("until=0001-01-01T00:00%2B10:00", "until"),
        ("since=2030-01-02&until=2030-01-01", "until"),
        ("q=%26%26", "q"),
    ],
)
async def test_a_bad_filter_is_named_and_kept(world, query, field):
    api = await world.start()
    for path in (SEARCH, "/api/v1/audit/export"):
        refusal = await api.ask("GET", f"{path}?{query}")
        assert (refusal["code"], refusal["data"]["field"]) == (400, field)
    page = await read(api, f"/console/audit?tool=shell&{query}")
    [marked] = page.xpath("//*[@aria-invalid]")
    assert (
        marked.name == field
        and marked.value
        and page.xpath("//input[@name='tool']/@value") == ["shell"]
    )
    assert said(page, "//p[@class='alarm']") == [refusal["msg"]]


@both
async def test_pages_and_the_export_go_through_everything_once(world, monkeypatch):
    monkeypatch.setattr(index, "ENTRIES_AT_ONCE", 7)
    monkeypatch.setattr(audit_search, "EXPORT_PAGE", 9)
    monkeypatch.setattr(matching, "_RECENT", 20)
    api = await world.start()

    def fill(tx):
        for kind in ("request", "vote"):
            for number in range(60):
                chain.append(
                    tx, "default", kind, "web:ada", {"request": f"r{number}"}, f"0{number}"
                )

    await world.engine.store.write(fill)
    newer = await search(api, person="ada", limit=40)
    found = await search(api, person="ada", before=newer[0]["seq"]) + newer
    assert [(g["text"], len(g["entries"])) for g in found] == [(f"0{n}", 2) for n in range(60)]
    first = await read(api, "/console/audit?person=ada")
    last = await read(api, *links(first, "//a[@rel='next']"))
    keys = [key for page in (first, last) for key in page.xpath("//details/@data-key")]
    assert keys == [str(group["seq"]) for group in reversed(found)]
    rows = await table(api, *links(first, "//a[.='Export CSV']"))
    assert [row["text"] for row in reversed(rows)] == [f"'0{number}" for number in range(60)]


async def test_a_search_is_refused_rather_than_cut_short_while_the_index_is_built(
    world, monkeypatch
):
    monkeypatch.setattr(index, "ENTRIES_AT_ONCE", 1)
    monkeypatch.setattr(index, "CATCH_UP_SECONDS", 0)
    api = await world.start()
    for name in ("ada", "bo", "cy"):
        await client(world, name)
    assert await api.code("GET", SEARCH) == 503
    assert "still being indexed" in (await read(api, "/console/audit")).text_content()
    monkeypatch.undo()
    assert len(await search(api, kind="token_made")) == 3


@both
async def test_erased_words_leave_the_index_and_the_rest_is_still_found(world):
    api = await world.start()
    ada, bo = await client(world, "ada"), await client(world, "bo", "approver")
    world.model.on("go", mark("xyzzyq"), "done")
    await bo.decide(run := await ada.chat("go"), reason="plughq")
    await api.reaches(run, "COMPLETED")
    assert len(await search(api, q="xyzzyq plughq")) == 1
    await api.data("DELETE", "/api/v1/people/web:ada")
    assert "xyzzyq" not in str(world.rows("SELECT * FROM audit_groups"))
    assert holders(world.data, "xyzzyq") == [] == await search(api, q="xyzzyq")
    [found] = await search(api, q="plughq")
    assert (found["text"], found["status"]) == (None, "succeeded")
    assert "Its text has been erased." in (await read(api, "/console/audit")).text_content()

    api = await world.start(limits={"retention": "100ms"})
    await eventually(lambda: not world.rows("SELECT 1 FROM audit WHERE text IS NOT NULL"))
    assert "plughq" not in str(world.rows("SELECT * FROM audit_groups"))
    assert len(await search(api, person="bo", tool="shell")) == 1


async def test_the_export_has_a_call_with_its_votes_on_one_row(world):
    api = await world.start()
    world.model.on("go", mark("m"), "done")
    reason = '=HYPERLINK("http://127.0.0.1"),\n第二行'
    await settled(api, run := await api.chat("go"), "deny", reason=reason)
    [row] = await table(api, "/api/v1/audit/export?tool=shell")
    assert (row["text"], row["reasons"]) == ('{"command":"echo ran >> m"}', f"'{reason}")
    assert (row["decidedBy"], row["status"]) == ("web:admin (deny)", "denied")
    assert row["runId"].lstrip("'") == run["runId"]


@pytest.mark.parametrize(
    "text",
    ["=1+1", " +A1", "-2", "@SUM(A1)", "＝1", "\tx", "'x", "007", "12345678901234567890", "12e45",
     "3-4", "1/2", "Mar 1", "10:30 pm", "50%", "TRUE", "#N/A", "2027年1月"],
)  # fmt: skip
def test_text_that_a_spreadsheet_would_run_or_convert_is_marked_as_text(text):
    assert next(csv.reader([spreadsheet.lines([[text]]).decode()])) == [f"'{text}"]


def test_numbers_and_ordinary_text_are_written_as_they_are():
    row = [7, 0.00002, 10.0, None, "telegram:007", "May", "2027-01-04T09:00:00Z", 'a "b"']
    written = next(csv.reader([spreadsheet.lines([row]).decode()]))
    assert written == ["7", "0.00002", "10", "", *row[4:]]


@both
async def test_usage_lists_everyone_and_adds_up_even_after_an_erasure(world):
    priced = world.model.settings | {"price": {"input": 1000, "output": 2000}}
    api = await world.start(models={"default": priced})
    people = [await client(world, f"user{number}") for number in range(13)]
    for number, person in enumerate(people):
        world.model.on("go", Reply("ok", tokens=10 * number + 10))
        await person.chat("go")
    await api.data("DELETE", "/api/v1/people/web:user12")
    totals = set()
    for by in ("day", "person", "agent"):
        rows = await table(api, f"/api/v1/usage/export?by={by}")
        listed = await api.data("GET", f"/api/v1/usage?by={by}")
        assert [int(row["tokens"]) for row in rows] == [share["tokens"] for share in listed]
        totals.add(
            tuple(round(sum(float(r[name]) for r in rows), 6) for name in ("tokens", "cost"))
        )
    assert totals == {(975, 1.04)}
    page = await read(api, "/console/usage")
    assert said(page, "//*[@id='by-person']//tbody//td[1]") == [
        *(f"web:user{number}" for number in reversed(range(12))),
        "People who were erased",
    ]
    assert said(page, "//*[@id='by-person']//tfoot//td")[:2] == ["975", "1.0400"]
    assert said(page, "//figcaption/b") == ["975", "1.04"]
    own = await table(people[0], "/api/v1/usage/export?by=person")
    assert [(row["person"], row["tokens"]) for row in own] == [("web:user0", "15")]
