"""`UnitOfWork` is one write transaction of the engine, and `Transactions` runs jobs with it.

A job is a plain function that takes a `UnitOfWork`. Everything that the job stores commits
together: an action, its events, its outbox messages, its use of the budgets and its audit entry.
Clients and chats are notified only after that commit. A worker may be woken earlier; see `wake`.
"""

import logging
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import tzinfo
from functools import partial
from typing import TypedDict, TypeVar, Unpack

from sayso.runtime.audit import chain
from sayso.runtime.core import clock
from sayso.runtime.core.activity import Activity
from sayso.runtime.core.encryption import Cipher
from sayso.runtime.core.errors import Conflict, NotFound
from sayso.runtime.core.i18n import Text, use_language
from sayso.runtime.core.limits import Limits
from sayso.runtime.core.records import (
    Agent,
    Checkpoint,
    Decision,
    Entry,
    EntryKind,
    Event,
    EventType,
    IdempotencyKey,
    OutboxMessage,
    PauseReason,
    Reservation,
    Run,
    Session,
    Spending,
)
from sayso.runtime.core.safe_text import disarm_fake_cards
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.states import ACTIVE, TRANSITIONS, WORKING, FinishReason, Status
from sayso.runtime.core.values import (
    DEFAULT_TENANT,
    Address,
    Button,
    ChangedFiles,
    File,
    Json,
    Mention,
    Message,
    Person,
    Usage,
    new_id,
)
from sayso.runtime.core.workspaces import Workspaces
from sayso.runtime.models.router import Models
from sayso.runtime.node.local import LocalNode
from sayso.runtime.people.identity import People
from sayso.runtime.ports.instructions import ReadInstructions
from sayso.runtime.ports.services import Calendar
from sayso.runtime.ports.single_sign_on import SingleSignOn
from sayso.runtime.ports.snapshots import Snapshots
from sayso.runtime.ports.store import Store, Tx, with_retry
from sayso.runtime.tools.toolbox import Toolbox

log = logging.getLogger(__name__)

T = TypeVar("T")
_session_values = operator.attrgetter(*Session.__slots__)


_SUMMED_FIELDS = ("tokens", "cost", "reserved_tokens", "reserved_cost", "extra", "messages")


@dataclass(slots=True, kw_only=True)
class Configuration:
    """The settings and shared objects that any job may use.

    A reload replaces the values of its fields, so read them when they are needed, and keep no copy.
    Only `secrets`, `cipher` and `tools` stay the same objects.
    """

    version: int = 0  # How many reloads have changed it.
    limits: Limits
    secrets: Secrets
    cipher: Cipher
    people: People
    workspaces: Workspaces
    snapshots: Snapshots
    models: Models
    tools: Toolbox
    calendar: Calendar
    languages: Mapping[str, str]  # Each channel's language.
    timezone: tzinfo | None = None  # None means the machine's.
    single_sign_on: SingleSignOn | None = None
    read_instructions: ReadInstructions | None = None
    # Raises `Forbidden` if the rules do not let a person set up a schedule with these arguments.
    # The address is that of the chat in which they ask, if any.
    check_schedule: Callable[[Person, Agent, Json, Address | None], None]


class RunChanges(TypedDict, total=False):
    """The fields of a `Run` that change after it has been accepted."""

    content: str
    model_content: str
    attachments: tuple[Json, ...]
    links: tuple[str, ...]
    outside: bool
    downstream_token: str | None
    position: float
    run_version: int
    node: str | None
    checkpoint: Checkpoint | None
    steering: tuple[str, ...]
    crashes: int
    rests: int  # How often the run has been suspended.
    pause_reason: PauseReason | None
    decision_id: str | None
    finish_reason: FinishReason
    answer: str
    thinking: str
    error: str
    usage: Usage
    reserved: Reservation | None
    activity: Activity | None
    changed: ChangedFiles | None
    writes_in: str | None


class UnitOfWork:
    """The changes that one job makes, and the methods for making them.

    Changes to sessions and runs, ledger entries, events and usage are collected in memory, and
    `flush` writes them when the job returns. Other tables are used directly through `tx`.
    """

    def __init__(self, tx: Tx, config: Configuration, node: LocalNode) -> None:
        self.tx, self.config, self.node, self.now = tx, config, node, clock.now()
        self.limits, self.secrets, self.people = config.limits, config.secrets, config.people
        self._begin()

    def _begin(self) -> None:
        self.counters = UsageCounters(self.tx)
        self.entries: list[Entry] = []  # The ledger entries that this job has added.
        self._saved_entries = 0
        self._events: list[Event] = []
        self._run_changes: dict[str, RunChanges] = {}  # Unwritten changes, by run id.
        # Each locked session with its original values, so that `flush` can write only the changes.
        self._sessions: dict[str, tuple[Session, tuple[object, ...]]] = {}

    def lock_session(self, session_id: str) -> Session:
        """Lock and return a session. Changes to the returned object are saved automatically.

        Every change to a session's runs, decisions or ledger needs this lock.
        """
        if (session := self.lock_session_if_exists(session_id)) is None:
            raise NotFound("There is no such session.")
        return session

    def lock_session_if_exists(self, session_id: str) -> Session | None:
        """Like `lock_session`, but return None if the session has just been deleted."""
        if tracked := self._sessions.get(session_id):
            return tracked[0]
        session = self.tx.sessions.lock(id=session_id)
        return session and self.track_session(session)

    def track_session(self, session: Session) -> Session:
        """Save later changes to a session that this transaction has already locked or added."""
        return self._sessions.setdefault(session.id, (session, _session_values(session)))[0]

    def lock_run(self, run_id: str, session_id: str) -> Run:
        """Lock the session, and then read the current state of one of its runs."""
        self.lock_session(session_id)
        if (run := self.tx.runs.get(id=run_id)) is None:
            raise NotFound("There is no such run.")
        return run

    def change(self, run: Run, **changes: Unpack[RunChanges]) -> None:
        """Change a run's fields. They are written with its next `move`, or as the job ends."""
        for name, value in changes.items():
            setattr(run, name, value)
        self._run_changes.setdefault(run.id, {}).update(changes)

    def move(self, run: Run, status: Status, **changes: Unpack[RunChanges]) -> None:
        """Set a run's status, and write its pending changes.

        Raises `Conflict` if the transition is not allowed, or if the stored status has changed
        meanwhile. A run that leaves its session's queue gives back its budget reservation and,
        unless it only waits for its sub-agents, its turn to change a workspace.
        """
        if status != run.status:
            if status not in TRANSITIONS[run.status]:
                raise Conflict(
                    Text(
                        "A run that is {before} cannot become {after}.",
                        before=run.status,
                        after=status,
                    )
                )
            log.debug("Run %s: %s -> %s", run.id, run.status, status, extra={"run": run})
        if run.reserved and status not in ACTIVE:
            self.counters.change_reserved(run.tenant, run.reserved, -1)
            changes["reserved"] = None
        if run.writes_in and status not in ACTIVE:
            waits_for_children = changes.get("pause_reason", run.pause_reason) == "delegation"
            if run.callers or not waits_for_children:  # The person's own run holds it for them.
                changes["writes_in"] = None
        self.change(run, **changes)
        changes = self._run_changes.pop(run.id)
        self.tx.runs.update_one({"id": run.id, "status": run.status}, status=status, **changes)
        if run.status in WORKING and status not in WORKING:
            self.tx.after_commit(partial(self._close_draft, run))
        run.status = status

    def requeue(self, run: Run, **changes: Unpack[RunChanges]) -> None:
        """Put a suspended run at the back of its session's queue."""
        position = self.next_position(self.lock_session(run.session_id))
        self.change(run, **changes)
        self.move(run, Status.QUEUED, position=position, pause_reason=None, decision_id=None)
        self.wake(run.session_id)

    def wake(self, session_id: str) -> None:
        """Have this node's dispatcher check the session's queue.

        On SQLite this may happen before the commit, so that the worker's claim can share that
        commit.
        """
        self.tx.after_commit(partial(self.node.dispatcher.wake, session_id), early=True)

    def next_position(self, session: Session) -> float:
        """Return the next queue position. It is the time, but always increases within a session."""
        session.active_at = max(self.now, session.active_at + 1e-5)
        return session.active_at

    def record(
        self, run: Run, message: Message, kind: EntryKind = "message", parent: int | None = None
    ) -> None:
        """Append a message to the session's ledger, with secrets masked."""
        session = self.lock_session(run.session_id)
        session.last_entry += 1
        entry = Entry(
            tenant=run.tenant,
            session_id=session.id,
            seq=session.last_entry,
            run_id=run.id,
            turn_id=run.turn_id,
            kind=kind,
            message=self.secrets.mask_message(message),
            parent=parent,
            created_at=self.now,
        )
        self.entries.append(entry)

    def emit(
        self,
        run: Run,
        kind: EventType,
        data: Json,
        *,
        at: float | None = None,
        about: Decision | None = None,
    ) -> None:
        """Store an event, and publish it after the commit.

        `at` is when the event happened, if that was earlier. If the event concerns a decision, pass
        that decision as `about`.
        """
        session = self.lock_session(run.session_id)
        session.last_event += 1
        event = Event(
            tenant=run.tenant,
            session_id=session.id,
            seq=session.last_event,
            run_id=run.id,
            type=kind,
            data=data,
            created_at=at or self.now,
        )
        self._events.append(event)
        self.tx.after_commit(partial(self.node.hub.committed, event, run, about))

    def audit(
        self, kind: str, by: Person | str, /, *, text: str = "", tenant: str = "", **facts: object
    ) -> None:
        """Add an audit entry. Put people's own words in `text`, which can be erased later."""
        actor, actors_tenant = (by, DEFAULT_TENANT) if isinstance(by, str) else (by.id, by.tenant)
        secrets = self.secrets
        chain.append(
            self.tx,
            tenant or actors_tenant,
            kind,
            actor,
            secrets.mask_json(facts),
            secrets.mask(text),
        )

    def post(
        self,
        address: Address | None,
        text: str,
        *,
        slot: str | None = None,
        buttons: Sequence[Button] = (),
        mentions: Sequence[Mention] = (),
        file: File | None = None,
        lasting: bool = False,
        session_id: str | None = None,
        card: bool = False,
    ) -> None:
        """Put a message in the outbox. With a `slot`, it replaces the message in that slot.

        Set `lasting` if the message will be edited later. This does nothing without an address, as
        for a run that came over HTTP. Unless `card` is set, any text that imitates an approval card
        is disarmed.
        """
        if address is None:
            return
        earlier = self.tx.outbox.lock(slot=slot) if slot else None
        if earlier:
            self.tx.outbox.delete(id=earlier.id)
        message = OutboxMessage(
            tenant=DEFAULT_TENANT,
            slot=slot or new_id(),
            session_id=session_id,
            lane=address.key,
            address=address,
            text=self.secrets.mask(text if card else disarm_fake_cards(text)),
            buttons=tuple(buttons),
            mentions=tuple(mentions) or None,
            file=file,
            lasting=lasting,
            shown=earlier.shown if earlier else (),
            created_at=self.now,
        )
        self.tx.outbox.add(message)
        self.tx.after_commit(partial(self.node.deliver, address))

    def language_of(self, address: Address | None) -> AbstractContextManager[None]:
        """Translate into this chat's language inside the block, whoever caused the message."""
        return use_language(self.config.languages.get(address.channel if address else "", "en"))

    def record_first_delivery(self, key: str) -> bool:
        """Record the key of a message that starts no run. Returns False if it is a redelivery."""
        if self.tx.inbox.get(key=key):
            return False
        self.tx.inbox.add(
            IdempotencyKey(key=key, tenant=DEFAULT_TENANT, run_id=None, created_at=self.now)
        )
        return True

    def set_idempotency_key(self, key: str, run: Run) -> None:
        """Store an idempotency key for this run, replacing any earlier row with that key."""
        self.tx.inbox.put(
            IdempotencyKey(key=key, tenant=run.tenant, run_id=run.id, created_at=self.now)
        )

    def undo(self) -> None:
        """Roll back the job's work so far.

        Records that it has already read are then out of date.
        """
        self.tx.undo()
        self._begin()

    def save_entries(self) -> None:
        """Write the new ledger entries now, so that queries in this transaction can see them."""
        self.tx.entries.add(*self.entries[self._saved_entries :])
        self._saved_entries = len(self.entries)

    def flush(self) -> None:
        """Write all the collected changes. `Transactions` calls this after the job returns."""
        for session, before in self._sessions.values():
            values = zip(Session.__slots__, _session_values(session), before, strict=True)
            if changed := {name: new for name, new, old in values if new != old}:
                self.tx.sessions.update_one({"id": session.id}, **changed)
        for run_id, changes in self._run_changes.items():
            self.tx.runs.update_one({"id": run_id}, **changes)
        self.save_entries()
        self.tx.events.add(*self._events)
        self._sessions, self._events, self._run_changes = {}, [], {}
        # This is last, so that rows shared with other sessions are locked briefly.
        self.counters.flush()

    def _close_draft(self, run: Run) -> None:
        if draft := self.node.hub.draft_of(run):
            draft.close()


class UsageCounters:
    """Collects one job's additions to the daily usage counters, and writes them together."""

    def __init__(self, tx: Tx) -> None:
        self._tx = tx
        self._additions: dict[tuple[str, int, str], Spending] = {}

    def totals(self, tenant: str, day: int, holders: Sequence[str], minute: int) -> list[Spending]:
        """Return each holder's total, including this job's own additions. This takes no lock."""
        stored = {row.holder: row for row in self._tx.spending.totals(tenant, day, holders, minute)}
        totals = []
        for holder in holders:
            total = stored.get(holder) or Spending(tenant=tenant, holder=holder, day=day)
            if added := self._additions.get((tenant, day, holder)):
                for name in _SUMMED_FIELDS:
                    setattr(total, name, getattr(total, name) + getattr(added, name))
            totals.append(total)
        return totals

    def addition(self, tenant: str, day: int, holder: str) -> Spending:
        """Return this job's pending addition to the counters of a person, an agent or a tenant.

        The caller increases its fields, and `flush` writes them.
        """
        if (found := self._additions.get(key := (tenant, day, holder))) is None:
            found = self._additions[key] = Spending(tenant=tenant, holder=holder, day=day)
        return found

    def change_reserved(self, tenant: str, reservation: Reservation, sign: int) -> None:
        """Add a reservation to the counters if `sign` is 1, or give it back if `sign` is -1."""
        for holder in reservation.holders:
            addition = self.addition(tenant, reservation.day, holder)
            addition.reserved_tokens += sign * reservation.tokens
            addition.reserved_cost += sign * reservation.cost

    def flush(self) -> None:
        if self._additions:
            self._tx.spending.increase(*self._additions.values())
            self._additions = {}


class Transactions:
    """Runs write jobs on the store, each with its own `UnitOfWork`."""

    def __init__(self, store: Store, config: Configuration, node: LocalNode) -> None:
        self._store, self._config, self._node = store, config, node

    async def write(self, job: Callable[[UnitOfWork], T], *, order_key: str | None = None) -> T:
        """Run and commit a job.

        Jobs with the same `order_key` commit in the order of submission.
        """

        def transaction(tx: Tx) -> T:
            work = UnitOfWork(tx, self._config, self._node)
            result = job(work)
            work.flush()
            return result

        return await self._store.write(transaction, order_key=order_key)

    async def write_with_retry(
        self,
        job: Callable[[UnitOfWork], T],
        *,
        order_key: str | None = None,
        wait_for_locks: bool = True,
    ) -> T:
        """Like `write`, but wait while the store is unavailable.

        Use it for data that must not be lost.

        A caller that has other work to do turns off `wait_for_locks`, and handles `RowLocked`.
        """
        write = partial(self.write, job, order_key=order_key)
        return await with_retry(write, wait_for_locks=wait_for_locks)
