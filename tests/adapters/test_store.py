"""The store: its transactions, its schema, and the files that it refuses."""

import asyncio
import contextlib
import shutil
import sqlite3

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy.dialects import postgresql

from sayso.adapters.store import database
from sayso.adapters.store.database import UnusableDatabase
from sayso.adapters.store.schema import metadata
from sayso.adapters.store.sqlite import SqliteStore
from sayso.runtime.records import Receipt


@pytest.fixture
def path(tmp_path):
    database.prepare(path := tmp_path / "sayso.db")
    return path


@pytest.fixture
async def store(path):
    yield (store := SqliteStore(path))
    await store.close()


def note(key, effects=None):
    def job(tx):
        tx.inbox.add(Receipt(key=key, tenant="t", run_id=None, created_at=0))
        if effects is not None:
            tx.after_commit(lambda: effects.append(key))

    return job


def sql(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


async def test_a_failing_job_leaves_nothing_and_spoils_no_other_in_its_commit(store):
    effects = []

    def failing(tx):
        note("b", effects)(tx)
        note("a")(tx)

    jobs = (note("a", effects), failing, note("c", effects))
    _, error, _ = await asyncio.gather(*map(store.write, jobs), return_exceptions=True)
    assert isinstance(error, sqlite3.IntegrityError)
    assert effects == await store.read(lambda tx: tx.inbox.distinct("key")) == ["a", "c"]


async def test_what_follows_a_commit_happens_though_the_caller_has_left(store):
    effects = []
    leaving = asyncio.ensure_future(store.write(note("a", effects)))
    await asyncio.sleep(0)
    leaving.cancel()
    await store.write(note("b", effects))
    assert effects == ["a", "b"]


def test_every_commit_waits_for_the_disk(path):
    with database.connect(path) as connection:
        settings = [
            connection.exec_driver_sql(f"PRAGMA {n}").scalar()
            for n in ("journal_mode", "synchronous")
        ]
    assert settings == ["wal", 2]


def test_the_migrations_build_the_schema_that_the_code_uses(path):
    with database.connect(path) as connection:
        ours = {"include_name": lambda name, *_: not str(name).startswith("fts")}
        assert compare_metadata(MigrationContext.configure(connection, opts=ours), metadata) == []


def test_every_table_has_a_tenant_and_can_be_written_for_postgresql():
    for table in metadata.tables.values():
        assert "tenant TEXT NOT NULL" in str(
            sa.schema.CreateTable(table).compile(dialect=postgresql.dialect())
        )


def scribble(path):
    content = bytearray(path.read_bytes())
    content[8192:20_000] = b"\xff" * (20_000 - 8192)
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("spoil", "told"),
    [
        (lambda path: sql(path, "UPDATE alembic_version SET version_num = '9999'"), "newer Sayso"),
        (lambda path: sql(path, "DROP TABLE alembic_version"), "not Sayso's"),
        (lambda path: path.write_bytes(b"not a database" * 100), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:30_000]), "damaged"),
        (scribble, "damaged"),
    ],
)
def test_a_newer_foreign_or_damaged_file_is_refused_and_left_untouched(path, spoil, told):
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(UnusableDatabase, match=told):
        database.prepare(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("works", [True, False])
def test_a_migration_comes_after_a_backup_and_is_all_or_nothing(path, tmp_path, monkeypatch, works):
    last = database.REVISIONS[-1]
    shutil.copytree(database.MIGRATIONS, migrations := tmp_path / "migrations")
    (migrations / "versions" / "9000_next.py").write_text(
        f"from alembic import op\nrevision, down_revision = '9000', {last!r}\n"
        f"def upgrade():\n    op.drop_table('inbox')\n    assert {works}, 'it broke'\n"
    )
    monkeypatch.setattr(database, "MIGRATIONS", migrations)
    monkeypatch.setattr(database, "REVISIONS", [last, "9000"])
    with contextlib.nullcontext() if works else pytest.raises(UnusableDatabase, match="it broke"):
        database.prepare(path)
    [saved] = tmp_path.glob("backups/*.db")
    assert (database.revision(saved), database.revision(path)) == (last, "9000" if works else last)
    assert bool(sql(path, "SELECT 1 FROM sqlite_master WHERE name = 'inbox'")) != works
