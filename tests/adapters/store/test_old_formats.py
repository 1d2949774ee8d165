"""What any earlier version stored opens whole, and its unfinished work goes on."""

import gzip
from pathlib import Path

import psycopg
import pytest
from pydantic import TypeAdapter

from sayso.adapters.store import database
from sayso.adapters.store.postgres import database as postgres
from sayso.runtime.core.records import Plan, PlanStep
from sayso.runtime.core.values import new_id
from tests.fakes.model import texts
from tests.support import servers
from tests.support.api import eventually
from tests.support.world import mark

FIXTURES = Path(__file__).parents[2] / "fixtures"
HISTORY = ["finished", "The folder is empty.", "It is empty. 漢字 🚀", "edited", "echo: edited"]

# The head that `sayso audit verify` printed when the dump of PostgreSQL was made.
DUMPED_HEAD = "5:f5095c8408efdb1a723857d1622deaa6897a70a551f64456d289707109ef092e"

each_format = pytest.mark.parametrize("revision", database.REVISIONS)


def unpack(revision, kind, target):
    target.parent.mkdir(exist_ok=True)
    target.write_bytes(gzip.decompress((FIXTURES / f"format-{revision}.{kind}.gz").read_bytes()))


def runs(world):
    rows = world.rows("SELECT content, id, session_id FROM runs")
    return {content: {"runId": run, "sessionId": session} for content, run, session in rows}


@each_format
async def test_a_database(world, revision):
    unpack(revision, "db", world.data / "sayso.db")
    if world.database_url:
        world.configure()
        assert (await world.command("move"))[0] == 0
    await everything_goes_on(world)
    rules = await world.api.data("GET", "/api/v1/settings/guard")
    assert [rule["name"] for rule in rules if rule["inForce"]] == ["stay-inside"] * (
        revision > "0010"
    )
    assert len(list(world.data.glob("backups/*.db"))) == (revision != database.REVISIONS[-1])


@pytest.mark.database("postgres")
async def test_a_postgresql_database_of_the_last_release(world):
    servers.empty(world.database_url)
    world.rows(gzip.decompress((FIXTURES / "format-0005.sql.gz").read_bytes()).decode())
    totals = "SELECT holder, sum(tokens) FROM spending GROUP BY holder ORDER BY holder"
    spent = world.rows(totals)
    assert postgres.prepare(world.database_url) == "0005"
    assert world.rows(totals) == spent
    assert world.rows("SELECT conname FROM pg_constraint WHERE NOT convalidated") == []
    assert world.rows("SELECT content FROM runs WHERE channel = 'telegram'") == [("waiting",)]
    await everything_goes_on(world)
    assert (await world.command("audit", "verify", "--head", DUMPED_HEAD))[0] == 0


@pytest.mark.database("postgres")
def test_old_rows_that_break_a_new_constraint_are_kept(database_url):
    servers.empty(database_url)
    servers.query(database_url, gzip.decompress((FIXTURES / "format-0005.sql.gz").read_bytes()))
    servers.query(database_url, "UPDATE events SET session_id = 'gone' || session_id")
    postgres.prepare(database_url)
    assert servers.query(database_url, "SELECT count(*) FROM events") == [(42,)]
    with pytest.raises(psycopg.errors.ForeignKeyViolation):
        servers.query(database_url, "UPDATE events SET session_id = 'other' || session_id")


async def everything_goes_on(world):
    im = await world.platform("telegram")
    world.model.on("waiting", mark("waiting"), "approved at last")
    run = runs(world)
    world.rows("UPDATE decisions SET expires_at = 1e11")  # The fixture is older than a day.
    api = await world.start()
    assert [a["name"] for a in await api.data("GET", "/api/v1/agents")] == ["assistant", "poet"]
    assert [text for _, text in await api.history(run["finished"])] == HISTORY
    await api.chat("more", run["finished"])
    assert texts(world.model.about("more")[0], "user") == ["finished", "edited", "more"]
    await api.reaches(run["running"], "COMPLETED")
    await api.reaches(run["queued"], "COMPLETED")
    await api.reaches(run["doubted"], "RECOVERY_BLOCKED")
    await api.decide(await api.run(run["waiting"]))
    await eventually(lambda: world.marks("waiting") == 1)
    assert await im.wait_for(lambda post: post.text == "approved at last")
    im.violations.clear()  # This Telegram never saw the card that was edited.


@each_format
async def test_an_export(world, revision):
    unpack(revision, "jsonl", world.folder / "old.jsonl")
    world.configure()
    assert await world.command("import", "old.jsonl") == (0, "Imported 4 sessions.\n")
    api = await world.start()
    assert [text for _, text in await api.history(runs(world)["finished"])] == HISTORY


@pytest.mark.both_databases
async def test_an_old_plan_can_be_fetched_and_old_conversations_are_listed_and_found(world):
    plan = TypeAdapter(Plan).dump_json(Plan(plan_id := new_id(), (PlanStep("a", "completed"),)))
    if world.database_url:
        servers.empty(world.database_url)
        world.rows(gzip.decompress((FIXTURES / "format-0005.sql.gz").read_bytes()).decode())
    else:
        unpack("0005", "db", world.data / "sayso.db")
    world.rows(f"UPDATE runs SET plan = '{plan.decode()}' WHERE content = 'finished'")
    api = await world.start()
    found = await api.data("GET", f"/api/v1/plans/{plan_id}")
    assert (found["goal"], found["status"]) == ("finished", "completed")
    assert "finished" in [one["title"] for one in await api.data("GET", "/api/v1/sessions")]
    assert (await api.data("GET", "/api/v1/search?query=FINISHED"))["hits"]
    [(start, first)] = world.rows(
        "SELECT after_entry + 1, min(seq) FROM runs JOIN entries ON run_id = id "
        "WHERE content = 'edited' GROUP BY id"
    )
    assert start == first > 1  # Or showing an old turn would read its whole session.


async def test_khmer_that_was_indexed_by_whole_phrases_is_indexed_again(world):
    unpack("0010", "db", world.data / "sayso.db")
    phrase = "ខ្ញុំចង់បានរបាយការណ៍លក់"
    [(session, seq, tenant)] = world.rows(
        "SELECT session_id, seq, tenant FROM entries WHERE message LIKE '%It is empty.%'"
    )
    world.rows(f"UPDATE entries SET message = replace(message, 'It is empty.', '{phrase}')")
    world.rows("DELETE FROM message_terms")
    world.rows(f"INSERT INTO message_terms VALUES (1, '{tenant}', '{session}', {seq}, 'នរប')")
    world.rows("UPDATE sessions SET indexed_entry = last_entry")
    api = await world.start()
    [hit] = (await api.data("GET", "/api/v1/search", params={"query": "របាយការណ៍"}))["hits"]
    assert hit["seq"] == seq
