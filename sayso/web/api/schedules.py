"""Routes for schedules, and the way in for their webhooks."""

import os
from collections.abc import Callable
from typing import Literal

from pydantic import Field
from quart import request
from werkzeug.exceptions import Unauthorized

from sayso.runtime.approvals.guard import Asker
from sayso.runtime.core.errors import Forbidden
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Occurrence, Schedule, Session
from sayso.runtime.core.values import FIRST_AGENT, Json, Person, moment
from sayso.runtime.ports.tool import CallInfo
from sayso.runtime.queries import listings, lookup
from sayso.runtime.runs import sessions
from sayso.runtime.schedules import operations, timing, tools, webhooks
from sayso.runtime.unit_of_work import UnitOfWork
from sayso.web.auth import public, read_as_caller, write_as_caller
from sayso.web.http import Answer, Body, Bytes, answer, engine
from sayso.web.pagination import After, Limit
from sayso.web.router import Routes
from sayso.web.schemas import Moment, Shape

routes = Routes("schedules")
SCHEDULES = "/api/v1/schedules"
ONE = f"{SCHEDULES}/<schedule_id>"
PAGE = 200


class NewSchedule(Body):
    prompt: str
    cron: str | None = None
    at: str | None = None
    in_seconds: float | None = None
    webhook: bool | None = None
    timezone: str | None = None
    session_id: str | None = None
    agent_id: int | None = Field(None, ge=1, le=2**31 - 1)


class ScheduleSummary(Shape):
    schedule_id: str
    prompt: str
    cron: str | None
    at: Moment | None
    webhook_path: str | None
    timezone: str
    status: Literal["active", "paused", "done"]
    next_at: Moment | None
    problem: str | None
    created_by: str
    created_at: Moment
    agent_id: int
    session_id: str
    chat: str | None
    last_run_id: str | None


class ScheduleDetail(ScheduleSummary):
    next_runs: list[str]
    secret: str | None = Field(None, description="A webhook's, only when it has just been made.")


class GrantedCall(Shape):
    tool: str
    arguments: Json


class PastOccurrence(Shape):
    due_at: Moment
    handled_at: Moment
    missed: int
    run_id: str | None
    problem: str | None


class ScheduleHistory(ScheduleDetail):
    grants: list[GrantedCall]
    occurrences: list[PastOccurrence]


class Delivery(Shape):
    run_id: str | None


@routes.get(SCHEDULES)
async def list_schedules(after: After = "", limit: Limit = PAGE) -> Answer[list[ScheduleSummary]]:
    """List the schedules that the caller may see, by id."""
    found = await read_as_caller(listings.schedules, after, limit)
    return answer([_view(schedule) for schedule in found])


@routes.post(SCHEDULES)
async def create_schedule(body: NewSchedule) -> Answer[ScheduleDetail]:
    """Make a schedule, with one of `cron`, `at`, `inSeconds` and `webhook`."""
    arguments = body.model_dump(exclude_none=True, exclude={"session_id", "agent_id"})

    def create(work: UnitOfWork, by: Person, schedule_id: str) -> Schedule:
        session = _session(work, by, body)
        asker = Asker(by, session.agent_id, sessions.agent(work, by, session.agent_id).name)
        # A person's own request needs nobody's approval, unless a rule says otherwise.
        if tool := work.config.tools.get(tools.NAME):
            verdict = engine().guard.judge(tool.spec, CallInfo(arguments), asker)
            if verdict.action == "deny":
                raise Forbidden(
                    Text("Guard rule {number} forbids this schedule.", number=verdict.rule)
                )
            if verdict.action == "ask" and verdict.rule:
                raise Forbidden(
                    Text(
                        "Guard rule {number} wants it approved. Ask the agent for it.",
                        number=verdict.rule,
                    )
                )
        fields = {name: value for name, value in arguments.items() if name != "prompt"}
        when = timing.read(work.config.calendar, work.now, **fields)
        return operations.create(work, schedule_id, by, body.prompt, when, session)

    return await _act(create, os.urandom(operations.ID_LENGTH // 2).hex(), with_secret=True)


@routes.get(ONE)
async def get_schedule(schedule_id: str) -> Answer[ScheduleHistory]:
    """Read a schedule, with its grants and its latest occurrences."""
    schedule, occurrences, grants = await read_as_caller(lookup.schedule_details, schedule_id)
    history = {
        "grants": [{"tool": grant.tool, "arguments": grant.arguments} for grant in grants],
        "occurrences": [_occurrence(occurrence) for occurrence in occurrences],
    }
    return answer(_detail(schedule) | history)


@routes.post(f"{ONE}/pause")
async def pause_schedule(schedule_id: str) -> Answer[ScheduleDetail]:
    """Pause a schedule."""
    return await _act(operations.pause, schedule_id)


@routes.post(f"{ONE}/resume")
async def resume_schedule(schedule_id: str) -> Answer[ScheduleDetail]:
    """Resume a schedule."""
    return await _act(operations.resume, schedule_id)


@routes.post(f"{ONE}/secret")
async def renew_secret(schedule_id: str) -> Answer[ScheduleDetail]:
    """Replace a webhook's secret."""
    return await _act(operations.renew_secret, schedule_id, with_secret=True)


@routes.delete(ONE)
async def delete_schedule(schedule_id: str) -> Answer[None]:
    """Delete a schedule."""
    await write_as_caller(operations.delete, schedule_id)
    return answer()


@routes.post(f"{operations.HOOKS}/<schedule_id>")
@public
async def take_delivery(schedule_id: str, body: Bytes) -> Answer[Delivery]:
    """Start a webhook's run. A signature made with its secret stands in for a token."""
    data = await body.read(webhooks.MAX_BODY_BYTES)
    headers = {name.lower(): value for name, value in request.headers.items()}
    try:
        return answer({"runId": await engine().deliver_webhook(schedule_id, headers, data)})
    except webhooks.Unsigned as error:
        raise Unauthorized(str(error)) from None


async def _act(
    act: Callable[[UnitOfWork, Person, str], Schedule],
    schedule_id: str,
    *,
    with_secret: bool = False,
) -> Answer[ScheduleDetail]:
    schedule = await write_as_caller(act, schedule_id)
    secret = {"secret": operations.secret(engine().config.cipher, schedule)} if with_secret else {}
    return answer(_detail(schedule) | secret)


def _session(work: UnitOfWork, by: Person, asked: NewSchedule) -> Session:
    """Where its runs will be: the session that was named, or a new one."""
    if asked.session_id:
        session = lookup.session(work.tx, by, asked.session_id, asked.agent_id)
        if (session.tenant, session.owner) != (by.tenant, by.id) or session.parent_id:
            raise Forbidden("A schedule can only run in a session of your own.")
        return session
    agent = sessions.agent(work, by, asked.agent_id or FIRST_AGENT)
    session = sessions.create(work, agent, owner=by.id, conversation=None, workspace=None)
    session.title = sessions.title(work.secrets.mask(asked.prompt))
    return session


def _view(schedule: Schedule) -> Json:
    when, next_at = schedule.timing, schedule.next_at if schedule.status == "active" else None
    return {
        "scheduleId": schedule.id,
        "prompt": schedule.prompt,
        "cron": when.cron,
        "at": when.at and moment(when.at),
        "webhookPath": f"{operations.HOOKS}/{schedule.id}" if when.webhook else None,
        "timezone": when.zone,
        "status": schedule.status,
        "nextAt": next_at and moment(next_at),
        "problem": schedule.problem,
        "createdBy": schedule.creator_id,
        "createdAt": moment(schedule.created_at),
        "agentId": schedule.agent_id,
        "sessionId": schedule.session_id,
        "chat": schedule.address and schedule.address.key,
        "lastRunId": schedule.last_run_id,
    }


def _detail(schedule: Schedule) -> Json:
    when, times = schedule.timing, []
    if schedule.status == "active" and schedule.next_at:
        times = timing.upcoming(engine().config.calendar, when, schedule.next_at - 1)
    return _view(schedule) | {"nextRuns": [timing.iso(moment, when.zone) for moment in times]}


def _occurrence(occurrence: Occurrence) -> Json:
    return {
        "dueAt": moment(occurrence.due_at),
        "handledAt": moment(occurrence.created_at),
        "missed": occurrence.missed,
        "runId": occurrence.run_id,
        "problem": occurrence.problem,
    }
