"""Appends entries to the audit log, and erases people's text from it.

Each entry's hash covers the previous entry, so only one transaction at a time can extend the chain.
On PostgreSQL, an action therefore commits its entry to a queue, and `link_queued` moves it into the
chain soon afterwards. No action waits for the chain's lock.
"""

import hashlib
import itertools
import os
from dataclasses import replace

import orjson

from sayso.runtime.audit import groups
from sayso.runtime.core import clock
from sayso.runtime.core.records import AuditEntry, QueuedAuditEntry
from sayso.runtime.core.values import Json, fix_surrogates, iso_time
from sayso.runtime.ports.store import Above, Below, Tx

SAYSO = "sayso"  # The actor of entries that no person caused.
MAX_TEXT = 20_000
BATCH = 1000


def append(tx: Tx, tenant: str, kind: str, actor: str, facts: Json, text: str = "") -> None:
    """Add an entry in the action's own transaction.

    `facts` are permanent, and `text` can be erased.
    """
    entry = _new_entry(tenant, kind, actor, facts, text)
    if tx.is_sole_writer:
        _link(tx, [entry])
    else:
        tx.audit_queue.add(QueuedAuditEntry(tenant=tenant, entry=entry))


def link_queued(tx: Tx) -> None:
    """Move the queued entries into the chain, and keep it locked until the transaction ends."""
    tx.lock("audit")
    while True:
        queued = tx.audit_queue.find(order="id", limit=BATCH)
        if queued:
            _link(tx, [row.entry for row in queued])
            tx.audit_queue.delete(id=tuple(row.id for row in queued))
        if len(queued) < BATCH:
            return


def latest(tx: Tx, **where: str) -> AuditEntry | None:
    return next(iter(tx.audit.find(order="-seq", limit=1, **where)), None)


def entry_hash(previous: str, entry: AuditEntry) -> str:
    return _sha256(
        previous,
        entry.seq,
        entry.tenant,
        entry.at,
        entry.kind,
        entry.actor,
        entry.facts,
        entry.seal,
    )


def seal(salt: str | None, text: str) -> str:
    return _sha256(salt, text)


def erase_person(tx: Tx, tenant: str, person_id: str, by: str) -> None:
    """Erase a person's text from all their entries, and record the erasure."""
    link_queued(tx)
    tx.audit.update({"tenant": tenant, "actor": person_id}, text=None, salt=None)
    groups.forget_person(tx, tenant, person_id)
    # This bypasses the queue, so that the entry directly follows the text that it accounts for.
    _link(tx, [_new_entry(tenant, "erasure", by, {"person": person_id})])


def erase_old(tx: Tx, tenant: str, before: float) -> bool:
    """Erase one batch of text that is past retention. Returns whether there was any."""
    link_queued(tx)
    last, cutoff = latest(tx, kind="retention"), iso_time(before)
    done = orjson.loads(last.facts)["through"] if last else 0
    with_text = tx.audit.find(seq=Above(done), seal=Above(""), order="seq", limit=BATCH)
    # An entry that was stamped by a clock that ran ahead counts as being as old as the next entry.
    now = iso_time(clock.now())
    due = [*itertools.takewhile(lambda entry: not cutoff <= entry.at <= now, with_text)]
    while due and due[-1].at > now and not (len(due) == BATCH and _has_older(tx, due[-1], cutoff)):
        due.pop()
    old = tuple(entry.seq for entry in due)
    if old:
        for seq in old:
            tx.audit.update({"seq": seq}, text=None, salt=None)
        groups.forget_between(tx, done, old[-1])
        _link(tx, [_new_entry(tenant, "retention", SAYSO, {"through": old[-1]})])
    return bool(old)


def _new_entry(tenant: str, kind: str, actor: str, facts: Json, text: str = "") -> AuditEntry:
    text = fix_surrogates(text)
    if len(text) > MAX_TEXT:
        whole = hashlib.sha256(text.encode()).hexdigest()
        text = f"{text[:MAX_TEXT]}… [{len(text):,} characters, SHA-256 {whole}]"
    salt = os.urandom(16).hex() if text else None
    return AuditEntry(
        seq=0,
        tenant=tenant,
        at=iso_time(clock.now()),
        kind=kind,
        actor=actor,
        facts=orjson.dumps(facts, option=orjson.OPT_SORT_KEYS).decode(),
        text=text or None,
        salt=salt,
        seal=salt and seal(salt, text),
        hash="",
    )


def _link(tx: Tx, entries: list[AuditEntry]) -> None:
    last, linked = latest(tx), []
    for entry in entries:
        entry = replace(entry, seq=last.seq + 1 if last else 1)
        linked.append(last := replace(entry, hash=entry_hash(last.hash if last else "", entry)))
    tx.audit.add(*linked)


def _sha256(*parts: object) -> str:
    return hashlib.sha256(orjson.dumps(parts, default=repr)).hexdigest()


def _has_older(tx: Tx, entry: AuditEntry, cutoff: str) -> bool:
    return bool(tx.audit.pluck("seq", limit=1, seq=Above(entry.seq), at=Below(cutoff)))
