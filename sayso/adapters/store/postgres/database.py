"""Access to a PostgreSQL database from outside the cluster: for commands, and before joining."""

import contextlib
from collections.abc import Iterator
from typing import cast

import psycopg
import sqlalchemy as sa

from sayso.adapters.store import database
from sayso.adapters.store.database import UnusableDatabase
from sayso.adapters.store.postgres import engines, upgrade
from sayso.adapters.store.postgres.engines import label as label
from sayso.adapters.store.postgres.sql import READ_WRITE, SNAPSHOT, PostgresSql
from sayso.adapters.store.schema import metadata
from sayso.adapters.store.transaction import Tx
from sayso.runtime.audit import chain
from sayso.runtime.core.errors import Conflict
from sayso.runtime.ports import store as port

_OBSTACLE = """SELECT CASE
    WHEN current_setting('transaction_read_only')::bool THEN 'is read-only, as a standby is'
    WHEN NOT coalesce(has_schema_privilege(current_schema(), 'CREATE'), false)
        THEN 'does not let ' || current_user || ' create tables, as its owner could' END"""
_WRITE_SETTINGS = """SELECT set_config('lock_timeout', '5s', true),
    CASE current_setting('synchronous_commit')
        WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END"""


@contextlib.contextmanager
def transaction(url: str, *, write: bool) -> Iterator[port.Tx]:
    """Open one transaction, which may run while nodes are running.

    Before a read, queued audit entries are linked into the chain, so that the read sees them all.
    """
    with _connect(url) as connection:
        tx = Tx(sql := PostgresSql())
        if write:
            sql.begin(connection, READ_WRITE)
            upgrade.require_compatible(connection, url)
            sql.fetch(_WRITE_SETTINGS)
        else:
            sql.begin(connection, READ_WRITE)
            if tx.audit_queue.count():
                sql.fetch(_WRITE_SETTINGS)
                chain.link_queued(tx)
            sql.commit()
            sql.begin(connection, SNAPSHOT)
        yield tx
        sql.commit()


@contextlib.contextmanager
def exclusive_transaction(url: str) -> Iterator[port.Tx]:
    """Migrate the database and open a write transaction, which requires that no node is running.

    A node that starts in the meantime waits for the transaction to end.
    """
    prepare(url)
    revision(url)
    with _connect(url) as connection:
        (sql := PostgresSql()).begin(connection, READ_WRITE)
        sql.fetch(f"SELECT pg_advisory_xact_lock({upgrade.JOIN_LOCK})")
        sql.fetch(_WRITE_SETTINGS)
        if names := ", ".join(upgrade.live_nodes(connection)):
            raise Conflict(
                f"Sayso is running on {label(url)}: {names}. Stop every node first. "
                "One that was killed counts until its lease ends."
            )
        chain.link_queued(tx := Tx(sql))
        yield tx
        sql.commit()


def clear(tx: port.Tx) -> None:
    tables = ", ".join([*metadata.tables, "fts", "fts_sample", "commit_marks"])
    cast(Tx, tx).sql.change(f"TRUNCATE {tables}")


def nodes(url: str) -> list[str]:
    """Return the names of the nodes that hold a lease."""
    with _connect(url) as connection:
        return upgrade.live_nodes(connection) if upgrade.stored_format(connection, url) else []


def obstacle(url: str) -> str | None:
    """Describe anything that would prevent creating, writing or upgrading the database."""
    with _connect(url) as connection:
        return cast(str | None, connection.exec_driver_sql(_OBSTACLE).scalar())


def revision(url: str) -> str | None:
    """Return the database's format, or None if it is empty. Raises if the format is too new.

    A node can run on a newer format that only adds things, but a backup would leave those out.
    """
    if (found := stored_format(url)) and found not in database.REVISIONS:
        raise upgrade.too_new(url, found)
    return found


def stored_format(url: str) -> str | None:
    with _connect(url) as connection:
        return upgrade.stored_format(connection, url)


def prepare(url: str) -> str | None:
    """Create or migrate the schema. Return the format that it was upgraded from, if any."""
    stored_format(url)  # This raises a clear error if the server cannot be reached.
    engine = engines.blocking_engine(url, poolclass=sa.NullPool, isolation_level="READ COMMITTED")
    try:
        return upgrade.migrate(engine, url)
    except sa.exc.DBAPIError as error:
        reason = str(error.orig).partition("\n")[0]
        raise UnusableDatabase(
            f"{label(url)} could not be set up, and its data is unchanged: {reason}."
        ) from error


@contextlib.contextmanager
def _connect(url: str) -> Iterator[sa.Connection]:
    engine = engines.blocking_engine(url, poolclass=sa.NullPool)
    try:
        with engine.connect() as connection:
            yield connection
    except (psycopg.Error, sa.exc.DBAPIError) as error:
        raise UnusableDatabase(engines.describe_error(url, error)) from None
