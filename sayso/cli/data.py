"""Direct access to the SQLite or PostgreSQL database for commands, and import and export files."""

import contextlib
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from sayso import datadir
from sayso.adapters.store import database
from sayso.cli.output import say
from sayso.config import Settings
from sayso.runtime.admin import stored_settings
from sayso.runtime.core.errors import Conflict, Invalid, NotFound
from sayso.runtime.core.records import Agent
from sayso.runtime.history import archive
from sayso.runtime.ports.store import Tx
from sayso.wiring.stored_entries import combined


def check_outside_workspaces(settings: Settings, target: Path) -> None:
    """Refuse to save a copy of the conversations where an agent could read it."""
    resolved = target.resolve()
    for name, workspace in settings.workspaces.items():
        if resolved.is_relative_to(workspace.path.resolve()) and not resolved.is_relative_to(
            settings.data_dir.resolve()
        ):
            raise Conflict(
                f"{target} is in the workspace {name}, where agents can read it. "
                "Choose another folder."
            )


def write_out(lines: Iterator[bytes], target: Path | None) -> None:
    """Write lines to a new private file, or to standard output if `target` is None."""
    if target is None:
        sys.stdout.buffer.writelines(lines)
        return
    if target.exists():
        raise Conflict(f"{target} already exists. Choose another name.")
    target.touch(mode=0o600)
    with target.open("wb") as file:
        file.writelines(lines)
    say(f"Saved {target}.")


def import_(settings: Settings, source: Path) -> None:
    with source.open("rb") as file, exclusive_transaction(settings) as tx:
        try:
            count = archive.import_(tx, file)
        except Invalid as error:
            raise Invalid(f"{source}: {error} Nothing was imported.") from None
    say(f"Imported {count} session{'s' * (count != 1)}.")


def stored_agents(settings: Settings) -> list[Agent]:
    if not revision(settings):
        return []
    with shared_transaction(settings, write=False) as tx:
        return tx.agents.find(order="id")


def revision(settings: Settings) -> str | None:
    """Return the database's schema revision, or None if there is no database."""
    if not settings.postgres:
        return database.revision(settings.database)
    from sayso.adapters.store.postgres import database as postgres

    datadir.require_moved(settings)
    return postgres.revision(settings.postgres)


def require_database(settings: Settings) -> str:
    """Return the database's schema revision. Raises `NotFound` if there is no database."""
    if (found := revision(settings)) is None:
        place = "at database_url" if settings.postgres else f"in {settings.data_dir}"
        raise NotFound(f"There is no database {place}. Run `sayso serve` first.")
    return found


def shared_transaction(settings: Settings, *, write: bool) -> AbstractContextManager[Tx]:
    """Open a transaction that is safe while a gateway is running."""
    if require_database(settings) != database.REVISIONS[-1]:
        raise Conflict("The database is from an earlier version. `sayso serve` upgrades it.")
    if not settings.postgres:
        return database.transaction(settings.database, write=write)
    from sayso.adapters.store.postgres import database as postgres

    return postgres.transaction(settings.postgres, write=write)


def with_stored_entries(file: Settings) -> Settings:
    """Add the entries that were set in the console, as a gateway would."""
    if revision(file) != database.REVISIONS[-1]:
        return file
    with shared_transaction(file, write=False) as tx:
        entries = stored_settings.read(tx).entries
    return combined(file, entries, datadir.cipher(file)) if entries else file


@contextlib.contextmanager
def exclusive_transaction(settings: Settings) -> Iterator[Tx]:
    """Open a write transaction while no gateway is running, and keep any from starting."""
    if settings.postgres:
        from sayso.adapters.store.postgres import database as postgres

        datadir.require_moved(settings)
        with postgres.exclusive_transaction(settings.postgres) as tx:
            yield tx
    else:
        with (
            datadir.occupy(settings, say),
            database.transaction(settings.database, write=True) as tx,
        ):
            yield tx
