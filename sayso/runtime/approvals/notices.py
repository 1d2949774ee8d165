"""Chooses the chats that get a decision's card, sends reminders, and reports failed deliveries."""

from functools import partial

from sayso.runtime.approvals import cards, connect_links, private_messages, voters
from sayso.runtime.core.errors import Forbidden
from sayso.runtime.core.i18n import Text, tr, translate
from sayso.runtime.core.records import Decision, OutboxMessage, Run
from sayso.runtime.core.values import DEFAULT_TENANT, OPERATOR, WEB, Address, Person
from sayso.runtime.people import identity
from sayso.runtime.ports.store import Above
from sayso.runtime.unit_of_work import UnitOfWork

REMIND_AFTER = 0.75  # The fraction of a decision's time limit after which a reminder is sent.


def lock_pending(work: UnitOfWork, decision_id: str, **where: object) -> Decision | None:
    """Lock a decision's session, and return the decision if it is still pending.

    Every change to a decision needs that lock.
    """
    still_open = partial(work.tx.decisions.get, id=decision_id, status="pending", **where)
    found = still_open()
    return still_open() if found and work.lock_session_if_exists(found.session_id) else None


def destinations(work: UnitOfWork, run: Run, decision: Decision) -> tuple[Address, ...]:
    """Return the chats for a card.

    These are the chat that asked, the rule's `notify` chat, and a direct message to each approver
    who would see neither.
    """
    policy, origin = decision.policy, run.address
    if decision.tenant != DEFAULT_TENANT:
        return (origin,) if origin else ()
    addresses = [address for address in (origin, policy.notify) if address]
    if policy.quorum > 1 or not voters.may_decide(run.sender, decision):
        shared = {WEB, *(address.channel for address in addresses if not address.private)}
        shared |= {run.sender.channel} if policy.notify else set()
        for person_id in voters.eligible_voters(work, decision):
            channel, _, user = person_id.partition(":")
            if channel not in shared and person_id != run.sender_id:
                addresses.append(Address(channel, user, private=True))
    return tuple(dict.fromkeys(addresses))


def delivery_warnings(work: UnitOfWork, run: Run, decision: Decision) -> tuple[str, ...]:
    """Return a warning for each known reason why the card will not reach an approver."""
    found = []
    channels = (address.channel for address in decision.cards if address != run.address)
    for channel in dict.fromkeys(channels):
        if work.node.health().get(channel):
            found.append(
                Text(
                    "{channel} is not connected, so approvers there get this once it is.",
                    channel=channel,
                )
            )
    live = {"tenant": decision.tenant, "kind": "api", "expires_at": Above(work.now)}
    for who in () if decision.kind in ("question", "connect") else decision.policy.approvers:
        by_token = who.startswith(f"{WEB}:") and who != OPERATOR.id
        if by_token and not work.tx.tokens.count(person_id=who, **live):
            found.append(Text("{who} cannot be reached: they have no token.", who=who))
    return tuple(found)


def report_undelivered(work: UnitOfWork, message: OutboxMessage, error: str) -> None:
    """If this undeliverable message was an open card or a private one, tell the chat that asked."""
    connect_links.report_undelivered(work, message)
    private_messages.report_undelivered(work, message)
    if (decision := lock_pending(work, message.slot.partition(".")[0])) is None:
        return
    run = work.lock_run(decision.run_id, decision.session_id)
    who = f"{message.address.channel}:{message.address.chat}"
    if any(warning.startswith(f"{who} cannot be reached") for warning in decision.warnings):
        return
    error = work.secrets.mask(error).rstrip(".")[:200]
    warning = Text("{who} cannot be reached: {error}.", who=who, error=error)
    decision.warnings += (warning,)
    work.tx.decisions.update({"id": decision.id}, warnings=decision.warnings)
    if message.address != run.address:
        short = decision.id[: cards.SHORT_ID]
        with work.language_of(run.address):
            advice = tr("An approver can send me `/request {id}` to see it.", id=short)
            text = f"⚠️ {cards.escape(translate(warning))} {advice}"
        work.post(run.address, text, session_id=decision.session_id)


def copy_to(work: UnitOfWork, found: Decision, by: Person, address: Address) -> None:
    """Post an open card in the direct chat of someone who may decide it and has asked for it."""
    if not (address.private and voters.may_decide(by, found)) or voters.is_barred(
        work, found, by.id
    ):
        raise Forbidden("Only someone who can decide it gets its card, and in a direct message.")
    if decision := lock_pending(work, found.id):
        decision.cards = tuple(dict.fromkeys((*decision.cards, address)))
        decision.warnings = tuple(w for w in decision.warnings if not w.startswith(f"{by.id} "))
        work.tx.decisions.update({"id": found.id}, cards=decision.cards, warnings=decision.warnings)
        cards.show(work, decision)
        work.post(address, tr("That request's card is in this chat."))


def send_reminder(work: UnitOfWork, decision_id: str) -> None:
    """Remind the people who have not voted yet. Each decision gets one reminder."""
    if found := lock_pending(work, decision_id, remind_at=Above(0)):
        work.tx.decisions.update({"id": found.id}, remind_at=None)
        _remind(work, found)


def _remind(work: UnitOfWork, decision: Decision) -> None:
    if decision.expires_at <= work.now:
        return
    voted = {
        account
        for vote in decision.votes
        for account in identity.accounts(work.tx, decision.tenant, vote.person_id)
    }
    awaited = set(voters.eligible_voters(work, decision)) - voted
    for address in decision.cards:
        prefix = f"{address.channel}:"
        here = any(who.startswith(prefix) for who in awaited)
        if (prefix + address.chat in awaited) if address.private else here:
            with work.language_of(address):
                work.post(address, cards.reminder(decision), session_id=decision.session_id)
