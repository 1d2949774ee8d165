"""The PostgreSQL database: reach it, check it, bring its schema up to date."""

import contextlib
from collections.abc import Iterator
from typing import cast

import psycopg
import sqlalchemy as sa
from psycopg.conninfo import conninfo_to_dict

from sayso.adapters.store import database
from sayso.adapters.store.database import UnusableDatabase
from sayso.adapters.store.postgres.sql import PostgresSql
from sayso.adapters.store.postgres.wire import Wire, connect
from sayso.adapters.store.rows import Tx
from sayso.adapters.store.schema import metadata
from sayso.runtime.errors import Conflict
from sayso.runtime.ports import store as port

_KEY = int.from_bytes(b"sayso")
# Each writing transaction holds this lock, one way or the other.
EXCLUSIVE = f"pg_advisory_xact_lock({_KEY})"
SHARED = f"pg_advisory_xact_lock_shared({_KEY})"
TURN = f"pg_advisory_xact_lock({_KEY + 1})"  # For the steps that `Tx.in_turn` puts off.
SNAPSHOT = "REPEATABLE READ READ ONLY"
NOW = "extract(epoch FROM clock_timestamp())::float8"

_TABLES = "SELECT tablename::text FROM pg_tables WHERE schemaname = current_schema()"
_LIVE = f"SELECT name FROM nodes WHERE expires_at > {NOW} ORDER BY name"
_OBSTACLE = """SELECT CASE
    WHEN current_setting('transaction_read_only')::bool THEN 'is read-only, as a standby is'
    WHEN NOT coalesce(has_schema_privilege(current_schema(), 'CREATE'), false)
        THEN 'does not let ' || current_user || ' create tables, as its owner could' END"""
_COLLATED = """SELECT table_name, column_name FROM information_schema.columns
    WHERE table_schema = current_schema() AND data_type = 'text' AND collation_name IS NULL"""


def label(url: str) -> str:
    """Names it, without its password."""
    try:
        given = conninfo_to_dict(url)
    except (psycopg.Error, ValueError):  # Its words may quote the password.
        raise UnusableDatabase(
            "database_url has an option that PostgreSQL does not know, or a % not written as %25."
        ) from None
    place = f"{given.get('host', 'this machine')}:{given.get('port', 5432)}"
    return f"PostgreSQL at {place}/{given.get('dbname', '')}".rstrip("/")


def trouble(url: str, error: Exception) -> str:
    reason = str(error).strip().partition("\n")[0].rpartition("failed: ")[2].rstrip(".")
    return f"{label(url)} cannot be used: {' '.join(reason.split())}."


@contextlib.contextmanager
def transaction(url: str, *, write: bool) -> Iterator[port.Tx]:
    """For commands that work on the database without being a node."""
    with _wire(url) as wire:
        (sql := PostgresSql()).begin(wire, "" if write else SNAPSHOT)
        if write:
            wire.fetch(f"SELECT {EXCLUSIVE}")
        yield Tx(sql)
        if wire.queue:
            wire.exchange()
        wire.fetch("COMMIT")


@contextlib.contextmanager
def alone(url: str) -> Iterator[port.Tx]:
    """Make it ready, and write with no node running. One that starts meanwhile waits."""
    prepare(url)
    with transaction(url, write=True) as tx:
        if names := ", ".join(name for [name] in cast(Tx, tx).sql.fetch(_LIVE)):
            raise Conflict(
                f"Sayso is running on {label(url)}: {names}. Stop every node first. "
                "One that was killed counts until its lease ends."
            )
        yield tx


def clear(tx: port.Tx) -> None:
    cast(Tx, tx).sql.change(f"TRUNCATE {', '.join(metadata.tables)}, fts, fts_sample")


def nodes(url: str) -> list[str]:
    """The names of those that hold a lease."""
    if revision(url) is None:
        return []
    with _wire(url) as wire:
        return [name for [name] in wire.fetch(_LIVE)]


def obstacle(url: str) -> str | None:
    """What would keep it from being set up, written or upgraded."""
    with _wire(url) as wire:
        return cast(str | None, wire.fetch(_OBSTACLE)[0][0])


def revision(url: str) -> str | None:
    """Look the database over without changing it. None if it holds nothing of ours yet."""
    with _wire(url) as wire:
        [[encoding]] = wire.fetch("SHOW server_encoding")
        if encoding != "UTF8":
            raise UnusableDatabase(
                f"{label(url)} is encoded in {encoding}. Create one with ENCODING 'UTF8'."
            )
        tables = {name for [name] in wire.fetch(_TABLES)}
        if not tables & {"alembic_version", *metadata.tables}:
            return None
        if not tables >= {"alembic_version", "runs", "outbox"}:
            raise UnusableDatabase(f"{label(url)} is not Sayso's database. Give it an empty one.")
        [[found]] = wire.fetch("SELECT max(version_num) FROM alembic_version")
    if found not in database.REVISIONS:
        raise UnusableDatabase(newer(url, found))
    return str(found)


def newer(url: str, found: str) -> str:
    return (
        f"{label(url)} was written by a newer Sayso (format {found}; this one knows up to "
        f"{database.REVISIONS[-1]}). It was left as it is. Upgrade Sayso on this node."
    )


def prepare(url: str) -> str | None:
    """Make it ready for use, also if others do so at once. Returns the format it upgraded from."""
    if revision(url) == database.REVISIONS[-1]:
        return None
    engine = sa.create_engine(
        "postgresql+psycopg://", creator=lambda: connect(url), poolclass=sa.NullPool
    )
    try:
        with engine.begin() as connection:
            connection.exec_driver_sql(f"SELECT {EXCLUSIVE}")
            if (found := revision(url)) == database.REVISIONS[-1]:
                return None
            if found:
                _require_no_nodes(connection, url, found)
            database.upgrade(connection)
            _order_by_bytes(connection)
    except sa.exc.DBAPIError as error:
        reason = str(error.orig).partition("\n")[0]
        raise UnusableDatabase(
            f"{label(url)} could not be set up, and is unchanged: {reason}."
        ) from error
    return found


def _require_no_nodes(connection: sa.Connection, url: str, found: str) -> None:
    if names := ", ".join(connection.exec_driver_sql(_LIVE).scalars()):
        raise UnusableDatabase(
            f"{label(url)} is in format {found} and this Sayso needs {database.REVISIONS[-1]}, "
            f"but older nodes are still running: {names}. Stop them, then start this one."
        )


def _order_by_bytes(connection: sa.Connection) -> None:
    """As SQLite does, whatever the server's locale. Ids and prefixes are compared that way."""
    for table, column in connection.exec_driver_sql(_COLLATED).all():
        if table in metadata.tables:
            connection.exec_driver_sql(
                f'ALTER TABLE "{table}" ALTER "{column}" TYPE text COLLATE "C"'
            )


@contextlib.contextmanager
def _wire(url: str) -> Iterator[Wire]:
    label(url)  # It refuses an address that cannot be read.
    try:
        with contextlib.closing(Wire(url)) as wire:
            yield wire
    except psycopg.Error as error:
        raise UnusableDatabase(trouble(url, error)) from None
