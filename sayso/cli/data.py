"""Work on the database itself, whichever kind it is."""

import contextlib
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from sayso import datadir
from sayso.adapters.store import database
from sayso.cli.output import say
from sayso.config import Settings
from sayso.runtime.core.errors import Conflict, Invalid, NotFound
from sayso.runtime.history import archive
from sayso.runtime.ports.store import Tx


def check_out_of_reach(settings: Settings, target: Path) -> None:
    """A copy of the conversations must not be saved where an agent can read it."""
    place = target.resolve()
    for name, workspace in settings.workspaces.items():
        if place.is_relative_to(workspace.path.resolve()) and not place.is_relative_to(
            settings.data_dir.resolve()
        ):
            raise Conflict(
                f"{target} is in the workspace {name}, where agents can read it. "
                "Choose another folder."
            )


def write_out(lines: Iterator[bytes], target: Path | None) -> None:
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
    with source.open("rb") as file, alone(settings) as tx:
        try:
            count = archive.import_(tx, file)
        except Invalid as error:
            raise Invalid(f"{source}: {error} Nothing was imported.") from None
    say(f"Imported {count} session{'s' * (count != 1)}.")


def revision(settings: Settings) -> str | None:
    if not settings.postgres:
        return database.revision(settings.database)
    from sayso.adapters.store.postgres import database as postgres

    datadir.require_moved(settings)
    return postgres.revision(settings.postgres)


def require_database(settings: Settings) -> str:
    if (found := revision(settings)) is None:
        place = "at database_url" if settings.postgres else f"in {settings.data_dir}"
        raise NotFound(f"There is no database {place}. Run `sayso serve` first.")
    return found


def beside_the_gateway(settings: Settings, *, write: bool) -> AbstractContextManager[Tx]:
    if require_database(settings) != database.REVISIONS[-1]:
        raise Conflict("The database is from an earlier version. `sayso serve` upgrades it.")
    if not settings.postgres:
        return database.transaction(settings.database, write=write)
    from sayso.adapters.store.postgres import database as postgres

    return postgres.transaction(settings.postgres, write=write)


@contextlib.contextmanager
def alone(settings: Settings) -> Iterator[Tx]:
    if settings.postgres:
        from sayso.adapters.store.postgres import database as postgres

        datadir.require_moved(settings)
        with postgres.alone(settings.postgres) as tx:
            yield tx
    else:
        with (
            datadir.occupy(settings, say),
            database.transaction(settings.database, write=True) as tx,
        ):
            yield tx
