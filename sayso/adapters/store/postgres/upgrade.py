"""Checks a PostgreSQL database's format, and migrates it.

A migration that sets `additive = True` only adds things that older nodes can ignore, so it is
applied while they are serving. Any other migration needs every node to be stopped.
"""

import itertools
import time

import psycopg
import sqlalchemy as sa

from sayso.adapters.store import database
from sayso.adapters.store.database import UnusableDatabase
from sayso.adapters.store.postgres import engines
from sayso.adapters.store.postgres.sql import NOW
from sayso.adapters.store.schema import metadata

# A joining node takes this lock in shared mode. Work that needs all nodes to be stopped takes it
# exclusively.
JOIN_LOCK = int.from_bytes(b"sayso")
_MIGRATION_LOCK = JOIN_LOCK + 2  # This lets only one process migrate at a time.
ONLINE_SECONDS = 60  # How long an online migration keeps trying to get its table locks.

_LIVE = f"SELECT name FROM nodes WHERE expires_at > {NOW} ORDER BY name"
_TABLES = "SELECT tablename::text FROM pg_tables WHERE schemaname = current_schema()"
_UNCOLLATED_COLUMNS = """SELECT table_name::text, column_name::text FROM information_schema.columns
    WHERE table_schema = current_schema() AND data_type = 'text' AND collation_name IS NULL"""


def live_nodes(connection: sa.Connection) -> list[str]:
    """Return the names of the nodes that hold a lease."""
    return list(connection.exec_driver_sql(_LIVE).scalars())


def stored_format(connection: sa.Connection, url: str) -> str | None:
    """Return the database's format, which may be newer than ours, or None if it has no tables."""
    if (encoding := connection.exec_driver_sql("SHOW server_encoding").scalar()) != "UTF8":
        raise UnusableDatabase(
            f"{engines.label(url)} is encoded in {encoding}. Create one with ENCODING 'UTF8'."
        )
    tables = set(connection.exec_driver_sql(_TABLES).scalars())
    if not tables & {"alembic_version", *metadata.tables}:
        return None
    if not tables >= {"alembic_version", "runs", "outbox"}:
        raise UnusableDatabase(
            f"{engines.label(url)} is not Sayso's database. Give it an empty one."
        )
    return str(connection.exec_driver_sql("SELECT max(version_num) FROM alembic_version").scalar())


def too_new(url: str, found: str | None) -> UnusableDatabase:
    return UnusableDatabase(
        f"{engines.label(url)} was written by a newer Sayso (format {found}; this one knows up to "
        f"{database.REVISIONS[-1]}). It was left as it is. Upgrade Sayso on this node."
    )


def require_compatible(connection: sa.Connection, url: str) -> None:
    """Raise unless this version can use the database. That holds until the transaction ends."""
    connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock_shared({JOIN_LOCK})")
    oldest = connection.exec_driver_sql("SELECT oldest_format FROM schema_compatibility").scalar()
    if str(oldest) > database.REVISIONS[-1]:
        raise too_new(url, stored_format(connection, url))


def migrate(engine: sa.Engine, url: str) -> str | None:
    """Migrate the database, safely even if other processes try too. Return the previous format."""
    with engine.connect() as connection:
        if not _is_behind(connection, url):
            return None
        connection.rollback()
        # Poll for the lock instead of waiting for it. A concurrent index build would wait for our
        # open transaction, which would be a deadlock.
        while not connection.exec_driver_sql(
            f"SELECT pg_try_advisory_xact_lock({_MIGRATION_LOCK})"
        ).scalar():
            connection.rollback()
            time.sleep(0.1)
        if not _is_behind(connection, url):
            return None
        found = stored_format(connection, url)
        if found and found >= _oldest_compatible_format():
            _migrate_online(engine, connection)
        else:
            _migrate_offline(connection, url, found)
        connection.commit()
    return found


def _is_behind(connection: sa.Connection, url: str) -> bool:
    if (found := stored_format(connection, url)) is None or found < database.REVISIONS[-1]:
        return True
    require_compatible(connection, url)
    return False


def _oldest_compatible_format() -> str:
    """Return the revision of the newest migration that is not additive."""
    from alembic.script import ScriptDirectory

    newest_first = ScriptDirectory(str(database.MIGRATIONS)).walk_revisions()
    return next(
        script.revision for script in newest_first if not getattr(script.module, "additive", False)
    )


def _migrate_offline(connection: sa.Connection, url: str, found: str | None) -> None:
    """Apply all migrations in one transaction, which requires that no node is running."""
    connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({JOIN_LOCK})")
    if found and (names := ", ".join(live_nodes(connection))):
        raise UnusableDatabase(
            f"{engines.label(url)} is in format {found} and this Sayso needs "
            f"{database.REVISIONS[-1]}, but older nodes are still running: {names}. "
            "Stop them, then start this one."
        )
    database.upgrade(connection)
    _order_by_bytes(connection)
    connection.exec_driver_sql("DELETE FROM schema_compatibility")
    oldest = (_oldest_compatible_format(),)
    connection.exec_driver_sql("INSERT INTO schema_compatibility VALUES ($1)", oldest)


def _migrate_online(engine: sa.Engine, lock_holder: sa.Connection) -> None:
    """Apply each migration in its own transaction, on a second connection.

    All queries on a table queue behind a statement that is waiting to alter that table. So such a
    statement waits only briefly, and its migration is then retried.
    """
    lock_holder.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
    deadline = time.monotonic() + ONLINE_SECONDS
    for tries in itertools.count(1):
        try:
            with engine.connect() as connection:
                sa.event.listen(connection, "begin", _limit_lock_waits)
                database.upgrade(
                    connection,
                    transaction_per_migration=True,
                    on_version_apply=lambda ctx, **_: _order_by_bytes(ctx.connection),
                )
                return
        except sa.exc.DBAPIError as error:
            waited = (psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected)
            if not isinstance(error.orig, waited) or time.monotonic() > deadline:
                raise
        time.sleep(min(0.1 * tries, 2))


def _limit_lock_waits(connection: sa.Connection) -> None:
    connection.connection.cursor().execute("SELECT set_config('lock_timeout', '200ms', true)")


def _order_by_bytes(connection: sa.Connection) -> None:
    """Make text columns sort by bytes, as in SQLite. Comparisons of ids and prefixes rely on it."""
    for table, column in connection.exec_driver_sql(_UNCOLLATED_COLUMNS).all():
        if table in metadata.tables:
            connection.exec_driver_sql(
                f'ALTER TABLE "{table}" ALTER "{column}" TYPE text COLLATE "C"'
            )
