"""Chooses the chats for a decision's card, reminds, escalates, and reports failed deliveries."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from sayso.runtime.approvals import briefings, cards, connect_links, private_messages, voters
from sayso.runtime.audit.chain import SAYSO
from sayso.runtime.core.errors import Forbidden
from sayso.runtime.core.i18n import Text, tr, translate
from sayso.runtime.core.records import Decision, OutboxMessage, Run
from sayso.runtime.core.values import DEFAULT_TENANT, OPERATOR, WEB, Address, Person, as_written
from sayso.runtime.people import groups, identity
from sayso.runtime.ports.store import Above
from sayso.runtime.unit_of_work import UnitOfWork

REMIND_AFTER = 0.75  # The fraction of a decision's time limit after which a reminder is sent.
MAX_DIRECT_MESSAGES = 50  # For one card. A group may be very large.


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
    who is mentioned in neither.
    """
    policy, origin = decision.policy, run.address
    if decision.tenant != DEFAULT_TENANT:
        return (origin,) if origin else ()
    addresses = [address for address in (origin, policy.notify) if address]
    if not briefings.decides_alone(work, decision):
        named = decision.briefing.approvers if decision.briefing else ()
        reached = {
            who
            for address in addresses
            if not address.private and _can_mention(work, address.channel)
            for who in groups.people_in(work.tx, decision.tenant, named[: cards.MAX_NAMED])
            if who.startswith(f"{address.channel}:")
        }
        others = [who for who in voters.eligible_voters(work, decision) if who not in reached]
        addresses += _direct_chats(who for who in others if who != run.sender_id)
    return tuple(dict.fromkeys(addresses))


def _can_mention(work: UnitOfWork, channel: str) -> bool:
    return channel in work.node.channels and work.node.channels[channel].can_mention


def _direct_chats(people: Iterable[str]) -> list[Address]:
    accounts = (person_id.partition(":") for person_id in people)
    chats = [Address(channel, user, private=True) for channel, _, user in accounts]
    return [chat for chat in chats if chat.channel != WEB][:MAX_DIRECT_MESSAGES]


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
    ways = () if decision.kind in ("question", "connect") else voters.alternatives(decision)
    for who in groups.spelled_out(work.tx, decision.tenant, (n for way in ways for n in way[0])):
        by_token = who.startswith(f"{WEB}:") and who != OPERATOR.id
        if by_token and not work.tx.tokens.count(person_id=who, **live):
            found.append(Text("{who} cannot be reached: they have no token.", who=who))
    shared = {address.channel for address in decision.cards if not address.private}
    for group in voters.platform_groups(work, decision):
        if (name := as_written(group)).partition(":")[0] not in shared:
            count = len(groups.people_in(work.tx, decision.tenant, [group]))
            if not 0 < count <= MAX_DIRECT_MESSAGES:
                found.append(
                    Text("Not all of {who} can be reached without a notify chat.", who=name)
                )
    return tuple(found)


def set_deadlines(work: UnitOfWork, decision: Decision) -> None:
    """Set the times of a new decision's reminder and escalation."""
    policy, timeout = decision.policy, decision.expires_at - work.now
    decision.remind_at = work.now + (policy.remind or timeout * REMIND_AFTER)
    decision.escalate_at = work.now + policy.escalation.after if policy.escalation else None


def keep_escalation(work: UnitOfWork, decision: Decision, replaced: Decision) -> None:
    """Count the wait for an edited request's escalation from when the first request was made."""
    due = replaced.escalate_at or replaced.escalated_at
    if due and (before := replaced.policy.escalation) and (now := decision.policy.escalation):
        decision.escalate_at = due - before.after + now.after
        if replaced.escalated_at and now.after <= before.after:
            decision.escalate_at, decision.escalated_at = None, work.now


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
    if not (address.private and voters.may_vote(work.tx, by, found)):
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
    named = [name for name in briefings.approvers(work, decision) if name not in voted]
    if decision.briefing is None:  # It is for the asker alone.
        named = []
    for address in decision.cards:
        prefix, mentions = f"{address.channel}:", cards.mentions(named, address)
        here = mentions or any(who.startswith(prefix) for who in awaited)
        if (prefix + address.chat in awaited) if address.private else here:
            with work.language_of(address):
                text = cards.reminder(decision)
                if mentions and not address.private:
                    text += "\n\n" + tr("Approvers: {who}", who=cards.name_list(named, address))
            work.post(address, text, mentions=mentions, session_id=decision.session_id)


def escalate(work: UnitOfWork, decision_id: str) -> None:
    """Let the people of a decision's escalation decide too, and notify them. This happens once."""
    if (decision := lock_pending(work, decision_id, escalate_at=Above(0))) is None:
        return
    work.tx.decisions.update({"id": decision.id}, escalate_at=None)
    if decision.expires_at <= work.now or (escalation := decision.policy.escalation) is None:
        return
    decision.escalated_at = work.now
    # Everyone of the escalation is notified, also someone who could have decided before.
    only_them = replace(decision.policy, approvers=escalation.to, also=escalation.also)
    theirs = replace(decision, policy=only_them)
    added, earlier_cards = briefings.approvers(work, theirs), decision.cards
    direct = _direct_chats(voters.eligible_voters(work, theirs))
    decision.cards = tuple(dict.fromkeys((*earlier_cards, *direct)))
    if decision.briefing:
        named = tuple(dict.fromkeys((*decision.briefing.approvers, *added)))
        decision.briefing = replace(decision.briefing, approvers=named)
    run = work.lock_run(decision.run_id, decision.session_id)
    warnings = delivery_warnings(work, run, decision)
    decision.warnings = tuple(dict.fromkeys((*decision.warnings, *warnings)))
    changed = ("escalated_at", "cards", "briefing", "warnings")
    work.tx.decisions.update({"id": decision.id}, **{f: getattr(decision, f) for f in changed})
    work.audit("escalated", SAYSO, tenant=decision.tenant, request=decision.id, to=added)
    cards.show(work, decision)
    # An edit of a card notifies nobody, so the chats that have one get a new message.
    for address in earlier_cards if added else ():
        if not address.private or address in (*direct, run.address):
            with work.language_of(address):
                text = tr(
                    "Request `{id}` is still open, so {who} may now decide it too.",
                    id=decision.id[: cards.SHORT_ID],
                    who=cards.name_list(added, address),
                )
            mentions = cards.mentions(added, address)
            work.post(address, text, mentions=mentions, session_id=decision.session_id)
