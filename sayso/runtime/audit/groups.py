"""Groups the audit entries that concern one call: its request, votes, execution and result.

Any other entry is a group by itself. Groups are derived from the log, and only serve to search it.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import orjson

from sayso.runtime.core.records import AuditEntry, AuditGroup, CallStatus
from sayso.runtime.core.values import Json, digest
from sayso.runtime.ports.store import Above, Below, Containing, Tx

CALL_KINDS = ("request", "execution", "refusal")  # The text of these is the call's arguments.
_READ_AT_ONCE = 512
# What a call's status becomes when its request is settled, until a later entry says more.
_AFTER_DECISION: dict[str, CallStatus] = {
    "denied": "denied",
    "done": "succeeded",
    "answered": "succeeded",
}


@dataclass(slots=True)
class CastVote:
    entry: AuditEntry
    choice: str
    counts: bool = True  # False if it lapsed, or an edit replaced its request.


@dataclass(slots=True)
class Summary:
    """What a group's entries say together."""

    entries: Sequence[AuditEntry]  # With those that allowed the call, such as an earlier grant.
    first: AuditEntry  # The first entry about the call itself.
    run_id: str | None = None
    tool: str | None = None
    text: str | None = None  # The call's latest arguments, or the only entry's text.
    decision: str | None = None  # The status of its latest request.
    votes: list[CastVote] = field(default_factory=list)
    granted_by: str | None = None  # Who gave the grant under which it ran.
    status: CallStatus | None = None


def label(kind: str, value: object) -> str:
    """Return a search term that no text can produce."""
    return f"§{digest(kind, value)[:20]}"


def facts_of(entry: AuditEntry) -> Json:
    """Return an entry's facts. Damaged ones are left for `verify` to report."""
    with contextlib.suppress(orjson.JSONDecodeError):
        if isinstance(facts := orjson.loads(entry.facts), dict):
            return facts
    return {}


def subject(entry: AuditEntry, facts: Json) -> str | None:
    """Return the link by which an entry joins a group, if it can join one."""
    name = next((name for name in ("call", "request") if facts.get(name)), None)
    return name and label(entry.tenant, f"{name}:{facts[name]}")


def basis(entry: AuditEntry, facts: Json) -> str | None:
    """Return the link of the request or grant that allowed an entry's call."""
    return label(entry.tenant, facts["basis"]) if facts.get("basis") else None


def links(entry: AuditEntry, facts: Json) -> Iterator[str]:
    """Yield the links by which later entries find this entry's group."""
    for name in ("call", "request", "grant") if entry.kind != "grant_revoked" else ():
        if facts.get(name):
            yield label(entry.tenant, f"{name}:{facts[name]}")


def allows(entry: AuditEntry, facts: Json, link: str) -> bool:
    """Whether this entry is part of the approval or the grant that `link` names."""
    return entry.kind in ("vote", "vote_lapsed", "settled", "grant") and link in links(entry, facts)


def person_label(person: str) -> str:
    return label("person", person.casefold())


def forget_person(tx: Tx, tenant: str, person_id: str) -> None:
    """Remove a person's words from the index. Their groups are indexed again before any search."""
    where = {"tenant": tenant, "terms": Containing(person_label(person_id))}
    tx.audit_groups.update(where, terms="", is_stale=True)


def forget_between(tx: Tx, after: int, through: int) -> None:
    """Like `forget_person`, for the words of the entries in a range."""
    where = {"last_seq": Above(after), "seq": Below(through + 1)}
    tx.audit_groups.update(where, terms="", is_stale=True)


def load(tx: Tx, found: Sequence[AuditGroup]) -> list[list[AuditEntry]]:
    """Read each group's entries, in order."""
    numbers = sorted({seq for group in found for seq in group.entries})
    pages = (
        tuple(numbers[at : at + _READ_AT_ONCE]) for at in range(0, len(numbers), _READ_AT_ONCE)
    )
    entries = {entry.seq: entry for page in pages for entry in tx.audit.find(seq=page)}
    return [[entries[seq] for seq in group.entries if seq in entries] for group in found]


def summarize(seq: int, entries: Sequence[AuditEntry]) -> Summary:
    """Summarise the group that begins at entry `seq`. Earlier entries are those that allowed it."""
    first = next((entry for entry in entries if entry.seq >= seq), entries[0])
    found = Summary(entries, first, facts_of(first).get("run"), text=first.text)
    votes: dict[object, list[CastVote]] = {}  # By request.
    about = None  # The kind of the latest request.
    for entry in entries:
        facts = facts_of(entry)
        cast = votes.setdefault(facts.get("request"), [])
        if entry.kind in CALL_KINDS and "tool" in facts:
            found.tool, found.text = facts["tool"], entry.text
        match entry.kind:
            case "request":
                found.decision, about = "pending", facts.get("about")
                found.status = "unknown" if about == "outcome" else "not_run"
            case "vote":
                cast.append(CastVote(entry, facts.get("choice", "")))
            case "vote_lapsed":
                for vote in cast:
                    vote.counts &= vote.entry.actor != facts.get("person")
            case "edit":
                for vote in cast:
                    vote.counts = False
            case "settled":
                found.decision = facts.get("status")
                if about != "connect":
                    found.status = _AFTER_DECISION.get(found.decision or "", found.status)
            case "grant" if entry.seq < seq:
                found.granted_by = facts.get("givenBy")
            case "refusal":
                found.status = facts.get("status", "denied" if "why" in facts else "not_run")
            case "execution" | "result":
                ended = "succeeded" if facts.get("ok") else "failed"
                found.status = facts.get("status", ended if "ok" in facts else "unknown")
    found.votes = [vote for cast in votes.values() for vote in cast]
    if not found.tool or about == "plan":  # Each call of a plan has a group of its own.
        found.status = None
    return found
