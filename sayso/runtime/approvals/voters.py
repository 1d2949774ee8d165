"""Says who may see and vote on a decision, and which votes count.

A quorum counts people rather than accounts, so linked accounts have one vote between them.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace

from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Decision, Names, Vote
from sayso.runtime.core.values import (
    ASKER,
    DEFAULT_TENANT,
    OPERATOR,
    WEB,
    Person,
    as_written,
    is_platform_group,
)
from sayso.runtime.people import groups, identity
from sayso.runtime.ports.store import Tx
from sayso.runtime.unit_of_work import UnitOfWork


def alternatives(decision: Decision) -> list[tuple[Names, ...]]:
    """Return the ways of being a named approver now. Each is some lists that one must all be in."""
    policy, asker = decision.policy, decision.asker.id
    later = policy.escalation.lists if policy.escalation and decision.escalated_at else ()
    return [
        tuple(tuple(asker if name == ASKER else name for name in names) for names in lists)
        for lists in (policy.lists, later)
        if lists
    ]


def named_approvers(decision: Decision) -> list[str]:
    """Return the people and groups who are named as approvers now, as the settings spell them."""
    names = (
        " & ".join(f"({' | '.join(map(as_written, names))})" for names in lists)
        if len(lists) > 1
        else as_written(name)
        for lists in alternatives(decision)
        for name in lists[0]
    )
    return list(dict.fromkeys(names))


def groups_for(tx: Tx, person: Person, *decisions: Decision) -> frozenset[str]:
    """Return a person's groups, unless they cannot matter to any of these decisions."""
    if any(groups.any_among(decision.policy.names) for decision in decisions):
        return groups.of(tx, person.tenant, person.id)
    return frozenset()


def may_vote(tx: Tx, person: Person, decision: Decision) -> bool:
    """Whether this person may vote now."""
    in_groups = groups_for(tx, person, decision)
    return may_decide(person, decision, in_groups) and not _is_barred(tx, decision, person.id)


def _is_named(person: Person, decision: Decision, in_groups: Collection[str]) -> bool:
    own = {person.id, *in_groups}
    return any(not any(map(own.isdisjoint, lists)) for lists in alternatives(decision))


def may_decide(person: Person, decision: Decision, in_groups: Collection[str]) -> bool:
    """Whether the policy lets this person vote. `may_vote` adds the checks that need the store."""
    policy, asker = decision.policy, decision.asker
    is_asker = person.id in decision.askers
    if not person.reaches(decision.tenant) or (is_asker and not policy.self_approval):
        return False
    if decision.kind == "budget" and (policy.approvers or person.role != "admin"):
        return person == OPERATOR
    if _is_named(person, decision, in_groups):
        return True
    if policy.approvers:
        return False
    if person.channel == WEB:
        return person.role != "member"
    return person.role == "admin" and person.channel == asker.channel


def may_see(tx: Tx, person: Person, decision: Decision) -> bool:
    """Whether this person may read a request. An approver may not if it is reserved for others."""
    if not may_know_of(tx, person, decision):
        return False
    involved = decision.askers | {vote.person_id for vote in decision.votes}
    return (
        person.role != "approver"
        or person.id in involved
        or may_decide(person, decision, groups_for(tx, person, decision))
    )


def may_know_of(tx: Tx, person: Person, decision: Decision) -> bool:
    """Whether a refusal may tell this person that the request exists, and who can decide it."""
    if person.agents is not None and not tx.sessions.count(
        id=decision.session_id, agent_id=person.agents
    ):
        return False
    return person.reaches(decision.tenant) and (
        person.role != "member"
        or person.id == decision.asker.id
        or _is_named(person, decision, groups_for(tx, person, decision))
    )


def _is_barred(tx: Tx, decision: Decision, person_id: str) -> bool:
    """Whether this person was removed, or asked or edited when self-approval is not allowed."""
    tenant = decision.tenant
    return identity.is_removed(tx, tenant, person_id) or (
        not decision.policy.self_approval
        and not decision.askers.isdisjoint(identity.accounts(tx, tenant, person_id))
    )


def eligible_voters(work: UnitOfWork, decision: Decision) -> list[str]:
    """Return the accounts that may vote now, as far as the members of groups are known.

    Only the default tenant has chat channels.
    """
    tx, tenant = work.tx, decision.tenant
    named: list[str] = []
    if not decision.policy.approvers:
        named = sorted(work.people.deciders(tx, tenant, decision.asker.channel))
    for lists in alternatives(decision):
        first, *others = (groups.people_in(tx, tenant, names) for names in lists)
        named += [who for who in first if all(who in other for other in others)]
    return _unless_barred(work, decision, named)


def _unless_barred(work: UnitOfWork, decision: Decision, accounts: Iterable[str]) -> list[str]:
    return [
        who
        for who in dict.fromkeys(accounts)
        if (decision.tenant == DEFAULT_TENANT or who.startswith(f"{WEB}:"))
        and not _is_barred(work.tx, decision, who)
    ]


def platform_groups(work: UnitOfWork, decision: Decision) -> list[str]:
    """Return the platforms' groups in which there may be voters who are not known yet."""
    if decision.tenant != DEFAULT_TENANT:
        return []
    ways = alternatives(decision)
    roster = work.people.rosters.get(decision.asker.channel)
    if roster and not decision.policy.approvers:
        ways.append((tuple(sorted(roster.admin_groups)),))
    found: list[str] = []
    for lists in ways:
        spelled_out = (groups.spelled_out(work.tx, decision.tenant, names) for names in lists)
        in_each = [list(filter(is_platform_group, names)) for names in spelled_out]
        found += in_each[0] if all(in_each) else ()
    return list(dict.fromkeys(found))


def valid_votes(work: UnitOfWork, decision: Decision) -> tuple[Vote, ...]:
    """Return the votes that still count: one for each person who may still vote."""
    allowed = eligible_voters(work, decision) if decision.votes else []
    first: dict[str, Vote] = {}
    for vote in decision.votes:
        lapsed = identity.tokens_lapsed(work.tx, decision.tenant, vote.person_id)
        if vote.person_id in allowed and not lapsed:
            first.setdefault(min(identity.accounts(work.tx, decision.tenant, vote.person_id)), vote)
    return tuple(first.values())


def why_unapprovable(work: UnitOfWork, decision: Decision) -> str | None:
    """Return why the decision can never reach its quorum, or None if it can."""
    if decision.kind not in ("call", "plan"):
        return None
    decision = replace(decision, escalated_at=work.now)  # An escalation is worth waiting for.
    if platform_groups(work, decision):
        return None
    possible = eligible_voters(work, decision)
    for lists in alternatives(decision):  # Anyone in a fixed list may be in a platform's group.
        spelled_out = [groups.spelled_out(work.tx, decision.tenant, names) for names in lists]
        fixed = [set(names) for names in spelled_out if not any(map(is_platform_group, names))]
        if fixed and len(fixed) < len(lists):
            possible += _unless_barred(work, decision, set.intersection(*fixed))
    count = identity.count_people(work.tx, decision.tenant, possible)
    quorum = decision.policy.quorum
    if count >= quorum:
        return None
    return Text("{quorum} must approve it, and only {count} may", quorum=quorum, count=count)
