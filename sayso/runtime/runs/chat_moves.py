"""Moves a group's records to its new id, as when a Telegram group becomes a supergroup."""

from functools import partial

from sayso.runtime.core.states import UNFINISHED
from sayso.runtime.core.values import DEFAULT_TENANT, Address
from sayso.runtime.people.memory import room
from sayso.runtime.runs import sessions
from sayso.runtime.unit_of_work import UnitOfWork


def move_chat(work: UnitOfWork, channel: str, chat: str, new_chat: str) -> None:
    """Rewrite every record that refers to the group. Repeating this moves only newer records.

    A group that moves has no threads. Its sessions keep their folder, so its files stay with them.
    """
    tx, old, new = work.tx, Address(channel, chat), Address(channel, new_chat)

    def readdress(addresses: tuple[Address, ...]) -> tuple[Address, ...]:
        return tuple(new if address == old else address for address in addresses)

    _move_sessions(work, old, new)
    for run in tx.runs.find(tenant=DEFAULT_TENANT, status=UNFINISHED):
        if run.address == old:  # A schedule's run may have a session of its own.
            work.lock_session(run.session_id)
            tx.runs.update({"id": run.id}, address=new)
    for found in tx.decisions.find(status="pending"):
        if old in found.cards:
            work.lock_session(found.session_id)
            for decision in tx.decisions.find(id=found.id):
                tx.decisions.update({"id": decision.id}, cards=readdress(decision.cards))
    for request in tx.pairings.find(channel=channel):
        if old in (request.address, *request.cards):
            [address] = readdress((request.address,))
            tx.pairings.update(
                {"code": request.code}, address=address, cards=readdress(request.cards)
            )
    for schedule in tx.schedules.find(room=room(old)):
        tx.schedules.update({"id": schedule.id}, address=new, room=room(new))
    tx.facts.update({"room": room(old)}, room=room(new))
    tx.facts.update({"person_id": room(old)}, person_id=room(new))  # The group's own facts.
    tx.overheard.update({"place": old.key}, place=new.key)
    _move_outbox(work, old, new)


def _move_sessions(work: UnitOfWork, old: Address, new: Address) -> None:
    # The group already has a session under its new id if we learn of the move late. That session is
    # the one that continues.
    successor = sessions.of_conversation(work, DEFAULT_TENANT, new.key)
    for found in work.tx.sessions.find(tenant=DEFAULT_TENANT, conversation=old.key):
        if (session := work.lock_session_if_exists(found.id)) is None:
            continue
        if successor and session.open:
            sessions.close(work, session)
        if not successor or session.created_at < successor.created_at:
            session.conversation = new.key
        for run in work.tx.runs.find(session_id=session.id):
            if run.address == old:  # The new chat will reuse these ids for other messages.
                message_id = f"{old.chat}/{run.client_message_id}"
                work.tx.runs.update({"id": run.id}, address=new, client_message_id=message_id)


def _move_outbox(work: UnitOfWork, old: Address, new: Address) -> None:
    """Readdress the outbox. Open cards are posted again, since the old chat cannot be edited."""
    for message in work.tx.outbox.find(status=("pending", "standing", "dead"), lane=old.key):
        status = "pending" if message.status == "standing" and message.buttons else message.status
        unmoved = {"id": message.id, "lane": old.key}
        work.tx.outbox.update(unmoved, address=new, lane=new.key, shown=(), status=status)
    work.tx.after_commit(partial(work.node.deliver, new))
