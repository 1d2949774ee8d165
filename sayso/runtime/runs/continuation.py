"""The Continue button, for a run that has reached its agent's limit of rounds.

Such a run completes with its best answer. Continuing starts a new run in the same session, which
sees the whole history and has a fresh allowance of rounds.
"""

from dataclasses import replace

from sayso.runtime.core.errors import Conflict, Forbidden, NotFound, OverLimit
from sayso.runtime.core.i18n import Text, as_text, tr
from sayso.runtime.core.records import Run, Session
from sayso.runtime.core.states import FinishReason
from sayso.runtime.core.values import Button, Person
from sayso.runtime.models.projection import clip
from sayso.runtime.people import identity
from sayso.runtime.ports.store import Above
from sayso.runtime.runs import retry, sessions
from sayso.runtime.runs.submissions import Submission, admit
from sayso.runtime.unit_of_work import UnitOfWork

BUTTON = "go-on"  # The button's data is this word, a colon and the run's id.
CONTENT = "Continue."  # The new run's message, as people see it.
GO_ON = (
    "[You stopped at your limit of tool calls, and may now make more. Go on with the request below "
    "from where you stopped. Repeat nothing that is already done.]"
)
MAX_QUOTED_CHARACTERS = 4000


def offer(work: UnitOfWork, run: Run) -> None:
    """Post the button after a completed run's answer, if the run reached its limit."""
    if run.finish_reason == FinishReason.MAX_ITERATIONS_REACHED:
        with work.language_of(run.address):
            text = tr("I reached my limit of steps for one message, so this may be unfinished.")
            button = Button(tr("Continue"), f"{BUTTON}:{run.id}", "primary")
        work.post(run.address, text, slot=_slot(run), buttons=[button], session_id=run.session_id)


def continue_run(
    work: UnitOfWork, by: Person, run_id: str, downstream_token: str | None = None
) -> Run:
    """Queue a run that goes on where this one stopped. A second call returns the same new run."""
    if (found := work.tx.runs.get(id=run_id, tenant=by.tenant)) is None:
        raise NotFound("There is no such run.")
    identity.lock_as_actor(work.tx, by)
    run, key = work.lock_run(found.id, found.session_id), f"continue/{found.id}"
    if by.id != run.sender_id:
        raise Forbidden(Text("Only {name} can continue this.", name=run.sender.name))
    if not work.people.has_access(work.tx, by):
        raise Forbidden(Text("{name} no longer has access.", name=by.name))
    if (row := work.tx.inbox.get(key=key)) and (earlier := work.tx.runs.get(id=row.run_id)):
        return earlier
    session = work.lock_session(run.session_id)
    _check(work, run, session)
    new = admit(work, replace(_submission(by, run, session), downstream_token=downstream_token))
    if new.refused:
        raise OverLimit(as_text(new.error or ""))
    if new.session_id != session.id:  # The chat's session could no longer be used.
        raise Conflict("This conversation has been replaced by a newer one.")
    work.set_idempotency_key(key, new)
    if work.node.last_restore.is_after(run.created_at):  # It may have been continued already.
        work.tx.runs.update({"id": new.id}, restored=True)
    if run.address:
        work.tx.runs.update({"id": run.id}, client_message_id=run.message_id)
        with work.language_of(run.address):
            work.post(run.address, tr("Going on."), slot=_slot(run), session_id=session.id)
    work.wake(session.id)
    return new


def _check(work: UnitOfWork, run: Run, session: Session) -> None:
    if run.finish_reason != FinishReason.MAX_ITERATIONS_REACHED:
        raise Conflict("Only a run that reached its limit of steps can be continued.")
    if reason := sessions.why_unusable(work, session):
        raise Conflict(Text("This session {state}. Start a new one.", state=as_text(reason)))
    if retry.RETRY_FORBIDDEN in run.notices:
        raise Conflict(retry.RETRY_FORBIDDEN)
    entries = work.tx.entries
    for last in entries.pluck("seq", order="-seq", limit=1, session_id=session.id, run_id=run.id):
        branches = entries.find(session_id=session.id, kind="branch", seq=Above(last))
        if any((branch.parent or 0) < last for branch in branches):
            raise Conflict("The conversation has gone back to before that answer.")


def _submission(by: Person, run: Run, session: Session) -> Submission:
    """Build the new run's message.

    It quotes the request, because other messages or a summary may have come in between.
    """
    request = run.model_content.removeprefix(f"{GO_ON}\n")
    return Submission(
        sender=by,
        agent=session.agent_id,
        content=CONTENT,
        model_content=f"{GO_ON}\n{clip(request, MAX_QUOTED_CHARACTERS)}",
        session_id=session.id if session.owner else None,  # A group's is found by its address.
        address=run.address,
        # In a chat, the new run takes over the person's message, since it still answers that.
        client_message_id=run.client_message_id if run.address else None,
        web_search="off" if run.web_search == "off" else None,
    )


def _slot(run: Run) -> str:
    return f"{run.id}.continue"
