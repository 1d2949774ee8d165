"""Files, memory, knowledge, schedules, teams, and what the console lists."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_WHOLE = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _text(names: str, *, nullable: bool = False) -> list[sa.Column[str]]:
    return [sa.Column(name, sa.Text, nullable=nullable) for name in names.split()]


def _time(name: str) -> sa.Column[float]:
    return sa.Column(name, sa.Double, nullable=False)


def _whole(names: str) -> list[sa.Column[int]]:
    return [sa.Column(name, _WHOLE, nullable=False) for name in names.split()]


def _index(table: str, columns: str) -> None:
    op.create_index(f"ix_{table}_{columns.replace(' ', '_')}", table, columns.split())


def upgrade() -> None:
    op.add_column(
        "runs", sa.Column("outside", sa.Boolean, nullable=False, server_default=sa.false())
    )
    for name in ("links", "files"):
        op.add_column("runs", sa.Column(name, sa.Text, nullable=False, server_default="[]"))
    for table, names in [
        ("runs", "schedule_id downstream_token reserved"),
        ("decisions", "diff asked_of"),
        ("outbox", "file"),
    ]:
        for column in _text(names, nullable=True):
            op.add_column(table, column)
    op.create_table(
        "facts",
        *_text("id tenant person_id text"),
        *_text("room", nullable=True),
        _time("created_at"),
        sa.PrimaryKeyConstraint("id", "tenant"),
    )
    _index("decisions", "asked_of status")
    _index("facts", "person_id")
    op.create_table(
        "grants",
        *_text("id tenant person_id tool arguments key policy"),
        *_text("schedule_id session_id workspace given_by", nullable=True),
        sa.Column("agent_id", _WHOLE, nullable=True),
        _time("created_at"),
        sa.PrimaryKeyConstraint("id"),
    )
    _index("grants", "person_id")
    op.create_table(
        "overheard",
        *_text("key tenant place person_id author text"),
        _time("created_at"),
        sa.PrimaryKeyConstraint("key"),
    )
    _index("overheard", "place created_at")
    _teams()
    _schedules()
    _knowledge()
    _console()


def _teams() -> None:
    op.alter_column("spending", "person_id", new_column_name="holder")
    added: list[tuple[str, str, sa.types.TypeEngine[Any], str]] = [
        ("spending", "reserved_tokens minute messages", _WHOLE, "0"),
        ("spending", "cost reserved_cost extra", sa.Double(), "0"),
        ("sessions", "context", _WHOLE, "0"),
        ("tokens", "created_at", sa.Double(), "0"),
        ("decisions", "warnings", sa.Text(), "[]"),
    ]
    for table, names, kind, default in added:
        for name in names.split():
            op.add_column(table, sa.Column(name, kind, nullable=False, server_default=default))
    op.add_column("decisions", sa.Column("remind_at", sa.Double, nullable=True))
    _index("decisions", "status remind_at")
    _index("tokens", "person_id")
    op.create_table(
        "accounts",
        *_text("tenant person_id person"),
        sa.PrimaryKeyConstraint("tenant", "person_id"),
    )
    _index("accounts", "person")
    op.create_table(
        "pairings",
        *_text("code tenant channel person person_id address cards"),
        sa.Column("refused", sa.Boolean, nullable=False),
        _time("expires_at"),
        sa.PrimaryKeyConstraint("code"),
    )
    op.create_table(
        "audit",
        sa.Column("seq", _WHOLE, primary_key=True, autoincrement=False),
        *_text("tenant at kind actor facts hash"),
        *_text("text salt seal", nullable=True),
    )


def _schedules() -> None:
    op.create_table(
        "schedules",
        *_text("id tenant creator creator_id prompt links timing session_id folder status"),
        *_text("secret address room workspace last_run_id problem", nullable=True),
        sa.Column("outside", sa.Boolean, nullable=False),
        *_whole("agent_id"),
        _time("told_at"),
        _time("created_at"),
        sa.Column("next_at", sa.Double, nullable=True),
        sa.PrimaryKeyConstraint("id"),
    )
    _index("schedules", "next_at")
    _index("schedules", "creator_id")
    op.create_table(
        "occurrences",
        *_text("tenant schedule_id key"),
        *_text("run_id problem", nullable=True),
        *_whole("missed"),
        _time("due_at"),
        _time("created_at"),
        sa.PrimaryKeyConstraint("schedule_id", "key"),
    )
    _index("occurrences", "schedule_id created_at")


def _knowledge() -> None:
    op.create_table(
        "documents",
        sa.Column("id", _WHOLE, primary_key=True),
        *_text("tenant name stamp digest embedded_by"),
        *_whole("agent_id size passages"),
        *_text("folder problem", nullable=True),
        sa.Column("current", sa.Boolean, nullable=False),
        _time("updated_at"),
        sqlite_autoincrement=True,
    )
    _index("documents", "agent_id current name")
    op.create_table(
        "passages",
        sa.Column("id", _WHOLE, primary_key=True),
        *_whole("agent_id document_id"),
        *_text("tenant section text terms"),
        sqlite_autoincrement=True,
    )
    _index("passages", "document_id id")
    op.create_table(
        "vectors",
        *_whole("passage_id agent_id"),
        *_text("model tenant"),
        sa.Column("numbers", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("passage_id", "model"),
    )
    _index("vectors", "agent_id model passage_id")
    if op.get_bind().dialect.name == "sqlite":  # For `knowledge/fts/sqlite.py`.
        op.execute(
            "CREATE VIRTUAL TABLE fts USING fts5"
            "(terms, content = '', detail = none, columnsize = 0, tokenize = ascii)"
        )


def _console() -> None:
    op.create_table("prompts", *_text("key tenant system tools"), sa.PrimaryKeyConstraint("key"))
    op.create_table(
        "preferences", *_text("tenant name value"), sa.PrimaryKeyConstraint("tenant", "name")
    )
    for name in ("sessions_owner", "sessions_conversation", "runs_status"):
        op.drop_index(f"ix_{name}")
    for table, columns in [
        ("sessions", "conversation tenant"),
        ("sessions", "tenant owner active_at"),
        ("sessions", "tenant active_at"),
        ("runs", "status tenant id"),
        ("runs", "tenant id"),
        ("runs", "tenant sender_id id"),
        ("runs", "client_message_id"),
        ("decisions", "status created_at"),
        ("audit", "tenant seq"),
        ("audit", "kind tenant seq"),
        ("spending", "day tenant"),
    ]:
        _index(table, columns)
