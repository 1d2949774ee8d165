"""Between SQLite and PostgreSQL: `sayso move`, and a backup, which is always a SQLite file."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from sayso import datadir
from sayso.adapters import copying
from sayso.adapters.store import database
from sayso.adapters.store.database import UnusableDatabase
from sayso.adapters.store.postgres import database as postgres
from sayso.cli.output import say
from sayso.config import Settings
from sayso.runtime.errors import Conflict, Invalid, NotFound
from sayso.runtime.ports.store import Tx


def move(settings: Settings) -> None:
    if not (url := settings.postgres):
        raise Invalid("Set database_url to an empty PostgreSQL database, then run this again.")
    path, label = settings.database, postgres.label(url)
    if database.revision(path) is None:
        raise NotFound(f"There is nothing to move: {settings.data_dir} holds no SQLite database.")
    if datadir.locked(settings):
        raise Conflict(f"Sayso is running on {path}. Stop it, then run this again.")
    with datadir.occupy(settings, say):
        with (
            _or_else(f"{path} is still the database. Run this again when that is put right."),
            database.transaction(path, write=True) as source,  # So that no command writes to it.
            postgres.alone(url) as target,
        ):
            if copying.empty(target):
                say(f"Copying {path} to {label}.")
                copying.verified(source, target)
            elif copying.difference(source, target):  # If none, a move was cut off at its end.
                raise Conflict(f"{label} already holds data. Give it an empty database.")
            lines = copying.summary(target)
        aside = database.put_aside(path, "moved")
    say("\n".join(lines))
    say(f"Moved. The SQLite database is no longer used, and is kept in {aside}.")


def backup(source: Tx, target: Path) -> None:
    with tempfile.TemporaryDirectory(prefix=f"{target.name}.partial-", dir=target.parent) as folder:
        database.prepare(partial := Path(folder, "sayso.db"))
        with database.transaction(partial, write=True) as copy:
            copying.verified(source, copy)
        database.backup(partial, target)


def restore(settings: Settings, url: str, source: Path) -> Path | None:
    """Returns the backup of what it replaced."""
    datadir.create(settings)
    aside = None
    with (
        _or_else("Nothing was restored."),
        tempfile.TemporaryDirectory(dir=settings.data_dir) as folder,
        postgres.alone(url) as target,
    ):
        database.backup(source, upgraded := Path(folder, "sayso.db"))
        database.prepare(upgraded)
        if not copying.empty(target):
            (backups := settings.data_dir / "backups").mkdir(exist_ok=True)
            aside = Path(tempfile.mkdtemp(prefix=time.strftime("replaced-%Y%m%d-"), dir=backups))
            backup(target, aside / "sayso.db")
            postgres.clear(target)
        with database.transaction(upgraded, write=False) as saved:
            copying.verified(saved, target)
    return aside


@contextlib.contextmanager
def _or_else(outcome: str) -> Iterator[None]:
    try:
        yield
    except UnusableDatabase as error:
        raise UnusableDatabase(f"{error} {outcome}") from None
