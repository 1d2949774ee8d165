"""What any earlier version stored opens whole, and its unfinished work goes on."""

import gzip
from pathlib import Path

import pytest

from sayso.adapters.store import database
from tests.fakes.model import texts
from tests.support.api import eventually
from tests.support.world import mark

FIXTURES = Path(__file__).parents[2] / "fixtures"
HISTORY = ["finished", "The folder is empty.", "It is empty. 漢字 🚀", "edited", "echo: edited"]

pytestmark = pytest.mark.parametrize("revision", database.REVISIONS)


def unpack(revision, kind, target):
    target.parent.mkdir(exist_ok=True)
    target.write_bytes(gzip.decompress((FIXTURES / f"format-{revision}.{kind}.gz").read_bytes()))


def runs(world):
    rows = world.rows("SELECT content, id, session_id FROM runs")
    return {content: {"runId": run, "sessionId": session} for content, run, session in rows}


async def test_a_database(world, revision):
    unpack(revision, "db", world.data / "sayso.db")
    if world.database_url:
        world.configure()
        assert (await world.command("move"))[0] == 0
    im = await world.platform("telegram")
    world.model.on("waiting", mark("waiting"), "approved at last")
    run = runs(world)
    world.rows("UPDATE decisions SET expires_at = 1e11")  # The fixture is older than a day.
    api = await world.start()
    assert len(list(world.data.glob("backups/*.db"))) == (revision != database.REVISIONS[-1])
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


async def test_an_export(world, revision):
    unpack(revision, "jsonl", world.folder / "old.jsonl")
    world.configure()
    assert await world.command("import", "old.jsonl") == (0, "Imported 4 sessions.\n")
    api = await world.start()
    assert [text for _, text in await api.history(runs(world)["finished"])] == HISTORY
