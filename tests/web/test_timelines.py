"""How calls, requests and runs are shown and controlled, without a browser."""

import json

import pytest

from sayso.web.console.activity import MAX_DECIDED, MAX_PENDING
from sayso.web.page import folding
from tests.fakes.model import Reply, call
from tests.support.api import at, eventually
from tests.support.team import ask, client
from tests.support.world import allow, mark
from tests.web.test_console import links, read, said, timeline

APPROVALS = "/console/approvals"


async def badge(api):
    return said(await read(api, APPROVALS), "//*[@id='waiting']")[0]


async def commands(api, section, path=APPROVALS):
    return said(await read(api, path), f"//div[@id='{section}']//pre")


async def retry(api, run):
    return await api.ask("POST", f"/api/v1/runs/{run['runId']}/retry")


@pytest.mark.parametrize(
    ("reply", "status", "label"),
    [
        (call("shell", command="true"), "succeeded", None),
        (call("shell", command="false"), "failed", "Failed"),
        (call("read_file", path="absent.txt"), "failed", "Failed"),
        (call("shell", command="rm x"), "denied", "Denied"),
        (call("write_file", path="a.txt", content="a"), "denied", "Denied"),
        (call("no_such_tool"), "not_run", "Not run"),
        (call("shell", command="sleep 60", timeout=1), "unknown", "Outcome unknown"),
    ],
    ids=["ok", "exit 1", "quick read", "by a rule", "by a person", "no such tool", "killed"],
)
async def test_each_way_that_a_call_ends_has_its_own_name(world, reply, status, label):
    rules = [{"tool": "shell", "action": "deny", "match": {"command": "rm *"}}, allow("shell")]
    api = await world.start(guard=[*rules, {"tool": "write_file", "action": "ask"}])
    world.model.on("go", reply, "done")
    if (run := await api.chat("go"))["status"] == "PAUSED":
        await api.decide(run, "deny")
    await api.reaches(run, "COMPLETED")
    [[data]] = world.rows("SELECT data FROM events WHERE type = 'tool_call_end'")
    ended = json.loads(data)
    assert ended.pop("status") == status
    tags = "//details[@class='bar tool']//span[contains(@class, 'tag')]"
    assert said(await read(api, timeline(run)), tags) == ([label] if label else [])

    # An earlier version stored the same event without its status.
    old = {"type": "tool_call_end"}
    await world.engine.write(lambda work: work.tx.events.update(old, data=ended))
    assert said(await read(api, timeline(run)), tags) == ([label] if label else [])


async def test_a_runs_page_has_the_agents_words_before_its_call_and_says_who_decided(world):
    api = await world.start()
    looking = Reply("First the time.", call("current_time").calls)
    world.model.on("go", looking, Reply("Now the mark.", mark("m").calls), "done")
    await api.decide(run := await api.chat("go"), "deny", reason="not today")
    await api.reaches(run, "COMPLETED")
    rows = "//div[@id='bars']/p | //div[@id='bars']/details[@class='bar tool']/summary//code"
    assert said(await read(api, timeline(run)), rows) == [
        *("First the time.", "current_time"),
        *("Now the mark.", "Denied by admin: not today", "shell"),
    ]


async def test_the_badge_counts_what_the_viewer_can_still_decide(world):
    both = ask(match={"command": "*both"}, quorum=2, approvers=["web:ada", "web:bo"])
    api = await world.start(guard=[both, ask(match={"command": "*other"}, self_approval=False)])
    ada, bo = [await client(world, name, "approver") for name in ("ada", "bo")]
    member, twin = await client(world, "cy"), await client(world, "ada2", "approver")
    await api.data("PUT", "/api/v1/people/web:ada/link", {"account": "web:ada2"})
    for name in ("both", "other"):
        world.model.on(name, mark(name), "done")
    run = await member.chat("both")
    await ada.chat("other")

    async def badges():
        return [await badge(who) for who in (member, ada, twin, bo, api)]

    assert await badges() == ["", "1", "", "2", "1"]
    await ada.decide(run)
    assert await badges() == ["", "", "", "2", "1"]
    assert await commands(ada, "pending") == ["echo ran >> both"]  # It stays where it was.
    assert await commands(ada, "for-others") == ["echo ran >> other"]
    assert await commands(member, "for-others") == ["echo ran >> both"]


async def test_an_approver_is_not_shown_what_a_rule_reserves_for_others(world):
    api = await world.start(guard=[ask(approvers=["web:dba"])])
    dba, other = [await client(world, name, "approver") for name in ("dba", "other")]
    world.model.on("go", mark("reserved"), "done")
    world.model.on("ask", call("ask_user", question="reserved?"), "done")
    run = await api.chat("go")
    await api.chat("ask")
    assert await commands(dba, "pending") == ["echo ran >> reserved"]
    assert "reserved" not in (await read(other, APPROVALS)).text_content()
    assert await other.pending() == []
    assert await other.code("GET", f"/api/v1/runs/{run['runId']}") == 404
    assert await other.decide(run) == 403
    await dba.decide(run)
    assert await commands(dba, "decided") == ["echo ran >> reserved"]
    assert "reserved" not in (await read(other, APPROVALS)).text_content()


@pytest.mark.both_databases
async def test_other_peoples_requests_push_out_none_of_ones_own(world):
    named = ask(match={"command": "*voted"}, approvers=["web:ada"])
    api = await world.start(guard=[named], limits={"messages_per_minute": 1000})
    ada, bo = await client(world, "ada"), await client(world, "bo")
    for name in ("own", "voted", "open", "others"):
        world.model.on(name, mark(name), "done")
    await api.decide(await ada.chat("own"), "deny")
    await ada.decide(await bo.chat("voted"), "deny")
    for _ in range(2 * MAX_DECIDED + 1):
        await api.decide(await bo.chat("others"), "deny")
    assert await commands(ada, "own-decided") == ["echo ran >> own"]
    assert await commands(ada, "decided") == ["echo ran >> voted"]
    assert len(await commands(api, "decided")) == MAX_DECIDED

    await api.chat("open")
    for _ in range(MAX_PENDING + 1):
        await bo.chat("voted")
    assert await commands(api, "pending") == ["echo ran >> open"]
    [older] = links(await read(api, APPROVALS), "//a[.='Older requests']")
    assert await commands(api, "for-others", older) == ["echo ran >> voted"]


@pytest.mark.both_databases
async def test_only_the_sender_retries_a_run_unless_it_failed(world):
    api = await world.start()
    ada = await client(world, "ada")
    world.model.on("wait", mark("m"), "done")
    first = await ada.chat("hi")
    assert (await retry(api, first))["code"] == 403
    again = (await retry(ada, first))["data"]
    assert (await retry(ada, first))["data"]["runId"] == again["runId"] != first["runId"]
    await ada.reaches(again, "COMPLETED")
    assert await ada.history(first) == [("user", "hi"), ("assistant", "echo: hi")]

    waiting = await ada.chat("wait", first)
    assert "has not ended" in (await retry(ada, waiting))["msg"]
    assert "has gone on" in (await retry(ada, again))["msg"]
    await ada.data("POST", at(waiting, "cancel"), {})
    assert (await retry(api, waiting))["code"] == 403


async def test_an_admin_retries_a_failed_run_for_its_sender_in_their_chat(world, im):
    api = await world.start()
    world.model.intercept = lambda _: Reply(status=400)
    await im.say(im.admin, "hello")
    await im.wait_for(lambda post: "could not answer" in post.text)
    world.model.intercept = lambda _: None
    [[run_id, sender]] = world.rows("SELECT id, sender_id FROM runs")
    assert (await retry(api, {"runId": run_id}))["code"] == 200
    await im.wait_for(lambda post: post.text == "echo: hello")
    assert world.rows("SELECT DISTINCT sender_id FROM runs") == [(sender,)]
    retried = await eventually(lambda: [e for e in world.audit_entries() if e["kind"] == "retried"])
    assert retried[0]["actor"] == "web:admin"


def test_a_diff_is_numbered_and_its_content_cannot_pass_for_a_header():
    diff = "--- a\n+++ a\n@@ -7,3 +7,3 @@\n same\n--- port = 80\n+++ port = 80\n-limit = 10 s\n"
    diff = diff.replace("-7,3", "-7,4").replace("+7,3", "+7,4") + "+limit = 25 s\n end\n"
    [part] = folding.files(diff)
    assert [(line.old, line.new, line.text) for line in part.head] == [
        *((None, None, "⋯"), (7, 7, " same"), (8, None, "--- port = 80")),
        *((None, 8, "+++ port = 80"), (9, None, "-limit = 10 s"), (None, 9, "+limit = 25 s")),
        (10, 10, " end"),
    ]
    assert "+limit = <mark>25</mark> s" in folding.html(part.head)


@pytest.mark.parametrize("count", [1, 24, 25, 300])
@pytest.mark.parametrize("width", [1, 5000])
def test_folding_loses_no_line(count, width):
    added = [f"+{number:x>{width}}" for number in range(count)]
    diff = "\n".join(["--- /dev/null", "+++ a", f"@@ -0,0 +1,{count} @@", *added, ""])
    parts = folding.files(diff * 3)
    assert [[line.text for line in (*p.head, *p.rest)] for p in parts] == [added] * 3
    in_view = [line for part in parts if part.is_open for line in part.head]
    assert sum(1 + len(line.text) // 60 for line in in_view) <= folding.WHOLE_ROWS + 12
