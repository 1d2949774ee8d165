"""A chat's conversation: its sessions and runs, its open cards, and the messages it overheard."""

from collections.abc import Iterator

from sayso.runtime.approvals import cards
from sayso.runtime.core.processes import WAKE_UP
from sayso.runtime.core.records import Decision, OutboxMessage, Overheard, Run, Session
from sayso.runtime.core.states import SUSPENDED, UNFINISHED
from sayso.runtime.core.values import DEFAULT_TENANT, Address, Json, Person
from sayso.runtime.ports.store import Above, Tx
from sayso.runtime.runs.submissions import chat_message_key
from sayso.runtime.unit_of_work import UnitOfWork

RECENT_SESSIONS = 5  # `/new` starts another session, and may leave runs in the earlier ones.


def has_session(tx: Tx, address: Address) -> bool:
    """Return whether the bot has ever had a conversation in this chat or thread."""
    return bool(tx.sessions.count(tenant=DEFAULT_TENANT, conversation=address.key))


def recent_runs(tx: Tx, address: Address, limit: int) -> list[Run]:
    """Return the latest runs of a chat or thread, newest first."""
    session_ids = _recent_session_ids(tx, address)
    return tx.runs.find(session_id=session_ids, order="-created_at", limit=limit)


def unfinished_runs(tx: Tx, address: Address) -> list[Run]:
    """Return the unfinished runs of a chat or thread in queue order, with suspended runs last."""
    runs = tx.runs.find(session_id=_recent_session_ids(tx, address), status=UNFINISHED)
    return sorted(runs, key=lambda run: (run.status in SUSPENDED, run.position))


def unfinished_runs_of_channel(tx: Tx, channel: str) -> Iterator[Run]:
    """Yield the unfinished runs that chat messages on this channel started."""
    run_ids = tx.runs.distinct("id", tenant=DEFAULT_TENANT, status=UNFINISHED, schedule_id=None)
    for run_id in run_ids:
        try:
            run = tx.runs.get(id=run_id)
        except ValueError:  # The engine reports a damaged row. The channel must still connect.
            continue
        if run and run.channel == channel and not run.client_message_id.startswith(WAKE_UP):
            yield run


def last_run(tx: Tx, session: Session) -> Run | None:
    runs = tx.runs.find(session_id=session.id, order="-created_at", limit=1)
    return runs[0] if runs else None


def _recent_sessions(tx: Tx, address: Address, limit: int) -> list[Session]:
    return tx.sessions.find(
        order="-created_at", limit=limit, tenant=DEFAULT_TENANT, conversation=address.key
    )


def _recent_session_ids(tx: Tx, address: Address) -> tuple[str, ...]:
    return tuple(session.id for session in _recent_sessions(tx, address, RECENT_SESSIONS))


def open_requests(tx: Tx, person: Person) -> list[Decision]:
    """Return the pending decisions of the person's tenant, except the questions of `ask_user`."""
    return tx.decisions.find(tenant=person.tenant, status="pending", asked_of=None)


def open_decisions(tx: Tx, decision_id: str | None) -> list[Decision]:
    """Return the chats' pending decision with this id or, without an id, all of them."""
    where: Json = {"id": decision_id} if decision_id else {}
    return tx.decisions.find(tenant=DEFAULT_TENANT, status="pending", **where)


def open_questions(tx: Tx, channel: str, user: str) -> list[Decision]:
    """Return the pending questions that `ask_user` has put to this user."""
    return tx.decisions.find(tenant=DEFAULT_TENANT, asked_of=f"{channel}:{user}", status="pending")


def decision(tx: Tx, decision_id: str) -> Decision | None:
    return tx.decisions.get(id=decision_id)


def cards_of(tx: Tx, decision: Decision) -> list[OutboxMessage]:
    """Return the copies of a decision's card, in all chats."""
    return tx.outbox.find(slot=cards.slots(decision))


def is_card_shown(tx: Tx, decision: Decision, address: Address) -> bool:
    """Return whether all of a decision's card has been sent to this chat or thread."""
    card = tx.outbox.get(slot=cards.slots(decision), lane=address.key)
    # After a vote, a card that was sent is pending again until it has been edited.
    return card is not None and (card.status == "standing" or bool(card.shown and decision.votes))


def is_shown_as(card: OutboxMessage, chat: str, message_id: str) -> bool:
    """Return whether a platform's message is one of the parts that show this card."""
    return card.address.chat == chat and any(part.message_id == message_id for part in card.shown)


def store_overheard(
    work: UnitOfWork,
    address: Address,
    message_id: str,
    *,
    user: str,
    author: str,
    text: str,
    edited: bool,
    limit: int,
) -> None:
    """Store a message that was not meant for the bot. Only the latest `limit` are kept."""
    rows, key = work.tx.overheard, chat_message_key(address, message_id)
    if edited and rows.update({"key": key}, text=text):
        return
    if rows.count(key=key) or work.tx.inbox.count(key=key):
        return  # The message is stored already, or it has been deleted or handled.
    for old in rows.find(place=address.key, order="-created_at")[limit - 1 :]:
        rows.delete(key=old.key)
    row = Overheard(
        key=key,
        tenant=DEFAULT_TENANT,
        place=address.key,
        person_id=f"{address.channel}:{user}",
        author=author,
        text=text,
        created_at=work.now,
    )
    rows.add(row)


def overheard_since_last_run(
    tx: Tx, address: Address, *, posted_in: Address, not_before: float, limit: int
) -> list[Overheard]:
    """Return the messages overheard in `posted_in` since the last run at `address`, in order."""
    since = not_before
    for session in _recent_sessions(tx, address, 1):
        if run := last_run(tx, session):
            since = max(since, run.created_at)
    newest_first = tx.overheard.find(
        order="-created_at", limit=limit, place=posted_in.key, created_at=Above(since)
    )
    return newest_first[::-1]
