"""The port for searching the audit log. `runtime/audit/groups.py` explains what a search finds."""

from dataclasses import dataclass
from typing import Protocol

from sayso.runtime.core.records import AuditGroup


@dataclass(frozen=True, slots=True, kw_only=True)
class AuditFilter:
    """What a group must have, in any of its entries. An empty field is no condition."""

    tenant: str
    words: str = ""
    person: str = ""  # An id, with or without its channel.
    tool: str = ""
    kind: str = ""
    since: str = ""  # The period's first and last second, written like `AuditEntry.at`.
    until: str = ""


class AuditIndex(Protocol):
    async def run(self) -> None:
        """Index new entries from time to time, until cancelled."""

    async def catch_up(self) -> None:
        """Index the entries that are waiting. Raises `StoreUnavailable` if that takes long."""

    async def find(self, wanted: AuditFilter, before: int, limit: int) -> list[AuditGroup]:
        """Return the newest matching groups that begin before an entry. With 0, start at the end.

        Raises `Invalid` if the filter's words cannot be searched for.
        """
