"""`sayso move`, and the other commands on PostgreSQL."""

import gzip
import json
import math
from pathlib import Path

import pytest

from sayso import config
from sayso.adapters import database_copy
from sayso.adapters.knowledge.fts.postgres import GinIndex
from sayso.adapters.store import database
from sayso.adapters.store.database import UnusableDatabase
from sayso.cli import database_move
from sayso.datadir import CannotStart
from sayso.runtime.core.records import ChatCursor, Vector
from sayso.runtime.core.values import Address
from tests.fakes.model import texts
from tests.support import servers
from tests.support.team import client
from tests.support.world import mark

AWKWARD = "nul \0 漢字 🚀 \uffff0 back\\slash\ttab"
BASE = "/api/v1/agents/1/knowledge"
PASSWORD = "pw-5c1e77a0"


@pytest.fixture
def target(postgres):
    return postgres.database().replace("sayso@", f"sayso:{PASSWORD}@")


async def fill(world):
    """Gives a finished run, and one that waits for approval."""
    api = await world.start()
    world.model.on("go", mark("m"), "done")
    notes = "".join(f"# Part {n}\nThe team plans step {n}.\n" for n in range(70))
    for name, text in {"notes.md": notes, "hotel.txt": "出差住宿每晚五百元。"}.items():
        await api.data("PUT", f"{BASE}/documents/{name}", data=text.encode())
    gone = await api.data("POST", "/api/v1/agents", {"name": "gone"})
    await api.data("DELETE", f"/api/v1/agents/{gone['id']}")
    await api.data("POST", "/api/v1/schedules", {"prompt": "Report", "cron": "0 9 1 1 *"})

    def rarities(work):
        # On SQLite nothing forbids a vector without its passage, and it must move all the same.
        owner = work.tx.passages.pluck("id")[0] if world.database_url else 2**40
        work.tx.vectors.add(
            Vector(tenant="t", agent_id=1, passage_id=owner, model="m", numbers=bytes(range(256)))
        )
        for key in ("a", "a\0", "a\uffff", "b"):
            where = {"key": key, "tenant": "t", "channel": "c", "address": Address("c", "1")}
            work.tx.places.add(ChatCursor(cursor="", cursor_at=math.inf, own=True, **where))

    await world.engine.write(rarities)
    return await api.chat(AWKWARD), await api.chat("go")


async def goes_on(world, finished, waiting):
    api = await world.start()
    found = await api.data("GET", f"{BASE}/search", params={"query": "住宿多少钱"})
    assert [hit["source"] for hit in found["results"]] == ["hotel.txt"]
    await api.decide(waiting)
    assert (await api.reaches(waiting, "COMPLETED"))["content"] == "done"
    await api.chat("more", finished)
    assert texts(world.model.requests[-1], "user") == [AWKWARD, "more"]
    assert (await api.data("POST", "/api/v1/agents", {"name": "new"}))["id"] == 3
    await api.data("PUT", f"{BASE}/documents/hotel.txt", data=b"Replaced.")
    assert "The log is whole" in (await world.command("audit", "verify"))[1]


@pytest.mark.database("sqlite")
async def test_an_installation_moves_whole_and_its_waiting_requests_go_on(world, target):
    im = await world.platform("telegram")
    runs = await fill(world)
    ada = await client(world, "ada")
    world.model.on("chat", mark("c"), "approved at last")
    await im.say(im.admin, "chat")
    card = await im.wait_for(lambda post: post.buttons)
    await world.all_sent()
    assert "Set database_url" in (await world.command("move"))[1]
    head = (await world.command("audit", "verify"))[1].split()[-1]
    world.configure(database_url=target)
    assert "Sayso is running" in (await world.command("move"))[1]
    with pytest.raises(CannotStart, match="sayso move"):
        await world.start()
    assert "sayso move" in (await world.command("token", "create", "bo"))[1]

    status, output = await world.command("move")
    assert status == 0 and head in output and "runs 3," in output and PASSWORD not in output
    assert not (world.data / "sayso.db").exists()
    assert database.revision(*world.data.glob("backups/moved-*/sayso.db"))
    assert "nothing to move" in (await world.command("move"))[1]

    world.database_url = target
    await goes_on(world, *runs)
    await im.click(im.admin, card, "Approve")
    await im.wait_for(lambda post: post.text == "approved at last")
    assert (world.marks("m"), world.marks("c")) == (1, 1)
    assert (await ada.chat("hi"))["status"] == "COMPLETED"


@pytest.mark.database("sqlite")
async def test_a_move_that_fails_leaves_all_as_it_was(world, target, monkeypatch, capsys):
    await fill(world)
    await world.stop()
    world.rows("DELETE FROM audit WHERE seq = 2")
    world.configure(database_url=target)
    settings = config.load(world.config, {})
    monkeypatch.setattr(database_copy, "PAGE", 2)

    def fails(told):
        with pytest.raises(UnusableDatabase, match=f"{told}.* is still the database"):
            database_move.move(settings)
        assert settings.database.exists()
        assert servers.query(target, "SELECT id FROM agents UNION SELECT id FROM fts") == []

    with monkeypatch.context() as broken:
        broken.setattr(GinIndex, "add", lambda *_: None)
        fails("differs from the original in the search index")
    with monkeypatch.context() as broken:
        servers.query(target, "ALTER SEQUENCE passages_id_seq RESTART")
        broken.setattr(database_copy, "_set_last_number", lambda *_: None)
        fails("the numbering of passages")
    servers.query(target, "ALTER TABLE runs ALTER created_at TYPE real")
    fails("the table runs")
    servers.query(target, "ALTER TABLE runs ALTER created_at TYPE float8")
    servers.query(target, "ALTER TABLE sessions ADD CONSTRAINT nope UNIQUE (tenant)")
    fails("nope")
    servers.query(target, "ALTER TABLE sessions DROP CONSTRAINT nope")

    with monkeypatch.context() as broken, pytest.raises(ZeroDivisionError):
        broken.setattr(database, "put_aside", lambda *_: 1 / 0)  # Cut off after the commit.
        database_move.move(settings)
    servers.query(target, "UPDATE agents SET name = 'other'")
    status, output = await world.command("move")
    assert status == 1 and "already holds data" in output and settings.database.exists()
    servers.query(target, "UPDATE agents SET name = 'assistant'")
    status, output = await world.command("move")
    assert status == 0 and "has a fault, as the original has: Entry 2 has been removed" in output


@pytest.mark.database("sqlite")
async def test_a_database_that_cannot_be_used_is_named_without_its_password(world, target):
    world.data.mkdir()
    database.prepare(world.data / "sayso.db")
    for url, told in [
        (target + "x", "does not exist"),
        (target.replace(PASSWORD, f"{PASSWORD}%zz"), "%25"),
        (f"postgresql://sayso:{PASSWORD}@127.0.0.1:{world.port}/sayso", f":{world.port}/sayso"),
    ]:
        world.configure(database_url=url)
        for command in (["move"], ["audit", "show"], ["serve"]):
            status, output = await world.command(*command)
            assert status == 1 and told in output and PASSWORD not in output, output
            assert "Traceback" not in output


@pytest.mark.database("postgres")
async def test_the_oldest_format_is_upgraded_as_it_moves(world):
    oldest = Path(__file__).parents[1] / "fixtures" / "format-0001.db.gz"
    world.data.mkdir()
    (world.data / "sayso.db").write_bytes(gzip.decompress(oldest.read_bytes()))
    world.configure()
    status, output = await world.command("move")
    assert status == 0 and "sessions 4," in output
    assert world.rows("SELECT name FROM agents ORDER BY id") == [("assistant",), ("poet",)]


@pytest.mark.database("postgres")
async def test_a_backup_of_postgresql_restores_to_either_database(world):
    runs = await fill(world)
    assert (await world.command("backup", "copy.db"))[0] == 0
    later = await world.api.chat("after the backup")
    status, output = await world.command("restore", "copy.db")
    assert status == 1 and f":{world.port}. Stop every node" in output
    await world.stop()
    assert (await world.command("restore", "copy.db"))[0] == 0
    assert [path.name for path in world.folder.glob("copy.db*")] == ["copy.db"]
    [replaced] = world.data.glob("backups/replaced-*/sayso.db")
    with database.transaction(replaced, write=False) as tx:
        assert tx.runs.get(id=later["runId"])
    await goes_on(world, *runs)
    assert await world.api.code("GET", f"/api/v1/runs/{later['runId']}") == 404

    await world.stop()
    world.database_url = None
    del world._settings["database_url"]
    world.configure()
    assert (await world.command("restore", "copy.db"))[0] == 0
    await goes_on(world, *runs)


@pytest.mark.database("postgres")
async def test_the_commands_work_beside_a_node(world, redis):
    world.wipe()
    world.configure(redis_url=redis.url())
    assert "no database at database_url" in (await world.command("login"))[1]

    async def doctor():
        found = json.loads((await world.command("doctor", "--json"))[1])["findings"]
        return {row["part"]: f"{row['status']}: {row['text']}" for row in found}

    assert "is empty" in (await doctor())["database"]
    assert world.rows("SELECT 1 FROM pg_tables WHERE schemaname = 'public'") == []
    api = await world.start()
    await api.data("POST", "/api/v1/agents", {"name": "poet"})
    await (await client(world, "cy")).chat("hi")
    for command, told in [
        ("login", "http://"),
        ("token create ada", "sayso_"),
        ("token list", "ada"),
        ("audit show", "token_made"),
        ("people list", "web:ada"),
        ("pair", "Nobody is asking"),
        ("guard explain shell command=ls --agent poet", "the agent poet"),
        ("erase web:cy --yes", "Erased"),
    ]:
        status, output = await world.command(*command.split())
        assert status == 0 and told in output, output
    status, output = await world.command("chat", typed="hello\n")
    assert status == 0 and "echo: hello" in output and "No gateway" not in output
    await world.command("export", "all.jsonl")
    assert "Stop every node" in (await world.command("import", "all.jsonl"))[1]
    said = await doctor()
    assert said["database"].startswith("ok") and f":{world.port}." in said["database"]
    assert said["redis"].startswith("ok") and said["server"].startswith("ok: Sayso is running")
    assert not (world.data / "sayso.db").exists()

    await world.stop()
    redis.stop()
    name = world.database_url.rpartition("/")[2]
    world.rows(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    said = await doctor()
    assert said["redis"].startswith(f"problem: Redis at 127.0.0.1:{redis.port}")
    assert said["database"].startswith("problem") and "read-only" in said["database"]
    status, output = await world.command("token", "create", "bo")
    assert status == 1 and "read-only" in output and "Traceback" not in output
