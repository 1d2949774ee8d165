"""Erasure and retention leave nothing of what they delete in any file."""

import asyncio
import contextlib
import json
import os
import sqlite3
import threading

import pytest

from sayso.adapters.store import database, sqlite
from sayso.runtime.admin import retention
from sayso.runtime.core.records import IdempotencyKey
from sayso.runtime.core.values import digest
from sayso.runtime.core.workspaces import SHARED, SNAPSHOTS
from tests.fakes.model import call
from tests.fakes.platform import Upload
from tests.support.api import eventually
from tests.support.documents import picture
from tests.support.stored import attached, holders, released_database
from tests.support.team import client, says
from tests.support.world import allow

both = pytest.mark.both_databases


def files_under(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return sorted(path.name for path in files if {SHARED, SNAPSHOTS}.isdisjoint(path.parts))


@both
@pytest.mark.parametrize("named", [False, True])
async def test_files_sent_in_a_group_go_and_other_peoples_stay(world, named):
    im = await world.platform("telegram")
    (project := world.folder / "project").mkdir()
    api = await world.start(
        guard=[allow("shell"), allow("send_file")], workspaces={"project": {"path": str(project)}}
    )
    if named:
        await api.data("PUT", "/api/v1/agents/1", {"workspace": "project"})
    copy = call("shell", command="true" if named else "cp attachments/id.txt copy.txt")
    world.model.on(
        f"</file-{digest('PASSPORT-123')[:8]}>",
        copy,
        call("send_file", path="attachments/id.txt"),
        "filed",
    )
    same = Upload("both.txt", b"SENT-BY-BOTH")
    for user, text, answer, files in [
        (im.admin, "theirs", "theirs", [Upload("other.txt", b"OTHERS-FILE"), same]),
        (im.member, "mine", "filed", [same, Upload("id.txt", b"PASSPORT-123")]),
        (im.member, "photo", "photo", [Upload("me.png", picture(), "image/png")]),
    ]:
        await im.say(user, text, group=im.group(), mention=True, files=files)
        await im.wait_for(says(answer))
    await world.all_sent()
    await api.data("DELETE", f"/api/v1/people/telegram:{im.member}")
    assert holders(world.folder, "PASSPORT-123") == []
    assert files_under(project) + files_under(world.data / "workspaces") == [
        "both.txt",
        "other.txt",
    ]


@both
async def test_words_leave_the_log_the_backups_and_the_knowledge_index(world):
    (project := world.folder / "project").mkdir()
    folders = {"docs": {"path": str(project)}}
    api = await world.start(
        workspaces={"project": {"path": str(project)}},
        knowledge={"folders": folders, "rescan": "50ms"},
    )
    await api.data("PUT", "/api/v1/agents/1", {"workspace": "project"})
    ann = await client(world, "ann")
    await ann.chat("quokkaword", attachments=attached("a.txt", b"quokkaword"))
    # Rows that grow move between pages, which leaves copies that `secure_delete` does not reach.
    await asyncio.gather(
        *((ann, api)[n % 2].chat(("quokkaword ", "others ")[n % 2] * n) for n in range(1, 40))
    )
    await eventually(lambda: world.rows("SELECT 1 FROM passages"))
    assert (await world.command("backup", "data/own.db"))[0] == 0
    await world.stop()
    assert (await world.command("restore", "data/own.db"))[0] == 0
    await world.start(knowledge={"folders": folders, "rescan": "1h"})
    assert len(holders(world.data, "quokkaword")) >= 3
    erased = await api.data("DELETE", "/api/v1/people/web:ann")
    assert (erased["backups"], world.rows("SELECT 1 FROM passages")) == (2, [])
    assert holders(world.data, "quokkaword") == files_under(project) == []
    await world.stop()
    assert (await world.command("restore", "data/own.db"))[0] == 0
    assert len(world.rows("SELECT 1 FROM runs")) == 20


@pytest.mark.database("sqlite")
async def test_an_attachment_that_the_released_version_saved_is_erased(world):
    released_database(world)
    [[run, sender, folder]] = world.rows(
        "SELECT runs.id, sender_id, folder FROM runs JOIN sessions ON sessions.id = session_id "
        "WHERE content = 'finished'"
    )
    told = json.dumps({"role": "user", "content": "[Attached: attachments/a.b.txt. Its content"})
    told = told.replace('": ', '":')
    world.rows(f"UPDATE runs SET attachments = '[{{}}]' WHERE id = '{run}'")
    world.rows(f"UPDATE entries SET message = '{told}' WHERE run_id = '{run}' AND seq = 1")
    world.rows(f"UPDATE sessions SET workspace = 'project' WHERE folder = '{folder}'")
    (saved := world.folder / "project/attachments").mkdir(parents=True)
    (saved / "a.b.txt").write_text("theirs")
    (saved / "other.txt").write_text("not theirs")
    api = await world.start(workspaces={"project": {"path": "project"}})
    await api.data("DELETE", f"/api/v1/people/{sender}")
    assert files_under(saved) == ["other.txt"]
    assert holders(world.data, "It is empty. 漢字") == []
    [copy] = world.data.glob("backups/*")
    assert database.revision(copy, thorough=True)


@pytest.mark.database("sqlite")
async def test_an_erasure_that_cannot_finish_says_so_and_can_be_repeated(world, monkeypatch):
    monkeypatch.setattr(sqlite, "READER_SECONDS", 0)
    api = await world.start()
    await (await client(world, "ann")).chat("quokkaword")
    with contextlib.closing(sqlite3.connect(world.data / "sayso.db")) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM runs").fetchall()
        answer = await api.ask("DELETE", "/api/v1/people/web:ann")
    assert answer["code"] == 503 and "not complete" in answer["msg"]
    await api.data("DELETE", "/api/v1/people/web:ann")
    assert holders(world.data, "quokkaword") == []


@both
async def test_retention_deletes_a_sessions_files_but_none_that_is_still_needed(world):
    (project := world.folder / "project").mkdir()
    api = await world.start(workspaces={"project": {"path": str(project)}})
    shared = attached("shared.txt", b"STILL-NEEDED")
    await api.chat("OLD-WORDS", attachments=attached("a.txt", b"OLD-WORDS") + shared)
    await api.chat("picture", attachments=attached("a.png", picture()))
    files = attached("b.txt", b"OLD-WORDS") + attached("draft.txt", b"draft") + shared
    await api.chat("named", attachments=files, workspace="project")
    (project / "attachments/draft.txt").write_text("since edited")
    recent = await api.chat("recent", attachments=shared, workspace="project")
    await world.stop()
    world.rows(f"UPDATE sessions SET active_at = 1 WHERE id <> '{recent['sessionId']}'")
    world.engine.config.workspaces.keep("web-x-0123456789ab-uploads", "refused", b"OLD-WORDS", "")
    (orphan := world.data / "workspaces/web-x-0123456789ab-0123456789ab/attachments").mkdir(
        parents=True
    )
    (orphan / "a.txt").write_text("OLD-WORDS")
    for path in world.data.glob("workspaces/**/*"):
        os.utime(path, (1, 1))
    (old_copy := world.data / "backups/replaced-20200101-x").mkdir(parents=True)
    await world.start(limits={"retention": "1h"})
    await eventually(
        lambda: len(world.rows("SELECT 1 FROM sessions UNION ALL SELECT 1 FROM files")) == 2
    )
    assert files_under(project) == ["draft.txt", "shared.txt"] and not old_copy.exists()
    assert len(files_under(world.data / "workspaces")) == 1
    await eventually(lambda: not holders(world.data, "OLD-WORDS"))
    async with api.request("GET", f"/api/v1/runs/{recent['runId']}/attachments/0") as response:
        assert await response.read() == b"STILL-NEEDED"


@both
async def test_old_receipts_are_deleted_in_batches_off_the_event_loop(world, monkeypatch):
    old = [IdempotencyKey(key=str(n), tenant="t", run_id=None, created_at=1) for n in range(25)]
    with world.transaction(write=True) as tx:
        tx.inbox.add(*old)
    batches, delete = [], retention._delete_keys

    def counted(due, tx):
        before = tx.inbox.count()
        delete(due, tx)
        batches.append((before - tx.inbox.count(), threading.current_thread()))

    monkeypatch.setattr(retention, "ROWS_AT_ONCE", 10)
    monkeypatch.setattr(retention, "_delete_keys", counted)
    await world.start()
    await eventually(lambda: not world.rows("SELECT 1 FROM inbox"))
    assert [size for size, _ in batches] == [10, 10, 5]
    assert world.database_url or threading.main_thread() not in {thread for _, thread in batches}
