"""Says who may see and vote on a decision, and which votes count.

A quorum counts people rather than accounts, so linked accounts have one vote between them.
"""

from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Decision, Vote
from sayso.runtime.core.values import DEFAULT_TENANT, OPERATOR, WEB, Person
from sayso.runtime.people import identity
from sayso.runtime.ports.store import Tx
from sayso.runtime.unit_of_work import UnitOfWork


def may_decide(person: Person, decision: Decision) -> bool:
    """Whether the policy lets this person vote. `is_barred` adds the checks that need the store."""
    policy, asker = decision.policy, decision.asker
    is_asker = person.id in decision.askers
    if not person.reaches(decision.tenant) or (is_asker and not policy.self_approval):
        return False
    if decision.kind == "budget" and (policy.approvers or person.role != "admin"):
        return person == OPERATOR
    if policy.approvers:
        return person.id in policy.approvers
    if person.channel == WEB:
        return person.role != "member"
    return person.role == "admin" and person.channel == asker.channel


def may_see(tx: Tx, person: Person, decision: Decision) -> bool:
    if person.agents is not None and not tx.sessions.count(
        id=decision.session_id, agent_id=person.agents
    ):
        return False
    involved = person.id in (decision.asker.id, *decision.policy.approvers)
    return person.reaches(decision.tenant) and (involved or person.role != "member")


def is_barred(work: UnitOfWork, decision: Decision, person_id: str) -> bool:
    """Whether this person was removed, or asked or edited when self-approval is not allowed."""
    tx, tenant = work.tx, decision.tenant
    return identity.is_removed(tx, tenant, person_id) or (
        not decision.policy.self_approval
        and not decision.askers.isdisjoint(identity.accounts(tx, tenant, person_id))
    )


def eligible_voters(work: UnitOfWork, decision: Decision) -> list[str]:
    """Return the accounts that may vote now. Only the default tenant has chat channels."""
    tenant = decision.tenant
    named = decision.policy.approvers or sorted(
        work.people.deciders(work.tx, tenant, decision.asker.channel)
    )
    return [
        who
        for who in named
        if (tenant == DEFAULT_TENANT or who.startswith(f"{WEB}:"))
        and not is_barred(work, decision, who)
    ]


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
    count = identity.count_people(work.tx, decision.tenant, eligible_voters(work, decision))
    quorum = decision.policy.quorum
    if count >= quorum:
        return None
    return Text("{quorum} must approve it, and only {count} may", quorum=quorum, count=count)
