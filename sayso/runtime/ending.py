"""How a run comes to rest or ends, whoever brings that about.

The result, the history, the status and the reply are one transaction, and the last event is
published after it. So whoever sees that event can read the result.
"""

from collections.abc import Iterable
from functools import partial

from sayso.runtime import cards, views
from sayso.runtime.projection import clip
from sayso.runtime.records import Decision, DecisionStatus, EventType, Outcome, Run, Step
from sayso.runtime.states import WORKING, FinishReason, Status
from sayso.runtime.values import Json, Message
from sayso.runtime.work import Work

NOT_RUN = Outcome(False, "This call did not run: its turn ended first.")
CUT_SHORT = Outcome(False, "This call was stopped while it ran. Its outcome is unknown.")


def complete(work: Work, run: Run, answer: str, reason: FinishReason, **values: object) -> None:
    answer = work.deps.secrets.mask(answer)
    _end(work, run, Status.COMPLETED, answer=answer, finish_reason=reason, **values)
    work.record(run, Message("assistant", answer))
    work.post(run.address, answer, slot=run.slot, session_id=run.session_id)
    work.emit(run, "snapshot", {"content": answer})
    _last_event(work, run, "complete")


def fail(work: Work, run: Run, error: str, **values: object) -> None:
    error = work.deps.secrets.mask(error)
    begun = run.checkpoint is not None
    _end(work, run, Status.FAILED, error=error, **values)
    if begun:
        work.record(run, Message("assistant", error), "note")
    text = f"⚠️ I could not answer that. {cards.escape(error)}"
    work.post(run.address, text, slot=run.slot, session_id=run.session_id)
    _last_event(work, run, "error")


def cancel(work: Work, run: Run, why: str) -> None:
    begun, so_far = run.checkpoint is not None, _written(work, run)
    if run.status in WORKING:
        work.tx.after_commit(partial(work.deps.dispatcher.interrupt, run.session_id, run.id))
    _end(work, run, Status.CANCELLED, answer=so_far, error=why)
    if begun:
        work.record(run, Message("assistant", why), "note")
    work.post(run.address, so_far, slot=run.slot, session_id=run.session_id)
    work.post(run.address, cards.escape(why), session_id=run.session_id)
    _last_event(work, run, "cancel")


def rest(work: Work, run: Run, decision: Decision | None = None, **values: object) -> None:
    """Wait for a decision or, with none, for whoever paused the run. No coroutine waits."""
    # What it wrote so far stays where it stands; the rest will come below the card.
    work.post(run.address, _written(work, run), slot=run.slot, session_id=run.session_id)
    values["rests"] = run.rests + 1
    if decision is None:
        work.move(run, Status.PAUSED, pause_reason="user", **values)
        work.post(run.address, "Paused. `/resume` goes on.", session_id=run.session_id)
    else:
        if decision.kind == "call":
            work.move(
                run, Status.PAUSED, pause_reason="approval", decision_id=decision.id, **values
            )
        else:
            work.move(run, Status.RECOVERY_BLOCKED, decision_id=decision.id, **values)
        work.tx.decisions.add(decision)
        work.tx.after_commit(work.deps.asked.set)
        cards.show(work, decision)
        work.emit(run, "approval_required", views.decision(decision))
    _last_event(work, run, "paused")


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
    work.emit(run, "approval_resolved", {"approvalId": decision.id, "decision": status, "by": by})


def call_started(work: Work, step: Step) -> Json:
    call = work.deps.secrets.mask_call(step.call)
    return {"callId": call.id, "tool": call.tool, "arguments": call.arguments}


def announce_result(work: Work, run: Run, step: Step, outcome: Outcome) -> None:
    """A call that never started is still shown as starting, so that clients see pairs."""
    started = call_started(work, step)
    if not step.attempts:
        work.emit(run, "tool_call_start", started)
    result = clip(work.deps.secrets.mask(outcome.text), work.deps.limits.max_result_characters)
    end = {"callId": step.call.id, "tool": started["tool"], "ok": outcome.ok, "result": result}
    work.emit(run, "tool_call_end", end)


def close_journal(work: Work, run: Run, journal: Iterable[Step]) -> None:
    """Every call gets exactly one result, also when its run will not go on with it."""
    for step in journal:
        if (outcome := step.outcome) is None:
            outcome = CUT_SHORT if step.attempts else NOT_RUN
            if step.attempts:
                announce_result(work, run, step, outcome)
        text = clip(outcome.text, work.deps.limits.max_result_characters)
        work.record(run, Message("tool", text, call_id=step.call.id, ok=outcome.ok))


def _end(work: Work, run: Run, status: Status, **values: object) -> None:
    checkpoint, decision_id = run.checkpoint, run.decision_id
    work.move(run, status, checkpoint=None, pause_reason=None, decision_id=None, **values)
    if checkpoint:
        close_journal(work, run, checkpoint.journal)
    if decision_id and (decision := work.tx.decisions.get(id=decision_id, status="pending")):
        settle(work, run, decision, "void")


def _written(work: Work, run: Run) -> str:
    draft = work.deps.hub.draft_of(run)
    return draft.text if draft else ""


def _last_event(work: Work, run: Run, kind: EventType) -> None:
    work.emit(run, "_usage_final", views.usage(run.usage))
    work.emit(run, kind, views.run(run))
