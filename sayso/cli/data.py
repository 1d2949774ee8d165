"""The commands that work on the data folder."""

import asyncio
import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from sayso import datadir
from sayso.adapters.store import database
from sayso.cli.failure import say
from sayso.config import Settings
from sayso.runtime import archive, tokens
from sayso.runtime.errors import Conflict, Invalid, NotFound
from sayso.runtime.ports.store import Tx


def login(settings: Settings) -> None:
    from sayso.web.auth import sign_in_link

    with beside_the_gateway(settings, write=True) as tx:
        token = tokens.issue(tx, tokens.ADMIN, "link")
    say(sign_in_link(settings.server.public_url or settings.server.url(), token))


def backup(settings: Settings, target: Path) -> None:
    _require_database(settings)
    if target.is_dir():
        target /= f"sayso-{time.strftime('%Y%m%d-%H%M%S')}.db"
    if target.exists():
        raise Conflict(f"{target} already exists. Choose another name.")
    database.backup(settings.database, target)
    say(f"Saved {target}. The files in {settings.data_dir / 'workspaces'} are not in it.")


def restore(settings: Settings, source: Path) -> None:
    if database.revision(source, thorough=True) is None:
        raise NotFound(f"{source} is not a backup: it is missing or empty.")
    with datadir.lock(settings):
        aside = database.restore(settings.database, source)
    say(f"Restored {source}." + (f" The database that it replaced is in {aside}." if aside else ""))


def export(settings: Settings, target: Path | None, session_ids: list[str] | None) -> None:
    with beside_the_gateway(settings, write=False) as tx:
        write_out(archive.export(tx, session_ids), target)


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
    with source.open("rb") as file, datadir.occupy(settings, say):
        try:
            with database.transaction(settings.database, write=True) as tx:
                count = archive.import_(tx, file)
        except Invalid as error:
            raise Invalid(f"{source}: {error} Nothing was imported.") from None
    say(f"Imported {count} session{'s' * (count != 1)}.")


def erase(settings: Settings, person_id: str) -> None:
    """Through the running gateway, which has to stop the person's runs and withdraw their cards."""
    from sayso.cli.remote import Remote

    async def ask() -> dict[str, int]:
        async with Remote.of(settings) as remote:
            return dict(await remote.call("DELETE", f"/api/v1/people/{quote(person_id, safe='')}"))

    counts = [f"{number} {what}" for what, number in asyncio.run(ask()).items()]
    say(f"Erased: {', '.join(counts)}." if counts else f"Nothing of {person_id} was stored.")


def _require_database(settings: Settings) -> str:
    if (found := database.revision(settings.database)) is None:
        raise NotFound(f"There is no database in {settings.data_dir}. Run `sayso serve` first.")
    return found


@contextlib.contextmanager
def beside_the_gateway(settings: Settings, *, write: bool) -> Iterator[Tx]:
    if _require_database(settings) != database.REVISIONS[-1]:
        raise Conflict("The database is from an earlier version. `sayso serve` upgrades it.")
    with database.transaction(settings.database, write=write) as tx:
        yield tx
