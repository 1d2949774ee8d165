"""Starts a run when a background command ends, if the model asked to be woken."""

from sayso.runtime.approvals import cards
from sayso.runtime.core.errors import Refused
from sayso.runtime.core.i18n import tr
from sayso.runtime.core.processes import WAKE_UP, Ending
from sayso.runtime.core.records import Run, Session
from sayso.runtime.models.projection import clip
from sayso.runtime.ports.store import Tx
from sayso.runtime.runs import budget, lifecycle, processes, sessions
from sayso.runtime.runs.submissions import Submission, new_run, with_quotation
from sayso.runtime.unit_of_work import UnitOfWork

MAX_IN_A_ROW = 10  # Without a limit, a model could keep itself working for ever.
_OUTPUT_CHARACTERS = 4000


def may_ask(tx: Tx, session_id: str) -> bool:
    """Whether the session's model may ask for another wake-up before a person writes again."""
    latest = tx.runs.pluck(
        "client_message_id", session_id=session_id, order="-created_at", limit=MAX_IN_A_ROW
    )
    return sum(name.startswith(WAKE_UP) for name in latest) < MAX_IN_A_ROW


def report_end(
    work: UnitOfWork, session_id: str, process_id: str, ending: Ending, *, wake: bool
) -> None:
    """Record that a command has ended, and wake its model if that is due. A repeat does nothing."""
    session = work.lock_session_if_exists(session_id)
    record = processes.find(session, process_id)
    if not (session and record) or record.ended:
        processes.close(work, None, process_id, None)
        return
    origin = work.tx.runs.get(id=record.run_id) if wake and record.wake else None
    is_woken = origin is not None and _wake(work, session, origin, process_id, ending)
    processes.close(work, session, process_id, None if is_woken else f"Ended. {ending.status}")


def report_if_lost(work: UnitOfWork, process_id: str, session_id: str) -> None:
    """Wake the model that waits for this command, if the command has ended with its node."""
    record = processes.find(work.lock_session_if_exists(session_id), process_id)
    if record is None or processes.is_lost(work.tx, work.node, record):
        report_end(work, session_id, process_id, Ending(processes.LOST), wake=True)


def _wake(work: UnitOfWork, session: Session, origin: Run, name: str, ending: Ending) -> bool:
    """Queue a run in the name of the person who sent `origin`. Returns whether one was queued."""
    if (sender := work.people.with_current_role(work.tx, origin.sender)) is None:
        return False
    if sessions.why_unusable(work, session):
        with work.language_of(origin.address):
            text = tr(
                "The background command `{id}` of an earlier conversation has ended: {status}",
                id=name,
                status=cards.escape(ending.status),
            )
        work.post(origin.address, text, session_id=session.id)
        return False
    content = f"Background command {name} has ended."
    notice = f"[You asked to be woken. {content} {ending.status}]\nTell the person the result."
    submission = Submission(
        sender=sender,
        agent=session.agent_id,
        content=content,
        model_content=with_quotation(notice, clip(ending.output, _OUTPUT_CHARACTERS)),
        address=origin.address,
        client_message_id=WAKE_UP + name,
        web_search="off" if origin.web_search == "off" else None,
    )
    run = new_run(work, session, submission)
    run.outside, run.late = True, origin.late
    run.restored = origin.restored or work.node.last_restore.is_after(origin.created_at)
    try:
        agent = sessions.agent(work, sender, session.agent_id, at=origin.address)
        run.reserved = budget.reserve(
            work, sender, agent, session.context, session.model, live=False
        )
    except Refused as refusal:
        work.tx.runs.add(run)
        lifecycle.fail(work, run, str(refusal))
        return False
    work.tx.runs.add(run)
    session.turns += 1
    work.wake(session.id)
    return True
