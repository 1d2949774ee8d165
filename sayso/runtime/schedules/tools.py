"""The built-in tools `schedule`, `list_schedules` and `cancel_schedule`."""

from dataclasses import replace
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
from sayso.runtime.schedules import editing, operations, timing
from sayso.runtime.tools.typed import Arguments
from sayso.runtime.unit_of_work import UnitOfWork

NAME = "schedule"
MAX_GRANTS = 10
LISTED_CHARACTERS = 1000  # Of each prompt. A model needs the prompt in order to change it.
# This is in a result, because every request would pay for it in the description.
HOW_TO_CHANGE = (
    "To change one, call schedule with its id and only the new values. With the id alone, it runs "
    "now. chat is CHANNEL:CHAT_ID. group_by is a webhook's JSON field (Alertmanager: groupKey)."
)
_CALL = {
    "type": "object",
    "properties": {"tool": {"type": "string"}, "arguments": {"type": "object"}},
}


class Granted(Arguments):
    tool: str
    arguments: Json | None = None


class ScheduleArguments(Arguments):
    prompt: str | None = None
    cron: str | None = None
    at: str | None = None
    in_seconds: float | None = Field(None, description="An hour is 3600")
    webhook: bool | None = None
    timezone: str | None = None
    chat: str | None = None
    group_by: str | None = None
    id: str | None = None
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
        if arguments.id:
            return self._inspect_change(arguments)
        if not (arguments.cron or arguments.at or arguments.in_seconds or arguments.webhook):
            raise ToolError("Call schedule again, and add in_seconds, at, cron or webhook.")
        now = clock.now()
        try:
            operations.check_prompt(arguments.prompt or "")
            summary = timing.describe(self._calendar, self._when(arguments, now), now)
        except Invalid as error:
            raise ToolError(str(error)) from None
        return self._info(arguments, summary)

    def _inspect_change(self, arguments: ScheduleArguments) -> CallInfo:
        changes, now = _changes(arguments), clock.now()
        has_time = bool(changes.keys() & editing.TIMES)
        if arguments.grants and not (arguments.prompt and has_time):
            raise ToolError("With grants, give the prompt and the time too, for the approver.")
        if not changes:
            return self._info(arguments, "The schedule runs once now, as well as at its own times")
        summary: str = "This changes the schedule. A new prompt, time or chat ends its grants"
        try:
            if arguments.prompt:
                operations.check_prompt(arguments.prompt)
            # Without `timezone`, the stored one applies, and is not known here.
            if has_time and (arguments.timezone or not arguments.at):
                times = timing.describe(self._calendar, self._when(arguments, now), now)
                if arguments.timezone:
                    summary = sentences(with_full_stop(summary), times)
        except Invalid as error:
            raise ToolError(str(error)) from None
        return self._info(arguments, summary)

    def _info(self, arguments: ScheduleArguments, summary: str) -> CallInfo:
        calls = tuple((call.tool, call.arguments or {}) for call in arguments.grants or ())
        if len(calls) > MAX_GRANTS:
            raise ToolError(f"A schedule can be granted at most {MAX_GRANTS} calls.")
        if arguments.in_seconds and not arguments.id:
            summary = Text("{time}, if approved now", time=as_text(summary))
        if calls:
            grants = "Each run may make the calls under grants without asking"
            summary = sentences(with_full_stop(summary), grants)
        return CallInfo(arguments.model_dump(exclude_none=True), caution=summary, grants=calls)

    def apply(self, arguments: ScheduleArguments, work: UnitOfWork, run: Run, step: Step) -> str:
        if arguments.id:
            return self._change(arguments.id, arguments, work, run, step)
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
            arguments.prompt or "",
            self._when(arguments, work.now),
            work.lock_session(run.session_id),
            run.address,
            unapproved_run=None if step.approved else run,
            chat=arguments.chat,
            group_by=arguments.group_by if arguments.webhook else None,
        )
        _give_grants(schedule, arguments, work, run, step)
        if schedule.secret and run.address:
            operations.send_secret(work, schedule, run.sender)
        return schedule

    def _change(
        self, schedule_id: str, arguments: ScheduleArguments, work: UnitOfWork, run: Run, step: Step
    ) -> str:
        if not (changes := _changes(arguments)):
            editing.run_now(work, run.sender, schedule_id, digest(run.id, step.call.id))
            return "Its run is queued, and will answer by itself. Do not do its task here."
        unapproved_run = None if step.approved else run
        schedule = editing.edit(work, run.sender, schedule_id, changes, unapproved_run)
        _give_grants(schedule, arguments, work, run, step)
        summary = timing.describe(self._calendar, schedule.timing, work.now)
        count = operations.count_grants(work.tx, schedule)
        return f"Changed {schedule.id}. It is {schedule.status}, with {count} grants. {summary}."

    def _when(self, arguments: ScheduleArguments, now: float) -> When:
        fields = arguments.model_dump(include={*editing.TIMES, "timezone"})
        return timing.parse(self._calendar, now, **fields)


def _changes(arguments: ScheduleArguments) -> Json:
    """Return the new values. Blank ones are ignored, since some models fill in every field."""
    given = arguments.model_dump(exclude={"id", "grants"})
    return {name: value for name, value in given.items() if value}


def _give_grants(
    schedule: Schedule, arguments: ScheduleArguments, work: UnitOfWork, run: Run, step: Step
) -> None:
    for call in arguments.grants or ():
        if step.approved and (tool := work.config.tools.get(call.tool)):
            exact = ToolCall(step.call.id, call.tool, call.arguments or {})
            granted = Step(exact, tool.identity, basis=step.basis, pins=step.pins)
            as_creator = replace(run, sender=schedule.creator, sender_id=schedule.creator_id)
            grants.give(work, as_creator, granted, step.approved, schedule_id=schedule.id)


class ListSchedules(StoreTool[Arguments]):
    def __init__(self) -> None:
        super().__init__("list_schedules", "List the schedules.", Arguments, read_only=True)

    def apply(self, arguments: Arguments, work: UnitOfWork, run: Run, step: Step) -> str:
        lines = operations.listing(work.tx, run.sender, run.address, LISTED_CHARACTERS)
        return "\n".join([*lines, HOW_TO_CHANGE]) if lines else "There are none."


class CancelSchedule(StoreTool[CancelArguments]):
    outside = False

    def __init__(self) -> None:
        super().__init__("cancel_schedule", "Delete a schedule.", CancelArguments, repeatable=True)

    def apply(self, arguments: CancelArguments, work: UnitOfWork, run: Run, step: Step) -> str:
        return f"Deleted {operations.delete(work, run.sender, arguments.id).id}."
