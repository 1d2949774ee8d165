"""`sayso backup`, `sayso restore` and `sayso reset-key`.

A backup is one SQLite file, whichever database is in use.
"""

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
            with data.shared_transaction(settings, write=False) as tx:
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
    _print_list("These could not be read, and are not in it:", [ascii(path) for path in unreadable])
    named = [f"{name}: {workspace.path}" for name, workspace in settings.workspaces.items()]
    _print_list("Named workspaces are your own folders, and are not in it:", named)
    key = settings.data_dir / datadir.KEY_FILE
    say(f"Its secrets are encrypted. Keep a copy of {key} in another place.")


def _all_encrypted(settings: Settings) -> bool:
    """Return whether all stored secrets are encrypted.

    They are not if another command has upgraded the database and no gateway has run since.
    """
    with data.shared_transaction(settings, write=False) as tx:
        return bool(get_preference(tx, stored_secrets.FINGERPRINT))


def restore(settings: Settings, source: Path, *, replace_files: bool = False) -> None:
    if database.revision(source, thorough=True) is None:
        raise NotFound(f"{source} is not a backup: it is missing or empty.")
    cipher, backups = datadir.cipher(settings), LocalBackups(settings.data_dir)
    with _without_gateways(settings) as postgres_tx, backups.scratch() as scratch:
        restored, root = scratch / "sayso.db", (workspaces := settings.data_dir / "workspaces")
        if has_files := backup_files.held_in(source):
            backup_files.unpack(source, root := scratch / "workspaces")
        working_copy(source, restored)
        replaced = _snapshot(settings, postgres_tx, scratch / "replaced.db")
        try:
            report, lost, people = _prepare_restored(restored, replaced, root, cipher)
        except ValueError:  # A damaged row in the old database may be the reason for this restore.
            report, lost, people = _prepare_restored(restored, None, root, cipher)
        database.purge(restored)
        if postgres_tx:
            _to_postgres(restored, postgres_tx)
        aside = database.new_folder_aside(settings.data_dir, "replaced")
        changed = []
        if has_files:
            if replace_files:
                _add_missing(workspaces, aside / "workspaces")
            changed = _add_missing(root, workspaces)
            os.sync()
        if postgres_tx is None:
            database.move_files(settings.database, aside)
            restored.rename(settings.database)
        elif replaced:
            shutil.move(replaced, aside / "sayso.db")
    backups.encrypt(cipher)
    with contextlib.suppress(OSError):
        aside.rmdir()  # This succeeds only if nothing was replaced.
    kept = f" What it replaced is in {aside}." if aside.exists() else ""
    say(f"Restored {source}.{kept}")
    if not has_files:
        say("It is from an earlier version and holds no files, so the workspaces are as they were.")
    changed_names = [ascii(name) for name in changed[:LISTED]]
    if len(changed) > LISTED:
        changed_names.append(f"and {len(changed) - LISTED:,} more")
    _print_list(
        "These files have changed since the backup, and were left as they are. "
        "`sayso restore --replace-files` puts the backup's in their place:",
        changed_names,
    )
    _print_list("", report.notes)
    _print_list(
        f"The key in {settings.data_dir / datadir.KEY_FILE} is not this backup's. "
        "Put the right one there and restore again, or renew these:",
        lost,
    )
    if not report.informed:
        for name, channel in settings.channels.items():
            people += [
                f"{name}:{user}: by the settings" for user in (*channel.admins, *channel.allow)
            ]
        _print_list(
            "No later database says whose access has ended since the backup. Besides the admin "
            "token, these have access now. Check them with `sayso people` and `sayso token`:",
            people,
        )


def reset_key(settings: Settings) -> None:
    cipher = datadir.cipher(settings)
    data.require_database(settings)
    with data.exclusive_transaction(settings) as tx:
        lost = stored_secrets.adopt(tx, cipher)
    _print_list("These were given up, and must be renewed:", lost)
    say(f"All stored secrets are now under the key in {settings.data_dir / datadir.KEY_FILE}.")


@contextlib.contextmanager
def _without_gateways(settings: Settings) -> Iterator[Tx | None]:
    """Keep any gateway from running meanwhile. Yields a transaction on PostgreSQL, or else None."""
    if not settings.postgres:
        with datadir.lock(settings):
            yield None
        return
    from sayso.adapters.store.postgres import database as postgres

    with postgres.exclusive_transaction(settings.postgres) as tx:
        yield tx


def _prepare_restored(
    restored: Path, replaced: Path | None, root: Path, cipher: Cipher
) -> tuple[restore_review.Report, list[str], list[str]]:
    """Make the restored database safe to start, by comparing it with the one that it replaces.

    Returns the report, the secrets that must be renewed, and the people who have access.
    """
    with contextlib.ExitStack() as stack:
        tx = stack.enter_context(database.transaction(restored, write=True))
        old = stack.enter_context(database.transaction(replaced, write=False)) if replaced else None
        report = restore_review.prepare(tx, old, root)
        indexer.clear_stale(tx)
        return report, stored_secrets.adopt(tx, cipher), restore_review.access(tx)


def _snapshot(settings: Settings, postgres_tx: Tx | None, target: Path) -> Path | None:
    """Copy the database that is being replaced. Returns None if it is missing or damaged."""
    if postgres_tx:
        if database_copy.is_empty(postgres_tx):
            return None
        _to_sqlite(postgres_tx, target)
        return target
    with contextlib.suppress(UnusableDatabase):
        if database.revision(settings.database):
            working_copy(settings.database, target)
            return target
    return None


def _to_sqlite(source: Tx, target: Path) -> None:
    database.prepare(target)
    with database.transaction(target, write=True) as copy:
        database_copy.copy_and_verify(source, copy)


def _to_postgres(source: Path, postgres_tx: Tx) -> None:
    from sayso.adapters.store.postgres import database as postgres

    postgres.clear(postgres_tx)
    with database.transaction(source, write=False) as saved:
        database_copy.copy_and_verify(saved, postgres_tx)


def _add_missing(source: Path, target: Path) -> list[str]:
    """Move the files that `target` lacks into it. Return the paths whose contents differ."""
    changed, folders = [], [Path()]
    while folders:
        for path in sorted((source / folders.pop()).iterdir()):
            destination = target / (relative := path.relative_to(source))
            if not os.path.lexists(destination):
                target.mkdir(mode=0o700, exist_ok=True)
                shutil.move(path, destination)
            elif stat.S_ISDIR(path.lstat().st_mode) and stat.S_ISDIR(destination.lstat().st_mode):
                folders.append(relative)
            elif not _same_contents(path, destination):
                changed.append(str(relative))
    return changed


def _same_contents(first: Path, other: Path) -> bool:
    if first.is_symlink() or other.is_symlink():
        return first.is_symlink() and other.is_symlink() and first.readlink() == other.readlink()
    with contextlib.suppress(PermissionError):
        return filecmp.cmp(first, other)
    return False


def _print_list(heading: str, lines: list[str]) -> None:
    if lines:
        say("\n".join(filter(None, [heading, *(f"- {line}" for line in lines)])))
