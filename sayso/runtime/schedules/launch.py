"""Starts a schedule's run in its chat or session, with its creator's current rights."""

from dataclasses import replace

import orjson

from sayso.runtime.approvals import cards, private_messages
from sayso.runtime.audit.chain import SAYSO
from sayso.runtime.core.errors import Conflict, Forbidden, NotFound, Refused
from sayso.runtime.core.i18n import Text, as_text, tr, translate
from sayso.runtime.core.records import Occurrence, Run, Schedule
from sayso.runtime.core.states import SUSPENDED
from sayso.runtime.core.values import Person
from sayso.runtime.runs import lifecycle, sessions
from sayso.runtime.runs.submissions import Submission, admit, new_run
from sayso.runtime.schedules import alerts, destinations, operations, timing
from sayso.runtime.unit_of_work import UnitOfWork

NOTICE_SECONDS = 3600  # The least time between notices, while a schedule keeps being refused.


def start(work: UnitOfWork, schedule: Schedule, occurrence: Occurrence) -> str:
    """Store a timed schedule's occurrence and its run, and return the run's id.

    If this raises `Refused`, the transaction must be rolled back.
    """
    check_not_waiting(work.tx.runs.find(status=SUSPENDED, schedule_id=schedule.id))
    submission = Submission(
        sender=_current_creator(work, schedule),
        agent=schedule.agent_id,
        content=schedule.prompt,
        model_content=f"{_notes(work, schedule, occurrence)}\n\n{schedule.prompt}",
        address=schedule.address,
        sent_at=occurrence.due_at,
        backlog=True,  # It has only one run at a time anyway.
        schedule_id=schedule.id,
    )
    run = admit(work, _with_session(work, schedule, submission))
    # A new session keeps the same files.
    work.lock_session(run.session_id).folder = schedule.folder
    work.tx.runs.update({"id": run.id}, outside=schedule.outside, links=schedule.links)
    work.tx.occurrences.add(replace(occurrence, run_id=run.id))
    operations.change(work, schedule, session_id=run.session_id, last_run_id=run.id, problem=None)
    work.wake(run.session_id)
    return run.id


def deliver(
    work: UnitOfWork, schedule: Schedule, occurrence: Occurrence, body: str, repeat_seconds: int = 0
) -> str:
    """Store a delivery to a webhook, and return the id of the run that takes it.

    It is a duplicate if it repeats the latest body of its group within `repeat_seconds`. If this
    raises `Refused`, the transaction must be rolled back.
    """
    creator = _current_creator(work, schedule)
    # People in a named chat must not get the creator's files, and each private copy of a workspace
    # must hold the changes for one alert only.
    shares_files = schedule.keeps_session or not (schedule.named_chat or schedule.workspace)
    source = alerts.Source(
        id=schedule.id,
        sender=creator,
        agent=sessions.agent(work, creator, schedule.agent_id),
        prompt=schedule.prompt,
        notes=_notes(work, schedule, occurrence),
        address=schedule.address,
        session_id=schedule.session_id if schedule.keeps_session else None,
        workspace=schedule.workspace,
        folder=schedule.folder if shares_files else None,
        links=schedule.links,
        restored=work.now < work.node.last_restore.webhooks_doubted_until,
    )
    delivery = alerts.new_delivery(work, source, body, schedule.group_by)
    previous = alerts.previous_in_group(work, delivery)
    if (
        previous
        and previous.run_id
        and previous.digest == delivery.digest
        and abs(work.now - previous.created_at) < repeat_seconds
    ):
        return previous.run_id
    alerts.take(work, source, delivery, previous)
    assert delivery.run_id
    work.tx.occurrences.add(replace(occurrence, run_id=delivery.run_id))
    session_id = delivery.session_id if schedule.keeps_session else schedule.session_id
    if delivery.role != "folded" or schedule.problem:
        operations.change(
            work, schedule, session_id=session_id, last_run_id=delivery.run_id, problem=None
        )
    return delivery.run_id


def check_not_waiting(runs: list[Run]) -> None:
    if any(run.status in SUSPENDED and run.pause_reason != "delegation" for run in runs):
        raise Conflict("Its last run still waits for a person.")


def report(work: UnitOfWork, schedule: Schedule, refusal: Refused) -> None:
    """Tell the creator why nothing ran. A problem that will not clear also pauses the schedule."""
    problem = work.secrets.mask(str(refusal))
    is_permanent = isinstance(refusal, Forbidden | NotFound)
    is_repeat = schedule.problem or schedule.timing.webhook  # A webhook's caller sees every error.
    operations.change(work, schedule, problem=problem)
    if is_permanent:
        operations.set_paused(work, SAYSO, schedule)
    elif is_repeat and 0 <= work.now - schedule.told_at < NOTICE_SECONDS:
        return
    operations.change(work, schedule, told_at=work.now)
    what = "paused" if is_permanent else "skipped"
    address = schedule.address
    if schedule.named_chat and is_permanent:  # Its creator may no longer be allowed to post there.
        address = private_messages.direct_address(schedule.creator)
    with work.language_of(address):
        label, why = operations.label(schedule), cards.escape(translate(problem))
        text = tr("⚠️ The schedule {label} was {what}. {why}", label=label, what=tr(what), why=why)
    work.post(address, text)
    if address is None and (session := work.lock_session_if_exists(schedule.session_id)):
        # There is no chat to tell, so store a failed run where the answer would have been.
        submission = Submission(
            sender=schedule.creator,
            agent=schedule.agent_id,
            content=schedule.prompt,
            schedule_id=schedule.id,
        )
        work.tx.runs.add(run := new_run(work, session, submission))
        session.archived = False
        lifecycle.fail(
            work,
            run,
            Text(
                "The schedule {id} was {state}. {why}",
                id=schedule.id,
                state=as_text(what),
                why=as_text(problem),
            ),
        )


def _current_creator(work: UnitOfWork, schedule: Schedule) -> Person:
    """Return the creator with their current role. Raises `Forbidden` if they have lost access."""
    if (creator := work.people.with_current_role(work.tx, schedule.creator)) is None:
        raise Forbidden(Text("{name} no longer has access.", name=schedule.creator.name))
    if schedule.named_chat and schedule.address:
        destinations.check_access(work, creator, schedule.address)
    return creator


def _with_session(work: UnitOfWork, schedule: Schedule, submission: Submission) -> Submission:
    """Direct the submission to the session that the run should use."""
    if schedule.chat_name:
        # It works with its creator's files, so the chat's people get only its answers.
        conversation = f"schedule/{schedule.id}/{schedule.chat_name}"
        return replace(submission, conversation=conversation, workspace=schedule.workspace)
    if schedule.address:
        chat = (work, schedule.tenant, schedule.address.key)
        # Lock first, so that `/agent` cannot switch the chat between this check and the run.
        last = sessions.of_conversation(*chat) or sessions.latest(*chat)
        agent = work.tx.agents.get(id=schedule.agent_id)
        if (
            agent
            and agent.workspaces
            and schedule.workspace in sessions.offered_workspaces(work, agent)
        ):
            submission = replace(submission, workspace=schedule.workspace)
            has_moved = last is not None and last.workspace != schedule.workspace
        else:
            has_moved = False
        if last is None or (last.agent_id == schedule.agent_id and not has_moved):
            return submission
        # The chat has switched to another agent or workspace, so the run gets a conversation of
        # its own.
        return replace(submission, conversation=f"schedule/{schedule.id}")
    session = work.lock_session_if_exists(schedule.session_id)
    if session and not sessions.why_unusable(work, session):
        return replace(submission, session_id=session.id)
    return replace(submission, workspace=schedule.workspace)


def _notes(work: UnitOfWork, schedule: Schedule, occurrence: Occurrence) -> str:
    """Return the line that tells the model why it is running."""
    zone, name = schedule.timing.zone, " ".join(schedule.creator.name.split())
    due, now = timing.local(occurrence.due_at, zone), timing.local(work.now, zone)
    notes = [
        f"Schedule {schedule.id}, set up by {name}, is running: it is {now}.",
        f"It was due {due}." if due != now else "",
        f"Do the task below now; your answer is sent to {schedule.chat_name or 'them'}.",
        f"If it is a check that finds nothing to tell, answer only {lifecycle.NOTHING_TO_REPORT}.",
    ]
    for grant in work.tx.grants.find(person_id=schedule.creator_id, schedule_id=schedule.id):
        arguments = orjson.dumps(grant.arguments).decode()
        notes.append(f"This exact call is approved: {grant.tool} {arguments}.")
    return f"[{' '.join(filter(None, notes))}]"
