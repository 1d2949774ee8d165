"""Routes to manage schedules, and to receive their webhooks."""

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
from sayso.runtime.core.values import FIRST_AGENT, Json, Person, iso_time
from sayso.runtime.ports.tool import CallInfo
from sayso.runtime.queries import listings, lookup
from sayso.runtime.runs import sessions
from sayso.runtime.schedules import operations, timing, tools, webhooks
from sayso.runtime.unit_of_work import UnitOfWork
from sayso.web.auth import public, read_as_caller, write_as_caller
from sayso.web.http import Body, Bytes, Envelope, engine, envelope
from sayso.web.pagination import After, Limit
from sayso.web.router import Routes
from sayso.web.schemas import Schema, Timestamp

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


class ScheduleSummary(Schema):
    schedule_id: str
    prompt: str
    cron: str | None
    at: Timestamp | None
    webhook_path: str | None
    timezone: str
    status: Literal["active", "paused", "done"]
    next_at: Timestamp | None
    problem: str | None
    created_by: str
    created_at: Timestamp
    agent_id: int
    session_id: str
    chat: str | None
    last_run_id: str | None


class ScheduleDetail(ScheduleSummary):
    next_runs: list[str]
    secret: str | None = Field(None, description="A webhook's secret, shown only when it is new.")


class GrantedCall(Schema):
    tool: str
    arguments: Json


class PastOccurrence(Schema):
    due_at: Timestamp
    handled_at: Timestamp
    missed: int
    run_id: str | None
    problem: str | None


class ScheduleHistory(ScheduleDetail):
    grants: list[GrantedCall]
    occurrences: list[PastOccurrence]


class Delivery(Schema):
    run_id: str | None


@routes.get(SCHEDULES)
async def list_schedules(after: After = "", limit: Limit = PAGE) -> Envelope[list[ScheduleSummary]]:
    """List the schedules that the caller may see, by id."""
    found = await read_as_caller(listings.schedules, after, limit)
    return envelope([_view(schedule) for schedule in found])


@routes.post(SCHEDULES)
async def create_schedule(body: NewSchedule) -> Envelope[ScheduleDetail]:
    """Create a schedule, with one of `cron`, `at`, `inSeconds` and `webhook`."""
    arguments = body.model_dump(exclude_none=True, exclude={"session_id", "agent_id"})

    def create(work: UnitOfWork, by: Person, schedule_id: str) -> Schedule:
        session = _session_for(work, by, body)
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
        when = timing.parse(work.config.calendar, work.now, **fields)
        return operations.create(work, schedule_id, by, body.prompt, when, session)

    return await _change(create, os.urandom(operations.ID_LENGTH // 2).hex(), with_secret=True)


@routes.get(ONE)
async def get_schedule(schedule_id: str) -> Envelope[ScheduleHistory]:
    """Read a schedule, with its grants and its latest occurrences."""
    schedule, occurrences, grants = await read_as_caller(lookup.schedule_details, schedule_id)
    history = {
        "grants": [{"tool": grant.tool, "arguments": grant.arguments} for grant in grants],
        "occurrences": [_occurrence(occurrence) for occurrence in occurrences],
    }
    return envelope(_detail(schedule) | history)


@routes.post(f"{ONE}/pause")
async def pause_schedule(schedule_id: str) -> Envelope[ScheduleDetail]:
    """Pause a schedule."""
    return await _change(operations.pause, schedule_id)


@routes.post(f"{ONE}/resume")
async def resume_schedule(schedule_id: str) -> Envelope[ScheduleDetail]:
    """Resume a schedule."""
    return await _change(operations.resume, schedule_id)


@routes.post(f"{ONE}/secret")
async def renew_secret(schedule_id: str) -> Envelope[ScheduleDetail]:
    """Replace a webhook's secret."""
    return await _change(operations.renew_secret, schedule_id, with_secret=True)


@routes.delete(ONE)
async def delete_schedule(schedule_id: str) -> Envelope[None]:
    """Delete a schedule."""
    await write_as_caller(operations.delete, schedule_id)
    return envelope()


@routes.post(f"{operations.HOOKS}/<schedule_id>")
@public
async def take_delivery(schedule_id: str, body: Bytes) -> Envelope[Delivery]:
    """Start a webhook's run. A signature made with its secret takes the place of a token."""
    data = await body.read(webhooks.MAX_BODY_BYTES)
    headers = {name.lower(): value for name, value in request.headers.items()}
    try:
        return envelope({"runId": await engine().deliver_webhook(schedule_id, headers, data)})
    except webhooks.Unsigned as error:
        raise Unauthorized(str(error)) from None


async def _change(
    command: Callable[[UnitOfWork, Person, str], Schedule],
    schedule_id: str,
    *,
    with_secret: bool = False,
) -> Envelope[ScheduleDetail]:
    """Run a command on a schedule as the caller, and respond with the schedule."""
    schedule = await write_as_caller(command, schedule_id)
    secret = {"secret": operations.secret(engine().config.cipher, schedule)} if with_secret else {}
    return envelope(_detail(schedule) | secret)


def _session_for(work: UnitOfWork, by: Person, body: NewSchedule) -> Session:
    """Return the session for the schedule's runs: the requested session, or a new one."""
    if body.session_id:
        session = lookup.session(work.tx, by, body.session_id, body.agent_id)
        if (session.tenant, session.owner) != (by.tenant, by.id) or session.parent_id:
            raise Forbidden("A schedule can only run in a session of your own.")
        return session
    agent = sessions.agent(work, by, body.agent_id or FIRST_AGENT)
    session = sessions.create(work, agent, owner=by.id, conversation=None, workspace=None)
    session.title = sessions.title(work.secrets.mask(body.prompt))
    return session


def _view(schedule: Schedule) -> Json:
    when, next_at = schedule.timing, schedule.next_at if schedule.status == "active" else None
    return {
        "scheduleId": schedule.id,
        "prompt": schedule.prompt,
        "cron": when.cron,
        "at": when.at and iso_time(when.at),
        "webhookPath": f"{operations.HOOKS}/{schedule.id}" if when.webhook else None,
        "timezone": when.zone,
        "status": schedule.status,
        "nextAt": next_at and iso_time(next_at),
        "problem": schedule.problem,
        "createdBy": schedule.creator_id,
        "createdAt": iso_time(schedule.created_at),
        "agentId": schedule.agent_id,
        "sessionId": schedule.session_id,
        "chat": schedule.address and schedule.address.key,
        "lastRunId": schedule.last_run_id,
    }


def _detail(schedule: Schedule) -> Json:
    when, times = schedule.timing, []
    if schedule.status == "active" and schedule.next_at:
        times = timing.upcoming(engine().config.calendar, when, schedule.next_at - 1)
    return _view(schedule) | {"nextRuns": [timing.iso(at, when.zone) for at in times]}


def _occurrence(occurrence: Occurrence) -> Json:
    return {
        "dueAt": iso_time(occurrence.due_at),
        "handledAt": iso_time(occurrence.created_at),
        "missed": occurrence.missed,
        "runId": occurrence.run_id,
        "problem": occurrence.problem,
    }
