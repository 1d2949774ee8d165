"""The database tables. Columns are derived from record classes; keys and indexes are given here."""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any

import sqlalchemy as sa
from pydantic import TypeAdapter

from sayso.adapters.store import message_templates
from sayso.runtime.core import records
from sayso.runtime.core.records import Document, Occurrence, Passage, Schedule, Vector
from sayso.runtime.core.states import Status
from sayso.runtime.core.workspaces import SavedFile

metadata = sa.MetaData(
    naming_convention={
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "ck": "ck_%(table_name)s_%(constraint_name)s",
    }
)
_INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_SCALAR_TYPES: dict[object, sa.types.TypeEngine[Any]] = {
    str: sa.Text(),
    int: _INTEGER,
    float: sa.Double(),
    bool: sa.Boolean(),
    bytes: sa.LargeBinary(),
}


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


class JsonText(sa.TypeDecorator[Any]):
    """The column type for a nested value, which is stored as JSON text."""

    impl = sa.Text
    cache_ok = True

    def __init__(self, kind: Any) -> None:
        super().__init__()
        self.kind = kind

    def bind_processor(self, dialect: sa.Dialect) -> Callable[[Any], str | None]:
        dump = _adapter(self.kind).serializer.to_json
        return lambda value: None if value is None else dump(value).decode()

    def result_processor(self, dialect: sa.Dialect, coltype: object) -> Callable[[Any], Any]:
        # `Rows` never passes NULL to this function.
        return _adapter(self.kind).validator.validate_json


def _column(name: str, kind: Any) -> sa.Column[Any]:
    nullable = False
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        [kind], nullable = [k for k in typing.get_args(kind) if k is not type(None)], True
    if typing.get_origin(kind) is typing.Literal:
        kind = str
    if isinstance(kind, type) and issubclass(kind, Enum):
        stored: sa.types.TypeEngine[Any] = sa.Enum(kind, native_enum=False, length=32)
    else:
        stored = _SCALAR_TYPES.get(kind) or JsonText(kind)
    return sa.Column(name, stored, nullable=nullable)


def table(
    name: str,
    record: type,
    key: str,
    *items: sa.schema.SchemaItem,
    derived: str = "",
    messages: str = "",
) -> sa.Table:
    """Define a table with one column for each field of the dataclass `record`.

    `key` lists the primary key's columns. An integer `id` is assigned by the database, and such a
    table is marked as "counted". `derived` lists properties of the record that also get columns,
    so that queries can filter on them. `messages` lists the fields that can hold a `Text`. Each of
    those gets a second column for its templates.
    """
    kinds = {field.name: field.type for field in dataclasses.fields(record)}
    for attribute in derived.split():
        kinds[attribute] = typing.get_type_hints(getattr(record, attribute).fget)["return"]
    kinds |= {message_templates.column_for(field): str | None for field in messages.split()}
    columns = [_column(column, kind) for column, kind in kinds.items()]
    counted = key == "id" and kinds[key] is int
    return sa.Table(
        name,
        metadata,
        *columns,
        sa.PrimaryKeyConstraint(*key.split()),
        *items,
        info={"record": record, "counted": counted, "messages": tuple(messages.split())},
        sqlite_autoincrement=counted,  # This ensures that an id is never reused.
    )


def index(columns: str, **options: Any) -> sa.Index:
    return sa.Index(None, *columns.split(), **options)


def references(column: str, parent: str, ondelete: str | None = None) -> sa.Constraint:
    """Define a foreign key. Only PostgreSQL, with its concurrent writers, gets these and checks."""
    constraint = sa.ForeignKeyConstraint([column], [f"{parent}.id"], ondelete=ondelete)
    return constraint.ddl_if(dialect="postgresql")


def check(name: str, condition: str) -> sa.Constraint:
    return sa.CheckConstraint(condition, name=name).ddl_if(dialect="postgresql")


def one_of(column: str, values: Iterable[str]) -> sa.Constraint:
    return check(column, f"{column} IN ({', '.join(repr(str(value)) for value in values)})")


table("agents", records.Agent, "id", index("tenant name", unique=True))
table(
    "sessions",
    records.Session,
    "id",
    index("conversation tenant"),
    index("tenant owner archived active_at"),
    index("tenant archived active_at"),
    index("folder"),
    # The migrations give these conditions for PostgreSQL. Naming it here would load that dialect,
    # which takes 3 MiB.
    index("tenant conversation", unique=True, sqlite_where=sa.column("open", sa.Boolean)),
    index("active_at", sqlite_where=sa.text("indexed_entry < last_entry")),
)
table(
    "runs",
    records.Run,
    "id",
    index("session_id status position"),
    index("session_id created_at"),
    index("status tenant id"),
    index("status tenant sender_id id"),
    index("tenant id"),
    index("tenant sender_id id"),
    index("client_message_id"),
    references("session_id", "sessions"),
    index("plan_id", sqlite_where=sa.text("plan_id IS NOT NULL")),
    one_of("status", Status),
    derived="channel plan_id",
    messages="error",
)
table("entries", records.Entry, "session_id seq", references("session_id", "sessions"))
table(
    "message_terms",
    records.MessageTerms,
    "id",
    index("session_id seq", unique=True),
    sa.ForeignKeyConstraint(
        ["session_id", "seq"], ["entries.session_id", "entries.seq"], ondelete="CASCADE"
    ).ddl_if(dialect="postgresql"),
)
table(
    "events", records.Event, "session_id seq", references("session_id", "sessions"), messages="data"
)
table(
    "decisions",
    records.Decision,
    "id",
    index("status expires_at"),
    index("status remind_at"),
    index("status escalate_at"),
    index("status created_at"),
    index("asked_of status"),
    index("tenant settled_at"),
    index("tenant asker_id settled_at"),
    index("session_id"),
    references("session_id", "sessions"),
    one_of("status", typing.get_args(records.DecisionStatus)),
    derived="asker_id",
    messages="summary reason warnings votes",
)
table(
    "outbox",
    records.OutboxMessage,
    "id",
    index("slot", unique=True),
    index("status lane"),
    one_of("status", ("pending", "standing", "dead")),
    derived="channel",
    messages="error",
)
table("inbox", records.IdempotencyKey, "key", index("created_at"))
table("deferred_events", records.DeferredEvent, "id", index("channel chat id"))
table("channel_state", records.ChannelState, "channel name")
table("places", records.ChatCursor, "key")
table(
    "members", records.Member, "tenant channel user", one_of("role", ("member", "admin", "removed"))
)
table("group_members", records.GroupMember, "tenant group_id member_id", index("member_id"))
table("accounts", records.Account, "tenant person_id", index("person"))
table("pairings", records.Pairing, "code")
table(
    "audit",
    records.AuditEntry,
    "seq",
    index("kind tenant seq"),
    index("tenant seq"),
    index("actor kind tenant seq"),
)
table(
    "audit_groups",
    records.AuditGroup,
    "seq",
    index("last_seq"),
    index("last_at first_at seq"),
    index("is_stale"),
)
table("audit_queue", records.QueuedAuditEntry, "id")
table("tokens", records.Token, "hash", index("person_id"))
table(
    "spending",
    records.Spending,
    "tenant day holder stripe",
    check("not_negative", "tokens >= 0 AND cost >= 0 AND messages >= 0"),
)
table("facts", records.Fact, "id tenant", index("person_id"))
table(
    "personal_secrets",
    records.PersonalSecret,
    "tenant person_id service kind key",
    index("expires_at"),
)
table("grants", records.Grant, "id", index("person_id"))
table("overheard", records.Overheard, "key", index("place created_at"), index("created_at"))
table("unanswered", records.Unanswered, "key")
table("prompts", records.Prompt, "key")
table("preferences", records.Preference, "tenant name")
table("stored_settings", records.StoredSetting, "kind name")
table("nodes", records.NodeLease, "id")
table(
    "channel_leases",
    records.ChannelLease,
    "channel",
    references("node", "nodes", ondelete="CASCADE"),
    references("wanted_by", "nodes", ondelete="SET NULL"),
    check("wanted_by", "wanted_by <> node"),
)
table("documents", Document, "id", index("agent_id current name"), messages="problem")
table("passages", Passage, "id", index("document_id id"), references("document_id", "documents"))
table(
    "vectors",
    Vector,
    "passage_id model",
    index("agent_id model passage_id"),
    references("passage_id", "passages"),
)
table(
    "schedules",
    Schedule,
    "id",
    index("next_at"),
    index("creator_id"),
    one_of("status", ("active", "paused", "done")),
    messages="problem",
)
table(
    "occurrences",
    Occurrence,
    "schedule_id key",
    index("schedule_id created_at"),
    references("schedule_id", "schedules"),
    messages="problem",
)
table(
    "deliveries",
    records.Delivery,
    "id",
    index("source id"),
    index("source key id"),
    index("source role created_at"),
    index("run_id"),
    index("session_id"),
    index("created_at"),
)
table("files", SavedFile, "id", index("session_id"), index("path"), index("discarded id"))

# SQLite's search indexes. `knowledge/fts/sqlite.py` fills the first, and triggers the others.
FTS5 = (
    "CREATE VIRTUAL TABLE fts USING fts5"
    "(terms, content = '', detail = none, columnsize = 0, tokenize = ascii)",
    "CREATE VIRTUAL TABLE fts_messages USING fts5"
    "(terms, content = '', detail = none, columnsize = 0, tokenize = ascii)",
    "CREATE TRIGGER fts_messages_add AFTER INSERT ON message_terms BEGIN "
    "INSERT INTO fts_messages (rowid, terms) VALUES (new.id, new.terms); END",
    "CREATE TRIGGER fts_messages_remove AFTER DELETE ON message_terms BEGIN INSERT INTO "
    "fts_messages (fts_messages, rowid, terms) VALUES ('delete', old.id, old.terms); END",
    "CREATE TRIGGER fts_messages_cascade AFTER DELETE ON entries BEGIN "
    "DELETE FROM message_terms WHERE session_id = old.session_id AND seq = old.seq; END",
    "CREATE VIRTUAL TABLE fts_audit USING fts5"
    "(terms, content = '', detail = none, columnsize = 0, tokenize = ascii)",
    "CREATE TRIGGER fts_audit_add AFTER INSERT ON audit_groups BEGIN "
    "INSERT INTO fts_audit (rowid, terms) VALUES (new.seq, new.terms); END",
    "CREATE TRIGGER fts_audit_remove AFTER DELETE ON audit_groups BEGIN INSERT INTO "
    "fts_audit (fts_audit, rowid, terms) VALUES ('delete', old.seq, old.terms); END",
    "CREATE TRIGGER fts_audit_change AFTER UPDATE ON audit_groups BEGIN INSERT INTO "
    "fts_audit (fts_audit, rowid, terms) VALUES ('delete', old.seq, old.terms); "
    "INSERT INTO fts_audit (rowid, terms) VALUES (new.seq, new.terms); END",
)
