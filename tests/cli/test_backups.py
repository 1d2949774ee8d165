"""A backup is whole, and a restore repeats nothing and revives no access."""

import asyncio
import contextlib
import os
import sqlite3
import stat
import time

import pytest

from sayso.adapters import backup_files
from sayso.adapters.store import database
from sayso.runtime.core.errors import Conflict
from sayso.runtime.core.values import Address, Person
from sayso.runtime.runs import decisions
from tests.fakes.model import Reply
from tests.support.api import eventually
from tests.support.stored import SCHEDULES, attached, deliver, holders, released_database
from tests.support.team import card, client, says
from tests.support.world import allow, mark

both = pytest.mark.both_databases


async def back_up(world):
    status, output = await world.command("backup", "copy.db")
    assert status == 0, output
    return output


async def restore(world, *options, lost=False):
    """With `lost`, the data folder has gone, and only the key was kept."""
    await world.stop()
    if lost:
        key = (world.data / "secret_key").read_bytes()
        world.wipe()
        world.data.mkdir()
        (world.data / "secret_key").write_bytes(key)
    status, output = await world.command("restore", "copy.db", *options)
    assert status == 0, output
    return output


@both
async def test_files_come_back_and_no_link_is_followed(world):
    (outside := world.folder / "project").mkdir()
    (outside / "key").write_text("OUTSIDE-WORDS")
    api = await world.start(workspaces={"project": {"path": str(outside)}})
    run = await api.chat("read", attachments=attached("a.txt", b"hello"))
    [own] = (path.parent for path in world.data.glob("workspaces/*/attachments"))
    large = os.urandom(backup_files.PIECE_BYTES + 1)
    files = {os.fsdecode(b"\xff\n -odd"): b"odd", "empty": b"", "large": large, "job.sh": b"ls"}
    for name, data in files.items():
        (own / name).write_bytes(data)
    (own / "job.sh").chmod(0o4755)
    (own / "bare").mkdir()
    (own / "out").symlink_to(outside)
    (own / "key").symlink_to(outside / "key")
    os.mkfifo(own / "pipe")
    assert f"project: {outside}" in await back_up(world)
    assert b"OUTSIDE-WORDS" not in (world.folder / "copy.db").read_bytes()
    assert [path.name for path in world.folder.glob("copy.db*")] == ["copy.db"]
    assert stat.S_IMODE((world.folder / "copy.db").stat().st_mode) == 0o600

    (own / "later").write_text("LATER-WORK")
    (own / "job.sh").write_text("LATER-WORK")
    (own / "large").unlink()
    (own / "bare").rmdir()
    (own / "attachments").rename(own / "moved")
    (own / "attachments").symlink_to(outside)
    output = await restore(world)
    assert f"{own.name}/job.sh" in output and f"{own.name}/key" not in output
    assert (holders(own, "LATER-WORK"), (own / "large").read_bytes()) == (
        ["job.sh", "later"],
        large,
    )
    assert [path.name for path in outside.iterdir()] == ["key"]
    await restore(world, "--replace-files")
    assert {path.split("/")[0] for path in holders(world.data, "LATER-WORK")} == {"backups"}
    await restore(world, lost=True)
    assert {name: (own / name).read_bytes() for name in files} == files
    assert (own / "out").readlink() == outside and (own / "bare").is_dir()
    assert stat.S_IMODE((own / "job.sh").stat().st_mode) == 0o700
    await world.start()
    async with api.request("GET", f"/api/v1/runs/{run['runId']}/attachments/0") as response:
        assert await response.read() == b"hello"


@pytest.mark.database("sqlite")
@pytest.mark.parametrize("path", [b"../../escaped", b"/escaped", b"link/escaped", b"link"])
async def test_a_backup_with_a_path_that_leads_out_restores_nothing(world, path):
    await (await world.start()).chat("kept")
    await back_up(world)
    await world.stop()
    with contextlib.closing(sqlite3.connect(world.folder / "copy.db")) as file, file:
        target = world.folder / "escaped" if path == b"link" else world.folder
        rows = [(b"link", stat.S_IFLNK, bytes(target)), (path, stat.S_IFREG, b"x")]
        file.executemany("INSERT INTO backup_files VALUES (?, ?, 0, ?)", rows)
    status, output = await world.command("restore", "copy.db")
    assert status == 1 and "are damaged" in output
    assert not [*world.folder.rglob("escaped"), *world.data.glob("backups/*")]


@both
async def test_a_backup_of_the_released_version_restores_and_leaves_the_files(world):
    released_database(world)
    database.backup(world.data / "sayso.db", world.folder / "copy.db")
    world.wipe()
    await world.start()
    (kept := world.data / "workspaces" / "notes.txt").write_text("kept")
    assert "holds no files" in await restore(world)
    assert (len(world.rows("SELECT 1 FROM sessions")), kept.read_text()) == (4, "kept")


@pytest.mark.database("sqlite")
async def test_a_backup_that_is_copied_into_place_is_refused(world):
    await world.start()
    await back_up(world)
    await world.stop()
    (world.folder / "copy.db").replace(world.data / "sayso.db")
    status, output = await world.command("serve")
    assert status == 1 and "sayso restore" in output


@pytest.mark.parametrize("lost", [False, True])
@pytest.mark.parametrize("kind", ["slack", "discord"])
async def test_a_message_that_is_read_back_runs_nothing_unasked(world, kind, lost):
    im = await world.platform(kind)
    await world.start(guard=[allow("shell")])
    await im.say(im.admin, "hello")
    await im.wait_for(says("hello"))
    await back_up(world)
    world.model.on("go", mark("m"), "done")
    await im.say(im.admin, "go")
    await im.wait_for(says("done"))
    await restore(world, lost=lost)
    im.expire()
    await world.start()
    await im.say(im.admin, "anything new")
    await im.wait_for(says("anything new"))
    asked = [post.text for post in im.messages() if card(post)]
    assert world.marks("m") == (not lost) and len(asked) == lost
    assert all("before a restore" in text for text in asked)


@both
async def test_work_that_was_under_way_or_approved_asks_again(world):
    api = await world.start(guard=[allow("shell", command="echo ran >> allowed")])
    thinking = asyncio.Event()
    world.model.on("first", Reply("done", before=thinking))
    world.model.on("approved", mark("approved"), "done")
    world.model.on("queued", mark("allowed"), "done")
    approved = await api.chat("approved")
    await api.reaches(await api.submit("first", approved), "RUNNING")
    await api.decide(approved)
    queued = await api.submit("queued", approved)
    await back_up(world)
    thinking.set()
    await eventually(lambda: world.marks("approved") + world.marks("allowed") == 2)
    await restore(world)
    await world.start()
    waiting = [await api.reaches(run, "PAUSED") for run in (approved, queued)]
    assert world.marks("approved") + world.marks("allowed") == 2
    assert ["before a restore" in one["reason"] for one in await api.pending()] == [True, True]
    await api.decide(waiting[1])
    await eventually(lambda: world.marks("allowed") == 2)


async def test_a_card_that_was_decided_since_says_so_and_its_old_button_is_void(world):
    im = await world.platform("telegram")
    await world.start()
    world.model.on("go", mark("m"), "done")
    await im.say(im.admin, "go")
    shown = await im.wait_for(card)
    await world.all_sent()
    await back_up(world)
    [[request]] = world.rows("SELECT id FROM decisions")
    await im.click(im.admin, shown, "Approve")
    await im.wait_for(says("done"))
    await restore(world)
    await world.start()
    again = await im.wait_for(lambda post: card(post) and "may have been done" in post.text)
    admin = Person("telegram", im.admin, "admin", "admin")
    with pytest.raises(Conflict, match="before a restore"):  # As Telegram would redeliver it.
        await world.engine.write(
            lambda work: decisions.decide_by_button(work, f"approve:{request}", admin)
        )
    await im.click(im.admin, again, "Approve")
    await eventually(lambda: world.marks("m") == 2)


async def test_an_unsent_message_is_set_aside(world):
    await world.start()
    await world.engine.write(lambda work: work.post(Address("telegram", "1"), "once"))
    await back_up(world)
    assert "Unsent messages" in await restore(world)
    [post] = await (await world.start()).data("GET", "/api/v1/outbox")
    assert post["status"] == "dead" and "may have been sent" in post["error"]


@both
@pytest.mark.parametrize("lost", [False, True])
async def test_a_schedule_or_a_delivery_that_has_fired_since_does_not_act_again(world, lost):
    api = await world.start(guard=[allow("shell")])
    world.model.on("task", mark("m"), "done")
    hook = await api.data("POST", SCHEDULES, {"prompt": "task", "webhook": True})
    await api.data("POST", SCHEDULES, {"prompt": "task", "inSeconds": 3600})
    await world.stop()
    world.rows(f"UPDATE schedules SET next_at = {time.time()} WHERE next_at > 0")
    await back_up(world)
    await world.start()
    await deliver(api, hook)
    await eventually(lambda: world.marks("m") == 2)
    await restore(world, lost=lost)
    await world.start()
    assert (await deliver(api, hook))["code"] == 200
    statuses = [("PAUSED",)] * 2 * lost
    await eventually(lambda: world.rows("SELECT status FROM runs") == statuses)
    assert world.marks("m") == 2 * (not lost)


@both
async def test_what_was_revoked_since_stays_revoked(world):
    api = await world.start()
    ann, bob, cy, dee = [await client(world, name) for name in ("ann", "bob", "cy", "dee")]
    await ann.chat("ANNS-WORDS", attachments=attached("a.txt", b"ANNS-WORDS"))
    for name in ("kept", "revoked"):
        world.model.on(name, mark(name), "done")
        await api.decide(run := await api.chat(name), grant="always")
        await api.reaches(run, "COMPLETED")
    old = await api.data("POST", SCHEDULES, {"prompt": "x", "webhook": True})
    deleted = await api.data("POST", SCHEDULES, {"prompt": "x", "cron": "0 9 1 1 *"})
    lowered = await client(world, "eve", "admin")
    await back_up(world)
    await api.data("PUT", "/api/v1/people/web:eve/role", {"role": "member"})
    kept, revoked = world.rows("SELECT id FROM grants ORDER BY created_at")
    for path in ("people/web:ann", "people/web:bob/access", f"tokens/{cy.token_id}"):
        await api.data("DELETE", f"/api/v1/{path}")
    await api.data("DELETE", f"/api/v1/grants/{revoked[0]}")
    await api.data("DELETE", f"{SCHEDULES}/{deleted['scheduleId']}")
    new = await api.data("POST", f"{SCHEDULES}/{old['scheduleId']}/secret")
    assert "have access now" not in await restore(world)
    assert holders(world.data, "ANNS-WORDS") == []
    await world.start()
    codes = [await one.code("GET", "/api/v1/memory") for one in (ann, bob, cy, dee)]
    assert (codes, world.rows("SELECT id FROM grants")) == ([401, 401, 401, 200], [kept])
    assert await lowered.code("GET", "/api/v1/people") == 403
    assert [(await deliver(api, hook))["code"] for hook in (old, new)] == [401, 200]
    assert (await api.data("GET", f"{SCHEDULES}/{deleted['scheduleId']}"))["status"] == "paused"
    assert "The log is whole" in (await world.command("audit", "verify"))[1]

    output = await restore(world, lost=True)
    assert "have access now" in output and "web:bob: member" in output and kept[0] in output
    assert world.rows("SELECT id FROM grants") == []
