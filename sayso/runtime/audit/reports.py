"""Verify and export the audit log, a page at a time."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import fields
from typing import Any

import orjson

from sayso.runtime.audit import chain
from sayso.runtime.core.errors import Conflict, Invalid
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import AuditEntry
from sayso.runtime.core.values import Json
from sayso.runtime.ports.store import Above, Tx

_COLUMNS = [field.name for field in fields(AuditEntry)]
# What a spreadsheet would take for a formula, and the quote that marks those that were defused.
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|['\t\r\n]")


def entries(tx: Tx, **where: Any) -> Iterator[AuditEntry]:
    while page := tx.audit.find(order="seq", limit=chain.BATCH, **where):
        yield from page
        where["seq"] = Above(page[-1].seq)


def verify(log: Iterable[AuditEntry], head: str | None = None) -> str | None:
    """Returns the head, if there is an entry. Raises `Conflict` at the first fault."""
    known_seq, known_hash = _parse(head) if head is not None else (0, "")
    seq, previous = 0, ""
    unexplained: dict[tuple[str, str], int] = {}  # Each person's latest entry that lacks its text.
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
        if entry.hash != chain.link(previous, entry):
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


def _parse(head: str) -> tuple[int, str]:
    if not (found := re.fullmatch(r"([1-9][0-9]{0,15}):([0-9a-f]{64})", head.strip().lower())):
        raise Invalid(
            "A head is NUMBER:HASH, as an earlier `sayso audit verify` printed it.", field="head"
        )
    return int(found[1]), found[2]


def view(entry: AuditEntry) -> Json:
    return {name: getattr(entry, name) for name in _COLUMNS} | {"facts": orjson.loads(entry.facts)}


def brief(entry: AuditEntry) -> Json:
    """For a terminal, with the long ids cut to the length that cards show."""
    facts = [
        f"{name}={value if isinstance(value, str) else orjson.dumps(value).decode()}"
        for name, value in orjson.loads(entry.facts).items()
        if name not in ("run", "call", "digest") and value not in (None, [])
    ]
    what = re.sub(r"\b([0-9a-f]{8})[0-9a-f]{16}\b", r"\1", " ".join(facts))
    what = f"{what} {entry.text or ''}"[:300]
    return {"seq": entry.seq, "at": entry.at, "kind": entry.kind, "by": entry.actor, "what": what}


def jsonl(log: Iterable[AuditEntry]) -> Iterator[bytes]:
    return (orjson.dumps(view(entry)) + b"\n" for entry in log)


def table(log: Iterable[AuditEntry]) -> Iterator[bytes]:
    """CSV, with the byte-order mark by which spreadsheets know UTF-8."""
    yield _row(_COLUMNS).encode("utf-8-sig")
    for entry in log:
        cells = (str(getattr(entry, name) or "") for name in _COLUMNS)
        yield _row("'" + cell if _FORMULA.match(cell) else cell for cell in cells).encode()


def _row(cells: Iterable[str]) -> str:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(cells)
    return line.getvalue()
