"""The lists of the Approvals page, and the count of the requests that wait for one person."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, islice

import orjson

from sayso.runtime.approvals import voters
from sayso.runtime.core import clock
from sayso.runtime.core.records import Decision
from sayso.runtime.core.values import Json, Person
from sayso.runtime.people import groups, identity
from sayso.runtime.ports.store import Above, Containing, Tx
from sayso.runtime.queries import lookup, visibility

MAX_COUNTED = 100
MAX_PASSED_OVER = 100  # Of the viewer's own cards, for one page of those that wait for others.


@dataclass(frozen=True, slots=True)
class Waiting:
    """A page of open requests, oldest first."""

    items: list[Decision]
    cursor: str | None  # Pass it as `before` for older requests. None if there are none.


@dataclass(frozen=True, slots=True)
class Decided:
    """The requests that were settled last, newest first."""

    own: list[Decision]  # Those that the viewer's own messages led to.
    others: list[Decision]


def count_awaiting(tx: Tx, viewer: Person) -> int:
    """Count the open requests that the viewer may decide and has not voted on, up to a limit."""
    awaiting = (
        decision
        for decision in _concerning(tx, viewer, None, MAX_COUNTED)
        if _may_decide_now(tx, viewer, decision) and not _has_voted(tx, viewer, decision)
    )
    return len(list(islice(awaiting, MAX_COUNTED)))


def for_viewer(tx: Tx, viewer: Person, before: str | None, limit: int) -> Waiting:
    """List the latest open requests that the viewer may decide.

    A request stays in this list after the viewer's vote, so that no card moves under the pointer.
    """
    candidates = _concerning(tx, viewer, before, limit + 1)
    found = list(islice((d for d in candidates if _may_decide_now(tx, viewer, d)), limit + 1))
    return Waiting(found[:limit][::-1], found[limit - 1].id if len(found) > limit else None)


def for_others(tx: Tx, viewer: Person, before: str | None, limit: int) -> Waiting:
    """List the latest open requests that the viewer may see, but not decide."""
    if viewer.role == "admin":
        candidates = lookup.newest_decisions(tx, viewer, "pending", before, limit + 1)
    else:
        candidates = _concerning(tx, viewer, before, limit + 1)
    found, last = list[Decision](), None
    for read, decision in enumerate(candidates):
        is_wanted = not _may_decide_now(tx, viewer, decision)
        if (is_wanted and len(found) == limit) or read - len(found) == MAX_PASSED_OVER:
            return Waiting(found[::-1], last)
        found += [decision] if is_wanted else []
        last = decision.id
    return Waiting(found[::-1], None)


def decided(tx: Tx, viewer: Person, limit: int) -> Decided:
    """List the settled requests. Those of the viewer, and those they voted on, are read apart."""
    tenant = visibility.own_tenant(viewer)
    latest: Json = {"order": "-settled_at", "settled_at": Above(0), **tenant}
    own = tx.decisions.find(asker_id=viewer.id, limit=limit, **latest)
    votes = tx.audit.pluck(
        "facts", kind="vote", actor=viewer.id, order="-seq", limit=limit, **tenant
    )
    ids = {orjson.loads(facts)["request"] for facts in votes}
    ids.update(tx.decisions.pluck("id", limit=2 * limit, **latest))
    found = tx.decisions.find(id=tuple(ids - {decision.id for decision in own}))
    others = [d for d in found if d.settled_at and d.asker.id != viewer.id]
    others.sort(key=lambda decision: decision.settled_at or 0, reverse=True)
    return Decided(
        *([d for d in each if voters.may_see(tx, viewer, d)][:limit] for each in (own, others))
    )


def _concerning(tx: Tx, viewer: Person, before: str | None, batch_size: int) -> Iterator[Decision]:
    """Yield the open requests that the viewer asked for or might decide, newest first.

    The database passes over the others by their policy's text, much faster than they are decoded.
    """
    names = (viewer.id, *groups.of(tx, viewer.tenant, viewer.id))
    texts = [orjson.dumps(name).decode() for name in names]
    texts += ['"approvers":[]'] if viewer.role != "member" else []
    ways: list[Json] = [{"policy": Containing(text)} for text in texts]
    ways.append({"asker_id": viewer.id, "settled_at": None})
    each = (lookup.newest_decisions(tx, viewer, "pending", before, batch_size, **w) for w in ways)
    merged = heapq.merge(*each, key=lambda d: (d.created_at, d.id), reverse=True)
    return (next(copies) for _, copies in groupby(merged, lambda decision: decision.id))


def _may_decide_now(tx: Tx, viewer: Person, decision: Decision) -> bool:
    return decision.expires_at > clock.now() and voters.may_vote(tx, viewer, decision)


def _has_voted(tx: Tx, viewer: Person, decision: Decision) -> bool:
    own = identity.accounts(tx, decision.tenant, viewer.id) if decision.votes else ()
    return any(vote.person_id in own for vote in decision.votes)
