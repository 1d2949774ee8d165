"""Deleting a session stops its work, and takes its text and files off the disk."""

import asyncio
import sqlite3

import pytest

from sayso.adapters.store import sqlite
from sayso.runtime.admin import overwriting
from sayso.runtime.core import folders
from tests.fakes.model import Reply, call
from tests.support import projects
from tests.support.api import at, eventually
from tests.support.stored import attached, deliver, faults, holders
from tests.support.team import audited, card, client
from tests.support.world import allow, mark

both = pytest.mark.both_databases
SECRET = "quagga7731"
TABLES = ("sessions", "runs", "entries", "events", "decisions", "message_terms", "grants")


async def delete(api, run):
    return await api.code("DELETE", at(run, "").rstrip("/"))


async def gone(world):
    await eventually(lambda: not holders(world.data, SECRET))


def rows_left(world):
    return {name for name in TABLES if world.rows(f"SELECT 1 FROM {name}")}


@both
async def test_text_files_index_and_sub_agents_go_and_other_conversations_stay(world):
    api = await world.start(guard=[allow("delegate")])
    ann = await client(world, "ann")
    shared = attached("both.txt", b"sent twice")
    kept = await ann.chat("kept", attachments=shared)
    world.model.on("pass it on", call("delegate", agent="assistant", task="think"), "passed")
    world.model.on("think", SECRET)
    run = await ann.chat(SECRET, attachments=attached("a.txt", SECRET.encode()) + shared)
    await ann.chat("pass it on", run)
    await ann.data("PUT", at(run, "").rstrip("/"), {"title": SECRET})
    assert (await ann.data("GET", f"/api/v1/search?query={SECRET}"))["hits"]
    [(child,)] = world.rows("SELECT id FROM sessions WHERE parent_id IS NOT NULL")
    assert (await delete(ann, child), await delete(ann, run)) == (409, 200)
    await gone(world)
    assert await delete(ann, run) == 404
    assert (await ann.data("GET", f"/api/v1/search?query={SECRET}"))["hits"] == []
    assert world.rows("SELECT id FROM sessions") == [(kept["sessionId"],)]
    async with ann.request("GET", f"/api/v1/runs/{kept['runId']}/attachments/0") as response:
        assert await response.text() == "sent twice"
    facts = {"session": run["sessionId"], "owner": "web:ann", "turns": 2}
    assert audited(world, "session_deleted") == [("web:ann", facts)]
    await api.data("POST", "/api/v1/audit/verify")


@both
async def test_running_queued_and_waiting_work_is_stopped_and_streams_end(world):
    command = "while true; do cat attachments/* >> log; sleep 0.02; done"
    world.model.on("ask", mark("m"))
    world.model.on("loop", call("shell", command=command))
    api = await world.start(guard=[allow("shell", command=command)])
    run = await api.chat("hi", attachments=attached("a.txt", SECRET.encode()))
    asking = await api.chat("ask", run)
    await api.submit("loop", run)
    await eventually(lambda: any(name.endswith("/log") for name in holders(world.data, SECRET)))
    waiting = asyncio.create_task(api.chat("queued", run))
    await eventually(lambda: world.rows("SELECT 1 FROM runs WHERE status = 'QUEUED'"))
    async with api.watch(at(run, "sse/connect")) as stream:
        assert await delete(api, run) == 200
        assert b"its conversation was deleted" in await stream.response.read()
    await waiting
    await gone(world)
    assert (await api.pending(), await api.decide(asking), rows_left(world)) == ([], 404, set())
    assert world.rows("SELECT sum(reserved_tokens) FROM spending") == [(0,)]
    assert not [
        path for path in (world.data / "workspaces").iterdir() if "uploads" not in path.name
    ]
    assert await api.is_ready() and not world.model.about("queued")


async def test_a_background_command_is_stopped(world):
    command = "while true; do echo more >> log; sleep 0.02; done"
    world.model.on("go", call("shell", command=command, background=True), "started")
    api = await world.start()
    await api.decide(run := await api.chat("go"))
    await api.reaches(run, "COMPLETED")
    assert world.engine.node.processes.running
    assert await delete(api, run) == 200
    assert not world.engine.node.processes.running and rows_left(world) == set()


async def test_a_chats_card_loses_its_buttons_and_the_chat_starts_afresh(world, im):
    world.model.on(SECRET, mark("m"))
    api = await world.start()
    await im.say(im.admin, SECRET)
    post = await im.wait_for(card)
    [session] = await api.data("GET", "/api/v1/sessions")
    assert await delete(api, session) == 200
    await im.until(lambda: post.deleted or not post.buttons)
    await im.say(im.admin, "again")
    await world.model.asked("again")
    assert SECRET not in str(world.model.requests[-1]) and world.marks("m") == 0
    await gone(world)


async def test_a_schedule_goes_on_in_a_new_session_and_its_folder_goes_after_it(world):
    api = await world.start()
    run = await api.chat(SECRET, attachments=attached("a.txt", SECRET.encode()))
    body = {"prompt": "look", "webhook": True, "sessionId": run["sessionId"]}
    hook = await api.data("POST", "/api/v1/schedules", body)
    [(folder,)] = world.rows("SELECT folder FROM sessions")
    (state := world.data / "workspaces" / folder / "state.txt").write_text("seen")
    assert await delete(api, run) == 200
    await gone(world)
    await deliver(api, hook)
    await world.model.asked("")
    [session] = await eventually(lambda: api.data("GET", "/api/v1/sessions"))
    assert await delete(api, session) == 200 and state.exists()
    await api.data("DELETE", f"/api/v1/schedules/{hook['scheduleId']}")
    await world.start()  # The clean-up runs at the start.
    await eventually(lambda: not state.exists() and not world.rows("SELECT 1 FROM files"))


async def test_a_shared_workspace_loses_only_the_attachments_that_nobody_changed(world):
    (site := world.folder / "site").mkdir()
    world.model.on("write", call("write_file", path="made.txt", content="work"), "done")
    api = await world.start(workspaces={"site": {"path": "site"}}, guard=[allow("write_file")])
    files = attached("a.txt", SECRET.encode()) + attached("b.txt", b"draft")
    run = await api.chat("hi", workspace="site", attachments=files)
    await api.chat("write", run)
    next(site.rglob("b.txt")).write_text("edited")
    assert await delete(api, run) == 200
    assert sorted(path.name for path in site.rglob("*.txt")) == ["b.txt", "made.txt"]
    await gone(world)
    other = await api.chat("write", workspace="site")
    assert (other["status"], other["notices"]) == ("COMPLETED", [])


@pytest.mark.extended
@projects.needs_git
@projects.needs_bwrap
async def test_a_private_copy_goes_and_the_real_folder_is_untouched(world):
    kitchen = projects.Kitchen(world)
    await kitchen.open()
    run = await kitchen.do(projects.FIX)
    assert kitchen.copies() and await delete(world.api, run) == 200
    assert not kitchen.copies() and kitchen.read("menu.txt") == projects.FILES["menu.txt"]


async def test_a_file_that_cannot_be_deleted_is_reported_and_tried_again(world, monkeypatch):
    api = await world.start()
    run = await api.chat("hi", attachments=attached("a.txt", SECRET.encode()))

    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    with monkeypatch.context() as patched:
        patched.setattr(folders, "remove", refuse)
        refusal = await api.ask("DELETE", at(run, "").rstrip("/"))
    assert refusal["code"] == 409 and "Permission denied" in refusal["msg"]
    await world.start()
    await gone(world)


async def test_a_slow_rewrite_is_put_off_and_a_restart_does_not_forget_it(world, monkeypatch):
    monkeypatch.setattr(overwriting, "QUICK_PAUSE_FACTOR", 10**9)
    api = await world.start()
    world.model.on("one", Reply("two"))
    first, second = await api.chat("one"), await api.chat(SECRET)
    await world.engine.search.catch_up()

    def is_due():
        return world.rows(f"SELECT 1 FROM preferences WHERE name = '{overwriting.NAME}'")

    await delete(api, first)
    await eventually(lambda: not is_due())
    emptied, empty_log = [], sqlite.empty_log
    monkeypatch.setattr(sqlite, "empty_log", lambda path: emptied.append(1) or empty_log(path))
    await delete(api, second)
    await eventually(lambda: emptied)
    await world.engine.store.purge(rewrite=False)  # This waits for the purge that has begun.
    assert is_due()
    await world.start()
    await gone(world)
    await eventually(lambda: not is_due())


@pytest.mark.parametrize("ending", ["quiet", "a day"])
async def test_a_large_file_is_rewritten_only_at_a_quiet_time_or_after_a_day(
    world, monkeypatch, ending
):
    monkeypatch.setattr(overwriting, "LARGE_BYTES", 0)
    looks, is_in_use = [], overwriting._is_in_use
    monkeypatch.setattr(overwriting, "_is_in_use", lambda tx: looks.append(1) or is_in_use(tx))
    api = await world.start()
    run, _ = await api.chat(SECRET), await api.chat("someone else is here")
    await world.engine.search.catch_up()
    await delete(api, run)
    overwriter = world.engine._clean_up.overwriter
    await eventually(lambda: overwriter.wake() or len(looks) > 1)
    assert holders(world.data, SECRET) == ["sayso.db"]
    if ending == "quiet":
        world.rows("UPDATE runs SET created_at = created_at - 601")
    else:
        monkeypatch.setattr(overwriting, "MAX_PAUSE_SECONDS", 0)
    overwriter.wake()
    await gone(world)


async def test_deleting_again_does_not_repeat_a_rewrite_that_failed(world, monkeypatch):
    tries = []

    def fail(path):
        tries.append(path)
        raise sqlite3.OperationalError("database or disk is full")

    monkeypatch.setattr(sqlite, "rewrite_file", fail)
    api = await world.start()
    for _ in range(4):
        await delete(api, await api.chat("hi"))
        await eventually(lambda: faults(api))
    assert len(tries) == 1


async def test_the_audit_log_keeps_calls_and_reasons_but_no_message(world):
    world.model.on("ask", call("ask_user", question="Which?"), mark("m"), "ok")
    api = await world.start()
    run = await api.chat("ask")
    await api.chat(SECRET, run)
    [request] = await eventually(api.pending)
    await api.decide(request, "deny", reason="not today")
    await api.reaches(run, "COMPLETED")
    await delete(api, run)
    await gone(world)
    [found] = await api.data("GET", "/api/v1/audit/search?q=echo+ran&tool=shell")
    assert [vote["reason"] for vote in found["votes"]] == ["not today"]
