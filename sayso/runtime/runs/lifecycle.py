"""How a run comes to rest or ends, whoever brings that about.

The result, the history, the status and the reply are one transaction, and the last event is
published after it. So whoever sees that event can read the result.

The word with which a scheduled run says that it has nothing to tell. No person is shown it.
"""

import re
from dataclasses import replace
from functools import partial
from typing import Unpack

from sayso.runtime.approvals import call_audit, cards, notices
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
from sayso.runtime.core.states import RESTING, UNFINISHED, WORKING, FinishReason, Status
from sayso.runtime.core.values import Json, Message, joined
from sayso.runtime.runs import plans, results, retry
from sayso.runtime.unit_of_work import RunChanges, UnitOfWork


def complete(work: UnitOfWork, run: Run, answer: str, reason: FinishReason) -> None:
    answer, said = work.secrets.mask(answer), _said(run)
    silent = False
    if run.schedule_id or answer.strip(" \n.*`[]") == WORD:  # It may imitate such a run.
        news = without_word(answer)
        answer, said = news or "Nothing to report.", without_word(said)
        silent = bool(run.schedule_id and not news)
    results.close_journal(work, run, run.checkpoint.journal if run.checkpoint else ())
    _end(work, run, Status.COMPLETED, answer=answer, finish_reason=reason)
    work.record(run, Message("assistant", answer))
    if run.graph == "compact":  # Its answer is ours, not a model's.
        with work.language_of(run.address):
            work.post(run.address, translate(answer), slot=run.slot, session_id=run.session_id)
    elif not silent:
        work.post(run.address, joined(said, answer), slot=run.slot, session_id=run.session_id)
    work.emit(run, "snapshot", {"content": answer})
    _last_event(work, run, "complete")
    _report_back(work, run, Outcome(True, answer))


def fail(work: UnitOfWork, run: Run, error: str) -> None:
    begun, said = run.checkpoint is not None, _said(run)
    error = _stop(work, run, Status.FAILED, work.secrets.mask(error))
    if begun:
        work.record(run, Message("assistant", error), "note")
    with work.language_of(run.address):
        text = tr("⚠️ I could not answer that. {why}", why=cards.escape(translate(error)))
    work.post(run.address, joined(said, text), slot=run.slot, session_id=run.session_id)
    _last_event(work, run, "error")
    _report_back(work, run, Outcome(False, f"The sub-agent failed: {error}"))


def cancel(work: UnitOfWork, run: Run, why: str, *, announce: bool = True) -> None:
    begun, said, so_far = run.checkpoint is not None, _said(run), _written(work, run)
    unrecorded = "" if said.endswith(so_far.strip()) else so_far
    if run.status in WORKING:
        work.tx.after_commit(partial(work.node.dispatcher.interrupt, run.session_id, run.id))
        work.tx.after_commit(partial(work.node.publish, "interrupt", run.session_id, run.id))
    if unrecorded:  # It stays on the screen, so the person may refer to it.
        work.record(run, Message("assistant", unrecorded))
    work.change(run, answer=so_far)
    _stop(work, run, Status.CANCELLED, why)
    if begun:
        work.record(run, Message("assistant", why), "note")
    work.post(run.address, joined(said, unrecorded), slot=run.slot, session_id=run.session_id)
    if announce:
        with work.language_of(run.address):
            work.post(run.address, cards.escape(translate(why)), session_id=run.session_id)
    _last_event(work, run, "cancel")
    _report_back(work, run, Outcome(False, f"The sub-agent did not finish. {why}"))


def suspend(work: UnitOfWork, run: Run, decision: Decision | None = None) -> None:
    """Wait for a decision or, with none, for whoever paused the run. No coroutine waits."""
    _leave_off(work, run)
    if decision is None:
        work.move(run, Status.PAUSED, pause_reason="user")
        with work.language_of(run.address):
            work.post(run.address, tr("Paused. `/resume` goes on."), session_id=run.session_id)
    else:
        if decision.kind in ("call", "plan", "question", "budget"):
            work.move(run, Status.PAUSED, **_waiting_for(decision))
        else:
            work.move(run, Status.RECOVERY_BLOCKED, decision_id=decision.id)
        work.tx.decisions.add(decision)
        work.tx.after_commit(work.node.deadline_changed.set)
        cards.show(work, decision)
        _tell(work, run, decision, "approval_required", views.decision(decision))
    _last_event(work, run, "paused")


def await_children(work: UnitOfWork, run: Run) -> None:
    """No person is needed, so watchers get no last event and keep watching."""
    _leave_off(work, run)
    work.move(run, Status.PAUSED, pause_reason="delegation")


def settle(work: UnitOfWork, run: Run, decision: Decision, status: DecisionStatus) -> None:
    """Close a decision, on every copy of its card."""
    decision.status = status
    work.tx.decisions.update({"id": decision.id}, status=status, votes=decision.votes)
    cards.show(work, decision)
    by = (
        decision.votes[-1].person_id
        if decision.votes and status not in ("expired", "void")
        else None
    )
    work.audit("settled", SAYSO, tenant=run.tenant, request=decision.id, status=status)
    data = {"approvalId": decision.id, "decision": status, "by": by}
    _tell(work, run, decision, "approval_resolved", data)


def _waiting_for(decision: Decision) -> RunChanges:
    reasons: dict[str, PauseReason] = {"question": "question", "budget": "budget"}
    reason = reasons.get(decision.kind, "approval")
    return {"pause_reason": reason, "decision_id": decision.id}


def _tell(work: UnitOfWork, run: Run, decision: Decision, kind: EventType, data: Json) -> None:
    """Emit a decision's event. A sub-agent's is also its person's, whose run waits with it."""
    work.emit(run, kind, data, about=decision)
    if decision.child is None:
        return
    root = work.run(decision.run_id, decision.session_id)
    work.emit(root, kind, data, about=decision)
    if root.status == Status.PAUSED:
        where = {"session_id": root.session_id, "run_id": root.id, "status": "pending"}
        if waiting := work.tx.decisions.find(order="created_at", limit=1, **where):
            work.move(root, Status.PAUSED, **_waiting_for(waiting[0]))
            _last_event(work, root, "paused")
        else:
            work.move(root, Status.PAUSED, pause_reason="delegation", decision_id=None)


def _report_back(work: UnitOfWork, child: Run, outcome: Outcome) -> None:
    """Give a sub-agent's result to its parent, which goes on through its lane after the last."""
    if not child.callers:
        return
    parent = work.run(child.callers[-1].run_id, child.callers[-1].session_id)
    if parent.status not in RESTING or parent.checkpoint is None:
        return
    work.session(parent.session_id).exposure |= work.session(child.session_id).exposure
    journal = []
    for step in parent.checkpoint.journal:
        if step.child and step.child.run_id == child.id:
            results.announce_result(work, parent, step, outcome)
            call_audit.ended(work, parent, step, ok=outcome.ok, ran=True)
            step = replace(step, outcome=outcome)
        journal.append(step)
    checkpoint = replace(parent.checkpoint, journal=tuple(journal))
    if any(step.child and step.outcome is None for step in journal):
        work.move(parent, parent.status, checkpoint=checkpoint)
    else:
        work.requeue(parent, checkpoint=checkpoint)


def _leave_off(work: UnitOfWork, run: Run) -> None:
    """Finish or take down the message that it was writing. The rest will come in a new one.

    Words that came before a call stay. A paused answer is sent when its run resumes.
    """
    said = _said(run)
    work.post(run.address, said, slot=run.slot, session_id=run.session_id)
    if run.checkpoint and said:
        work.change(run, checkpoint=replace(run.checkpoint, said=""))
    work.change(run, rests=run.rests + 1)


def _stop(work: UnitOfWork, run: Run, status: Status, why: str) -> str:
    """End a run that has no answer. Returns its error, which for a failure says what had run."""
    kept = None
    if checkpoint := run.checkpoint:
        results.close_journal(work, run, checkpoint.journal)
        results.take_steering(work, run)
        if ran := retry.side_effects(work, run):
            why = sentences(why, retry.account(ran)) if status == Status.FAILED else why
            if checkpoint.node and not checkpoint.journal:
                kept = replace(checkpoint, permits=(), said="")
    _end(work, run, status, error=why, checkpoint=kept)
    return why


def _end(work: UnitOfWork, run: Run, status: Status, **changes: Unpack[RunChanges]) -> None:
    journal, decision_id = run.checkpoint.journal if run.checkpoint else (), run.decision_id
    work.change(run, checkpoint=None, pause_reason=None, decision_id=None, downstream_token=None)
    work.move(run, status, **changes)
    for ref in (step.child for step in journal if step.child and step.outcome is None):
        if (child := work.run(ref.run_id, ref.session_id)).status in UNFINISHED:
            cancel(work, child, "The run that delegated this has ended.")
    plans.close(work, run)
    if decision_id and (decision := notices.lock_pending(work, decision_id)):
        settle(work, run, decision, "void")


def _said(run: Run) -> str:
    return run.checkpoint.said if run.checkpoint else ""


def _written(work: UnitOfWork, run: Run) -> str:
    draft = work.node.hub.draft_of(run)
    return draft.text if draft else ""


def _last_event(work: UnitOfWork, run: Run, kind: EventType) -> None:
    work.emit(run, "_usage_final", views.usage(run.usage))
    work.emit(run, kind, views.run(run))


WORD = "NOTHING_TO_REPORT"
_DECORATED = re.compile(
    r"[*`\"'“「\[(<【]{0,4}NOTHING\\?_TO\\?_REPORT[.!。]?[*`\"'”」\])>】]{0,4}[.!。]?",
    re.IGNORECASE,
)
_ALONE = re.compile(
    r"[\W_]*(?:(?:answer|status|result)\W+)?nothing[\W_]+to[\W_]+report[\W_]*", re.I
)


def without_word(answer: str) -> str:
    """Empty if the answer says no more than the word. News that comes beside it is kept."""
    if _ALONE.fullmatch(answer):
        return ""
    suspend, count = _DECORATED.subn("", answer)
    return suspend.strip() if count else answer
