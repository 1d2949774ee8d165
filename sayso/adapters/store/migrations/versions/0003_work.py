"""Files, memory, grants, overheard talk, people, budgets and the audit log."""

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
    _index("audit", "kind")
