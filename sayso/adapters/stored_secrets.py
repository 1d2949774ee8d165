"""Keeps all stored secrets under one key: at an upgrade, at each start, and after a restore."""

import contextlib
import sqlite3
from collections.abc import Callable
from pathlib import Path

from sayso.adapters.store import database
from sayso.runtime.core.encryption import PREFIX, SECRET_SLOT, Cipher
from sayso.runtime.core.states import UNFINISHED
from sayso.runtime.ports.store import Above, Between, Containing, Tx, put_preference
from sayso.runtime.schedules.operations import SECRET_PREFIX

FINGERPRINT = "secret_key"  # The preference that says which key the database's secrets are under.
LOST = "Its secret could not be decrypted with this gateway's key. Renew the secret."
_WAITING = Between(SECRET_SLOT, SECRET_SLOT + "~")


def encrypt_clear(tx: Tx, cipher: Cipher) -> bool:
    """Encrypt what an earlier version stored in clear. Returns whether there was any.

    It decodes no row, so it also works on a backup in an earlier format.
    """
    tx.lock("start")
    found = False
    for rows, field, where in (
        (tx.schedules, "secret", {}),
        (tx.runs, "downstream_token", {"status": UNFINISHED}),
    ):
        for key in rows.distinct("id", **where, **{field: Above("")}):
            value = next(iter(rows.distinct(field, id=key)), None)
            if value and not value.startswith(PREFIX):
                found |= bool(
                    rows.update({"id": key, field: value}, **{field: cipher.encrypt(value)})
                )
    for key in tx.outbox.distinct("id", session_id=None, text=Containing(f"`{SECRET_PREFIX}")):
        [text], [slot] = tx.outbox.distinct("text", id=key), tx.outbox.distinct("slot", id=key)
        if "." not in slot:  # A card's slot has one, and must keep its name.
            tx.outbox.update({"id": key}, text=cipher.encrypt(text), slot=SECRET_SLOT + slot)
            found = True
    return found


def unreadable(tx: Tx, cipher: Cipher, *, drop: bool = False) -> list[str]:
    """Describe each secret that is under another key, and with `drop`, give it up."""
    lines = []
    for schedule in tx.schedules.find(secret=Above("")):
        if not cipher.can_decrypt(schedule.secret or ""):
            lines.append(
                f"The secret of the webhook {schedule.id}. {schedule.creator_id} renews it with "
                f"`/schedules secret {schedule.id}`, or in the console."
            )
            if drop:
                tx.schedules.update({"id": schedule.id}, secret=None, problem=LOST)
    for run in tx.runs.find(status=UNFINISHED, downstream_token=Above("")):
        if not cipher.can_decrypt(run.downstream_token or ""):
            lines.append(
                f"The X-Downstream-Token of the run {run.id}. {run.sender_id} sends the message "
                "again, with the token."
            )
            if drop:
                tx.runs.update({"id": run.id}, downstream_token=None)
    if drop:
        for post in tx.outbox.find(slot=_WAITING):
            if not cipher.can_decrypt(post.text):
                tx.outbox.delete(id=post.id)
    return lines


def adopt(tx: Tx, cipher: Cipher) -> list[str]:
    """Make this the database's key. Returns what was given up, and so must be renewed."""
    encrypt_clear(tx, cipher)
    put_preference(tx, FINGERPRINT, cipher.fingerprint)
    return unreadable(tx, cipher, drop=True)


def encrypt_copy(path: Path, cipher: Cipher) -> None:
    """For a database file that is not in use. It keeps its format."""
    if (database.revision(path) or "") < "0003":  # Until then, no secret was stored.
        return
    with database.transaction(path, write=True) as tx:
        encrypt_clear(tx, cipher)
    database.purge(path)


def encrypt_sign_ins(folder: Path, encrypt: Callable[[str], str]) -> None:
    """The MCP sign-in tokens that an earlier version kept in clear, in the SDK's own file."""
    if not (path := folder / "oauth.sqlite3").exists():
        return
    # If the file is damaged, each server that needs it says so.
    with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(path)) as file:
        file.execute("PRAGMA secure_delete = ON")
        if not file.execute("SELECT 1 FROM sqlite_master WHERE name = 'entries'").fetchone():
            return
        file.create_function("encrypt", 1, encrypt)
        with file:
            statement = "UPDATE entries SET value = encrypt(value) WHERE value NOT LIKE ?"
            changed = file.execute(statement, (f"{PREFIX}%",)).rowcount
        if changed:
            file.execute("VACUUM")
