"""Changes a schedule, or runs it at once. The API, the chat command and the tool all come here."""

from dataclasses import replace

from sayso.runtime.core import provenance, versions
from sayso.runtime.core.errors import Conflict, Forbidden, Invalid
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Occurrence, Run, Schedule, When
from sayso.runtime.core.states import UNFINISHED
from sayso.runtime.core.values import WEB, Address, Json, Person, fix_surrogates, new_id
from sayso.runtime.people import identity
from sayso.runtime.schedules import launch, operations, timing
from sayso.runtime.unit_of_work import UnitOfWork

TIMES = ("cron", "at", "in_seconds", "webhook")
TEST_BODY = '{"title": "Test delivery", "note": "A person ran this webhook by hand."}'


def editable(schedule: Schedule) -> object:
    """Return what an edit can change. A schedule's version depends on this alone."""
    return schedule.prompt, schedule.timing, schedule.chat_name, schedule.group_by


def edit_as_person(
    work: UnitOfWork,
    by: Person,
    schedule_id: str,
    changes: Json,
    typed_in: Address | None = None,
    version: str | None = None,
) -> Schedule:
    """Make a change that a person typed. The rules for the `schedule` tool judge the result."""
    schedule = edit(work, by, schedule_id, changes, version=version)
    if agent := work.tx.agents.get(id=schedule.agent_id):
        work.config.check_schedule(by, agent, _arguments(schedule) | changes, typed_in)
    return schedule


def edit(
    work: UnitOfWork,
    by: Person,
    schedule_id: str,
    changes: Json,
    unapproved_run: Run | None = None,
    version: str | None = None,
) -> Schedule:
    """Apply `changes`, which are named as the arguments of the `schedule` tool.

    The schedule loses its grants if its prompt, times or chat change, since they were approved
    together. `unapproved_run` is as for `operations.create`.
    """
    identity.lock_as_actor(work.tx, by)
    schedule = operations.lock_live(work, by, schedule_id)
    if schedule.creator_id not in identity.accounts(work.tx, by.tenant, by.id):
        raise Forbidden(
            Text("It runs as {name}, so only they can change it.", name=schedule.creator.name)
        )
    versions.check(version, editable(schedule))
    if not changes:
        raise Invalid("Give at least one field to change.")
    values: Json = {}
    if "prompt" in changes:
        operations.check_prompt(changes["prompt"])
        prompt = work.secrets.mask(fix_surrogates(changes["prompt"].strip()))
        links = provenance.find_links(prompt)
        if unapproved_run:
            links = tuple(link for link in links if link in unapproved_run.links)
        values |= {"prompt": prompt, "links": links, "outside": unapproved_run is not None}
    if (when := _new_timing(work, schedule.timing, changes)) != schedule.timing:
        is_active = schedule.status == "active"
        next_at = operations.first_time(work, when) if is_active else None
        values |= {"timing": when, "next_at": next_at}
    if changes.get("chat"):
        values |= operations.chat_fields(work, schedule, changes["chat"])
    elif "chat" in changes and schedule.named_chat:
        values |= _to_creator(work, schedule)
    if "group_by" in changes:
        values["group_by"] = operations.checked_group_by(schedule, changes["group_by"])
    values = {name: value for name, value in values.items() if value != getattr(schedule, name)}
    if values.keys() & {"prompt", "timing", "address"}:
        work.tx.grants.delete(person_id=schedule.creator_id, schedule_id=schedule.id)
    if values:
        operations.change(work, schedule, problem=None, told_at=0, **values)
        facts = {name: value for name, value in changes.items() if name != "prompt"}
        text = values.get("prompt", "")
        work.audit("schedule_edited", by, text=text, schedule=schedule.id, **facts)
        work.tx.after_commit(work.node.schedule_changed.set)
    return operations.with_agent_problem(work.tx, schedule)


def run_now(work: UnitOfWork, by: Person, schedule_id: str, key: str | None = None) -> str:
    """Start a run, even if the schedule is paused, and return its id. The next time is unchanged.

    A webhook gets a test delivery. A repeated `key` starts no second run.
    """
    schedule, key = operations.lock(work, by, schedule_id), f"now:{key or new_id()}"
    if (earlier := work.tx.occurrences.get(schedule_id=schedule.id, key=key)) and earlier.run_id:
        return earlier.run_id
    # Its calls were approved for its own times. Whoever has a webhook's secret chooses those.
    grants = work.tx.grants.find(person_id=schedule.creator_id, schedule_id=schedule.id)
    is_approver = by.role == "admin" or all(grant.given_by == by.id for grant in grants)
    if not (is_approver or schedule.timing.webhook):
        raise Forbidden("It has grants, so only their approver or an admin can run it early.")
    occurrence = Occurrence(
        tenant=schedule.tenant,
        schedule_id=schedule.id,
        key=key,
        due_at=work.now,
        created_at=work.now,
    )
    work.audit("schedule_run_now", by, schedule=schedule.id)
    if schedule.timing.webhook:
        return launch.deliver(work, schedule, occurrence, TEST_BODY)
    unfinished = work.tx.runs.find(id=schedule.last_run_id or "", status=UNFINISHED)
    launch.check_not_waiting(unfinished)
    if unfinished:
        raise Conflict("Its last run has not finished.")
    return launch.start(work, schedule, occurrence)


def _to_creator(work: UnitOfWork, schedule: Schedule) -> Json:
    """Return the fields with which a schedule answers its creator, in place of a named chat."""
    if schedule.creator.channel != WEB:
        return operations.chat_fields(work, schedule, schedule.creator_id)
    values: Json = {"address": None, "room": None, "named_chat": False}
    if schedule.last_run_id and not schedule.timing.webhook:  # Its session is the chat's by now.
        session = operations.new_session(work, schedule.creator, schedule.agent_id, schedule.prompt)
        values["session_id"] = session.id
    return values


def _new_timing(work: UnitOfWork, old: When, changes: Json) -> When:
    times = {name: changes[name] for name in TIMES if name in changes}
    zone = changes.get("timezone") or old.zone
    if not times:  # A single time stays the same moment in another zone.
        calendar = work.config.calendar
        return replace(old, zone=timing.parse(calendar, 0, webhook=True, timezone=zone).zone)
    when = timing.parse(work.config.calendar, work.now, timezone=zone, **times)
    if when.webhook != old.webhook:
        raise Invalid("A webhook cannot become a timed schedule, nor the reverse. Make a new one.")
    return when


def _arguments(schedule: Schedule) -> Json:
    """Return the arguments with which the `schedule` tool would make this schedule."""
    when = schedule.timing
    arguments = {
        "prompt": schedule.prompt,
        "cron": when.cron,
        "at": when.at and timing.iso(when.at, when.zone),
        "webhook": when.webhook,
        "timezone": when.zone,
        "chat": schedule.chat_name,
        "group_by": schedule.group_by,
    }
    return {name: value for name, value in arguments.items() if value}
