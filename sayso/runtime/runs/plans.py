"""A run's plan is stored with the run, and is shown in the chat as one checklist."""

from sayso.runtime.approvals import cards
from sayso.runtime.core import views
from sayso.runtime.core.i18n import tr
from sayso.runtime.core.records import Plan, PlanStep, Run
from sayso.runtime.core.states import ENDED
from sayso.runtime.unit_of_work import UnitOfWork

MARKS = {"pending": "○", "running": "▸", "completed": "✓", "failed": "✗"}


def store_plan(work: UnitOfWork, run: Run, plan: Plan) -> None:
    """Save a run's plan, emit an event for each change, and update its checklist in the chat."""
    mask = work.secrets.mask
    steps = [
        PlanStep(mask(s.description), s.status, s.result and mask(s.result)) for s in plan.steps
    ]
    before, run.plan = run.plan, Plan(plan.id, tuple(steps))
    work.tx.runs.update({"id": run.id}, plan=run.plan)
    earlier = before.steps if before and before.id == plan.id else ()
    if [s.description for s in earlier] != [s.description for s in steps]:
        work.emit(run, "plan_created", views.plan(run.plan))
    for index, (previous, step) in enumerate(zip(earlier, steps, strict=False)):
        if step.status == previous.status or step.status == "pending":
            continue
        if step.status == "running":
            work.emit(run, "step_start", {"index": index, "description": step.description})
        else:
            work.emit(
                run, "step_end", {"index": index, "status": step.status, "result": step.result}
            )
    lines = (f"{MARKS[step.status]} {cards.escape(step.description)}" for step in steps)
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
