"""Append to the audit log, in the transaction of the act, and erase text from it.

Each entry's hash covers the one before it, so only one transaction at a time can extend the chain.
Where several write at once, an act therefore commits its entry to a queue, and `link_queued` moves
it into the chain soon after. No act waits for the chain's lock.
"""

import hashlib
import itertools
import os
from dataclasses import replace

import orjson

from sayso.runtime.core import clock
from sayso.runtime.core.records import AuditEntry, QueuedAuditEntry
from sayso.runtime.core.values import Json, moment, well_formed
from sayso.runtime.ports.store import Above, Below, Tx

SAYSO = "sayso"  # The actor where no person acted.
MAX_TEXT = 20_000
BATCH = 1000


def append(tx: Tx, tenant: str, kind: str, actor: str, facts: Json, text: str = "") -> None:
    """`facts` stay for good, so people's words go in `text`."""
    entry = _entry(tenant, kind, actor, facts, text)
    if tx.is_sole_writer:
        _link(tx, [entry])
    else:
        tx.audit_queue.add(QueuedAuditEntry(tenant=tenant, entry=entry))


def _entry(tenant: str, kind: str, actor: str, facts: Json, text: str = "") -> AuditEntry:
    text = well_formed(text)
    if len(text) > MAX_TEXT:
        whole = hashlib.sha256(text.encode()).hexdigest()
        text = f"{text[:MAX_TEXT]}… [{len(text):,} characters, SHA-256 {whole}]"
    salt = os.urandom(16).hex() if text else None
    return AuditEntry(
        seq=0,
        tenant=tenant,
        at=moment(clock.now()),
        kind=kind,
        actor=actor,
        facts=orjson.dumps(facts, option=orjson.OPT_SORT_KEYS).decode(),
        text=text or None,
        salt=salt,
        seal=salt and seal(salt, text),
        hash="",
    )


def link_queued(tx: Tx) -> None:
    """Move the queue into the chain, and keep the chain locked until the transaction ends."""
    tx.lock("audit")
    while True:
        queued = tx.audit_queue.find(order="id", limit=BATCH)
        if queued:
            _link(tx, [one.entry for one in queued])
            tx.audit_queue.delete(id=tuple(one.id for one in queued))
        if len(queued) < BATCH:
            return


def _link(tx: Tx, entries: list[AuditEntry]) -> None:
    last, linked = latest(tx), []
    for entry in entries:
        entry = replace(entry, seq=last.seq + 1 if last else 1)
        linked.append(last := replace(entry, hash=link(last.hash if last else "", entry)))
    tx.audit.add(*linked)


def latest(tx: Tx, **where: str) -> AuditEntry | None:
    return next(iter(tx.audit.find(order="-seq", limit=1, **where)), None)


def link(previous: str, e: AuditEntry) -> str:
    return _sha256(previous, e.seq, e.tenant, e.at, e.kind, e.actor, e.facts, e.seal)


def seal(salt: str | None, text: str) -> str:
    return _sha256(salt, text)


def _sha256(*parts: object) -> str:
    return hashlib.sha256(orjson.dumps(parts, default=repr)).hexdigest()


def erase_person(tx: Tx, tenant: str, person_id: str, by: str) -> None:
    link_queued(tx)
    tx.audit.update({"tenant": tenant, "actor": person_id}, text=None, salt=None)
    # Past the queue, so that the entry stands right after the last text that it accounts for.
    _link(tx, [_entry(tenant, "erasure", by, {"person": person_id})])


def erase_old(tx: Tx, tenant: str, before: float) -> bool:
    """Erase a batch of text that is past retention. Returns whether there was any."""
    link_queued(tx)
    last, cutoff = latest(tx, kind="retention"), moment(before)
    done = orjson.loads(last.facts)["through"] if last else 0
    worded = tx.audit.find(seq=Above(done), seal=Above(""), order="seq", limit=BATCH)
    # An entry from a clock that was ahead is as old as the entry that follows it.
    now = moment(clock.now())
    due = [*itertools.takewhile(lambda entry: not cutoff <= entry.at <= now, worded)]
    while due and due[-1].at > now and not (len(due) == BATCH and _has_older(tx, due[-1], cutoff)):
        due.pop()
    old = tuple(entry.seq for entry in due)
    if old:
        for seq in old:
            tx.audit.update({"seq": seq}, text=None, salt=None)
        _link(tx, [_entry(tenant, "retention", SAYSO, {"through": old[-1]})])
    return bool(old)


def _has_older(tx: Tx, entry: AuditEntry, cutoff: str) -> bool:
    return bool(tx.audit.pluck("seq", limit=1, seq=Above(entry.seq), at=Below(cutoff)))
