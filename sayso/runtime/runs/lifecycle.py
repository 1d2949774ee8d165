"""Completes, fails, cancels and suspends runs.

The result, the history, the status and the reply commit in one transaction, and the last event is
published afterwards. So a client that sees that event can always read the result.
"""

import re
from dataclasses import replace
from functools import partial
from typing import Unpack

from sayso.runtime.approvals import call_audit, cards, connect_links, grants, notices
from sayso.runtime.audit.chain import SAYSO
from sayso.runtime.core import views
from sayso.runtime.core.i18n import sentences, tr, translate
from sayso.runtime.core.records import (
    Decision,
    DecisionStatus,
    EventType,
    Outcome,
    PauseReason,
    Run,
)
from sayso.runtime.core.states import SUSPENDED, UNFINISHED, WORKING, FinishReason, Status
from sayso.runtime.core.values import Json, Message, join_paragraphs
from sayso.runtime.people import mentions
from sayso.runtime.runs import deliveries, progress, results, retry
from sayso.runtime.unit_of_work import RunChanges, UnitOfWork

# A scheduled run answers with this marker when it has nothing to tell. People never see it.
NOTHING_TO_REPORT = "NOTHING_TO_REPORT"
_MARKER = re.compile(
    r"[*`\"'“「\[(<【]{0,4}NOTHING\\?_TO\\?_REPORT[.!。]?[*`\"'”」\])>】]{0,4}[.!。]?",
    re.IGNORECASE,
)
_ONLY_MARKER = re.compile(
    r"[\W_]*(?:(?:answer|status|result)\W+)?nothing[\W_]+to[\W_]+report[\W_]*", re.I
)


def complete(work: UnitOfWork, run: Run, answer: str, reason: FinishReason) -> None:
    """End a run with its answer, and put the reply in the outbox."""
    answer, unsent = work.secrets.mask(answer), _unsent_text(run)
    silent = False
    # A model may imitate a scheduled run that it has seen in the history.
    if run.schedule_id or answer.strip(" \n.*`[]") == NOTHING_TO_REPORT:
        content = strip_nothing_to_report(answer)
        answer, unsent = content or "Nothing to report.", strip_nothing_to_report(unsent)
        silent = bool(run.schedule_id and not content)
    results.close_journal(work, run, run.checkpoint.journal if run.checkpoint else ())
    _end(work, run, Status.COMPLETED, answer=answer, finish_reason=reason)
    work.record(run, Message("assistant", answer))
    if run.graph == "compact" or not run.uses_model:  # Sayso wrote this, so it is translated.
        with work.language_of(run.address):
            work.post(run.address, translate(answer), slot=run.slot, session_id=run.session_id)
    elif not silent:
        progress.post_last_reply(work, run, join_paragraphs(unsent, answer))
    work.emit(run, "snapshot", {"content": answer})
    _emit_last_event(work, run, "complete")
    _report_to_parent(work, run, Outcome(True, answer))


def fail(work: UnitOfWork, run: Run, error: str) -> None:
    """End a run with an error, and tell the sender."""
    begun, unsent = run.checkpoint is not None, _unsent_text(run)
    error = _end_without_answer(work, run, Status.FAILED, work.secrets.mask(error))
    if begun:
        work.record(run, Message("assistant", error), "note")
    with work.language_of(run.address):
        text = tr("⚠️ I could not answer that. {why}", why=cards.escape(translate(error)))
    progress.post_last_reply(work, run, join_paragraphs(unsent, text))
    _emit_last_event(work, run, "error")
    _report_to_parent(work, run, Outcome(False, f"The sub-agent failed: {error}"))


def cancel(work: UnitOfWork, run: Run, why: str, *, announce: bool = True) -> None:
    """Stop a run, and keep the text that it has streamed. With `announce`, tell the chat why."""
    deliveries.show_pending(work, run)
    begun, unsent, streamed = (
        run.checkpoint is not None,
        _unsent_text(run),
        _streamed_text(work, run),
    )
    recorded = (unsent, *(run.activity.remarks[-1:] if run.activity else ()))
    unrecorded = "" if any(text.endswith(streamed.strip()) for text in recorded) else streamed
    if run.status in WORKING:
        work.tx.after_commit(partial(work.node.dispatcher.interrupt, run.session_id, run.id))
        work.tx.after_commit(partial(work.node.publish, "interrupt", run.session_id, run.id))
    if unrecorded:  # This text stays on the screen, so the person may refer to it.
        work.record(run, Message("assistant", unrecorded))
    work.change(run, answer=streamed)
    _end_without_answer(work, run, Status.CANCELLED, why)
    if begun:
        work.record(run, Message("assistant", why), "note")
    progress.post_last_reply(work, run, join_paragraphs(unsent, unrecorded))
    if announce:
        with work.language_of(run.address):
            work.post(run.address, cards.escape(translate(why)), session_id=run.session_id)
    _emit_last_event(work, run, "cancel")
    _report_to_parent(work, run, Outcome(False, f"The sub-agent did not finish. {why}"))


def suspend(work: UnitOfWork, run: Run, decision: Decision | None = None) -> None:
    """Take a run out of its queue until a decision is made or, without one, until it is resumed.

    No coroutine waits meanwhile. The run is only a row with a checkpoint.
    """
    _close_reply(work, run)
    if decision is None:
        work.move(run, Status.PAUSED, pause_reason="user")
        with work.language_of(run.address):
            work.post(run.address, tr("Paused. `/resume` goes on."), session_id=run.session_id)
    else:
        if decision.kind in ("call", "plan", "question", "budget", "connect"):
            work.move(run, Status.PAUSED, **_waiting_for(decision))
        else:
            work.move(run, Status.RECOVERY_BLOCKED, decision_id=decision.id)
        work.tx.decisions.add(decision)
        work.tx.after_commit(work.node.deadline_changed.set)
        cards.show(work, decision)
        if decision.kind == "connect":
            connect_links.send(work, decision)
        _emit_decision_event(work, run, decision, "approval_required", views.decision(decision))
    _emit_last_event(work, run, "paused")


def await_children(work: UnitOfWork, run: Run) -> None:
    """Suspend a run until its sub-agents end. No last event is sent, so clients keep streaming."""
    _close_reply(work, run)
    work.move(run, Status.PAUSED, pause_reason="delegation")


def settle(work: UnitOfWork, run: Run, decision: Decision, status: DecisionStatus) -> None:
    """Close a decision, and update every copy of its card."""
    decision.status, decision.settled_at = status, work.now
    work.tx.decisions.update(
        {"id": decision.id}, status=status, votes=decision.votes, settled_at=work.now
    )
    cards.show(work, decision)
    if decision.kind == "connect":
        connect_links.withdraw(work, decision)
    by = (
        decision.votes[-1].person_id
        if decision.votes and status not in ("expired", "void")
        else None
    )
    work.audit("settled", SAYSO, tenant=run.tenant, request=decision.id, status=status)
    data = {"approvalId": decision.id, "decision": status, "by": by}
    data |= {"replacedBy": decision.replaced_by} if decision.replaced_by else {}
    _emit_decision_event(work, run, decision, "approval_resolved", data)


def strip_nothing_to_report(answer: str) -> str:
    """Remove the marker from an answer. The result is empty if the answer says nothing else."""
    if _ONLY_MARKER.fullmatch(answer):
        return ""
    remainder, count = _MARKER.subn("", answer)
    return remainder.strip() if count else answer


def _waiting_for(decision: Decision) -> RunChanges:
    reasons: dict[str, PauseReason] = {
        "question": "question",
        "budget": "budget",
        "connect": "connect",
    }
    reason = reasons.get(decision.kind, "approval")
    return {"pause_reason": reason, "decision_id": decision.id}


def _emit_decision_event(
    work: UnitOfWork, run: Run, decision: Decision, kind: EventType, data: Json
) -> None:
    """Emit a decision's event. For a sub-agent, also update the person's run, which waits too."""
    work.emit(run, kind, data, about=decision)
    if decision.child is None:
        return
    root = work.lock_run(decision.run_id, decision.session_id)
    work.emit(root, kind, data, about=decision)
    if root.status == Status.PAUSED:
        where = {"session_id": root.session_id, "run_id": root.id, "status": "pending"}
        if waiting := work.tx.decisions.find(order="created_at", limit=1, **where):
            work.move(root, Status.PAUSED, **_waiting_for(waiting[0]))
            _emit_last_event(work, root, "paused")
        else:
            work.move(root, Status.PAUSED, pause_reason="delegation", decision_id=None)


def _report_to_parent(work: UnitOfWork, child: Run, outcome: Outcome) -> None:
    """Give a sub-agent's result to its parent run, and queue the parent once it has all results."""
    if not child.callers:
        return
    parent = work.lock_run(child.callers[-1].run_id, child.callers[-1].session_id)
    if parent.status not in SUSPENDED or parent.checkpoint is None:
        return
    work.lock_session(parent.session_id).exposure |= work.lock_session(child.session_id).exposure
    journal = []
    for step in parent.checkpoint.journal:
        if step.child and step.child.run_id == child.id:
            results.announce_result(work, parent, step, outcome)
            call_audit.record_result(work, parent, step, outcome, ran=True)
            progress.add_sub_agent(work, parent, child)
            step = replace(step, outcome=outcome)
        journal.append(step)
    checkpoint = replace(parent.checkpoint, journal=tuple(journal))
    if any(step.child and step.outcome is None for step in journal):
        work.move(parent, parent.status, checkpoint=checkpoint)
    else:
        work.requeue(parent, checkpoint=checkpoint)


def _close_reply(work: UnitOfWork, run: Run) -> None:
    """Finish or delete the chat message that the run was writing. Later text goes in a new one.

    Text that came before a tool call stays, unless the progress message shows it. A paused answer
    is sent when the run resumes.
    """
    progress.show_if_due(work, run)
    mentioned = mentions.in_answer(work.tx, run, text := _unsent_text(run))
    work.post(run.address, text, slot=run.slot, mentions=mentioned, session_id=run.session_id)
    progress.forget_sent_remarks(work, run)
    if run.checkpoint and run.checkpoint.said:
        work.change(run, checkpoint=replace(run.checkpoint, said=""))
    work.change(run, rests=run.rests + 1)


def _end_without_answer(work: UnitOfWork, run: Run, status: Status, why: str) -> str:
    """End a run without an answer.

    Returns the error, which for a failure lists the calls that ran.
    """
    retry_checkpoint = None
    if checkpoint := run.checkpoint:
        results.close_journal(work, run, checkpoint.journal)
        results.take_steering(work, run)
        if ran := retry.side_effects(work, run):
            why = (
                sentences(why, retry.describe_side_effects(ran)) if status == Status.FAILED else why
            )
            if checkpoint.node and not checkpoint.journal:
                retry_checkpoint = replace(checkpoint, permits=(), said="")
    _end(work, run, status, error=why, checkpoint=retry_checkpoint)
    return why


def _end(work: UnitOfWork, run: Run, status: Status, **changes: Unpack[RunChanges]) -> None:
    """Set the final status, cancel unfinished sub-agents, and withdraw any open decision."""
    journal, decision_id = run.checkpoint.journal if run.checkpoint else (), run.decision_id
    work.change(run, checkpoint=None, pause_reason=None, decision_id=None, downstream_token=None)
    work.move(run, status, **changes)
    for ref in (step.child for step in journal if step.child and step.outcome is None):
        if (child := work.lock_run(ref.run_id, ref.session_id)).status in UNFINISHED:
            cancel(work, child, "The run that delegated this has ended.")
    results.close_plan(work, run)
    grants.end_task(work.tx, run)
    if decision_id and (decision := notices.lock_pending(work, decision_id)):
        settle(work, run, decision, "void")


def _unsent_text(run: Run) -> str:
    return progress.without_remarks(run, run.checkpoint.said) if run.checkpoint else ""


def _streamed_text(work: UnitOfWork, run: Run) -> str:
    draft = work.node.hub.draft_of(run)
    return draft.text if draft else ""


def _emit_last_event(work: UnitOfWork, run: Run, kind: EventType) -> None:
    work.emit(run, "_usage_final", views.usage(run.usage))
    work.emit(run, kind, views.run(run))
