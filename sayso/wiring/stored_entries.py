"""Converts between stored entries, which are encrypted, and tables of the settings."""

from collections.abc import Iterable, Mapping

import orjson

from sayso.config import Settings, stored
from sayso.runtime.admin import stored_settings
from sayso.runtime.core.encryption import Cipher, WrongKey
from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import StoredSetting
from sayso.runtime.core.values import DEFAULT_TENANT, Json
from sayso.runtime.ports.managed_settings import Draft

MAX_ENTRY_BYTES = 16 * 2**10


def combined(
    file: Settings, rows: Iterable[StoredSetting], cipher: Cipher, *, has_http: bool = True
) -> Settings:
    """Return the file's settings with the stored entries. A bad entry never raises an error."""
    entries, unreadable = [], {}
    for row in rows:
        try:
            entries.append(stored.Entry(row.kind, row.name, stored_settings.table_of(row, cipher)))
        except WrongKey:
            why = "Its secrets were encrypted under another key. Enter them again."
            unreadable[str(row.kind), row.name] = Invalid(why)
    settings = stored.combine(file, entries, has_http=has_http)
    settings.from_console.problems.update(unreadable)
    return settings


def row_for(draft: Draft, old: StoredSetting | None, cipher: Cipher) -> StoredSetting:
    """Return the row that a draft would be stored as. It keeps the secrets that it may keep."""
    if _size(draft.table) > MAX_ENTRY_BYTES:
        raise Invalid(Text("An entry can hold {size} KiB.", size=MAX_ENTRY_BYTES // 2**10))
    stored.check_keys(stored.Entry(draft.kind, draft.name, draft.table))
    keys = stored.keys_for(draft.kind, draft.table)
    secrets = {key: value for key, value in draft.table.items() if key in keys.secrets}
    fields = {key: value for key, value in draft.table.items() if key not in secrets}
    kept: Mapping[str, str] = {}
    if old and not draft.discards_secrets:
        # An address that is itself a secret, as a proxy is, counts as changed whenever it is given.
        moved = (draft.table.get(key) != old.fields.get(key) for key in keys.addresses)
        kept = {} if any(moved) else old.secrets
    return StoredSetting(
        tenant=DEFAULT_TENANT,
        kind=draft.kind,
        name=draft.name,
        fields=fields,
        secrets={**kept, **stored_settings.encrypt(cipher, secrets)},
    )


def _size(table: Json) -> int:
    try:
        return len(orjson.dumps(table))
    except orjson.JSONEncodeError:
        raise Invalid("A number is too large, or a value is nested too deeply.") from None
