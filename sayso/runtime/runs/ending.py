"""How a run comes to rest or ends, whoever brings that about.

The result, the history, the status and the reply are one transaction, and the last event is
published after it. So whoever sees that event can read the result.
"""

from dataclasses import replace
from functools import partial

from sayso.runtime.approval import cards
from sayso.runtime.audit import acts
from sayso.runtime.audit.chain import SAYSO
from sayso.runtime.reading import views
from sayso.runtime.records import Checkpoint, Decision, DecisionStatus, EventType, Outcome, Run
from sayso.runtime.runs import plans, results
from sayso.runtime.states import RESTING, UNFINISHED, WORKING, FinishReason, Status
from sayso.runtime.values import Json, Message
from sayso.runtime.words import retold, tr
from sayso.runtime.work import Work

SILENCE = "NOTHING_TO_REPORT"  # As a scheduled run's whole answer, it is sent to no chat.


def complete(work: Work, run: Run, answer: str, reason: FinishReason, **values: object) -> None:
    answer = work.deps.secrets.mask(answer)
    _end(work, run, Status.COMPLETED, answer=answer, finish_reason=reason, **values)
    work.record(run, Message("assistant", answer))
    if run.graph == "compact":  # Its answer is ours, not a model's.
        with work.speaking(run.address):
            work.post(run.address, retold(answer), slot=run.slot, session_id=run.session_id)
    elif not (run.schedule_id and answer.strip(" \n.*`") == SILENCE):
        work.post(run.address, answer, slot=run.slot, session_id=run.session_id)
    work.emit(run, "snapshot", {"content": answer})
    _last_event(work, run, "complete")
    _report_back(work, run, Outcome(True, answer))


def fail(work: Work, run: Run, error: str, **values: object) -> None:
    error = work.deps.secrets.mask(error)
    begun = run.checkpoint is not None
    _end(work, run, Status.FAILED, error=error, **values)
    if begun:
        work.record(run, Message("assistant", error), "note")
    with work.speaking(run.address):
        text = tr("⚠️ I could not answer that. {why}", why=cards.escape(retold(error)))
    work.post(run.address, text, slot=run.slot, session_id=run.session_id)
    _last_event(work, run, "error")
    _report_back(work, run, Outcome(False, f"The sub-agent failed: {error}"))


def cancel(work: Work, run: Run, why: str) -> None:
    begun, so_far = run.checkpoint is not None, _written(work, run)
    if run.status in WORKING:
        work.tx.after_commit(partial(work.deps.dispatcher.interrupt, run.session_id, run.id))
        work.tx.after_commit(partial(work.deps.site.tell, "interrupt", run.session_id, run.id))
    _end(work, run, Status.CANCELLED, answer=so_far, error=why)
    if begun:
        work.record(run, Message("assistant", why), "note")
    work.post(run.address, so_far, slot=run.slot, session_id=run.session_id)
    with work.speaking(run.address):
        work.post(run.address, cards.escape(retold(why)), session_id=run.session_id)
    _last_event(work, run, "cancel")
    _report_back(work, run, Outcome(False, f"The sub-agent did not finish. {why}"))


def rest(work: Work, run: Run, decision: Decision | None = None, **values: object) -> None:
    """Wait for a decision or, with none, for whoever paused the run. No coroutine waits."""
    checkpoint = values.get("checkpoint", run.checkpoint)
    # Words that come before a call stay. A paused answer is sent when its run resumes.
    values |= _leave_off(
        work, run, keep=isinstance(checkpoint, Checkpoint) and bool(checkpoint.journal)
    )
    if decision is None:
        work.move(run, Status.PAUSED, pause_reason="user", **values)
        with work.speaking(run.address):
            work.post(run.address, tr("Paused. `/resume` goes on."), session_id=run.session_id)
    else:
        if decision.kind in ("call", "plan", "question", "budget"):
            work.move(run, Status.PAUSED, **_waiting_for(decision), **values)
        else:
            work.move(run, Status.RECOVERY_BLOCKED, decision_id=decision.id, **values)
        work.tx.decisions.add(decision)
        work.tx.after_commit(work.deps.asked.set)
        cards.show(work, decision)
        _tell(work, run, decision, "approval_required", views.decision(decision))
    _last_event(work, run, "paused")


def await_children(work: Work, run: Run, **values: object) -> None:
    """No person is needed, so watchers get no last event and keep watching."""
    work.move(
        run, Status.PAUSED, pause_reason="delegation", **values, **_leave_off(work, run, keep=True)
    )


def settle(work: Work, run: Run, decision: Decision, status: DecisionStatus) -> None:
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


def _waiting_for(decision: Decision) -> Json:
    reason = decision.kind if decision.kind in ("question", "budget") else "approval"
    return {"pause_reason": reason, "decision_id": decision.id}


def _tell(work: Work, run: Run, decision: Decision, kind: EventType, data: Json) -> None:
    """Emit a decision's event. A sub-agent's is also its person's, whose run waits with it."""
    work.emit(run, kind, data)
    if decision.child is None:
        return
    root = work.run(decision.run_id, decision.session_id)
    work.emit(root, kind, data)
    if root.status == Status.PAUSED:
        where = {"session_id": root.session_id, "run_id": root.id, "status": "pending"}
        if waiting := work.tx.decisions.find(order="created_at", limit=1, **where):
            work.move(root, Status.PAUSED, **_waiting_for(waiting[0]))
            _last_event(work, root, "paused")
        else:
            work.move(root, Status.PAUSED, pause_reason="delegation", decision_id=None)


def _report_back(work: Work, child: Run, outcome: Outcome) -> None:
    """Give a sub-agent's result to its parent, which goes on through its lane after the last."""
    if not child.callers:
        return
    parent = work.run(child.callers[-1].run_id, child.callers[-1].session_id)
    if parent.status not in RESTING or parent.checkpoint is None:
        return
    journal = []
    for step in parent.checkpoint.journal:
        if step.child and step.child.run_id == child.id:
            results.announce_result(work, parent, step, outcome)
            acts.ended(work, parent, step, ok=outcome.ok, ran=True)
            step = replace(step, outcome=outcome)
        journal.append(step)
    checkpoint = replace(parent.checkpoint, journal=tuple(journal))
    if any(step.child and step.outcome is None for step in journal):
        work.move(parent, parent.status, checkpoint=checkpoint)
    else:
        work.requeue(parent, checkpoint=checkpoint)


def _leave_off(work: Work, run: Run, *, keep: bool) -> Json:
    """Finish or take down the message that it was writing. The rest will come in a new one."""
    work.post(
        run.address, _written(work, run) if keep else "", slot=run.slot, session_id=run.session_id
    )
    return {"rests": run.rests + 1}


def _end(work: Work, run: Run, status: Status, **values: object) -> None:
    checkpoint, decision_id = run.checkpoint, run.decision_id
    work.move(
        run,
        status,
        checkpoint=None,
        pause_reason=None,
        decision_id=None,
        downstream_token=None,
        **values,
    )
    journal = checkpoint.journal if checkpoint else ()
    for ref in (step.child for step in journal if step.child and step.outcome is None):
        if (child := work.run(ref.run_id, ref.session_id)).status in UNFINISHED:
            cancel(work, child, "The run that delegated this has ended.")
    results.close_journal(work, run, journal)
    plans.close(work, run)
    if decision_id and (decision := work.tx.decisions.get(id=decision_id, status="pending")):
        settle(work, run, decision, "void")


def _written(work: Work, run: Run) -> str:
    draft = work.deps.hub.draft_of(run)
    return draft.text if draft else ""


def _last_event(work: Work, run: Run, kind: EventType) -> None:
    work.emit(run, "_usage_final", views.usage(run.usage))
    work.emit(run, kind, views.run(run))
