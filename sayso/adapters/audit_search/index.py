"""Keeps the index of the audit log up to date, and searches it.

An action does none of this work. New entries are indexed once a minute, and before each search.
"""

import asyncio
import re
import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate

from sayso.adapters.audit_search import matching
from sayso.adapters.knowledge import tokenizer
from sayso.runtime.approvals.cards import SHORT_ID
from sayso.runtime.audit import chain, groups
from sayso.runtime.audit.groups import label
from sayso.runtime.core.errors import Invalid, StoreUnavailable
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import AuditEntry, AuditGroup
from sayso.runtime.ports.audit_search import AuditFilter
from sayso.runtime.ports.store import Above, Store, Tx

INTERVAL_SECONDS, CATCH_UP_SECONDS = 60, 5
ENTRIES_AT_ONCE, CHARACTERS_AT_ONCE, STALE_AT_ONCE = 500, 500_000, 100
MAX_TERMS = 200  # Of a query.
_JSON_ESCAPE = re.compile(r"\\(u00..|.)")  # Or the `n` of `\n` would join the next word.
_UNSEARCHED_FACTS = ("call", "digest", "basis", "ok", "quorum", "selfApproval")

# The last indexed entry, and the last entries that erased text.
Progress = tuple[int, int, int]


class StoredAuditIndex:
    def __init__(self, store: Store) -> None:
        self._store, self._indexing = store, asyncio.Lock()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL_SECONDS)
            began = time.monotonic()
            while await self._index_some():  # A backlog gets at most half of the time.
                await asyncio.sleep(time.monotonic() - began)
                began = time.monotonic()

    async def catch_up(self) -> None:
        deadline = time.monotonic() + CATCH_UP_SECONDS
        while await self._index_some():
            if time.monotonic() > deadline:
                raise StoreUnavailable(await self._store.read(_describe_backlog))

    async def find(self, wanted: AuditFilter, before: int, limit: int) -> list[AuditGroup]:
        def job(tx: Tx) -> list[AuditGroup]:
            period = wanted.since, wanted.until
            found = matching.newest(tx, _query_terms(wanted), period, before, limit)
            return tx.audit_groups.find(seq=tuple(found), order="-seq")

        return await self._store.read(job, in_thread=True)

    async def _index_some(self) -> bool:
        """Index one batch, and return whether more may be waiting."""
        async with self._indexing:
            progress, changed, has_more = await self._store.read(next_batch, in_thread=True)
            if not changed:
                return False
            stored = await self._store.write(
                partial(store_batch, progress, changed), in_thread=True
            )
        return has_more or not stored


def next_batch(tx: Tx) -> tuple[Progress, list[AuditGroup], bool]:
    """Return the index's state, the groups to store next, and whether more work will be left."""
    progress = _progress(tx)
    # These come first, because new entries find their groups by terms.
    if stale := tx.audit_groups.find(is_stale=True, limit=STALE_AT_ONCE):
        found = _entries_of(tx, stale)
        return progress, [_group(old.seq, old.tenant, found[old.seq]) for old in stale], True
    new = tx.audit.find(seq=Above(progress[0]), order="seq", limit=ENTRIES_AT_ONCE)
    sizes = accumulate((len(entry.text or "") for entry in new), initial=0)
    batch = [entry for entry, size in zip(new, sizes, strict=False) if size < CHARACTERS_AT_ONCE]
    return (
        progress,
        _extended_groups(tx, batch),
        len(batch) < len(new) or len(new) == ENTRIES_AT_ONCE,
    )


def _progress(tx: Tx) -> Progress:
    indexed = tx.audit_groups.pluck("last_seq", order="-last_seq", limit=1)
    erasure, retention = (chain.latest(tx, kind=kind) for kind in ("erasure", "retention"))
    return max(indexed, default=0), erasure.seq if erasure else 0, retention.seq if retention else 0


def store_batch(progress: Progress, changed: Sequence[AuditGroup], tx: Tx) -> bool:
    """Store the groups, unless another node has done so or some of their text has been erased."""
    tx.lock("audit")
    if _progress(tx) != progress:
        return False
    tx.audit_groups.delete(seq=tuple(group.seq for group in changed))
    tx.audit_groups.add(*changed)
    return True


def _extended_groups(tx: Tx, new: Sequence[AuditEntry]) -> list[AuditGroup]:
    """Add each new entry to its group, and return the groups that changed."""
    described = [(entry, groups.facts_of(entry)) for entry in new]
    wanted = {link for e in described for link in (groups.subject(*e), groups.basis(*e)) if link}
    stored = tx.audit_groups.find(seq=tuple(matching.with_any(tx, sorted(wanted))))
    members, changed = _entries_of(tx, stored), dict[int, str]()
    by_link = {term: g.seq for g in stored for term in g.terms.split() if term in wanted}
    for entry, facts in described:
        seq = by_link.get(groups.subject(entry, facts) or "", entry.seq)
        entries = members.setdefault(seq, [])
        if (basis := groups.basis(entry, facts)) and basis in by_link:
            others = (
                other
                for other in members[by_link[basis]]
                if other.seq < seq and other not in entries
            )
            entries += [e for e in others if groups.allows(e, groups.facts_of(e), basis)]
        entries.append(entry)
        by_link |= dict.fromkeys(groups.links(entry, facts), seq)
        changed[seq] = entry.tenant
    return [_group(seq, tenant, members[seq]) for seq, tenant in sorted(changed.items())]


def _entries_of(tx: Tx, stored: Sequence[AuditGroup]) -> dict[int, list[AuditEntry]]:
    return dict(zip((group.seq for group in stored), groups.load(tx, stored), strict=True))


def _group(seq: int, tenant: str, entries: Sequence[AuditEntry]) -> AuditGroup:
    terms = [label("tenant", tenant)]
    for entry in entries:
        terms += _entry_terms(entry, is_own=entry.seq >= seq)
    times = [entry.at for entry in entries if entry.seq >= seq]
    numbers = sorted(entry.seq for entry in entries)
    return AuditGroup(
        seq=seq,
        tenant=tenant,
        last_seq=max(numbers, default=seq),
        entries=tuple(numbers),
        first_at=min(times, default=""),
        last_at=max(times, default=""),
        terms=" ".join(dict.fromkeys(terms)),
    )


def _entry_terms(entry: AuditEntry, *, is_own: bool) -> Iterator[str]:
    """Yield an entry's terms. Of an entry that only allowed the call, just its people count."""
    facts = groups.facts_of(entry)
    for person in (entry.actor, facts.get("person"), facts.get("givenBy")):
        if isinstance(person, str):
            yield from map(groups.person_label, (person, person.partition(":")[2] or person))
    if not is_own:
        return
    yield from groups.links(entry, facts)
    yield label("kind", entry.kind)
    if "tool" in facts:
        yield label("tool", str(facts["tool"]).casefold())
    text = entry.text or ""
    words = [_JSON_ESCAPE.sub(" ", text) if "call" in facts else text, entry.kind, entry.actor]
    words += [str(value) for name, value in facts.items() if name not in _UNSEARCHED_FACTS]
    words.append(str(facts.get("request", ""))[:SHORT_ID])  # As its card shows it.
    yield from tokenizer.terms(" ".join(words))


def _query_terms(wanted: AuditFilter) -> list[str]:
    """Return the terms that a group must have. A command's every word counts, even "do" or "a"."""
    terms = list(dict.fromkeys(tokenizer.terms(wanted.words)))
    if wanted.words and not terms:
        raise Invalid("Only letters and digits can be searched for.", field="q")
    terms = [*terms[:MAX_TERMS], label("tenant", wanted.tenant)]
    terms += [groups.person_label(wanted.person)] if wanted.person else []
    named = {"tool": wanted.tool, "kind": wanted.kind}
    return terms + [label(name, value.casefold()) for name, value in named.items() if value]


def _describe_backlog(tx: Tx) -> Text:
    last = chain.latest(tx)
    return Text(
        "The audit log is still being indexed, and has reached entry {done} of {total}. "
        "Try again in a moment.",
        done=f"{_progress(tx)[0]:,}",
        total=f"{last.seq if last else 0:,}",
    )
