"""Stores the models, MCP servers, channels and guard rules that the operator sets in the console.

The wiring checks an entry before it is stored, and combines the entries with the settings file.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import orjson

from sayso.runtime.core.encryption import Cipher
from sayso.runtime.core.errors import Conflict, Forbidden
from sayso.runtime.core.records import StoredSetting
from sayso.runtime.core.values import OPERATOR, Json, Person, new_id
from sayso.runtime.ports.store import Tx, get_preference, put_preference
from sayso.runtime.unit_of_work import UnitOfWork

REVISION = "settings/stored"  # The preference that changes with every entry. Nodes poll it.


@dataclass(frozen=True, slots=True)
class Stored:
    """All of the entries at one moment, in their order."""

    entries: Sequence[StoredSetting] = ()
    revision: str | None = None

    @classmethod
    def new(cls, entries: Sequence[StoredSetting]) -> Self:
        """Return a new revision that has these entries, in this order."""
        return cls([replace(e, position=number) for number, e in enumerate(entries)], new_id())

    def find(self, kind: str, name: str) -> StoredSetting | None:
        return next((e for e in self.entries if (e.kind, e.name) == (kind, name)), None)


def require_operator(by: Person) -> None:
    """No tenant's admin will do: a model's server reads the conversations of every tenant."""
    if by != OPERATOR:
        raise Forbidden("Only the operator, who holds the admin token, can manage the settings.")


def read(tx: Tx) -> Stored:
    return Stored(tx.stored_settings.find(order="position"), get_preference(tx, REVISION))


def encrypt(cipher: Cipher, secrets: Json) -> dict[str, str]:
    return {key: cipher.encrypt(orjson.dumps(value).decode()) for key, value in secrets.items()}


def table_of(entry: StoredSetting, cipher: Cipher) -> Json:
    """Return an entry as a table of the settings, with its secrets. Raises `WrongKey`."""
    secrets = {key: orjson.loads(cipher.decrypt(value)) for key, value in entry.secrets.items()}
    return entry.fields | secrets


def change(work: UnitOfWork, before: Stored, after: Stored, kind: str, name: str) -> None:
    """Store the entries that result from the operator's change to one of them, and audit it."""
    tx = work.tx
    tx.lock(REVISION)
    if get_preference(tx, REVISION) != before.revision:
        raise Conflict("Another change to the settings came first. Try again.")
    for entry in after.entries:
        if entry not in before.entries:
            tx.stored_settings.put(entry)
    old, new = before.find(kind, name), after.find(kind, name)
    if new is None:
        tx.stored_settings.delete(kind=kind, name=name)
        work.audit("setting_removed", OPERATOR, table=kind, name=name)
    else:
        had = old.secrets if old else {}
        work.audit(
            "setting_changed" if old else "setting_added",
            OPERATOR,
            table=kind,
            name=name,
            values=new.fields,
            position=[e.name for e in after.entries if e.kind == kind].index(name) + 1,
            secretsSet=[key for key, value in new.secrets.items() if had.get(key) != value],
            secretsDiscarded=[key for key in had if key not in new.secrets],
        )
    put_preference(tx, REVISION, after.revision)
