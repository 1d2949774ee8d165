"""The only two ways in which history is ever removed: retention, and erasing a person."""

from collections import Counter
from dataclasses import replace

from sayso.runtime.approval import decisions
from sayso.runtime.audit import chain
from sayso.runtime.errors import Invalid
from sayso.runtime.ports.store import Above, Below
from sayso.runtime.records import Run, Session, Vote
from sayso.runtime.runs import ending
from sayso.runtime.schedules import managing
from sayso.runtime.states import UNFINISHED
from sayso.runtime.team import pairing
from sayso.runtime.values import DEFAULT_TENANT, Address, Person
from sayso.runtime.work import Work

BATCH = 50  # Rows a transaction, so that chats are not held up.
# Platforms redeliver for a day at most, and a receipt holds no text.
RECEIPT_SECONDS = 30 * 86_400
OVERHEARD_SECONDS = 86_400


def expired_sessions(work: Work, retention: float, after: str) -> list[Session]:
    """Remove idle sessions past retention. Returns those looked at; go on after the last."""
    cutoff = Below(work.now - retention)
    sessions = work.tx.sessions.find(id=Above(after), active_at=cutoff, order="id", limit=BATCH)
    for session in sessions:
        if not work.tx.runs.count(session_id=session.id, status=UNFINISHED):
            _remove_session(work, session)
    return sessions


def old_receipts(work: Work) -> None:
    work.tx.inbox.delete(created_at=Below(work.now - RECEIPT_SECONDS))
    work.tx.overheard.delete(created_at=Below(work.now - OVERHEARD_SECONDS))


def old_audit(work: Work, age: float) -> bool:
    return chain.erase_old(work.tx, DEFAULT_TENANT, work.now - age)


def erase(work: Work, by: Person, person_id: str) -> Counter[str]:
    """Remove an account's own sessions, its turns and votes elsewhere, and its audited text."""
    tx, tenant, counts = work.tx, by.tenant, Counter[str]()
    channel, _, user = person_id.partition(":")
    if not (channel and user):
        raise Invalid("A person is CHANNEL:ID, as /whoami shows it.")
    pairing.withdraw(work, tenant, person_id)
    for run in tx.runs.find(tenant=tenant, sender_id=person_id, status=UNFINISHED):
        if (run := work.run(run.id, run.session_id)).status in UNFINISHED:
            ending.cancel(work, run, "Stopped, as its data was erased.")
    work.flush()
    for run in tx.runs.find(tenant=tenant, sender_id=person_id):
        _remove_run(work, run)
        counts["turns"] += 1
    for session in tx.sessions.find(tenant=tenant, owner=person_id):
        _remove_session(work, session)
        counts["sessions"] += 1
    for decision in tx.decisions.find(tenant=tenant):
        if any(vote.person_id == person_id for vote in decision.votes):
            counts["votes"] += 1
            if decision.status != "pending":
                kept = [vote for vote in decision.votes if vote.person_id != person_id]
                kept.append(Vote("erased", "someone erased", decision.votes[-1].choice))
                tx.decisions.update({"id": decision.id}, votes=tuple(kept))
    for place in tx.places.find(tenant=tenant, channel=channel):
        if replace(place.address, thread=None) == Address(channel, user, private=True):
            tx.places.delete(key=place.key)
    tx.members.delete(tenant=tenant, channel=channel, user=user, role=("member", "admin"))
    tx.spending.delete(tenant=tenant, holder=person_id)
    for rows in (tx.tokens, tx.accounts, tx.grants, tx.overheard):
        rows.delete(tenant=tenant, person_id=person_id)
    counts["facts"] = tx.facts.delete(tenant=tenant, person_id=person_id)
    counts["schedules"] = managing.remove_all_of(work, tenant, person_id)
    decisions.recount(work, tenant, erased=person_id)
    chain.erase_person(tx, tenant, person_id, by.id)
    return +counts


def _remove_run(work: Work, run: Run) -> None:
    tx, own = work.tx, {"session_id": run.session_id, "run_id": run.id}
    # A branch marker holds no text, and other people's turns depend on it.
    tx.entries.delete(kind=("message", "aside", "summary", "note"), **own)
    tx.entries.delete(session_id=run.session_id, kind="compaction")  # It may retell their words.
    tx.events.delete(seq=Above(run.after_event), **own)
    tx.decisions.delete(**own)
    tx.outbox.delete(slot=run.slot, status="dead")
    tx.runs.delete(id=run.id)
    tx.sessions.update({"id": run.session_id, "created_at": run.created_at}, title="")


def _remove_session(work: Work, session: Session) -> None:
    tx = work.tx
    for rows in (tx.entries, tx.events, tx.decisions, tx.runs):
        rows.delete(session_id=session.id)
    tx.outbox.delete(session_id=session.id, status=("dead", "standing"))
    tx.grants.delete(session_id=session.id)
    tx.sessions.delete(id=session.id)
