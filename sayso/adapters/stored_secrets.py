"""Keeps all stored secrets encrypted with one key, across upgrades, restarts and restores."""

import contextlib
import sqlite3
from collections.abc import Callable
from pathlib import Path

from sayso.adapters.store import database
from sayso.runtime.core.encryption import PREFIX, SECRET_SLOT, Cipher
from sayso.runtime.core.states import UNFINISHED
from sayso.runtime.ports.personal import CONNECTED
from sayso.runtime.ports.store import Above, Between, Containing, Tx, put_preference
from sayso.runtime.schedules.operations import SECRET_PREFIX

FINGERPRINT = "secret_key"  # The preference that holds the fingerprint of the database's key.
LOST = "Its secret could not be decrypted with this gateway's key. Renew the secret."
_SECRET_SLOTS = Between(SECRET_SLOT, SECRET_SLOT + "~")


def encrypt_clear(tx: Tx, cipher: Cipher) -> bool:
    """Encrypt the secrets that an earlier version stored as plain text. Return whether any existed.

    Only single columns are read, so this also works on a backup in an earlier format.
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
        if "." not in slot:  # A slot with a dot belongs to a card, and must keep its name.
            tx.outbox.update({"id": key}, text=cipher.encrypt(text), slot=SECRET_SLOT + slot)
            found = True
    return found


def unreadable(tx: Tx, cipher: Cipher, *, drop: bool = False) -> list[str]:
    """Describe each secret that this key cannot decrypt. With `drop`, also delete those secrets."""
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
    for row in tx.personal_secrets.find():
        if not cipher.can_decrypt(row.value):
            if row.kind == CONNECTED:
                lines.append(
                    f"The connection of {row.person_id} to {row.service}. They get a new Connect "
                    "link at their next call."
                )
            if drop:
                tx.personal_secrets.delete(
                    tenant=row.tenant, person_id=row.person_id, key=row.key, value=row.value
                )
    for entry in tx.stored_settings.find(order="position"):
        if not all(map(cipher.can_decrypt, entry.secrets.values())):
            lines.append(
                f"The {' and '.join(entry.secrets)} of {entry.kind}.{entry.name}. The operator "
                "enters that again in the console."
            )
            if drop:
                tx.stored_settings.update({"kind": entry.kind, "name": entry.name}, secrets={})
    for channel in tx.channel_state.distinct("channel"):
        # A channel's rows are of use only together, and one key has encrypted them all.
        [value] = tx.channel_state.pluck("value", channel=channel, limit=1)
        if not cipher.can_decrypt(value):
            lines.append(
                f"What channels.{channel} had stored, such as its encryption keys. If it does not "
                "connect, the operator gives it a new token."
            )
            if drop:
                tx.channel_state.delete(channel=channel)
    if drop:
        for message in tx.outbox.find(slot=_SECRET_SLOTS):
            if not cipher.can_decrypt(message.text):
                tx.outbox.delete(id=message.id)
    return lines


def adopt(tx: Tx, cipher: Cipher) -> list[str]:
    """Make this the database's key. Return the secrets that were dropped and must be renewed."""
    encrypt_clear(tx, cipher)
    put_preference(tx, FINGERPRINT, cipher.fingerprint)
    return unreadable(tx, cipher, drop=True)


def encrypt_copy(path: Path, cipher: Cipher) -> None:
    """Encrypt the plain-text secrets in a database file that is not in use. Keep its format."""
    if (database.revision(path) or "") < "0003":  # Earlier formats stored no secrets.
        return
    with database.transaction(path, write=True) as tx:
        encrypt_clear(tx, cipher)
    database.purge(path)


def encrypt_sign_ins(folder: Path, encrypt: Callable[[str], str]) -> None:
    """Encrypt the MCP OAuth tokens that an earlier version left as plain text in the SDK's file.

    The SDK cannot list its entries, so this is the one place that edits its table directly.
    """
    if not (path := folder / "oauth.sqlite3").exists():
        return
    # If the file is damaged, each MCP server that needs it reports the problem.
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
