"""`sayso backup` and `sayso restore`. A backup is one SQLite file, whichever database is in use."""

import contextlib
import filecmp
import os
import shutil
import sqlite3
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from sayso import datadir
from sayso.adapters import backup_files, database_copy, stored_secrets
from sayso.adapters.backups import LocalBackups, working_copy
from sayso.adapters.knowledge import indexer
from sayso.adapters.store import database
from sayso.adapters.store.database import UnusableDatabase
from sayso.cli import data
from sayso.cli.output import say
from sayso.config import Settings
from sayso.runtime.admin import restore_review
from sayso.runtime.core.encryption import Cipher
from sayso.runtime.core.errors import Conflict, NotFound
from sayso.runtime.ports.store import Tx, get_preference

LISTED = 20


def backup(settings: Settings, target: Path) -> None:
    found = data.require_database(settings)
    if target.is_dir():
        target /= f"sayso-{time.strftime('%Y%m%d-%H%M%S')}.db"
    if target.exists():
        raise Conflict(f"{target} already exists. Choose another name.")
    if not target.parent.is_dir():
        raise NotFound(f"There is no folder {target.parent}.")
    root = settings.data_dir / "workspaces"
    if target.parent.resolve().is_relative_to(root.resolve()):
        raise Conflict(f"A backup holds {root}, so it cannot be written there.")
    with tempfile.TemporaryDirectory(prefix=f"{target.name}.partial-", dir=target.parent) as folder:
        partial = Path(folder, "sayso.db")
        if settings.postgres:
            with data.beside_the_gateway(settings, write=False) as tx:
                _to_sqlite(tx, partial)
        else:
            database.backup(settings.database, partial)
        if found != database.REVISIONS[-1] or not _all_encrypted(settings):
            stored_secrets.encrypt_copy(partial, datadir.cipher(settings))
        try:
            count, unreadable = backup_files.pack(partial, root)
        except sqlite3.Error as error:
            raise UnusableDatabase(f"{target} could not be written: {error}.") from error
        partial.replace(target)
    say(f"Saved {target}, with the database and {count:,} file{'s' * (count != 1)}.")
    _list("These could not be read, and are not in it:", [ascii(path) for path in unreadable])
    named = [f"{name}: {workspace.path}" for name, workspace in settings.workspaces.items()]
    _list("Named workspaces are your own folders, and are not in it:", named)
    key = settings.data_dir / datadir.KEY_FILE
    say(f"Its secrets are encrypted. Keep a copy of {key} in another place.")


def _all_encrypted(settings: Settings) -> bool:
    """They are not if another command has upgraded the database, and no gateway has run since."""
    with data.beside_the_gateway(settings, write=False) as tx:
        return bool(get_preference(tx, stored_secrets.FINGERPRINT))


def restore(settings: Settings, source: Path, *, replace_files: bool = False) -> None:
    if database.revision(source, thorough=True) is None:
        raise NotFound(f"{source} is not a backup: it is missing or empty.")
    cipher, backups = datadir.cipher(settings), LocalBackups(settings.data_dir)
    with _stopped(settings) as server, backups.scratch() as scratch:
        fresh, root = scratch / "sayso.db", (workspaces := settings.data_dir / "workspaces")
        if has_files := backup_files.held_in(source):
            backup_files.unpack(source, root := scratch / "workspaces")
        working_copy(source, fresh)
        replaced = _snapshot(settings, server, scratch / "replaced.db")
        try:
            report, lost, people = _make_safe(fresh, replaced, root, cipher)
        except ValueError:  # A damaged row may be the very reason for this restore.
            report, lost, people = _make_safe(fresh, None, root, cipher)
        database.purge(fresh)
        if server:
            _to_postgres(fresh, server)
        aside = database.new_folder_aside(settings.data_dir, "replaced")
        changed = []
        if has_files:
            if replace_files:
                _add_missing(workspaces, aside / "workspaces")
            changed = _add_missing(root, workspaces)
            os.sync()
        if server is None:
            database.move_files(settings.database, aside)
            fresh.rename(settings.database)
        elif replaced:
            shutil.move(replaced, aside / "sayso.db")
    backups.encrypt(cipher)
    with contextlib.suppress(OSError):
        aside.rmdir()  # If there was nothing to replace.
    say(f"Restored {source}." + f" What it replaced is in {aside}." * aside.exists())
    if not has_files:
        say("It is from an earlier version and holds no files, so the workspaces are as they were.")
    _list(
        "These files have changed since the backup, and were left as they are. "
        "`sayso restore --replace-files` puts the backup's in their place:",
        [ascii(name) for name in changed[:LISTED]]
        + [f"and {len(changed) - LISTED:,} more"] * (len(changed) > LISTED),
    )
    _list("", report.notes)
    _list(
        f"The key in {settings.data_dir / datadir.KEY_FILE} is not this backup's. "
        "Put the right one there and restore again, or renew these:",
        lost,
    )
    if not report.informed:
        for name, channel in settings.channels.items():
            people += [
                f"{name}:{user}: by the settings" for user in (*channel.admins, *channel.allow)
            ]
        _list(
            "No later database says whose access has ended since the backup. Besides the admin "
            "token, these have access now. Check them with `sayso people` and `sayso token`:",
            people,
        )


def reset_key(settings: Settings) -> None:
    cipher = datadir.cipher(settings)
    data.require_database(settings)
    with data.alone(settings) as tx:
        lost = stored_secrets.adopt(tx, cipher)
    _list("These were given up, and must be renewed:", lost)
    say(f"All stored secrets are now under the key in {settings.data_dir / datadir.KEY_FILE}.")


@contextlib.contextmanager
def _stopped(settings: Settings) -> Iterator[Tx | None]:
    """Keep gateways from running. With PostgreSQL, it gives a transaction there."""
    if not settings.postgres:
        with datadir.lock(settings):
            yield None
        return
    from sayso.adapters.store.postgres import database as postgres

    with postgres.alone(settings.postgres) as tx:
        yield tx


def _make_safe(
    fresh: Path, replaced: Path | None, root: Path, cipher: Cipher
) -> tuple[restore_review.Report, list[str], list[str]]:
    """Returns the report, the secrets that must be renewed, and who has access."""
    with contextlib.ExitStack() as stack:
        tx = stack.enter_context(database.transaction(fresh, write=True))
        old = stack.enter_context(database.transaction(replaced, write=False)) if replaced else None
        report = restore_review.prepare(tx, old, root)
        indexer.clear_stale(tx)
        return report, stored_secrets.adopt(tx, cipher), restore_review.access(tx)


def _snapshot(settings: Settings, server: Tx | None, target: Path) -> Path | None:
    """A copy of the database that is being replaced. None if there is none, or it is damaged."""
    if server:
        if database_copy.empty(server):
            return None
        _to_sqlite(server, target)
        return target
    with contextlib.suppress(UnusableDatabase):
        if database.revision(settings.database):
            working_copy(settings.database, target)
            return target
    return None


def _to_sqlite(source: Tx, target: Path) -> None:
    database.prepare(target)
    with database.transaction(target, write=True) as copy:
        database_copy.verified(source, copy)


def _to_postgres(source: Path, server: Tx) -> None:
    from sayso.adapters.store.postgres import database as postgres

    postgres.clear(server)
    with database.transaction(source, write=False) as saved:
        database_copy.verified(saved, server)


def _add_missing(source: Path, target: Path) -> list[str]:
    """Move over whatever `target` lacks. Returns the paths that it has with other contents."""
    changed, waiting = [], [Path()]
    while waiting:
        for path in sorted((source / waiting.pop()).iterdir()):
            there = target / (inner := path.relative_to(source))
            if not os.path.lexists(there):
                target.mkdir(mode=0o700, exist_ok=True)
                shutil.move(path, there)
            elif stat.S_ISDIR(path.lstat().st_mode) and stat.S_ISDIR(there.lstat().st_mode):
                waiting.append(inner)
            elif not _same(path, there):
                changed.append(str(inner))
    return changed


def _same(one: Path, other: Path) -> bool:
    if one.is_symlink() or other.is_symlink():
        return one.is_symlink() and other.is_symlink() and one.readlink() == other.readlink()
    with contextlib.suppress(PermissionError):
        return filecmp.cmp(one, other)
    return False


def _list(heading: str, lines: list[str]) -> None:
    if lines:
        say("\n".join(filter(None, [heading, *(f"- {line}" for line in lines)])))
