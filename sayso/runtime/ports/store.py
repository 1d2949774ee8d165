"""The port for the store: typed tables, and jobs that run as transactions over them.

A job is a plain function that takes a `Tx`. The same jobs run on SQLite and on PostgreSQL.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from sayso.runtime.core import records
from sayso.runtime.core.errors import RowLocked, StoreUnavailable
from sayso.runtime.core.records import Document, Occurrence, Passage, Preference, Schedule, Vector
from sayso.runtime.core.values import DEFAULT_TENANT
from sayso.runtime.core.workspaces import SavedFile

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Above:
    """A `where` condition: the field is greater than the bound."""

    bound: float | str


@dataclass(frozen=True, slots=True)
class Below:
    """A `where` condition: the field is less than the bound."""

    bound: float | str


@dataclass(frozen=True, slots=True)
class Between:
    """A `where` condition: the field lies between two values."""

    low: float | str
    high: float | str


@dataclass(frozen=True, slots=True)
class Containing:
    """A `where` condition: the field contains this text, ignoring case. It cannot use an index."""

    text: str


class Rows(Protocol[T]):
    """One table.

    Each `where` argument names a field. Its value is a value to equal, a tuple of allowed values,
    or one of the conditions `Above`, `Below`, `Between` and `Containing`.
    """

    def get(self, **where: object) -> T | None: ...

    def lock(self, **where: object) -> T | None:
        """Like `get`, but no other transaction can change the row until this transaction ends."""

    def claim(self, **where: object) -> T | None:
        """Like `lock`, but raise `RowLocked` at once if another transaction holds the row.

        The job can continue after that error.
        """

    def find(self, *, order: str = "", limit: int | None = None, **where: object) -> list[T]:
        """Return the matching rows.

        `order` names a field, with a leading `-` for descending order.
        """

    def pluck(
        self, field: str, *, order: str = "", limit: int | None = None, **where: object
    ) -> list[Any]:
        """Like `find`, but return one undecoded field per row. It works on damaged rows too."""

    def count(self, **where: object) -> int: ...

    def distinct(self, field: str, **where: object) -> list[Any]: ...

    def sums(self, by: str, *fields: str, **where: object) -> dict[Any, tuple[float, ...]]:
        """Return the sums of these fields for each value of the field `by`."""

    def add(self, *rows: T) -> None: ...

    def put(self, row: T) -> None:
        """Insert the row, or replace the row that has the same primary key."""

    def update(self, where: Mapping[str, object], **values: object) -> int:
        """Set these values in the matching rows, and return the number of rows."""

    def update_one(self, where: Mapping[str, object], **values: object) -> None:
        """Update a row that is known to exist, without waiting for the database's answer.

        If there is no such row, the job fails with `Conflict`, now or before it commits.
        """

    def delete(self, **where: object) -> int:
        """Delete the matching rows, and return the number of rows."""


class SpendingRows(Rows[records.Spending], Protocol):
    """The usage counters.

    A holder's total is spread over several rows, to avoid lock contention.
    """

    def totals(
        self, tenant: str, day: int, holders: Sequence[str], minute: int
    ) -> list[records.Spending]:
        """Return one summed record for each holder with rows.

        `messages` counts only this minute.
        """

    def increase(self, *amounts: records.Spending) -> None:
        """Add these amounts to the stored counters, in one atomic statement."""


class Tx(Protocol):
    """One transaction. On PostgreSQL, other transactions run concurrently at READ COMMITTED.

    A job must therefore lock whatever it reads in order to decide on a change: a row with
    `Rows.lock`, or anything else with `Tx.lock`. A job that only inserts a row that must be new
    needs no lock, because a duplicate key makes the store run the job again.
    """

    is_sole_writer: bool  # True on SQLite, where locks are not needed and cost nothing.

    agents: Rows[records.Agent]
    sessions: Rows[records.Session]
    runs: Rows[records.Run]
    entries: Rows[records.Entry]
    message_terms: Rows[records.MessageTerms]
    events: Rows[records.Event]
    decisions: Rows[records.Decision]
    outbox: Rows[records.OutboxMessage]
    inbox: Rows[records.IdempotencyKey]
    deferred_events: Rows[records.DeferredEvent]
    channel_state: Rows[records.ChannelState]
    places: Rows[records.ChatCursor]
    members: Rows[records.Member]
    group_members: Rows[records.GroupMember]
    accounts: Rows[records.Account]
    pairings: Rows[records.Pairing]
    audit: Rows[records.AuditEntry]
    audit_groups: Rows[records.AuditGroup]
    audit_queue: Rows[records.QueuedAuditEntry]
    tokens: Rows[records.Token]
    spending: SpendingRows
    facts: Rows[records.Fact]
    personal_secrets: Rows[records.PersonalSecret]
    grants: Rows[records.Grant]
    overheard: Rows[records.Overheard]
    unanswered: Rows[records.Unanswered]
    prompts: Rows[records.Prompt]
    preferences: Rows[records.Preference]
    stored_settings: Rows[records.StoredSetting]
    nodes: Rows[records.NodeLease]
    channel_leases: Rows[records.ChannelLease]
    documents: Rows[Document]
    passages: Rows[Passage]
    vectors: Rows[Vector]
    schedules: Rows[Schedule]
    occurrences: Rows[Occurrence]
    deliveries: Rows[records.Delivery]
    files: Rows[SavedFile]

    def lock(self, name: str, *, shared: bool = False) -> None:
        """Hold a named lock until the transaction ends. Shared holders exclude only exclusive ones.

        It protects a rule that spans rows which may not exist yet, such as a quota.
        """

    def undo(self) -> None:
        """Roll back the job's writes so far.

        The job may continue, but must take its locks again.
        """

    def after_commit(self, effect: Callable[[], object], *, early: bool = False) -> None:
        """Run an effect on the event loop once the writes are durable, even if the caller has left.

        An `early` effect may run as soon as later jobs can see the writes, so that a job which it
        starts can share the commit. Such an effect must be harmless if the writes then fail.
        """


class Store(Protocol):
    """Runs jobs. A job is short, and has no side effects outside its `Tx`.

    A job is run again if its transaction meets a conflict or loses its connection. Pass `in_thread`
    for a job that may compute for milliseconds, to keep it off the event loop.

    Both `read` and `write` raise `StoreUnavailable`.
    """

    @property
    def problem(self) -> str | None:
        """Why the last write failed, or None if it succeeded."""

    @property
    def file_size(self) -> int:
        """The size of the file that `purge` rewrites, or 0 if there is none."""

    @property
    def lock_waits(self) -> str | None:
        """A description of the locks that are holding up transactions, if any are."""

    async def read(
        self, job: Callable[[Tx], T], *, in_thread: bool = False, snapshot: bool = True
    ) -> T:
        """Run a read-only job on one snapshot. A job of one query is quicker without `snapshot`."""

    async def write(
        self, job: Callable[[Tx], T], *, in_thread: bool = False, order_key: str | None = None
    ) -> T:
        """Commit all of the job durably, or none of it if the job raises.

        Jobs with the same `order_key` commit in the order in which they were submitted to this
        store. A submitted job runs even if its caller is cancelled.
        """

    async def purge(self, *, rewrite: bool) -> None:
        """Remove deleted text from the write-ahead log. This applies only to SQLite.

        With `rewrite`, also remove it from the database file and the search index, which blocks
        writes meanwhile. Raises `StoreUnavailable`.
        """


def get_preference(tx: Tx, name: str) -> str | None:
    """Read a named value that belongs to the gateway as a whole."""
    found = tx.preferences.get(tenant=DEFAULT_TENANT, name=name)
    return found.value if found else None


def put_preference(tx: Tx, name: str, value: str | None) -> None:
    """Store a named value for the gateway as a whole. An empty value or None deletes it."""
    if value:
        tx.preferences.put(Preference(tenant=DEFAULT_TENANT, name=name, value=value))
    else:
        tx.preferences.delete(tenant=DEFAULT_TENANT, name=name)


async def with_retry(write: Callable[[], Awaitable[T]], *, wait_for_locks: bool = True) -> T:
    """Repeat a write while the store is unavailable.

    Without `wait_for_locks`, `RowLocked` is raised instead of being retried.
    """
    wait = 0.1
    while True:
        try:
            return await write()
        except RowLocked:  # The store has already paused between its own attempts.
            if not wait_for_locks:
                raise
        except StoreUnavailable:
            await asyncio.sleep(wait := min(wait * 2, 3))
