"""Carry a group over to its new id, as when a Telegram group becomes a supergroup."""

from functools import partial

from sayso.runtime.core.states import UNFINISHED
from sayso.runtime.core.values import DEFAULT_TENANT, Address
from sayso.runtime.people.memory import room
from sayso.runtime.runs import sessions
from sayso.runtime.unit_of_work import UnitOfWork


def move_chat(work: UnitOfWork, channel: str, chat: str, new_chat: str) -> None:
    """Rewrite every record that names the group. Doing it again moves only what is new.

    A group that moves has no threads. Its files follow its sessions, which keep their folder.
    """
    tx, old, new = work.tx, Address(channel, chat), Address(channel, new_chat)

    def moved(addresses: tuple[Address, ...]) -> tuple[Address, ...]:
        return tuple(new if address == old else address for address in addresses)

    _move_sessions(work, old, new)
    for run in tx.runs.find(tenant=DEFAULT_TENANT, status=UNFINISHED):
        if run.address == old:  # A schedule's run may have a session of its own.
            work.session(run.session_id)
            tx.runs.update({"id": run.id}, address=new)
    for found in tx.decisions.find(status="pending"):
        if old in found.cards:
            work.session(found.session_id)
            for decision in tx.decisions.find(id=found.id):
                tx.decisions.update({"id": decision.id}, cards=moved(decision.cards))
    for request in tx.pairings.find(channel=channel):
        if old in (request.address, *request.cards):
            [address] = moved((request.address,))
            tx.pairings.update({"code": request.code}, address=address, cards=moved(request.cards))
    for schedule in tx.schedules.find(room=room(old)):
        tx.schedules.update({"id": schedule.id}, address=new, room=room(new))
    tx.facts.update({"room": room(old)}, room=room(new))
    tx.overheard.update({"place": old.key}, place=new.key)
    _move_outbox(work, old, new)


def _move_sessions(work: UnitOfWork, old: Address, new: Address) -> None:
    # The group has a session under its new id only if we learn of the move late. That one goes on.
    successor = sessions.of_conversation(work, DEFAULT_TENANT, new.key)
    for found in work.tx.sessions.find(tenant=DEFAULT_TENANT, conversation=old.key):
        if (session := work.session_if_kept(found.id)) is None:
            continue
        if successor and session.open:
            sessions.close(work, session)
        if not successor or session.created_at < successor.created_at:
            session.conversation = new.key
        for run in work.tx.runs.find(session_id=session.id):
            if run.address == old:  # The new chat will give the same ids to other messages.
                message_id = f"{old.chat}/{run.client_message_id}"
                work.tx.runs.update({"id": run.id}, address=new, client_message_id=message_id)


def _move_outbox(work: UnitOfWork, old: Address, new: Address) -> None:
    """Messages in the old chat can no longer be changed, so open cards are posted again."""
    for post in work.tx.outbox.find(status=("pending", "standing", "dead"), lane=old.key):
        status = "pending" if post.status == "standing" and post.buttons else post.status
        unmoved = {"id": post.id, "lane": old.key}
        work.tx.outbox.update(unmoved, address=new, lane=new.key, shown=(), status=status)
    if channel_sender := work.node.senders.get(new.channel):
        work.tx.after_commit(partial(channel_sender.deliver, new))
