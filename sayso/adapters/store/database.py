"""The SQLite database file: connecting, checking, migrating, backing up and purging."""

import contextlib
import os
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from sayso.adapters.store import schema
from sayso.adapters.store.rows import CHANGED, Values
from sayso.adapters.store.transaction import Tx
from sayso.runtime.core.errors import Conflict, RowLocked
from sayso.runtime.core.faults import Fatal
from sayso.runtime.ports import store as port

MIGRATIONS = Path(__file__).with_name("migrations")
# Read from the file names, because Alembic is slow to import and is needed only for a migration.
REVISIONS = sorted(path.name[:4] for path in (MIGRATIONS / "versions").glob("[0-9]*.py"))
# A larger file is not checked in full, which would delay every start.
FULL_CHECK_BYTES = 256 * 2**20


class UnusableDatabase(Fatal):
    """The database cannot be used, and is unchanged. The message says why, and what to do."""


def connect(path: Path) -> sa.Connection:
    """Open a connection in autocommit mode. Callers begin and end transactions through `driver`."""
    engine = sa.create_engine(
        sa.URL.create("sqlite", database=str(path)),
        isolation_level="AUTOCOMMIT",
        poolclass=sa.NullPool,
        hide_parameters=True,
        connect_args={"check_same_thread": False, "timeout": 5},
    )
    connection = engine.connect()
    for setting in (
        "journal_mode = WAL",
        "synchronous = FULL",
        "fullfsync = ON",
        "secure_delete = ON",
    ):
        driver(connection).execute(f"PRAGMA {setting}")
    return connection


def driver(connection: sa.Connection) -> sqlite3.Connection:
    return cast(sqlite3.Connection, connection.connection.driver_connection)


class SqliteSql:
    """The `Sql` interface on one SQLite connection."""

    is_sole_writer, stripe = True, 0
    # Compiled statements are cached by dialect, so all connections share this one.
    dialect: sa.Dialect = sqlite.dialect()

    def __init__(self, connection: sa.Connection) -> None:
        self._raw = driver(connection)

    def fetch(self, text: str, values: Values = (), table: sa.Table | None = None) -> list[Any]:
        return self._raw.execute(text, values).fetchall()

    def change(self, text: str, values: Values = ()) -> int:
        return self._raw.execute(text, values).rowcount

    def insert(self, text: str, each: list[Values], table: sa.Table) -> None:
        self._raw.executemany(text, each)

    def change_one(self, text: str, values: Values, table: sa.Table) -> None:
        if not self._raw.execute(text, values).rowcount:
            raise Conflict(CHANGED)

    def lock(self, name: str, *, shared: bool = False) -> None:
        """Do nothing, because an SQLite writer already locks the whole database."""

    def locked(self, target: str) -> RowLocked:
        return RowLocked(target)

    def undo(self) -> None:
        self._raw.execute("ROLLBACK TO job")


@contextlib.contextmanager
def transaction(path: Path, *, write: bool) -> Iterator[port.Tx]:
    """Open one transaction on the file, for commands that run without an engine."""
    with connect(path) as connection:
        try:
            driver(connection).execute("BEGIN IMMEDIATE" if write else "BEGIN")
            with driver(connection):
                yield Tx(SqliteSql(connection))
        except sqlite3.OperationalError as error:
            raise UnusableDatabase(f"{path} cannot be used: {error}.") from error


def revision(path: Path, *, thorough: bool = False) -> str | None:
    """Check the file without changing it, and return its format, or None if it is empty."""
    if not path.exists():
        return None
    try:
        with contextlib.closing(read_only(path)) as database:
            tables = {name for [name] in database.execute("SELECT name FROM sqlite_master")}
            if thorough and path.stat().st_size <= FULL_CHECK_BYTES:
                _check_pages(database)
            if not tables:
                return None
            if "alembic_version" not in tables:
                raise UnusableDatabase(f"{path} is not Sayso's database. Choose another data_dir.")
            [found] = database.execute("SELECT max(version_num) FROM alembic_version").fetchone()
    except sqlite3.OperationalError as error:
        raise UnusableDatabase(f"{path} cannot be read: {error}.") from error
    except sqlite3.DatabaseError as error:
        advice = "It was left as it is. Run `sayso restore`, or move it away to start afresh"
        raise UnusableDatabase(f"{path} is damaged: {error}. {advice}.") from error
    if found not in REVISIONS:
        raise UnusableDatabase(
            f"{path} was written by a newer Sayso (format {found}; this one knows up to "
            f"{REVISIONS[-1]}). It was left as it is. Upgrade Sayso, or restore an older backup."
        )
    return str(found)


def prepare(path: Path) -> Path | None:
    """Create or migrate the database. Return the path of the backup made before a migration."""
    found = revision(path, thorough=True)
    if found == REVISIONS[-1]:
        return None
    saved = None
    if found:
        saved = path.parent / "backups" / f"sayso-{found}-{time.strftime('%Y%m%d-%H%M%S')}.db"
        saved.parent.mkdir(mode=0o700, exist_ok=True)
        backup(path, saved)
    path.touch(mode=0o600)
    migrate(path)
    return saved


def migrate(path: Path) -> None:
    """Bring the file to the newest format, in one transaction."""
    if (found := revision(path)) == REVISIONS[-1]:
        return
    try:
        _change_schema(path, upgrade if found else _create)
    except Exception as error:
        reason = getattr(error, "orig", error)
        raise UnusableDatabase(
            f"{path} could not be upgraded, and is unchanged: {reason}"
        ) from error


def backup(path: Path, target: Path) -> None:
    """Write a consistent, checked copy atomically. The gateway may keep writing meanwhile."""
    partial = target.with_name(target.name + ".partial")
    partial.unlink(missing_ok=True)
    partial.touch(mode=0o600)
    try:
        with contextlib.closing(read_only(path)) as database:
            database.execute("VACUUM INTO ?", (str(partial),))
        with contextlib.closing(read_only(partial)) as copy:
            _check_pages(copy)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    except sqlite3.Error as error:
        raise UnusableDatabase(f"{path} could not be copied to {target}: {error}.") from error
    finally:
        partial.unlink(missing_ok=True)


def put_aside(path: Path, why: str) -> Path:
    """Move the database into a new folder under `backups/`, and return that folder."""
    folder = new_folder_aside(path.parent, why)
    move_files(path, folder)
    return folder


def new_folder_aside(data_dir: Path, why: str) -> Path:
    """Create a folder under `backups/` that is named by the reason `why` and the date."""
    (backups := data_dir / "backups").mkdir(mode=0o700, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=f"{why}-{time.strftime('%Y%m%d')}-", dir=backups))


def move_files(path: Path, folder: Path) -> None:
    """Move a database, which may be damaged, together with its write-ahead log."""
    for suffix in ("", "-wal", "-shm"):
        if (file := Path(f"{path}{suffix}")).exists():
            shutil.move(file, folder / file.name)


def purge(path: Path) -> None:
    """Remove all traces of deleted text from a database file that is not in use."""
    try:
        rewrite_file(path)
        with contextlib.closing(sqlite3.connect(path)) as database:
            # This empties the write-ahead log and removes it.
            database.execute("PRAGMA journal_mode = DELETE")
    except sqlite3.Error as error:
        raise UnusableDatabase(f"{path} could not be rewritten: {error}.") from error


def rewrite_file(path: Path) -> None:
    """Rebuild the file from its live rows. `empty_log` then overwrites the old pages.

    `secure_delete` is not enough: rows that moved between pages leave copies behind, and the
    search index keeps deleted words until its segments are merged.
    """
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("PRAGMA secure_delete = ON")
        indexes = (
            "SELECT name FROM sqlite_master WHERE name IN ('fts', 'fts_messages', 'fts_audit')"
        )
        for [name] in database.execute(indexes).fetchall():
            database.execute(f"INSERT INTO {name} ({name}) VALUES ('optimize')")
        database.execute("VACUUM")


def empty_log(path: Path) -> bool:
    """Checkpoint the write-ahead log and truncate it. Return False if a reader prevents that."""
    with contextlib.closing(sqlite3.connect(path, timeout=0.1)) as database:
        return not database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]


def read_only(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)


def _check_pages(database: sqlite3.Connection) -> None:
    [verdict] = database.execute("PRAGMA quick_check(1)").fetchone()
    if verdict != "ok":
        raise sqlite3.DatabaseError(" ".join(verdict.split()))


def _change_schema(path: Path, change: Callable[[sa.Connection], None]) -> None:
    """Apply a schema change in one transaction."""
    with connect(path) as connection:
        connection.begin()  # Alembic does not commit a transaction that it did not begin.
        driver(connection).execute("BEGIN IMMEDIATE")
        with driver(connection):
            change(connection)


def _create(connection: sa.Connection) -> None:
    """Create the current schema in an empty file, and mark it as the newest format.

    This is Alembic's recipe for a new database: `create_all`, and then `stamp`. The stamp is
    written by hand, because importing Alembic would keep 8 MiB in a new gateway's memory. A test
    checks that the result equals what Alembic's migrations make.
    """
    schema.metadata.create_all(connection, checkfirst=False)
    for statement in schema.FTS5:
        connection.exec_driver_sql(statement)
    connection.exec_driver_sql(
        "CREATE TABLE alembic_version (version_num VARCHAR(32) NOT NULL, "
        "CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num))"
    )
    connection.exec_driver_sql("INSERT INTO alembic_version VALUES (?)", (REVISIONS[-1],))


def upgrade(connection: sa.Connection, **options: Any) -> None:
    """Run the pending migrations. `options` are passed to Alembic's `context.configure`."""
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection, "options": options})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(config, "head")
