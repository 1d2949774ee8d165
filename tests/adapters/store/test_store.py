"""The store, on both databases: its transactions, its values, its schema, and what it refuses."""

import asyncio
import contextlib
import math
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psycopg
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from sayso.adapters.store import database
from sayso.adapters.store.database import UnusableDatabase
from sayso.adapters.store.postgres import database as pg
from sayso.adapters.store.postgres import engines
from sayso.adapters.store.postgres.store import PostgresStore
from sayso.adapters.store.schema import metadata
from sayso.adapters.store.sqlite import SqliteStore
from sayso.runtime.core.errors import Conflict
from sayso.runtime.core.records import (
    Agent,
    Document,
    IdempotencyKey,
    NodeLease,
    Passage,
    Spending,
    Vector,
)
from sayso.runtime.ports.store import Above, Between, Containing
from tests.support import servers

both = pytest.mark.both_databases
NEWER = """UPDATE alembic_version SET version_num = '9999';
    UPDATE schema_compatibility SET oldest_format = '9999'"""


@pytest.fixture
def path(tmp_path):
    database.prepare(path := tmp_path / "sayso.db")
    return path


@pytest.fixture
async def store(path, database_url):
    if database_url:
        store = PostgresStore(database_url, lease=600, connections=4)
        await store.registry.join(NodeLease(id="n", tenant="t", name="n", version="", channels=()))
    else:
        store = SqliteStore(path)
    yield store
    await store.close()


def note(key, effects=None):
    def job(tx):
        tx.inbox.add(IdempotencyKey(key=key, tenant="t", run_id=None, created_at=0))
        if effects is not None:
            tx.after_commit(lambda: effects.append(key))

    return job


def sql(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


@both
async def test_a_job_reads_its_own_writes_in_order(store):
    def job(tx):
        note("a")(tx)
        tx.inbox.update_one({"key": "a"}, run_id="first")
        tx.inbox.update_one({"key": "a"}, run_id="second")
        seen = [tx.inbox.get(key="a").run_id]
        tx.inbox.put(IdempotencyKey(key="a", tenant="t", run_id="third", created_at=0))
        note("b")(tx)
        return [*seen, tx.inbox.delete(run_id="third"), tx.inbox.pluck("key")]

    assert await store.write(job) == ["second", 1, ["b"]]


@both
async def test_an_update_that_finds_no_row_undoes_its_job(store):
    def job(tx):
        note("a")(tx)
        tx.preferences.update_one({"name": "missing"}, value="x")

    with pytest.raises(Conflict):
        await store.write(job)
    assert await store.read(lambda tx: tx.inbox.count()) == 0


@both
async def test_jobs_with_one_order_key_commit_in_order(store):
    effects, keys = [], [str(number) for number in range(40)]
    await asyncio.gather(*(store.write(note(key, effects), order_key="chat") for key in keys))
    assert effects == keys


@both
async def test_a_failing_job_leaves_nothing_and_spoils_no_other_in_its_commit(store):
    effects = []

    def failing(tx):
        note("b", effects)(tx)
        note("a")(tx)

    jobs = (note("a", effects), failing, note("c", effects))
    writes = (store.write(job, order_key="k") for job in jobs)
    _, error, _ = await asyncio.gather(*writes, return_exceptions=True)
    assert isinstance(error, sqlite3.IntegrityError | psycopg.IntegrityError)
    assert effects == sorted(await store.read(lambda tx: tx.inbox.distinct("key"))) == ["a", "c"]


@both
@pytest.mark.parametrize("reads", [False, True])
async def test_a_job_can_take_back_its_own_writes_and_go_on(store, reads):
    effects = []

    def hesitant(tx):
        note("b", effects)(tx)
        assert not reads or tx.inbox.count(key="b")
        tx.undo()
        note("c", effects)(tx)

    jobs = (note("a", effects), hesitant, note("d", effects))
    await asyncio.gather(*(store.write(job, order_key="k") for job in jobs))
    assert effects == sorted(await store.read(lambda tx: tx.inbox.distinct("key"))) == [*"acd"]


@both
async def test_what_follows_a_commit_happens_though_the_caller_has_left(store):
    effects = []
    leaving = asyncio.ensure_future(store.write(note("a", effects), order_key="k"))
    await asyncio.sleep(0)
    leaving.cancel()
    await store.write(note("b", effects), order_key="k")
    assert effects == ["a", "b"]


@both
async def test_values_come_back_as_they_were_given(store):
    texts = ["", "nul\0", "\uffff0", "漢字 🚀", "\\x00 '$1' %s", "\r\n\t", "x" * 2**20]
    times = [0.1 + 0.2, math.inf, -1.5, 1e-300, 1.8e9 + 1e-6, 2.0**60, 0.0]
    receipts = [
        IdempotencyKey(key=str(number), tenant=text, run_id=None, created_at=time)
        for number, (text, time) in enumerate(zip(texts, times, strict=True))
    ]
    vector = Vector(passage_id=1, model="", tenant="", agent_id=2**63 - 1, numbers=b"\0\xff\\x")

    def job(tx):
        tx.inbox.add(*receipts)
        tx.documents.add(Document(tenant="", agent_id=1, name="", updated_at=0))
        tx.passages.add(
            Passage(tenant="", agent_id=1, document_id=1, section="", text="", terms="")
        )
        tx.vectors.add(vector)

    await store.write(job)
    assert await store.read(lambda tx: [tx.inbox.get(tenant=text) for text in texts]) == receipts
    assert await store.read(lambda tx: tx.vectors.find(), in_thread=True) == [vector]


@both
async def test_text_is_ordered_by_bytes_and_searched_as_text(store):
    keys = ["100%", "B", "Z_z", "a", "a/b", "a\\b", "ab", "é", "漢", "🚀"]
    await asyncio.gather(*(store.write(note(key)) for key in reversed(keys)))

    async def found(**where):
        return [r.key for r in await store.read(lambda tx: tx.inbox.find(order="key", **where))]

    assert await found() == keys
    assert await found(key=Above("ab")) == keys[-3:]
    assert await found(key=Between("a", "ab")) == keys[3:7]
    assert await found(key=()) == []
    assert await found(key=Containing("b")) == ["B", "a/b", "a\\b", "ab"]
    for part, key in [("%", "100%"), ("_", "Z_z"), ("/", "a/b"), ("\\", "a\\b"), ("漢", "漢")]:
        assert await found(key=Containing(part)) == [key]


@both
async def test_the_first_agent_is_number_one_and_no_number_is_given_twice(store):
    def add(name, tx):
        tx.agents.add(Agent(tenant="t", name=name))
        return tx.agents.get(name=name).id

    with pytest.raises(ZeroDivisionError):
        await store.write(lambda tx: add("undone", tx) / 0)
    assert [await store.write(partial(add, name)) for name in "ab"] == [1, 2]
    await store.write(lambda tx: tx.agents.delete(name="b"))
    assert await store.write(partial(add, "c")) == 3


@pytest.mark.database("postgres")
async def test_a_deadlock_runs_one_of_its_jobs_again_and_no_other(store):
    await store.write(lambda tx: (note("a")(tx), note("b")(tx)))
    tries, first_locks = [], set()

    def crossing(first, second, tx):
        tries.append(first)
        tx.inbox.lock(key=first)
        first_locks.add(first)
        while len(first_locks) < 2:
            tx.inbox.count()  # The other job runs meanwhile.
        tx.inbox.lock(key=second)
        note(first + second)(tx)

    def bystander(tx):
        tries.append("bystander")
        note("c")(tx)

    jobs = partial(crossing, "a", "b"), partial(crossing, "b", "a"), bystander
    await asyncio.gather(*map(store.write, jobs))
    assert tries.count("bystander") == 1 and len(tries) > 3
    assert await store.read(lambda tx: tx.inbox.pluck("key", order="key")) == "a ab b ba c".split()


@pytest.mark.database("postgres")
async def test_lost_connections_are_replaced_without_a_failure(store, database_url):
    await asyncio.gather(*(store.write(note(key)) for key in "abcd"))
    others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    servers.query(database_url, f"SELECT pg_terminate_backend(pid, 5000) {others}")
    assert await store.read(lambda tx: tx.inbox.count()) == 4
    await asyncio.gather(*(store.write(note(key)) for key in "efgh"))
    assert await store.read(lambda tx: tx.inbox.count(), in_thread=True) == 8


@pytest.mark.database("postgres")
async def test_an_error_that_a_job_swallows_does_not_pass_for_a_commit(store):
    def careless(tx):
        note("a")(tx)
        with contextlib.suppress(Exception):
            tx.sql.fetch("SELECT 1 / 0")

    with pytest.raises(psycopg.errors.DivisionByZero):
        await store.write(careless)


@pytest.mark.database("postgres")
async def test_commits_are_durable_and_no_planner_setting_is_forced(database_url):
    name = database_url.rpartition("/")[2]
    servers.query(database_url, f"ALTER DATABASE {name} SET synchronous_commit = off")
    store = PostgresStore(database_url, lease=600, connections=1)
    await store.registry.join(NodeLease(id="n", tenant="t", name="n", version="", channels=()))
    own = "SELECT name, setting FROM pg_settings WHERE source = 'session'"
    settings = dict(await store.write(lambda tx: tx.sql.fetch(own)))
    await store.close()
    assert settings["synchronous_commit"] == "on"
    assert not {"enable_seqscan", "plan_cache_mode", "jit"} & settings.keys()


@pytest.mark.database("postgres")
def test_postgresql_has_the_checks_that_the_code_declares(database_url):
    checks = "SELECT conname, pg_get_constraintdef(oid) FROM pg_constraint WHERE conname ~ '^ck_'"
    migrated = sorted(servers.query(database_url, checks))
    servers.empty(database_url)
    metadata.create_all(sa.create_engine(database_url, poolclass=sa.NullPool))
    assert migrated and sorted(servers.query(database_url, checks)) == migrated


def test_every_commit_waits_for_the_disk(path):
    with database.connect(path) as connection:
        settings = [
            connection.exec_driver_sql(f"PRAGMA {n}").scalar()
            for n in ("journal_mode", "synchronous")
        ]
    assert settings == ["wal", 2]


@both
def test_the_migrations_build_the_schema_that_the_code_uses(path, database_url):
    if database_url:
        servers.empty(database_url)
        with ThreadPoolExecutor() as nodes:  # As when several start together.
            assert list(nodes.map(pg.prepare, [database_url] * 3)) == [None] * 3
        url = database_url.replace("://", "+psycopg://")
        connection = sa.create_engine(url, poolclass=sa.NullPool).connect()
    else:
        connection = database.connect(path.with_name("migrated.db"))
        database.upgrade(connection)
        made = "SELECT name, iif(name LIKE 'fts%', sql, '') FROM sqlite_master ORDER BY name"
        with database.connect(path) as fresh:  # A new file is made without the migrations.
            assert fresh.exec_driver_sql(made).all() == connection.exec_driver_sql(made).all()
    with connection:
        by_hand = ("fts", "commit_marks", "schema_compatibility")
        ours = {"include_name": lambda name, *_: not str(name).startswith(by_hand)}
        found = compare_metadata(MigrationContext.configure(connection, opts=ours), metadata)
        assert [
            one for one in found if database_url or one[0] not in ("add_fk", "add_constraint")
        ] == []
        for name, table in metadata.tables.items():
            key = sa.inspect(connection).get_pk_constraint(name)["constrained_columns"]
            assert key == table.primary_key.columns.keys()


def test_every_table_has_a_tenant():
    assert not any(table.c.tenant.nullable for table in metadata.tables.values())


@pytest.mark.database("postgres")
@pytest.mark.parametrize(
    ("spoil", "told"),
    [
        (NEWER, "newer Sayso"),
        ("DROP TABLE alembic_version", "not Sayso's"),
    ],
)
def test_a_newer_or_foreign_postgresql_is_refused(database_url, spoil, told):
    servers.query(database_url, spoil)
    with pytest.raises(UnusableDatabase, match=told):
        pg.prepare(database_url)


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


def add_migration(tmp_path, monkeypatch, works):
    last = database.REVISIONS[-1]
    shutil.copytree(database.MIGRATIONS, migrations := tmp_path / "migrations")
    (migrations / "versions" / "9000_next.py").write_text(
        f"from alembic import op\nrevision, down_revision = '9000', {last!r}\n"
        f"def upgrade():\n    op.drop_table('inbox')\n    {works} or op.execute('SELECT broke')\n"
    )
    monkeypatch.setattr(database, "MIGRATIONS", migrations)
    monkeypatch.setattr(database, "REVISIONS", [last, "9000"])
    return last, contextlib.nullcontext() if works else pytest.raises(
        UnusableDatabase, match="broke"
    )


@pytest.mark.parametrize("works", [True, False])
def test_a_migration_comes_after_a_backup_and_is_all_or_nothing(path, tmp_path, monkeypatch, works):
    last, outcome = add_migration(tmp_path, monkeypatch, works)
    with outcome:
        database.prepare(path)
    [saved] = tmp_path.glob("backups/*.db")
    assert (database.revision(saved), database.revision(path)) == (last, "9000" if works else last)
    assert bool(sql(path, "SELECT 1 FROM sqlite_master WHERE name = 'inbox'")) != works


@pytest.mark.database("postgres")
@pytest.mark.parametrize("works", [True, False])
async def test_postgresql_is_migrated_whole_once_no_node_runs(
    store, database_url, tmp_path, monkeypatch, works
):
    last, outcome = add_migration(tmp_path, monkeypatch, works)
    with pytest.raises(UnusableDatabase, match="still running: n"):
        pg.prepare(database_url)
    await store.registry.leave()
    with outcome:
        pg.prepare(database_url)
    assert pg.revision(database_url) == ("9000" if works else last)
    assert servers.query(database_url, "SELECT to_regclass('inbox') IS NULL") == [(works,)]


@both
async def test_a_late_commit_does_not_reset_the_count_of_the_next_minute(store):
    async def count_after(minute, counted_minute):
        sent = Spending(tenant="t", holder="ann", day=1, minute=minute, messages=1)
        await store.write(lambda tx: tx.spending.increase(sent), order_key="one stripe")
        totals = await store.read(lambda tx: tx.spending.totals("t", 1, ["ann"], counted_minute))
        return totals[0].messages

    assert [await count_after(minute, 8) for minute in (7, 8, 8, 7, 8)] == [0, 1, 2, 2, 3]
    assert await count_after(2, 2) == 1  # The clock was set back.


@pytest.mark.database("postgres")
async def test_a_connection_that_is_cut_as_its_job_ends_is_not_used_again(database_url):
    pool = engines.Pool(database_url, pool_size=1, max_overflow=0)
    try:
        await pool.run(lambda _: pool.cut_connections())
        assert await pool.run(lambda connection: connection.scalar(sa.text("SELECT 1"))) == 1
    finally:
        await pool.close()
