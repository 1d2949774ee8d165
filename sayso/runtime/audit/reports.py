"""Verifies the audit log, and exports it as JSON Lines or CSV."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import fields
from typing import Any

import orjson

from sayso.runtime.audit import chain, groups
from sayso.runtime.core import spreadsheet
from sayso.runtime.core.errors import Conflict, Invalid
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import AuditEntry
from sayso.runtime.core.values import Json
from sayso.runtime.ports.store import Above, Tx

_COLUMNS = [field.name for field in fields(AuditEntry)]


def entries(tx: Tx, **where: Any) -> Iterator[AuditEntry]:
    """Yield the matching entries in order, reading them a page at a time."""
    while page := tx.audit.find(order="seq", limit=chain.BATCH, **where):
        yield from page
        where["seq"] = Above(page[-1].seq)


def verify(log: Iterable[AuditEntry], head: str | None = None) -> str | None:
    """Check the whole chain, and return its head as `NUMBER:HASH`, or None if it is empty.

    `head` is an earlier result, which the chain must still contain. Raises `Conflict` at the first
    problem.
    """
    known_seq, known_hash = _parse_head(head) if head is not None else (0, "")
    seq, previous = 0, ""
    # Each person's latest entry whose text is missing.
    unexplained: dict[tuple[str, str], int] = {}
    for entry in log:
        seq += 1
        if entry.seq != seq:
            raise Conflict(
                Text(
                    "Entry {seq} has been removed: entry {other} is in its place.",
                    seq=seq,
                    other=entry.seq,
                )
            )
        if entry.hash != chain.entry_hash(previous, entry):
            raise Conflict(
                Text("Entry {seq} has been edited, or the one before it replaced.", seq=seq)
            )
        if entry.text is not None and entry.seal != chain.seal(entry.salt, entry.text):
            raise Conflict(Text("The text of entry {seq} has been edited.", seq=seq))
        if seq == known_seq and entry.hash != known_hash:
            raise Conflict(
                Text("Entry {seq} is not the head that was given: the log was rewritten.", seq=seq)
            )
        if entry.text is None and entry.seal:
            unexplained[entry.tenant, entry.actor] = seq
        if entry.kind == "erasure":
            unexplained.pop((entry.tenant, orjson.loads(entry.facts)["person"]), None)
        elif entry.kind == "retention":
            through = orjson.loads(entry.facts)["through"]
            unexplained = {who: last for who, last in unexplained.items() if last > through}
        previous = entry.hash
    if seq < known_seq:
        raise Conflict(
            Text(
                "The log ends at entry {seq}, before {known}: its tail has been cut.",
                seq=seq,
                known=known_seq,
            )
        )
    if unexplained:
        where = min(unexplained.values())
        raise Conflict(
            Text("The text of entry {seq} is gone, and no erasure accounts for that.", seq=where)
        )
    return f"{seq}:{previous}" if seq else None


def view(entry: AuditEntry) -> Json:
    return {name: getattr(entry, name) for name in _COLUMNS} | {"facts": groups.facts_of(entry)}


def brief(entry: AuditEntry) -> Json:
    """Summarise an entry for a terminal."""
    what = gist(orjson.loads(entry.facts), entry.text)
    return {"seq": entry.seq, "at": entry.at, "kind": entry.kind, "by": entry.actor, "what": what}


def gist(facts: Json, text: str | None) -> str:
    """Put an entry's facts and text on a line, with long ids cut to the length that cards show."""
    named = [
        f"{name}={value if isinstance(value, str) else orjson.dumps(value).decode()}"
        for name, value in facts.items()
        if name not in ("run", "call", "digest") and value not in (None, [])
    ]
    what = re.sub(r"\b([0-9a-f]{8})[0-9a-f]{16}\b", r"\1", " ".join(named))
    return f"{what} {text or ''}"[:300]


def json_lines(log: Iterable[AuditEntry]) -> Iterator[bytes]:
    return (orjson.dumps(view(entry)) + b"\n" for entry in log)


def csv_lines(log: Iterable[AuditEntry]) -> Iterator[bytes]:
    yield spreadsheet.BYTE_ORDER_MARK + spreadsheet.lines([_COLUMNS])
    for entry in log:
        yield spreadsheet.lines([[getattr(entry, name) for name in _COLUMNS]])


def _parse_head(head: str) -> tuple[int, str]:
    if not (found := re.fullmatch(r"([1-9][0-9]{0,15}):([0-9a-f]{64})", head.strip().lower())):
        raise Invalid(
            "A head is NUMBER:HASH, as an earlier `sayso audit verify` printed it.", field="head"
        )
    return int(found[1]), found[2]
