"""Standing permission for one exact call. It answers an `ask`, and never overrides a `deny`."""

from dataclasses import replace

from sayso.runtime.audit import acts
from sayso.runtime.errors import NotFound
from sayso.runtime.ports.store import Tx
from sayso.runtime.records import Grant, Policy, Run, Scope, Session, Step
from sayso.runtime.team import people
from sayso.runtime.values import Person, digest
from sayso.runtime.work import Work


def key(step: Step) -> str:
    """The call and its tool's definition, so a grant lapses when the tool changes."""
    return digest(step.definition, step.call.tool, step.call.arguments)


def give(
    work: Work,
    run: Run,
    step: Step,
    policy: Policy,
    *,
    schedule_id: str | None = None,
    scope: Scope | None = None,
) -> None:
    """To a schedule, or else to the run's sender. Whoever approved `step` is its giver."""
    decision = work.tx.decisions.get(id=(step.basis or "").removeprefix("request:"))
    by = decision.votes[-1].person_id if decision and decision.votes else None
    call, session = work.deps.secrets.mask_call(step.call), _session(work.tx, run)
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
        created_at=work.now,
    )
    if session and not schedule_id:
        within = session.id if scope == "session" else None
        grant = replace(
            grant, session_id=within, agent_id=session.agent_id, workspace=session.workspace
        )
    where = (schedule_id, grant.session_id, grant.agent_id, grant.workspace)
    grant = replace(grant, id=digest(run.tenant, run.sender_id, where, grant.key)[:12])
    work.tx.grants.delete(id=grant.id)
    work.tx.grants.add(grant)
    acts.call(work, run, step, "grant", grant=grant.id, scope=grant.scope, givenBy=by)


def covering(tx: Tx, run: Run, step: Step, policy: Policy) -> Grant | None:
    """Looked up at each call, so that revoking one stops a run that is under way."""
    for grant in tx.grants.find(tenant=run.tenant, person_id=run.sender_id, key=key(step)):
        if grant.policy.satisfies(policy) and _holds(tx, grant, run):
            return grant
    return None


def listed(tx: Tx, person: Person) -> list[Grant]:
    """A member's own. Those who can give grants see all of the tenant's."""
    if person.role != "member":
        return tx.grants.find(tenant=person.tenant, order="created_at")
    ids = people.accounts(tx, person.tenant, person.id)
    everyones = tx.grants.find(tenant=person.tenant, order="created_at")
    return [grant for grant in everyones if grant.person_id in ids or grant.given_by in ids]


def revoke(work: Work, by: Person, grant_id: str) -> None:
    wanted = grant_id.strip("` ").lower()
    if not (grant := next((g for g in listed(work.tx, by) if g.id == wanted), None)):
        raise NotFound("There is no grant with that id.")
    drop(work, by, grant)


def drop(work: Work, by: Person, grant: Grant) -> None:
    work.tx.grants.delete(id=grant.id)
    work.audit("grant_revoked", by, tenant=grant.tenant, grant=grant.id, tool=grant.tool)


def _holds(tx: Tx, grant: Grant, run: Run) -> bool:
    if run.restored:
        return False
    if grant.schedule_id:
        return grant.schedule_id == run.schedule_id
    if run.late or (session := _session(tx, run)) is None:
        return False
    here = (grant.agent_id, grant.workspace) == (session.agent_id, session.workspace)
    return here and grant.session_id in (None, session.id)


def _session(tx: Tx, run: Run) -> Session | None:
    """The person's own, also for a sub-agent."""
    return tx.sessions.get(id=(run.callers[0] if run.callers else run).session_id)
