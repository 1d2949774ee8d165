"""Grants: standing permission for one exact call, or for one run's contained calls.

A grant takes the place of an approval when the guard says `ask`. It never overrides a `deny`.
"""

from dataclasses import replace

from sayso.runtime.approvals import call_audit
from sayso.runtime.approvals.guard import Guard
from sayso.runtime.audit.chain import SAYSO
from sayso.runtime.core.errors import NotFound
from sayso.runtime.core.records import Grant, Policy, Run, Scope, Session, Step
from sayso.runtime.core.values import ASKER, WEB, Person, digest
from sayso.runtime.people import groups, identity
from sayso.runtime.ports.store import Tx
from sayso.runtime.unit_of_work import UnitOfWork


def key(step: Step) -> str:
    """Return a digest of the call and its tool's identity. A changed tool gets a new key."""
    return digest(step.definition, step.call.tool, step.call.arguments)


def any_call(step: Step) -> Step:
    """Return the step whose key stands for every call of the same tool."""
    return replace(step, call=replace(step.call, arguments={}))


def give(
    work: UnitOfWork,
    run: Run,
    step: Step,
    policy: Policy,
    *,
    schedule_id: str | None = None,
    scope: Scope | None = None,
) -> None:
    """Grant the call to a schedule, or else to the run's sender, in the name of its approver."""
    decision = work.tx.decisions.get(id=(step.basis or "").removeprefix("request:"))
    by = decision.votes[-1].person_id if decision and decision.votes else None
    call, session = work.secrets.mask_call(step.call), _root_session(work.tx, run)
    grant = Grant(
        id="",
        tenant=run.tenant,
        person_id=run.sender_id,
        schedule_id=schedule_id,
        given_by=by,
        tool=call.tool,
        arguments=call.arguments,
        key=key(step),
        policy=policy,
        pins=step.pins,
        created_at=work.now,
    )
    if policy.escalation:  # A regular approver's grant outlasts a change to the escalation.
        regular = replace(grant, policy=replace(policy, escalation=None))
        grant = regular if _giver_may_approve(work.tx, work.people, regular) else grant
    if scope == "task":
        grant = replace(
            grant, run_id=run.root.run_id, key=_task_key(run), tool="*", arguments={}, pins=()
        )
    if session and not schedule_id:
        session_id = None if scope == "always" else session.id
        grant = replace(
            grant, session_id=session_id, agent_id=session.agent_id, workspace=session.workspace
        )
    where = {
        name: getattr(grant, name)
        for name in ("schedule_id", "session_id", "agent_id", "workspace", "key")
    }
    grant = replace(grant, id=digest(run.tenant, run.sender_id, where)[:12])
    work.tx.grants.delete(tenant=run.tenant, person_id=run.sender_id, **where)
    work.tx.grants.add(grant)
    call_audit.record_call(work, run, step, "grant", grant=grant.id, scope=grant.scope, givenBy=by)


def find_covering(
    tx: Tx, people: identity.People, run: Run, step: Step, policy: Policy
) -> list[Grant]:
    """Return the grants that cover a call.

    They are read at each call, so revoking a grant also affects a run that is under way.
    """
    keys = (key(step), key(any_call(step))) if step.covers_session else key(step)
    return [
        grant
        for grant in tx.grants.find(tenant=run.tenant, person_id=run.sender_id, key=keys)
        if grant.policy.satisfies(policy)
        and _applies_to(tx, grant, run)
        and _giver_may_approve(tx, people, grant)
    ]


def find_for_task(tx: Tx, people: identity.People, run: Run) -> Grant | None:
    """Return the grant that allows the contained calls of a run and of its sub-agents."""
    found = tx.grants.find(tenant=run.tenant, person_id=run.sender_id, key=_task_key(run))
    valid = (grant for grant in found if _giver_may_approve(tx, people, grant))
    return None if run.restored else next(valid, None)


def end_task(tx: Tx, run: Run) -> None:
    """Delete the task's grant of a run that has ended."""
    if run.rests:  # Only a run that has been suspended can have one.
        tx.grants.delete(person_id=run.sender_id, run_id=run.id)


def list_grants(tx: Tx, person: Person) -> list[Grant]:
    """Return a member's own grants or, for an approver or an admin, all of the tenant's."""
    found = tx.grants.find(tenant=person.tenant, order="created_at")
    if person.role == "member":
        ids = identity.accounts(tx, person.tenant, person.id)
        found = [grant for grant in found if grant.person_id in ids or grant.given_by in ids]
    return [grant for grant in found if not identity.givers_tokens_lapsed(tx, grant)]


def revoke(work: UnitOfWork, by: Person, grant_id: str) -> None:
    wanted = grant_id.strip("` ").lower()
    if not (grant := next((g for g in list_grants(work.tx, by) if g.id == wanted), None)):
        raise NotFound("There is no grant with that id.")
    drop(work, by, grant)


def drop(work: UnitOfWork, by: Person | str, grant: Grant) -> None:
    if work.tx.grants.delete(id=grant.id):  # Another transaction may have come first.
        work.audit("grant_revoked", by, tenant=grant.tenant, grant=grant.id, tool=grant.tool)


def drop_lapsed(work: UnitOfWork, guard: Guard) -> None:
    """Delete the grants whose givers have lost the right to give them, so they cannot revive."""
    people = work.people
    for grant in work.tx.grants.find():
        giver = grant.given_by or ""
        if giver and giver.partition(":")[0] not in (WEB, *people.rosters):
            continue  # Only a node that has the giver's channel knows its admins.
        names = _givers_names(work.tx, grant, last_known=True)
        no_longer_named = grant.policy.approvers and names.isdisjoint(guard.approvers)
        if no_longer_named or not _giver_may_approve(work.tx, people, grant, last_known=True):
            drop(work, SAYSO, grant)


def drop_lapsed_of(work: UnitOfWork, by: Person, giver: str) -> None:
    """Delete the grants that this person gave and can no longer give, so they cannot revive."""
    for grant in work.tx.grants.find(tenant=by.tenant, given_by=giver):
        if not _giver_may_approve(work.tx, work.people, grant, last_known=True):
            drop(work, by, grant)


def _task_key(run: Run) -> str:
    return digest("task", run.root.run_id)


def _givers_names(tx: Tx, grant: Grant, *, last_known: bool) -> set[str]:
    """Return the names by which a policy can mean the grant's giver."""
    giver = grant.given_by or ""
    names = {giver, ASKER} if giver == grant.person_id else {giver}
    if groups.any_among(grant.policy.names):
        names |= groups.of(tx, grant.tenant, giver, last_known=last_known)
    return names


def _giver_may_approve(
    tx: Tx, people: identity.People, grant: Grant, *, last_known: bool = False
) -> bool:
    """Whether the grant's giver could still approve a request under its policy.

    With `last_known`, a group that cannot be looked up still has its earlier members.
    """
    if grant.given_by is None or identity.is_removed(tx, grant.tenant, grant.given_by):
        return False
    channel, _, user = grant.given_by.partition(":")
    policy, names = grant.policy, _givers_names(tx, grant, last_known=last_known)
    ways = (policy.lists, policy.escalation.lists if policy.escalation else ())
    if any(lists and not any(map(names.isdisjoint, lists)) for lists in ways):
        return channel != WEB or not identity.givers_tokens_lapsed(tx, grant)
    if policy.approvers:
        return False
    if channel == WEB:
        return not identity.tokens_lapsed(tx, grant.tenant, grant.given_by, "approver")
    if last_known:
        return user in people.admins(tx, channel)
    return people.role(tx, channel, user) == "admin"


def _applies_to(tx: Tx, grant: Grant, run: Run) -> bool:
    """Whether the grant's scope includes this run."""
    if run.restored:
        return False
    if grant.schedule_id:
        return grant.schedule_id == run.schedule_id
    if run.late or (session := _root_session(tx, run)) is None:
        return False
    same_place = (grant.agent_id, grant.workspace) == (session.agent_id, session.workspace)
    return same_place and grant.session_id in (None, session.id)


def _root_session(tx: Tx, run: Run) -> Session | None:
    """Return the person's own session, even for a sub-agent's run."""
    return tx.sessions.get(id=run.root.session_id)
