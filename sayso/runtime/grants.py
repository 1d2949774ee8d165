"""Standing permission for one exact call. It answers an `ask`, and never overrides a `deny`."""

from sayso.runtime.ports.store import Tx
from sayso.runtime.records import Grant, Policy, Run, Session, Step
from sayso.runtime.values import digest
from sayso.runtime.work import Work


def key(step: Step) -> str:
    """The call and its tool's definition, so a grant lapses when the tool changes."""
    return digest(step.definition, step.call.tool, step.call.arguments)


def give(work: Work, run: Run, step: Step, policy: Policy, *, schedule_id: str) -> None:
    call = work.deps.secrets.mask_call(step.call)
    grant = Grant(
        id=digest(schedule_id, key(step))[:12],
        tenant=run.tenant,
        person_id=run.sender_id,
        schedule_id=schedule_id,
        tool=call.tool,
        arguments=call.arguments,
        key=key(step),
        policy=policy,
        created_at=work.now,
    )
    work.tx.grants.delete(id=grant.id)
    work.tx.grants.add(grant)


def held(tx: Tx, run: Run, session: Session) -> list[Grant]:
    if run.schedule_id is None:
        return []
    return tx.grants.find(tenant=run.tenant, person_id=run.sender_id, schedule_id=run.schedule_id)
