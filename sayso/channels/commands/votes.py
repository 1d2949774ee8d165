"""`/approve`, `/deny` and `/request`: deciding by typing."""

import re

from sayso.channels.commands.command import Command
from sayso.channels.inbound.answers import replies_to
from sayso.channels.port import Incoming
from sayso.runtime.approvals import cards, notices
from sayso.runtime.core.errors import Conflict
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Choice, Decision
from sayso.runtime.runs import decisions
from sayso.runtime.runs.submissions import CLOCK_SLACK
from sayso.runtime.unit_of_work import UnitOfWork

_AFTER_ID = re.compile(r"[\s,:，：]+")
VOTES = ("approve", "deny")
FOR_APPROVERS = (*VOTES, "request")  # Open to someone whom a rule names, but who may not chat.


def request(work: UnitOfWork, command: Command) -> None:
    """For an approver whom the card did not reach."""
    if not command.rest:
        raise Conflict("Give the request's id: /request ID.")
    notices.copy_to(work, _meant(work, command)[0], command.by, command.address)


def decide(work: UnitOfWork, command: Command) -> str:
    choice: Choice = "approve" if command.name == "approve" else "deny"
    decision, reason = _meant(work, command)
    if choice == "approve":
        decisions.check_unconditional(reason.strip("`.!。！ "))
    decision = decisions.decide(work, decision.id, command.by, choice, reason)
    return cards.escape(cards.receipt(decision))


def _meant(work: UnitOfWork, command: Command) -> tuple[Decision, str]:
    """The open request that a typed decision is about, and the words after its id."""
    incoming = command.incoming
    pending = work.tx.decisions.find(tenant=command.by.tenant, status="pending", asked_of=None)
    word, after, *_ = *_AFTER_ID.split(command.rest.strip("` "), maxsplit=1), ""
    if re.fullmatch(rf"[0-9a-f]{{{cards.SHORT_ID},}}", word := word.strip("`").lower()):
        meant, reason = [d for d in pending if d.id.startswith(word)], after
    else:
        chat = (incoming.address.channel, incoming.address.chat)
        meant, reason = [d for d in pending if _seen(work, d, incoming)], command.rest
        if reason and command.name == "approve":  # It may be a mistyped id.
            raise Conflict(
                "That is not a request's id, so nothing was approved. An approval takes only the "
                "id on the card. To have something else done, deny it and give a reason."
            )
        if incoming.reply_to:
            nearby = (d for d in pending if any((a.channel, a.chat) == chat for a in d.cards))
            meant = [d for d in nearby if _shows(work, d, incoming)]
    if not meant:
        raise Conflict("No such request is open here.")
    if len(meant) > 1:
        ids = ", ".join(decision.id[: cards.SHORT_ID] for decision in meant)
        raise Conflict(
            Text("Several requests are open. Reply to a card, or add an id: {ids}.", ids=ids)
        )
    return meant[0], reason


def _seen(work: UnitOfWork, decision: Decision, incoming: Incoming) -> bool:
    """Whether its whole card stood in this chat when the command was typed."""
    if (
        incoming.address not in decision.cards
        or decision.created_at > incoming.sent_at + CLOCK_SLACK
    ):
        return False
    post = work.tx.outbox.get(slot=cards.slots(decision), lane=incoming.address.key)
    return post is not None and (post.status == "standing" or bool(post.shown and decision.votes))


def _shows(work: UnitOfWork, decision: Decision, incoming: Incoming) -> bool:
    """Whether the message that was replied to is this decision's card."""
    posts = work.tx.outbox.find(slot=cards.slots(decision))
    return any(replies_to(incoming, post) for post in posts)
