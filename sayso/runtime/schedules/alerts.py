"""Stores a delivery to a webhook or a trigger, and chooses its conversation and its run.

A delivery gets a new conversation, unless it belongs to the group of an earlier one. Only runs are
limited. Past the limit, a run is held for a few seconds, and the deliveries that arrive meanwhile
are folded into it. `runs/deliveries.py` gives a run its deliveries when it begins.

The caller holds a lock on the source, so one source's deliveries are stored one at a time.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

from sayso.runtime.core import alert_text
from sayso.runtime.core.errors import OverLimit
from sayso.runtime.core.records import Agent, Delivery, Run, Session
from sayso.runtime.core.states import Status
from sayso.runtime.core.values import Address, Person, digest
from sayso.runtime.people.memory import room
from sayso.runtime.ports.store import Between
from sayso.runtime.runs import budget, deliveries, sessions, titles
from sayso.runtime.runs.submissions import Submission, new_run
from sayso.runtime.unit_of_work import UnitOfWork

# Past the limit, this many more runs a minute may be held for conversations that already exist.
SPARE_RUNS = 10
GROUP_SECONDS = 86_400  # A group that was quiet for longer is joined only by its resolution.
STORM_SECONDS = 300  # A storm that pauses for longer gets a new conversation.


@dataclass(frozen=True, slots=True, kw_only=True)
class Source:
    """A webhook or a trigger: who its runs belong to, what they are asked, and where they work."""

    id: str  # It becomes the `schedule_id` of its runs.
    sender: Person
    agent: Agent
    prompt: str
    notes: str  # One line that tells the model why it is running.
    address: Address | None
    in_thread: bool = False  # `address` is the thread of a message that already shows the alert.
    session_id: str | None = None  # The session that takes all deliveries, if there is one.
    workspace: str | None = None
    folder: str | None = None  # None gives each conversation a folder of its own.
    links: tuple[str, ...] = ()
    sent_at: float | None = None
    restored: bool = False


def new_delivery(work: UnitOfWork, source: Source, body: str, group_by: str | None) -> Delivery:
    """Describe a body as a delivery that is not stored yet."""
    # PostgreSQL cannot store a null character, which JSON can also hold as an escape.
    masked = work.secrets.mask(body).replace("\0", "\ufffd")
    alert = alert_text.describe(masked)
    group = alert_text.field_value(body, group_by) if group_by else None
    return Delivery(
        tenant=source.sender.tenant,
        source=source.id,
        person_id=source.sender.id,
        key=digest(body) if group in (None, "") else f"group:{digest(repr(group))}",
        digest=digest(body),
        headline=("[resolved] " * alert.resolved + alert.headline).replace("\0", "\ufffd"),
        body=masked,
        resolved=alert.resolved,
        created_at=work.now,
    )


def previous_in_group(work: UnitOfWork, delivery: Delivery) -> Delivery | None:
    """Return the latest delivery of the same group or, without a group, with the same body."""
    found = work.tx.deliveries.find(source=delivery.source, key=delivery.key, order="-id", limit=1)
    return found[0] if found else None


def take(work: UnitOfWork, source: Source, delivery: Delivery, previous: Delivery | None) -> None:
    """Store a delivery with its run. This fills in its `session_id`, `run_id` and `role`."""
    # Later times come from a clock that was ahead.
    minute, limit = Between(work.now - 60, work.now + 60), work.limits.alert_runs_per_minute
    started = work.tx.deliveries.count(source=source.id, role=("run", "storm"), created_at=minute)
    is_storm = started >= limit
    home_id = source.session_id or (
        previous.session_id if previous and _joins(delivery, previous) else None
    )
    home, last = _conversation(work, source, home_id)
    is_held = last is not None and last.position > work.now
    if home and last and (is_storm or is_held or not source.session_id) and _is_open(work, last):
        delivery.session_id, delivery.run_id = home.id, last.id
    elif source.session_id or not is_storm or (home and started < limit + SPARE_RUNS):
        delivery.role = "run"
        _start(work, source, delivery, home, last, hold=is_storm)
    else:
        storm_id = _fold_into_storm(work, source, delivery)
        if home and last and home.id != storm_id:
            delivery.session_id = home.id  # The group keeps its own thread.
            if delivery.resolved and previous and not previous.resolved:
                with work.language_of(last.address):
                    work.post(last.address, deliveries.markdown(delivery.body), session_id=home.id)
    work.tx.deliveries.add(delivery)


def _joins(delivery: Delivery, previous: Delivery) -> bool:
    """Whether a delivery continues an incident. An alert that fires again starts a new one."""
    is_recent = delivery.created_at - previous.created_at < GROUP_SECONDS
    continues = delivery.resolved or (is_recent and not previous.resolved)
    return delivery.key.startswith("group:") and continues


def _conversation(
    work: UnitOfWork, source: Source, session_id: str | None
) -> tuple[Session | None, Run | None]:
    """Lock a session that the source has used, and return it with the source's last run there."""
    if not (session_id and (session := work.lock_session_if_exists(session_id))):
        return None, None
    where = {"session_id": session.id, "schedule_id": source.id}
    last = next(iter(work.tx.runs.find(order="-created_at", limit=1, **where)), None)
    if last and room(last.address) != room(source.address):  # It now delivers to another chat.
        return None, None
    return session, last


def _is_open(work: UnitOfWork, run: Run) -> bool:
    """Whether a run can still take deliveries. Its session must be locked."""
    return run.status == Status.QUEUED and bool(
        work.tx.deliveries.pluck("id", run_id=run.id, pending=True, limit=1)
    )


def _fold_into_storm(work: UnitOfWork, source: Source, delivery: Delivery) -> str | None:
    """Give a delivery to the run that collects the storm, and return that run's session."""
    recent = Between(work.now - STORM_SECONDS, work.now + 60)
    where = {"source": source.id, "role": "storm", "created_at": recent}
    ids = work.tx.deliveries.pluck("run_id", order="-created_at", limit=1, **where)
    session_ids = work.tx.runs.pluck("session_id", id=ids[0]) if ids else []
    storm, last = _conversation(work, source, next(iter(session_ids), None))
    if storm and last and _is_open(work, last):
        delivery.session_id, delivery.run_id = storm.id, last.id
    else:
        delivery.role = "storm"
        _start(work, source, delivery, storm, last, hold=True)
    return delivery.session_id


def _start(
    work: UnitOfWork,
    source: Source,
    delivery: Delivery,
    earlier: Session | None,
    last: Run | None,
    *,
    hold: bool,
) -> None:
    """Queue a run for the delivery, in the earlier conversation or else in a new one."""
    if last:
        address, delivery.announcement = last.address, "note"
    else:
        address, delivery.announcement = source.address, None if source.in_thread else "opening"
    session = _session(work, source, earlier, address)
    session.title = session.title or titles.shortened(delivery.headline or source.prompt)
    submission = Submission(
        sender=source.sender,
        agent=source.agent.id,
        content=source.prompt,
        model_content=f"{source.notes}\n\n{source.prompt}",
        address=address,
        sent_at=source.sent_at,
        schedule_id=source.id,
    )
    run = new_run(work, session, submission)
    run.outside, run.links, run.restored = True, source.links, run.restored or source.restored
    with suppress(OverLimit):
        run.reserved = budget.reserve(
            work, run.sender, source.agent, session.context, session.model, live=False
        )
    # Without a budget the chat is still shown the alert. The claim then checks the budget again,
    # and fails the run with the reason.
    if hold or run.reserved is None:
        run.position = work.now + deliveries.FOLD_SECONDS
    work.tx.runs.add(run)
    session.turns += 1
    work.wake(session.id)
    delivery.session_id, delivery.run_id = session.id, run.id


def _session(
    work: UnitOfWork, source: Source, earlier: Session | None, address: Address | None
) -> Session:
    """Return the earlier session if it is usable, or else the one that takes its place."""
    if earlier and not sessions.why_unusable(work, earlier):
        return earlier
    conversation = address.key if address and source.in_thread else None
    if earlier:
        conversation = earlier.conversation if address else None
        source = replace(source, folder=earlier.folder, workspace=earlier.workspace)
    tenant = source.sender.tenant
    if conversation and (current := sessions.of_conversation(work, tenant, conversation)):
        if current.agent_id != source.agent.id:
            conversation = None  # People talk to another agent in the thread.
        elif sessions.why_unusable(work, current):
            sessions.close(work, current)
        else:
            return current
    sessions.check_workspace_use(source.sender, source.agent, source.workspace)
    session = sessions.create(
        work,
        source.agent,
        owner=source.sender.id if address is None or address.private else None,
        conversation=conversation,
        workspace=source.workspace,
    )
    session.folder = source.folder or session.folder
    return session
