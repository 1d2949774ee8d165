"""Typed answers to `ask_user` that would not reach their question as ordinary messages."""

from dataclasses import replace

from sayso.channels.port import Incoming
from sayso.runtime.approvals import cards
from sayso.runtime.core.records import OutboxMessage
from sayso.runtime.core.values import DEFAULT_TENANT
from sayso.runtime.ports.store import Tx
from sayso.runtime.runs.submissions import CLOCK_SLACK

EXPECTED_SECONDS = 600  # Later than this, the asker's talk in a group is just talk.


def replies_to(incoming: Incoming, post: OutboxMessage) -> bool:
    if not (reply := incoming.reply_to) or post.address.chat != incoming.address.chat:
        return False
    return any(shown.message_id == reply.id for shown in post.shown)


def as_answer(tx: Tx, incoming: Incoming) -> Incoming:
    """The message, addressed to where its sender's open question stands, if it answers that.

    A reply to the card may stand in a thread of its own, and an answer in a group has no mention.
    """
    here, reply = incoming.address, incoming.reply_to
    if incoming.files or incoming.forwards or (incoming.addressed and not reply):
        return incoming
    asked_of = f"{here.channel}:{incoming.user}"
    for question in tx.decisions.find(tenant=DEFAULT_TENANT, asked_of=asked_of, status="pending"):
        for card in tx.outbox.find(slot=cards.slots(question)):
            if reply is None:
                soon = -CLOCK_SLACK < incoming.sent_at - question.created_at < EXPECTED_SECONDS
                if card.address == here and card.shown and soon:
                    return replace(incoming, addressed=True)
            elif replies_to(incoming, card):
                return replace(incoming, address=card.address, addressed=True, opens_thread=False)
    return incoming
