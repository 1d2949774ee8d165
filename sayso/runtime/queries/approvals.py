"""The lists of the Approvals page, and the count of the requests that wait for one person."""

from dataclasses import dataclass
from itertools import islice

import orjson

from sayso.runtime.approvals import voters
from sayso.runtime.core import clock
from sayso.runtime.core.records import Decision
from sayso.runtime.core.values import Json, Person
from sayso.runtime.people import identity
from sayso.runtime.ports.store import Above, Tx
from sayso.runtime.queries import lookup, visibility

MAX_COUNTED = 100


@dataclass(frozen=True, slots=True)
class Decided:
    """The requests that were settled last, newest first."""

    own: list[Decision]  # Those that the viewer's own messages led to.
    others: list[Decision]


def count_awaiting(tx: Tx, viewer: Person) -> int:
    """Count the open requests that the viewer may decide and has not voted on, up to a limit."""
    awaiting = (
        decision
        for decision in lookup.newest_decisions(tx, viewer, "pending", None, MAX_COUNTED)
        if _may_decide_now(tx, viewer, decision) and not _has_voted(tx, viewer, decision)
    )
    return len(list(islice(awaiting, MAX_COUNTED)))


def pending(
    tx: Tx, viewer: Person, before: str | None, limit: int, *, for_viewer: bool
) -> list[Decision]:
    """List the latest open requests, oldest first: those that the viewer may decide, or the rest.

    A request stays in its list after the viewer's vote, so that no card moves under the pointer.
    """
    found = lookup.newest_decisions(tx, viewer, "pending", before, limit)
    chosen = (d for d in found if _may_decide_now(tx, viewer, d) == for_viewer)
    return list(islice(chosen, limit))[::-1]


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


def _may_decide_now(tx: Tx, viewer: Person, decision: Decision) -> bool:
    return decision.expires_at > clock.now() and voters.may_vote(tx, viewer, decision)


def _has_voted(tx: Tx, viewer: Person, decision: Decision) -> bool:
    own = identity.accounts(tx, decision.tenant, viewer.id) if decision.votes else ()
    return any(vote.person_id in own for vote in decision.votes)
