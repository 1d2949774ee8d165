"""A migration that only adds something is applied while older nodes serve."""

import asyncio
import shutil

import psycopg
import pytest

from sayso.adapters.store import database
from sayso.adapters.store.postgres import database as postgres
from tests.support.api import eventually

STEPS = {
    "9000": "op.add_column('runs', sa.Column('mood', sa.Text))",
    "9001": "online.create_index('runs', 'mood')",
}
ALTERING = "SELECT 1 FROM pg_stat_activity WHERE query LIKE 'ALTER%' AND wait_event_type = 'Lock'"


@pytest.fixture
def newer_version(tmp_path, monkeypatch):
    """This process gets two more migrations. The nodes are other processes, and do not."""
    shutil.copytree(database.MIGRATIONS, folder := tmp_path / "migrations")
    revisions = [*database.REVISIONS]
    for revision, step in STEPS.items():
        (folder / "versions" / f"{revision}_more.py").write_text(
            "import sqlalchemy as sa\nfrom alembic import op\n"
            "from sayso.adapters.store.migrations import online\n"
            f"revision, down_revision, additive = {revision!r}, {revisions[-1]!r}, True\n"
            f"def upgrade():\n    {step}\n"
        )
        revisions.append(revision)
    monkeypatch.setattr(database, "MIGRATIONS", folder)
    monkeypatch.setattr(database, "REVISIONS", revisions)
    return revisions[-3]


async def test_older_nodes_serve_during_and_after_it(world, cluster, newer_version):
    node = await cluster.node()
    run, lease = await node.api.chat("before"), node.lease
    async with await psycopg.AsyncConnection.connect(world.database_url) as report:
        await report.execute(
            "SELECT count(*) FROM runs"
        )  # A long reader keeps ALTER TABLE waiting.
        upgrades = [asyncio.to_thread(postgres.prepare, world.database_url) for _ in range(2)]
        upgrading = asyncio.gather(*upgrades)
        await eventually(lambda: world.rows(ALTERING))
        assert (await node.api.chat("during", run))["content"] == "echo: during"
        assert not upgrading.done()
    assert set(await upgrading) == {newer_version, None}
    built = "SELECT indisvalid FROM pg_index WHERE indexrelid = 'ix_runs_mood'::regclass"
    collation = "SELECT collation_name FROM information_schema.columns WHERE column_name = 'mood'"
    assert (world.rows(built), world.rows(collation)) == ([(True,)], [("C",)])
    assert ((await node.api.chat("after", run))["content"], node.lease) == ("echo: after", lease)

    restarted = await cluster.node()
    assert (await restarted.api.chat("again", run))["content"] == "echo: again"
    status, output = await world.command("backup", "copy.db", "--config", node.config.name)
    assert status and "written by a newer Sayso" in output  # It would leave the new column out.


def test_an_empty_database_gets_them_in_one_transaction(database_url, newer_version):
    assert postgres.prepare(database_url) is None
    assert postgres.revision(database_url) == "9001"
