"""The Retry button of a run's page, which sends a run's message again where it was first sent."""

from sayso.runtime.core.errors import Conflict, Forbidden, OverLimit, Refused
from sayso.runtime.core.i18n import Text, as_text
from sayso.runtime.core.records import Run
from sayso.runtime.core.states import ENDED, Status
from sayso.runtime.core.values import Person
from sayso.runtime.people import identity
from sayso.runtime.ports.store import Above, Tx
from sayso.runtime.runs import retry, sessions
from sayso.runtime.runs.submissions import Submission, admit
from sayso.runtime.unit_of_work import UnitOfWork


def refusal(tx: Tx, by: Person, run: Run) -> Refused | None:
    """Return why this person cannot retry the run now, or None if they can.

    A retry has its sender's rights. So an admin may retry someone else's run only if it failed,
    which shows that its sender has neither had an answer nor stopped it.
    """
    if not _is_sender(by, run) and (by.role != "admin" or run.status != Status.FAILED):
        return Forbidden(
            Text("Only {name} can retry this run, or an admin if it failed.", name=run.sender.name)
        )
    if run.status not in ENDED:
        return Conflict("The run has not ended. Stop it first.")
    if run.callers:
        return Conflict("A sub-agent's run cannot be retried. Retry the run that delegated it.")
    if run.schedule_id:
        return Conflict("A schedule or an alert started this run, so it cannot be retried here.")
    if not run.uses_model:
        return Conflict("This run was a command. Send the command again.")
    if retry.RETRY_FORBIDDEN in run.notices:
        return Conflict(retry.RETRY_FORBIDDEN)
    later = Above(run.created_at)
    if tx.runs.pluck("id", session_id=run.session_id, created_at=later, limit=1):
        return Conflict("The conversation has gone on since, so this run cannot be retried.")
    return None


def rerun(work: UnitOfWork, by: Person, found: Run, downstream_token: str | None = None) -> Run:
    """Queue a retry of a run that this person may see. A second call returns the same new run."""
    identity.lock_as_actor(work.tx, by)
    run, key = work.lock_run(found.id, found.session_id), f"retry/{found.id}"
    if (row := work.tx.inbox.get(key=key)) and (earlier := work.tx.runs.get(id=row.run_id)):
        return earlier
    if refused := refusal(work.tx, by, run):
        raise refused
    session, is_own = work.lock_session(run.session_id), _is_sender(by, run)
    if reason := sessions.why_unusable(work, session):
        raise Conflict(Text("This session {state}. Start a new one.", state=as_text(reason)))
    if (sender := by if is_own else work.people.with_current_role(work.tx, run.sender)) is None:
        raise Forbidden(Text("{name} no longer has access.", name=run.sender.name))
    submission = Submission(
        sender=sender,
        agent=session.agent_id,
        content=run.content,
        model_content=run.model_content,
        attachments=run.attachments,
        session_id=session.id if session.owner else None,  # A group's is found by its address.
        address=run.address,
        web_search=run.web_search,
        replaces=run.turn_id,
        sent_at=None if is_own else run.created_at,  # An old message asks before any side effect.
        downstream_token=downstream_token if is_own else None,
    )
    new = admit(work, submission)
    if new.refused:
        raise OverLimit(as_text(new.error or ""))
    work.set_idempotency_key(key, new)
    work.audit("retried", by, tenant=run.tenant, run=run.id, retry=new.id, person=sender.id)
    work.wake(session.id)
    return new


def _is_sender(person: Person, run: Run) -> bool:
    return (person.id, person.tenant) == (run.sender_id, run.tenant)
