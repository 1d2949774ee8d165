"""One transaction of the engine. What it stores commits together, and only then is anyone told.

The usage counters that one job reads and adds to. Its additions are stored as the job ends.
"""

import asyncio
import logging
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import TypeVar

from sayso.runtime.audit import chain
from sayso.runtime.core import clock
from sayso.runtime.core.errors import Conflict, NotFound, RowLocked, StoreUnavailable
from sayso.runtime.core.i18n import use_language
from sayso.runtime.core.records import (
    Entry,
    EntryKind,
    Event,
    EventType,
    IdempotencyKey,
    OutboxMessage,
    Reservation,
    Run,
    Session,
    Spending,
)
from sayso.runtime.core.safe_text import disarmed
from sayso.runtime.core.states import IN_LANE, MOVES, WORKING, Status
from sayso.runtime.core.values import (
    DEFAULT_TENANT,
    Address,
    Button,
    File,
    Json,
    Message,
    Person,
    new_id,
)
from sayso.runtime.deps import Deps
from sayso.runtime.ports.store import Tx

log = logging.getLogger(__name__)

T = TypeVar("T")
_session_values = operator.attrgetter(*Session.__slots__)


class UnitOfWork:
    def __init__(self, deps: Deps, tx: Tx) -> None:
        self.deps, self.tx, self.now = deps, tx, clock.now()
        self._begin()

    def _begin(self) -> None:
        self.counters = UsageCounters(self.tx)
        self.entries: list[Entry] = []
        self._saved_entries = 0
        self._events: list[Event] = []
        # Each as it is, and as it was.
        self._sessions: dict[str, tuple[Session, tuple[object, ...]]] = {}

    def session(self, session_id: str) -> Session:
        """Lock a session; every change to its runs needs that. Changes to it are saved."""
        if (session := self.session_if_kept(session_id)) is None:
            raise NotFound("There is no such session.")
        return session

    def session_if_kept(self, session_id: str) -> Session | None:
        """Like `session`, for one that retention or an erasure may have deleted a moment ago."""
        if held := self._sessions.get(session_id):
            return held[0]
        session = self.tx.sessions.lock(id=session_id)
        return session and self.hold(session)

    def hold(self, session: Session) -> Session:
        """Take in a session that this transaction has locked or added."""
        return self._sessions.setdefault(session.id, (session, _session_values(session)))[0]

    def run(self, run_id: str, session_id: str) -> Run:
        self.session(session_id)
        if (run := self.tx.runs.get(id=run_id)) is None:
            raise NotFound("There is no such run.")
        return run

    def move(self, run: Run, status: Status, **values: object) -> None:
        """Change a run, naming the status that it leaves."""
        if status != run.status:
            if status not in MOVES[run.status]:
                raise Conflict(f"A run that is {run.status} cannot become {status}.")
            log.debug("Run %s: %s -> %s", run.id, run.status, status, extra={"run": run})
        if run.reserved and status not in IN_LANE:
            self.counters.hold(run.tenant, run.reserved, -1)
            values["reserved"] = None
        self.tx.runs.update_one({"id": run.id, "status": run.status}, status=status, **values)
        if run.status in WORKING and status not in WORKING:
            self.tx.after_commit(partial(self._close_draft, run))
        run.status = status
        for name, value in values.items():
            setattr(run, name, value)

    def requeue(self, run: Run, **values: object) -> None:
        """Send a run at rest to the back of its lane."""
        position = self.next_position(self.session(run.session_id))
        self.move(
            run, Status.QUEUED, position=position, pause_reason=None, decision_id=None, **values
        )
        self.wake(run.session_id)

    def wake(self, session_id: str) -> None:
        """Have this node look at the session's lane."""
        self.tx.once_visible(partial(self.deps.dispatcher.wake, session_id))

    def next_position(self, session: Session) -> float:
        """The time, but always rising within a session, whatever the clock does."""
        session.active_at = max(self.now, session.active_at + 1e-5)
        return session.active_at

    def record(
        self, run: Run, message: Message, kind: EntryKind = "message", parent: int | None = None
    ) -> None:
        """Append to the session's ledger."""
        session = self.session(run.session_id)
        session.last_entry += 1
        entry = Entry(
            tenant=run.tenant,
            session_id=session.id,
            seq=session.last_entry,
            run_id=run.id,
            turn_id=run.turn_id,
            kind=kind,
            message=self.deps.secrets.mask_message(message),
            parent=parent,
            created_at=self.now,
        )
        self.entries.append(entry)

    def emit(self, run: Run, kind: EventType, data: Json, *, at: float | None = None) -> None:
        """Store an event, and publish it after the commit. `at` is when it happened, if earlier."""
        session = self.session(run.session_id)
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
        for observe in self.deps.observers:
            observe(self.tx, run, event)

    def audit(
        self, kind: str, by: Person | str, /, *, text: str = "", tenant: str = "", **facts: object
    ) -> None:
        """Add to the audit log. `text` is for people's own words, which can be erased later."""
        actor, own = (by, DEFAULT_TENANT) if isinstance(by, str) else (by.id, by.tenant)
        secrets = self.deps.secrets
        chain.append(
            self.tx, tenant or own, kind, actor, secrets.mask_json(facts), secrets.mask(text)
        )

    def post(
        self,
        address: Address | None,
        text: str,
        *,
        slot: str | None = None,
        buttons: Sequence[Button] = (),
        file: File | None = None,
        lasting: bool = False,
        session_id: str | None = None,
        card: bool = False,
    ) -> None:
        """Put a message in the outbox. With a `slot`, it replaces what that slot shows.

        Only a `card` may look like one.
        """
        if address is None:
            return
        earlier = self.tx.outbox.lock(slot=slot) if slot else None
        if earlier:
            self.tx.outbox.delete(id=earlier.id)
        post = OutboxMessage(
            tenant=DEFAULT_TENANT,
            slot=slot or new_id(),
            session_id=session_id,
            lane=address.key,
            address=address,
            text=self.deps.secrets.mask(text if card else disarmed(text)),
            buttons=tuple(buttons),
            file=file,
            lasting=lasting,
            shown=earlier.shown if earlier else (),
            created_at=self.now,
        )
        self.tx.outbox.add(post)
        if channel_sender := self.deps.senders.get(address.channel):
            self.tx.after_commit(partial(channel_sender.deliver, address))
        else:
            self.tx.after_commit(partial(self.deps.site.tell, "deliver", address))

    def language_of(self, address: Address | None) -> AbstractContextManager[None]:
        """Around the wording of a post: a chat has its language, whoever causes the post."""
        return use_language(self.deps.languages.get(address.channel if address else "", "en"))

    def first_sight(self, key: str) -> bool:
        """Note a message that starts no run. False if it is a redelivery."""
        if self.tx.inbox.get(key=key):
            return False
        self.tx.inbox.add(
            IdempotencyKey(key=key, tenant=DEFAULT_TENANT, run_id=None, created_at=self.now)
        )
        return True

    def note(self, key: str, run: Run) -> None:
        """Have this key lead to the run, in place of any run that it led to."""
        self.tx.inbox.put(
            IdempotencyKey(key=key, tenant=run.tenant, run_id=run.id, created_at=self.now)
        )

    def undo(self) -> None:
        """Take back all that was done so far. Records read until now are out of date."""
        self.tx.undo()
        self._begin()

    def save_entries(self) -> None:
        """Make what was recorded so far readable in this transaction."""
        self.tx.entries.add(*self.entries[self._saved_entries :])
        self._saved_entries = len(self.entries)

    def flush(self) -> None:
        for session, before in self._sessions.values():
            values = zip(Session.__slots__, _session_values(session), before, strict=True)
            if changed := {name: now for name, now, was in values if now != was}:
                self.tx.sessions.update_one({"id": session.id}, **changed)
        self.save_entries()
        self.tx.events.add(*self._events)
        for event in self._events:
            self.tx.after_commit(partial(self.deps.hub.publish, event))
        self._sessions, self._events = {}, []
        self.counters.flush()  # Last, so that rows which other sessions share are locked briefly.

    def _close_draft(self, run: Run) -> None:
        if draft := self.deps.hub.draft_of(run):
            draft.close()


async def write(deps: Deps, job: Callable[[UnitOfWork], T], *, order_key: str | None = None) -> T:
    """Jobs with the same `order_key` commit in the order in which they were given."""

    def transaction(tx: Tx) -> T:
        work = UnitOfWork(deps, tx)
        result = job(work)
        work.flush()
        return result

    return await deps.store.write(transaction, order_key=order_key)


async def insist(
    deps: Deps,
    job: Callable[[UnitOfWork], T],
    *,
    order_key: str | None = None,
    outwait_locks: bool = True,
) -> T:
    """Write, waiting out a store that is unavailable: the caller holds what must not be lost.

    A caller that has other work to do turns off `outwait_locks`, and handles `RowLocked`.
    """
    wait = 0.1
    while True:
        try:
            return await write(deps, job, order_key=order_key)
        except RowLocked:  # The store has already paused between its own tries.
            if not outwait_locks:
                raise
        except StoreUnavailable:
            await asyncio.sleep(wait := min(wait * 2, 3))


_SUMS = ("tokens", "cost", "reserved_tokens", "reserved_cost", "extra", "messages")


class UsageCounters:
    def __init__(self, tx: Tx) -> None:
        self._tx = tx
        self._additions: dict[tuple[str, int, str], Spending] = {}

    def totals(self, tenant: str, day: int, holders: Sequence[str], minute: int) -> list[Spending]:
        """A total for each holder, which includes this job's own additions. It takes no lock."""
        stored = {row.holder: row for row in self._tx.spending.totals(tenant, day, holders, minute)}
        totals = []
        for holder in holders:
            total = stored.get(holder) or Spending(tenant=tenant, holder=holder, day=day)
            if added := self._additions.get((tenant, day, holder)):
                for name in _SUMS:
                    setattr(total, name, getattr(total, name) + getattr(added, name))
            totals.append(total)
        return totals

    def addition(self, tenant: str, day: int, holder: str) -> Spending:
        """The amounts that this job adds to a holder's counters. Changes to it are stored."""
        if (found := self._additions.get(key := (tenant, day, holder))) is None:
            found = self._additions[key] = Spending(tenant=tenant, holder=holder, day=day)
        return found

    def hold(self, tenant: str, reservation: Reservation, sign: int) -> None:
        """Set a reservation aside (1), or give it back (-1)."""
        for holder in reservation.holders:
            addition = self.addition(tenant, reservation.day, holder)
            addition.reserved_tokens += sign * reservation.tokens
            addition.reserved_cost += sign * reservation.cost

    def flush(self) -> None:
        if self._additions:
            self._tx.spending.increase(*self._additions.values())
            self._additions = {}
