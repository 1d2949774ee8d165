"""The built-in tools `schedule`, `list_schedules` and `cancel_schedule`."""

from typing import Annotated

from pydantic import Field, WithJsonSchema

from sayso.runtime.approvals import grants
from sayso.runtime.core import clock
from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.i18n import Text, as_text, sentences, with_full_stop
from sayso.runtime.core.records import Run, Schedule, Step, When
from sayso.runtime.core.values import Json, ToolCall, digest
from sayso.runtime.ports.services import Calendar
from sayso.runtime.ports.tool import CallInfo, ToolContext, ToolError
from sayso.runtime.runs.store_tool import StoreTool
from sayso.runtime.schedules import operations, timing
from sayso.runtime.tools.typed import Arguments
from sayso.runtime.unit_of_work import UnitOfWork

NAME = "schedule"
MAX_GRANTS = 10
LISTED_CHARACTERS = 1000  # Of each prompt. A model needs the prompt to recreate a changed schedule.
_CALL = {
    "type": "object",
    "properties": {"tool": {"type": "string"}, "arguments": {"type": "object"}},
}


class Granted(Arguments):
    tool: str
    arguments: Json | None = None


class ScheduleArguments(Arguments):
    prompt: str
    cron: str | None = None
    at: str | None = None
    in_seconds: float | None = Field(None, description="An hour is 3600")
    webhook: bool | None = None
    timezone: str | None = None
    grants: list[Annotated[Granted, WithJsonSchema(_CALL)]] | None = None


class CancelArguments(Arguments):
    id: str


class MakeSchedule(StoreTool[ScheduleArguments]):
    outside = False

    def __init__(self, calendar: Calendar) -> None:
        description = (
            "Have prompt sent to you here later. Give one of cron, at (ISO), in_seconds, webhook. "
            "grants: exact calls it may make unasked."
        )
        super().__init__(NAME, description, ScheduleArguments, repeatable=True)
        self._calendar = calendar

    def inspect(self, arguments: ScheduleArguments, context: ToolContext) -> CallInfo:
        if context.scheduled:  # The tool is still offered, so that the provider's cache still hits.
            raise ToolError("A scheduled run cannot make schedules. Do the task itself now.")
        if not (arguments.cron or arguments.at or arguments.in_seconds or arguments.webhook):
            raise ToolError("Call schedule again, and add in_seconds, at, cron or webhook.")
        now = clock.now()
        try:
            operations.check_prompt(arguments.prompt)
            summary = timing.describe(self._calendar, self._when(arguments, now), now)
        except Invalid as error:
            raise ToolError(str(error)) from None
        calls = tuple((call.tool, call.arguments or {}) for call in arguments.grants or ())
        if len(calls) > MAX_GRANTS:
            raise ToolError(f"A schedule can be granted at most {MAX_GRANTS} calls.")
        summary = (
            Text("{time}, if approved now", time=as_text(summary))
            if arguments.in_seconds
            else summary
        )
        if calls:
            grants = "Each run may make the calls under grants without asking"
            summary = sentences(with_full_stop(summary), grants)
        return CallInfo(arguments.model_dump(exclude_none=True), caution=summary, grants=calls)

    def apply(self, arguments: ScheduleArguments, work: UnitOfWork, run: Run, step: Step) -> str:
        schedule_id = digest(run.id, step.call.id)[: operations.ID_LENGTH]
        schedule = work.tx.schedules.get(id=schedule_id)
        schedule = schedule or self._create(schedule_id, arguments, work, run, step)
        summary = timing.describe(self._calendar, schedule.timing, work.now)
        if schedule.secret and run.address:
            summary += ". Its address and secret went to the sender in a direct message"
        elif schedule.secret:
            summary += f". POST /api/v1/schedules/{schedule.id}/secret gives the sender its secret"
        return f"Scheduled as {schedule.id}. {summary}."

    def _create(
        self, schedule_id: str, arguments: ScheduleArguments, work: UnitOfWork, run: Run, step: Step
    ) -> Schedule:
        schedule = operations.create(
            work,
            schedule_id,
            run.sender,
            arguments.prompt,
            self._when(arguments, work.now),
            work.lock_session(run.session_id),
            run.address,
            unapproved_run=None if step.approved else run,
        )
        for call in arguments.grants or ():
            if step.approved and (tool := work.config.tools.get(call.tool)):
                exact = ToolCall(step.call.id, call.tool, call.arguments or {})
                granted = Step(exact, tool.identity, basis=step.basis, pins=step.pins)
                grants.give(work, run, granted, step.approved, schedule_id=schedule.id)
        if schedule.secret and run.address:
            operations.send_secret(work, schedule, run.sender)
        return schedule

    def _when(self, arguments: ScheduleArguments, now: float) -> When:
        return timing.parse(
            self._calendar, now, **arguments.model_dump(exclude={"prompt", "grants"})
        )


class ListSchedules(StoreTool[Arguments]):
    def __init__(self) -> None:
        super().__init__("list_schedules", "List the schedules.", Arguments, read_only=True)

    def apply(self, arguments: Arguments, work: UnitOfWork, run: Run, step: Step) -> str:
        lines = operations.listing(work.tx, run.sender, run.address, LISTED_CHARACTERS)
        return "\n".join(lines) or "There are none."


class CancelSchedule(StoreTool[CancelArguments]):
    outside = False

    def __init__(self) -> None:
        super().__init__("cancel_schedule", "Delete a schedule.", CancelArguments, repeatable=True)

    def apply(self, arguments: CancelArguments, work: UnitOfWork, run: Run, step: Step) -> str:
        return f"Deleted {operations.delete(work, run.sender, arguments.id).id}."
