"""The port for the store: typed tables, and plain functions run as transactions over them.

Named values that the gateway as a whole keeps in the store.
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
    bound: float | str


@dataclass(frozen=True, slots=True)
class Below:
    bound: float | str


@dataclass(frozen=True, slots=True)
class Between:
    low: float | str
    high: float | str


@dataclass(frozen=True, slots=True)
class Containing:
    """These characters, in either case. No index helps, so it reads every row it is tried on."""

    text: str


class Rows(Protocol[T]):
    """A table. In `where`, a field equals a value, is one of a tuple, or passes a test above."""

    def get(self, **where: object) -> T | None: ...

    def lock(self, **where: object) -> T | None:
        """Like `get`, and no other transaction changes the row until this one ends."""

    def claim(self, **where: object) -> T | None:
        """Like `lock`, but raises `RowLocked` at once if another transaction holds the row.

        The job can go on after that error.
        """

    def find(self, *, order: str = "", limit: int | None = None, **where: object) -> list[T]:
        """`order` is a field's name, with `-` before it for the highest first."""

    def pluck(
        self, field: str, *, order: str = "", limit: int | None = None, **where: object
    ) -> list[Any]:
        """Like `find`, but gives one plain field of each row, and so works on a damaged row too."""

    def count(self, **where: object) -> int: ...

    def distinct(self, field: str, **where: object) -> list[Any]: ...

    def add(self, *rows: T) -> None: ...

    def put(self, row: T) -> None:
        """Insert the row, or replace the row that has the same primary key."""

    def update(self, where: Mapping[str, object], **values: object) -> int: ...

    def update_one(self, where: Mapping[str, object], **values: object) -> None:
        """Update a row that is known to exist, without waiting for the database's answer.

        If there is no such row, the job fails with `Conflict`, now or before it commits.
        """

    def delete(self, **where: object) -> int: ...


class SpendingRows(Rows[records.Spending], Protocol):
    """A holder's usage for a day is the sum of several rows, so that writers rarely share one."""

    def totals(
        self, tenant: str, day: int, holders: Sequence[str], minute: int
    ) -> list[records.Spending]:
        """One summed record for each holder that has rows. `messages` counts only this minute."""

    def increase(self, *amounts: records.Spending) -> None:
        """Add these amounts to the stored counters, in one atomic statement."""


class Tx(Protocol):
    """One transaction. On PostgreSQL, others run beside it at the READ COMMITTED level.

    So a job must lock whatever it reads in order to decide on a change: a row with `Rows.lock`,
    or anything else with `Tx.lock`. A job that only inserts a row that must be new needs no lock,
    because a duplicate key makes the store run the job again.
    """

    is_sole_writer: bool  # True on SQLite, where locks are not needed and cost nothing.

    agents: Rows[records.Agent]
    sessions: Rows[records.Session]
    runs: Rows[records.Run]
    entries: Rows[records.Entry]
    events: Rows[records.Event]
    decisions: Rows[records.Decision]
    outbox: Rows[records.OutboxMessage]
    inbox: Rows[records.IdempotencyKey]
    deferred_events: Rows[records.DeferredEvent]
    places: Rows[records.ChatCursor]
    members: Rows[records.Member]
    accounts: Rows[records.Account]
    pairings: Rows[records.Pairing]
    audit: Rows[records.AuditEntry]
    audit_queue: Rows[records.QueuedAuditEntry]
    tokens: Rows[records.Token]
    spending: SpendingRows
    facts: Rows[records.Fact]
    grants: Rows[records.Grant]
    overheard: Rows[records.Overheard]
    prompts: Rows[records.Prompt]
    preferences: Rows[records.Preference]
    nodes: Rows[records.NodeLease]
    channel_leases: Rows[records.ChannelLease]
    documents: Rows[Document]
    passages: Rows[Passage]
    vectors: Rows[Vector]
    schedules: Rows[Schedule]
    occurrences: Rows[Occurrence]
    files: Rows[SavedFile]

    def lock(self, name: str, *, shared: bool = False) -> None:
        """Hold a named lock until the transaction ends. Shared holders exclude only exclusive ones.

        It protects a rule that spans rows which may not exist yet, such as a quota.
        """

    def undo(self) -> None:
        """Take back all that this job has written. It may go on, but must take its locks again."""

    def after_commit(self, effect: Callable[[], object], *, early: bool = False) -> None:
        """Run an effect on the event loop once the writes are durable, even if the caller has left.

        An `early` effect may run as soon as later jobs can see the writes, so that a job which it
        starts can share the commit. Such an effect must be harmless if the writes then fail.
        """


class Store(Protocol):
    """Runs jobs. A job is short, and touches nothing but its `Tx`.

    A job is run again if its transaction meets a conflict or loses its connection. A job that may
    compute for milliseconds runs `aside`, off the event loop.

    Both `read` and `write` raise `StoreUnavailable`.
    """

    @property
    def problem(self) -> str | None:
        """Why the last write failed, until one succeeds."""

    @property
    def lock_waits(self) -> str | None:
        """A description of the locks that are holding up transactions, if any are."""

    async def read(
        self, job: Callable[[Tx], T], *, aside: bool = False, snapshot: bool = True
    ) -> T:
        """Run the job on one snapshot. A job of one query needs none, and is quicker without."""

    async def write(
        self, job: Callable[[Tx], T], *, aside: bool = False, order_key: str | None = None
    ) -> T:
        """Commit all of the job durably, or none of it if it raises.

        Jobs with the same `order_key` commit in the order in which they were given to this store.
        A job that has been given is run even if its caller is cancelled.
        """

    async def purge(self, *, rewrite: bool) -> None:
        """Remove deleted text from the write-ahead log, if the database's files are our own.

        With `rewrite`, remove it from the database file and the search index too. Writes wait
        meanwhile. Raises `StoreUnavailable`.
        """


def get_preference(tx: Tx, name: str) -> str | None:
    found = tx.preferences.get(tenant=DEFAULT_TENANT, name=name)
    return found.value if found else None


def put_preference(tx: Tx, name: str, value: str | None) -> None:
    """None deletes it."""
    if value:
        tx.preferences.put(Preference(tenant=DEFAULT_TENANT, name=name, value=value))
    else:
        tx.preferences.delete(tenant=DEFAULT_TENANT, name=name)


async def with_retry(write: Callable[[], Awaitable[T]], *, outwait_locks: bool = True) -> T:
    """Repeat a write for as long as the store is unavailable."""
    wait = 0.1
    while True:
        try:
            return await write()
        except RowLocked:  # The store has already paused between its own tries.
            if not outwait_locks:
                raise
        except StoreUnavailable:
            await asyncio.sleep(wait := min(wait * 2, 3))
