"""Export, import, backup, restore, retention and erasing, through the real commands."""

import asyncio
import json

import pytest

from tests.fakes.model import Reply, call, texts
from tests.support.api import at, eventually
from tests.support.world import allow, mark


@pytest.fixture
async def exported(world):
    """A file with an approval, a branch and awkward text in it, and the run that began it."""
    api = await world.start()
    world.model.on("go", mark("m"), "done")
    run = await api.chat("go")
    await api.decide(run)
    turn = await api.chat('漢字 🚀 "quoted"\r\n\u2028end', run)
    await api.chat("edited", run, replacesTurnId=turn["turnId"])
    await api.chat("another session")
    assert await world.command("export", "all.jsonl") == (0, "Saved all.jsonl.\n")
    await world.stop()
    world.wipe()
    return (world.folder / "all.jsonl").read_bytes(), run


async def imported(world, content):
    (world.folder / "in.jsonl").write_bytes(content)
    return await world.command("import", "in.jsonl")


@pytest.mark.parametrize(
    "saved", [bytes, lambda b: b"\xef\xbb\xbf" + b.replace(b"\n", b"\r\n \r\n")]
)
async def test_the_round_trip_is_exact_and_the_session_goes_on(world, exported, saved):
    content, run = exported
    assert await imported(world, saved(content)) == (0, "Imported 2 sessions.\n")
    await world.command("export", "again.jsonl")
    assert (world.folder / "again.jsonl").read_bytes() == content
    status, output = await imported(world, content)
    assert status == 1 and "line 3: the session" in output and "already here" in output
    await (await world.start()).chat("more", run)
    assert texts(world.model.requests[-1], "user") == ["go", "edited", "more"]


async def test_a_broken_line_is_named_and_nothing_changes(world, exported):
    lines = exported[0].splitlines()
    entry = next(number for number, line in enumerate(lines) if line.startswith(b'{"entry"'))
    for number, broken, told in [
        (0, b'{"format": "sayso-sessions", "version": 99}', "version is 99"),
        (0, b'{"messages": []}', "not a file that"),
        (len(lines) - 2, lines[-2][:-9], "not JSON"),
        (entry, b"\xff" + lines[entry], "not JSON"),
        (entry, b"[" * 100_000, "not JSON"),
        (entry, b"[" + b"[]," * 3_000_000, "over 4,000,000 JSON values"),
        (entry, lines[entry].replace(b'"user"', b'"boss"'), "message.role"),
        (entry, lines[entry].replace(b'"seq":1', b'"seq":999'), "beyond"),
        (entry + 1, lines[entry], "already here"),
        (2, lines[2].replace(b'"folder":"', b'"folder":"../'), "folder"),
        (len(lines) - 1, b"", "cut short"),
        (len(lines) - 1, b'{"end": 3}', "counts 3 records"),
    ]:
        content = b"\n".join([*lines[:number], broken, *lines[number + 1 :]]) + b"\n"
        status, output = await imported(world, content)
        assert status == 1 and f"line {number + 1}: " in output and told in output, output
        assert world.rows("SELECT 1 FROM sessions UNION SELECT 1 FROM agents") == []


async def test_an_imported_request_cannot_run_a_second_time(world):
    api = await world.start()
    world.model.on("go", mark("m"), "done")
    run = await api.chat("go")
    _, output = await world.command("export", "--session", run["sessionId"])
    assert json.loads(output.splitlines()[0]) == {"format": "sayso-sessions", "version": 5}
    await world.stop()
    world.wipe()
    await imported(world, output.encode())
    await world.start()
    assert ((await api.run(run))["status"], await api.decide(run)) == ("CANCELLED", 409)


@pytest.mark.database("sqlite")
async def test_a_backup_made_while_serving_restores_over_a_damaged_database(world):
    api = await world.spawn()
    world.model.on("go", mark("m"), "done")
    waiting = await api.chat("go")
    busy = asyncio.gather(*(api.chat(f"message {number}") for number in range(50)))
    assert (await world.command("backup", "copy.db"))[0] == 0
    await busy
    later = await api.chat("after the backup")
    assert "already exists" in (await world.command("backup", "copy.db"))[1]
    assert "Another Sayso" in (await world.command("restore", "copy.db"))[1]
    await world.process.kill()
    (world.data / "sayso.db").write_bytes(b"rubbish" * 1000)
    assert "damaged" in (await world.command("restore", "sayso.toml"))[1]
    assert (await world.command("restore", "copy.db"))[0] == 0
    assert [file.stat().st_size for file in world.data.glob("backups/*/sayso.db")] == [7000]
    await world.spawn()
    assert await api.code("GET", f"/api/v1/runs/{later['runId']}") == 404
    await api.decide(waiting)
    assert (await api.reaches(waiting, "COMPLETED"))["content"] == "done"


async def test_retention_removes_idle_sessions_but_none_that_waits(world):
    api = await world.start()
    world.model.on("go", mark("m"), "done")
    old, waiting = await api.chat("old"), await api.chat("go")
    await world.start(limits={"retention": "1ms"})
    await eventually(lambda: len(world.rows("SELECT id FROM sessions")) == 1)
    assert await api.code("GET", at(old, "messages")) == 404
    for table in ("runs", "entries", "events"):
        assert world.rows(f"SELECT DISTINCT session_id FROM {table}") == [(waiting["sessionId"],)]


async def test_erasing_a_person_leaves_none_of_their_words_and_all_of_the_others(world):
    im = await world.platform("telegram")
    await world.start(guard=[allow("write_file")])
    group = im.group()
    world.model.on("private-1", call("write_file", path="f", content="private-2"), "private-3")
    world.model.on("private-4", mark("private-5"), "never")
    world.model.on("private-6", Reply("never", before=asyncio.Event()))
    for user, text, where, answered in [
        (im.member, "private-0", {"group": group, "mention": True}, "private-0"),
        (im.admin, "public", {"group": group, "mention": True}, "public"),
        (im.member, "private-1", {}, "private-3"),
        (im.member, "private-4", {}, "private-5"),
    ]:
        await im.say(user, text, **where)
        await im.wait_for(lambda post, answered=answered: answered in post.text)
    await im.say(im.member, "private-6")
    await world.model.asked("private-6")
    erased = await world.command("erase", f"telegram:{im.member}", "--yes")
    assert erased == (0, "Erased: 4 turns, 1 sessions, 1 folders.\n")
    await im.until(lambda: not any(post.buttons for post in im.messages()))
    await im.say(im.admin, "more", group=group, mention=True)
    await im.wait_for(lambda post: "more" in post.text)
    assert texts(world.model.requests[-1], "user") == ["User 1: public", "User 1: more"]
    await world.stop()
    files = [path for path in world.data.rglob("*") if path.is_file()]
    assert [path for path in files if b"private-" in path.read_bytes()] == []
