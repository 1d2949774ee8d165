"""Routes to manage schedules, and to receive their webhooks."""

import os
from collections.abc import Callable
from typing import Any, Literal

from pydantic import Field
from quart import current_app, request
from werkzeug.exceptions import Unauthorized

from sayso.runtime.core import clock
from sayso.runtime.core.errors import Forbidden, Invalid
from sayso.runtime.core.records import Delivery as StoredDelivery
from sayso.runtime.core.records import Schedule, Session
from sayso.runtime.core.states import FinishReason, Status
from sayso.runtime.core.values import FIRST_AGENT, Json, Person, iso_time
from sayso.runtime.queries import listings, lookup, occurrences
from sayso.runtime.runs import sessions
from sayso.runtime.schedules import editing, operations, timing, webhooks, weekly
from sayso.runtime.unit_of_work import UnitOfWork
from sayso.web.auth import public, read_as_caller, write_as_caller
from sayso.web.etags import IfMatch, tagged
from sayso.web.http import Body, Bytes, Envelope, engine, envelope
from sayso.web.pagination import After, AfterNumber, Limit
from sayso.web.router import Routes
from sayso.web.schemas import Schema, Timestamp

routes = Routes("schedules")
SCHEDULES = "/api/v1/schedules"
ONE = f"{SCHEDULES}/<schedule_id>"
PAGE, DELIVERIES_PAGE = 200, 50


class Times(Body):
    cron: str | None = None
    time: str | None = Field(None, description="A time of day, as HH:MM, in place of `cron`.")
    weekdays: list[Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]] | None = Field(
        None, description="The days for `time`. By default, every day."
    )
    at: str | None = None
    in_seconds: float | None = None
    timezone: str | None = None

    def arguments(self) -> Json:
        """Return the given fields as arguments of the `schedule` tool, which knows only `cron`."""
        given = self.model_dump(exclude_none=True, exclude={"time", "weekdays"})
        if self.time is None and self.weekdays is None:
            return given
        if self.cron:
            raise Invalid("Give either a cron line or a time of day.", field="cron")
        return given | {"cron": weekly.to_cron(self.time or "", self.weekdays)}


class NewSchedule(Times):
    prompt: str
    webhook: bool | None = None
    chat: str | None = Field(None, description="The chat to deliver to, as CHANNEL:CHAT_ID.")
    group_by: str | None = Field(None, description="The JSON field that groups deliveries.")
    session_id: str | None = None
    agent_id: int | None = Field(None, ge=1, le=2**31 - 1)


class ScheduleChanges(Times):
    prompt: str | None = None
    chat: str | None = Field(None, description="An empty string clears the named chat.")
    group_by: str | None = Field(None, description="An empty string ends the grouping.")


class ScheduleSummary(Schema):
    schedule_id: str
    prompt: str
    cron: str | None
    at: Timestamp | None
    webhook_path: str | None
    webhook_url: str | None
    timezone: str
    status: Literal["active", "paused", "done"]
    next_at: Timestamp | None
    problem: str | None
    created_by: str
    created_at: Timestamp
    agent_id: int
    session_id: str
    chat: str | None
    named_chat: str | None
    group_by: str | None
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
    problem: str | None = Field(description="Why no run was started.")
    status: Status | None = Field(description="The run's status, while the run is stored.")
    finish_reason: FinishReason | None
    error: str | None


class Preview(Schema):
    cron: str | None
    timezone: str
    next_runs: list[str]


class ScheduleHistory(ScheduleDetail):
    grants: list[GrantedCall]
    occurrences: list[PastOccurrence]


class Delivery(Schema):
    run_id: str | None


class PastDelivery(Schema):
    delivery_id: int
    received_at: Timestamp
    headline: str
    body: str
    resolved: bool
    folded: bool = Field(description="Whether it joined a run that another delivery started.")
    run_id: str | None
    session_id: str | None


@routes.get(SCHEDULES)
async def list_schedules(after: After = "", limit: Limit = PAGE) -> Envelope[list[ScheduleSummary]]:
    """List the schedules that the caller may see, by id."""
    found = await read_as_caller(listings.schedules, after, limit)
    return envelope([_view(schedule) for schedule in found])


@routes.post(SCHEDULES)
async def create_schedule(body: NewSchedule) -> Envelope[ScheduleDetail]:
    """Create a schedule, with one of `cron`, `time`, `at`, `inSeconds` and `webhook`."""
    arguments = {k: v for k, v in body.arguments().items() if k not in ("session_id", "agent_id")}

    def create(work: UnitOfWork, by: Person, schedule_id: str) -> Schedule:
        session = _session_for(work, by, body)
        agent = sessions.agent(work, by, session.agent_id)
        work.config.check_schedule(by, agent, arguments, None)
        fields = {name: arguments.get(name) for name in (*editing.TIMES, "timezone")}
        return operations.create(
            work,
            schedule_id,
            by,
            body.prompt,
            timing.parse(work.config.calendar, work.now, **fields),
            session,
            chat=body.chat,
            group_by=body.group_by,
            keeps_session=bool(body.session_id),
        )

    return await _change(create, os.urandom(operations.ID_LENGTH // 2).hex(), with_secret=True)


@routes.post(f"{SCHEDULES}/preview")
async def preview_schedule(body: Times) -> Envelope[Preview]:
    """List the next times at which such a schedule would run. Nothing is stored."""
    calendar, now = engine().config.calendar, clock.now()
    when = timing.parse(calendar, now, **body.arguments())
    times = [timing.iso(at, when.zone) for at in timing.upcoming(calendar, when, now)]
    return envelope({"cron": when.cron, "timezone": when.zone, "nextRuns": times})


@routes.get(ONE)
async def get_schedule(schedule_id: str) -> Envelope[ScheduleHistory]:
    """Read a schedule, with its grants and its latest occurrences."""
    schedule, past, grants = await read_as_caller(occurrences.schedule_details, schedule_id)
    history = {
        "grants": [{"tool": grant.tool, "arguments": grant.arguments} for grant in grants],
        "occurrences": [_occurrence(outcome) for outcome in past],
    }
    return _respond(schedule, history)


@routes.put(ONE)
async def edit_schedule(
    schedule_id: str, body: ScheduleChanges, version: IfMatch = None
) -> Envelope[ScheduleDetail]:
    """Change the given fields of a schedule. A new prompt, time or chat ends its grants."""
    changes = body.arguments()
    return _respond(
        await write_as_caller(editing.edit_as_person, schedule_id, changes, None, version), {}
    )


@routes.post(f"{ONE}/run")
async def run_schedule(schedule_id: str) -> Envelope[Delivery]:
    """Run a schedule now. A webhook gets a test delivery."""
    return envelope({"runId": await write_as_caller(editing.run_now, schedule_id)})


@routes.get(f"{ONE}/deliveries")
async def list_deliveries(
    schedule_id: str,
    after: AfterNumber = 0,
    limit: Limit = DELIVERIES_PAGE,
) -> Envelope[list[PastDelivery]]:
    """List a webhook's deliveries of the last week, oldest first, after a `deliveryId`."""
    found = await read_as_caller(lookup.deliveries, schedule_id, after, limit)
    return envelope([_delivery(delivery) for delivery in found])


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
    """Store a delivery. It needs the webhook's secret as its bearer token, or a signature."""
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
    return _respond(schedule, secret)


def _session_for(work: UnitOfWork, by: Person, body: NewSchedule) -> Session:
    """Return the session for the schedule's runs: the requested session, or a new one."""
    if body.session_id:
        session = lookup.session(work.tx, by, body.session_id, body.agent_id)
        if (session.tenant, session.owner) != (by.tenant, by.id) or session.parent_id:
            raise Forbidden("A schedule can only run in a session of your own.")
        return session
    return operations.new_session(work, by, body.agent_id or FIRST_AGENT, body.prompt)


def _view(schedule: Schedule) -> Json:
    when, next_at = schedule.timing, schedule.next_at if schedule.status == "active" else None
    return {
        "scheduleId": schedule.id,
        "prompt": schedule.prompt,
        "cron": when.cron,
        "at": when.at and iso_time(when.at),
        "webhookPath": f"{operations.HOOKS}/{schedule.id}" if when.webhook else None,
        "webhookUrl": webhook_url(schedule),
        "timezone": when.zone,
        "status": schedule.status,
        "nextAt": next_at and iso_time(next_at),
        "problem": schedule.problem,
        "createdBy": schedule.creator_id,
        "createdAt": iso_time(schedule.created_at),
        "agentId": schedule.agent_id,
        "sessionId": schedule.session_id,
        "chat": schedule.address and schedule.address.key,
        "namedChat": schedule.chat_name,
        "groupBy": schedule.group_by,
        "lastRunId": schedule.last_run_id,
    }


def webhook_url(schedule: Schedule) -> str | None:
    """Return a webhook's address: at `[server] public_url`, or else at this request's host."""
    base = current_app.config.get("PUBLIC_URL") or request.host_url
    return (
        f"{base.rstrip('/')}{operations.HOOKS}/{schedule.id}" if schedule.timing.webhook else None
    )


def _respond(schedule: Schedule, more: Json) -> Envelope[Any]:
    when, times = schedule.timing, []
    if schedule.status == "active" and schedule.next_at:
        times = timing.upcoming(engine().config.calendar, when, schedule.next_at - 1)
    view = _view(schedule) | {"nextRuns": [timing.iso(at, when.zone) for at in times]}
    return tagged(envelope(view | more), editing.editable(schedule))


def _occurrence(outcome: occurrences.Outcome) -> Json:
    occurrence, run = outcome.occurrence, outcome.run
    return {
        "dueAt": iso_time(occurrence.due_at),
        "handledAt": iso_time(occurrence.created_at),
        "missed": occurrence.missed,
        "runId": occurrence.run_id,
        "problem": occurrence.problem,
        "status": run and run.status,
        "finishReason": run and run.finish_reason,
        "error": run and run.error,
    }


def _delivery(delivery: StoredDelivery) -> Json:
    return {
        "deliveryId": delivery.id,
        "receivedAt": iso_time(delivery.created_at),
        "headline": delivery.headline,
        "body": delivery.body,
        "resolved": delivery.resolved,
        "folded": delivery.role == "folded",
        "runId": delivery.run_id,
        "sessionId": delivery.session_id,
    }
