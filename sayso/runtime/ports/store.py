"""The port for the store: typed tables, and plain functions run as transactions over them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from sayso.runtime import records
from sayso.runtime.ports.library import Document, Passage, Vector
from sayso.runtime.schedules.records import Occurrence, Schedule
from sayso.runtime.workspaces import SavedFile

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

    def find(self, *, order: str = "", limit: int | None = None, **where: object) -> list[T]:
        """`order` is a field's name, with `-` before it for the highest first."""

    def pluck(
        self, field: str, *, order: str = "", limit: int | None = None, **where: object
    ) -> list[Any]:
        """Like `find`, but gives one plain field of each row, and so works on a damaged row too."""

    def count(self, **where: object) -> int: ...

    def distinct(self, field: str, **where: object) -> list[Any]: ...

    def add(self, *rows: T) -> None: ...

    def update(self, where: Mapping[str, object], **values: object) -> int: ...

    def amend(self, where: Mapping[str, object], must: bool = False, /, **values: object) -> None:
        """`update`, with no answer to wait for. If it `must` find a row, none is a `Conflict`."""

    def delete(self, **where: object) -> int: ...


class Tx(Protocol):
    agents: Rows[records.Agent]
    sessions: Rows[records.Session]
    runs: Rows[records.Run]
    entries: Rows[records.Entry]
    events: Rows[records.Event]
    decisions: Rows[records.Decision]
    outbox: Rows[records.Post]
    inbox: Rows[records.Receipt]
    places: Rows[records.Place]
    members: Rows[records.Member]
    accounts: Rows[records.Account]
    pairings: Rows[records.Pairing]
    audit: Rows[records.AuditEntry]
    tokens: Rows[records.Token]
    spending: Rows[records.Spending]
    facts: Rows[records.Fact]
    grants: Rows[records.Grant]
    overheard: Rows[records.Overheard]
    prompts: Rows[records.Prompt]
    preferences: Rows[records.Preference]
    nodes: Rows[records.Node]
    documents: Rows[Document]
    passages: Rows[Passage]
    vectors: Rows[Vector]
    schedules: Rows[Schedule]
    occurrences: Rows[Occurrence]
    files: Rows[SavedFile]

    notes: dict[str, Any]  # What shared jobs have read, until their steps have had their turn.

    def in_turn(self, step: Callable[[], object]) -> None:
        """Run this in the transaction, while no other node runs such a step: now, or last of all.

        It is how a shared job writes rows that all sessions have in common.
        """

    def ahead(self, reads: Callable[[], object]) -> None:
        """A hint that these reads come next, in this order, so they can share a round trip.

        `reads` may be called with every answer empty, or not at all. It must change nothing.
        """

    def undo(self) -> None:
        """Take back all that this job has written. It may go on, and keeps its place in line."""

    def after_commit(self, effect: Callable[[], object]) -> None:
        """Run this on the event loop once the writes are durable, even if the caller has left."""

    def once_visible(self, wake: Callable[[], object]) -> None:
        """Run this as soon as later jobs can see the writes, which may be before the commit.

        A job that it starts may then share the commit. It must be harmless if the writes fail.
        """


class Store(Protocol):
    """A job is short, never waits, and touches nothing but its `Tx`.

    It may be run again, if its first try was undone. One that may take milliseconds runs `aside`,
    off the event loop. Both methods raise `StoreUnavailable`.
    """

    @property
    def problem(self) -> str | None:
        """Why the last write failed, until one succeeds."""

    async def read(self, job: Callable[[Tx], T], *, aside: bool = False) -> T: ...

    async def write(
        self, job: Callable[[Tx], T], *, aside: bool = False, shared: bool = False
    ) -> T:
        """All of the job, durably, or none of it if it raises. Jobs commit in the order given.

        It has the database to itself, unless it is `shared`. Then other nodes' shared jobs run
        beside it, so it must `lock` whatever it reads in order to change.
        """

    async def purge(self, *, rewrite: bool) -> None:
        """Remove deleted text from the write-ahead log, if the database's files are our own.

        With `rewrite`, remove it from the database file and the search index too. Writes wait
        meanwhile. Raises `StoreUnavailable`.
        """
