"""`/approve`, `/deny` and `/request`, with which people decide requests by typing."""

import re

from sayso.channels.commands.command import Command
from sayso.channels.port import Incoming
from sayso.runtime.approvals import cards, notices
from sayso.runtime.chats import conversations
from sayso.runtime.core.errors import Conflict
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Choice, Decision
from sayso.runtime.ports.store import Tx
from sayso.runtime.runs import decisions
from sayso.runtime.runs.submissions import CLOCK_SLACK
from sayso.runtime.unit_of_work import UnitOfWork

_AFTER_ID = re.compile(r"[\s,:，：]+")
_ID = re.compile(rf"[0-9a-f]{{{cards.SHORT_ID},}}")
VOTES = ("approve", "deny")
# An approver whom a rule names can use these commands without being allowed to chat.
FOR_APPROVERS = (*VOTES, "request", "edit")


def request(work: UnitOfWork, command: Command) -> None:
    """Show a request's card here, for an approver whom the card did not reach."""
    if not command.arguments:
        raise Conflict("Give the request's id: /request ID.")
    decision, _ = find_request(work.tx, command)
    notices.copy_to(work, decision, command.sender, command.address)


def decide(work: UnitOfWork, command: Command) -> str:
    choice: Choice = "approve" if command.name == "approve" else "deny"
    decision, reason = find_request(work.tx, command)
    if choice == "approve":
        decisions.check_unconditional(reason.strip("`.!。！ "))
    decision = decisions.decide(work, decision.id, command.sender, choice, reason)
    return cards.escape(cards.vote_confirmation(decision))


def edit_too_late(work: UnitOfWork, command: Command) -> None:
    """`inbound.call_editor` takes every new `/edit`, so only a changed message gets here."""
    raise Conflict("To edit a call, send a new message. Changing an old one does nothing.")


def find_request(tx: Tx, command: Command) -> tuple[Decision, str]:
    """Return the open request that a command is about, and the text that is not the request's id.

    The command names the request by its id, or replies to its card. With neither, it is about the
    only request whose card is shown in this chat.
    """
    incoming = command.incoming
    pending = conversations.open_requests(tx, command.sender)
    first_word, *rest = _AFTER_ID.split(command.arguments.strip("` "), maxsplit=1)
    typed_id = first_word.strip("`").lower()
    if _ID.fullmatch(typed_id):
        reason = rest[0] if rest else ""
        matches = [decision for decision in pending if decision.id.startswith(typed_id)]
    else:
        reason = command.arguments
        if reason and command.name == "approve":  # The text may be a mistyped id.
            raise Conflict(
                "That is not a request's id, so nothing was approved. An approval takes only the "
                "id on the card. To have something else done, deny it and give a reason."
            )
        is_meant = _replies_to_card if incoming.reply_to else _saw_card
        matches = [decision for decision in pending if is_meant(tx, incoming, decision)]
    if not matches:
        raise Conflict("No such request is open here.")
    if len(matches) > 1:
        ids = ", ".join(decision.id[: cards.SHORT_ID] for decision in matches)
        raise Conflict(
            Text("Several requests are open. Reply to a card, or add an id: {ids}.", ids=ids)
        )
    return matches[0], reason


def _saw_card(tx: Tx, incoming: Incoming, decision: Decision) -> bool:
    """Return whether the decision's whole card was in this chat when the command was typed."""
    return (
        incoming.address in decision.cards
        and decision.created_at <= incoming.sent_at + CLOCK_SLACK
        and conversations.is_card_shown(tx, decision, incoming.address)
    )


def _replies_to_card(tx: Tx, incoming: Incoming, decision: Decision) -> bool:
    here, reply = incoming.address, incoming.reply_to
    chats_with_card = {(address.channel, address.chat) for address in decision.cards}
    if reply is None or (here.channel, here.chat) not in chats_with_card:
        return False
    copies = conversations.cards_of(tx, decision)
    return any(conversations.is_shown_as(card, here.chat, reply.id) for card in copies)
