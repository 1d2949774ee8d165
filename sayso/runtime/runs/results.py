"""Records what a run produces while it works: call results, files and warnings.

Every tool call gets exactly one result, even if its run ends first.

A run's plan is stored with the run, and is shown in the chat as one checklist.
"""

from collections.abc import Iterable

import orjson

from sayso.runtime.approvals import cards
from sayso.runtime.core import provenance, views
from sayso.runtime.core.i18n import tr, translate
from sayso.runtime.core.limits import Limits
from sayso.runtime.core.records import Outcome, Plan, PlanStep, Run, Step
from sayso.runtime.core.states import ENDED
from sayso.runtime.core.values import File, Json, Message
from sayso.runtime.models.projection import clip
from sayso.runtime.runs import progress
from sayso.runtime.unit_of_work import UnitOfWork

PLAN_MARKS = {"pending": "○", "running": "▸", "completed": "✓", "failed": "✗"}
NOT_RUN = Outcome(False, "This call did not run: its turn ended first.", failure="not_run")
CUT_SHORT = Outcome(
    False, "This call was stopped while it ran. Its outcome is unknown.", failure="unknown"
)


def call_started(work: UnitOfWork, step: Step) -> Json:
    """Return the data of a `tool_call_start` event."""
    call = work.secrets.mask_call(step.call)
    return {"callId": call.id, "tool": call.tool, "arguments": call.arguments}


def announce_result(
    work: UnitOfWork, run: Run, step: Step, outcome: Outcome, at: float | None = None
) -> None:
    """Emit `tool_call_end`, and note the call for the progress message.

    A call that never started gets a start event too, so that they pair up.
    """
    started = call_started(work, step)
    if not step.attempts:
        work.emit(run, "tool_call_start", started, at=at)
    result = clip(work.secrets.mask(outcome.text), work.limits.max_result_characters)
    end = {"callId": step.call.id, "tool": started["tool"], "ok": outcome.ok, "result": result}
    work.emit(run, "tool_call_end", end | {"status": outcome.status}, at=at)
    progress.add_call(work, run, step, outcome)


def send_file(work: UnitOfWork, run: Run, file: File) -> None:
    """Send a file to the person. A sub-agent's file is attached to the person's own run."""
    if run.callers:
        run = work.lock_run(run.callers[0].run_id, run.callers[0].session_id)
    run.files += (file,)
    work.tx.runs.update({"id": run.id}, files=run.files)
    work.post(run.address, file.name, file=file, session_id=run.session_id)
    work.emit(run, "file", views.files(run)[-1])


def warn(work: UnitOfWork, run: Run, text: str) -> None:
    """Show the sender a warning from Sayso itself, in the chat and as an event."""
    text = work.secrets.mask(text)
    run.notices += (text,)
    work.tx.runs.update_one({"id": run.id}, notices=run.notices)
    with work.language_of(run.address):
        work.post(run.address, f"⚠️ {cards.escape(translate(text))}", session_id=run.session_id)
    work.emit(run, "notice", {"text": text})


def close_journal(work: UnitOfWork, run: Run, journal: Iterable[Step]) -> None:
    """Record a result for every call in a journal that the run will not continue."""
    for step in journal:
        if (outcome := step.outcome) is None:
            outcome = CUT_SHORT if step.attempts else NOT_RUN
            if step.attempts:
                announce_result(work, run, step, outcome)
        text = clip(outcome.text, work.limits.max_result_characters)
        work.record(run, step.result(outcome, with_edit(step, text, work.limits)))


def with_edit(step: Step, result: str, limits: Limits) -> str:
    """If people edited a call, begin its result with the arguments that it really had.

    The model's own message stays as it was, because some providers sign a message's calls.
    """
    if step.edit is None:
        return result
    arguments = clip(orjson.dumps(step.call.arguments).decode(), limits.max_result_characters)
    return (
        "[An approver edited this call, so your version of it did not run. Do not repeat yours. "
        f"The result below is that of {step.call.tool} with these arguments: {arguments}]\n{result}"
    )


def take_steering(work: UnitOfWork, run: Run) -> None:
    """Move the run's waiting steering instructions into the ledger."""
    for instruction in run.steering:
        work.record(run, Message("user", instruction, links=provenance.find_links(instruction)))
    if run.steering:
        work.change(run, steering=())


def store_plan(work: UnitOfWork, run: Run, plan: Plan) -> None:
    """Save a run's plan, emit an event for each change, and update its checklist in the chat."""
    mask = work.secrets.mask
    steps = [
        PlanStep(mask(s.description), s.status, s.result and mask(s.result)) for s in plan.steps
    ]
    before, run.plan = run.plan, Plan(plan.id, tuple(steps))
    work.tx.runs.update({"id": run.id}, plan=run.plan, plan_id=run.plan_id)
    earlier = before.steps if before and before.id == plan.id else ()
    if [s.description for s in earlier] != [s.description for s in steps]:
        work.emit(run, "plan_created", views.plan(run, run.plan))
    for index, (previous, step) in enumerate(zip(earlier, steps, strict=False)):
        if step.status == previous.status or step.status == "pending":
            continue
        if step.status == "running":
            work.emit(run, "step_start", {"index": index, "description": step.description})
        else:
            work.emit(
                run, "step_end", {"index": index, "status": step.status, "result": step.result}
            )
    lines = (f"{PLAN_MARKS[step.status]} {cards.escape(step.description)}" for step in steps)
    with work.language_of(run.address):
        title = tr("Plan")
    work.post(
        run.address,
        "\n".join([f"**{title}**", *lines]),
        slot=f"{run.id}.plan",
        lasting=run.status not in ENDED,
        session_id=run.session_id,
    )


def close_plan(work: UnitOfWork, run: Run) -> None:
    """Finish the plan of a run that has ended. A step that is still running is marked as failed."""
    if plan := run.plan:
        if (index := plan.first("running")) is not None:
            plan = plan.with_step(index, status="failed", result=run.error)
        store_plan(work, run, plan)
