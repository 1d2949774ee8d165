"""Schedules and their occurrences."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def _columns(kind: Any, names: str, *, nullable: bool = False) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=nullable) for name in names.split()]


def upgrade() -> None:
    op.create_table(
        "schedules",
        *_columns(sa.Text, "id tenant creator creator_id prompt links timing"),
        *_columns(sa.Text, "session_id folder status"),
        *_columns(sa.Text, "secret address room workspace last_run_id problem", nullable=True),
        *_columns(sa.Boolean, "outside"),
        *_columns(sa.BigInteger().with_variant(sa.Integer(), "sqlite"), "agent_id"),
        *_columns(sa.Double, "told_at created_at"),
        *_columns(sa.Double, "next_at", nullable=True),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "occurrences",
        *_columns(sa.Text, "tenant schedule_id key"),
        *_columns(sa.Text, "run_id problem", nullable=True),
        *_columns(sa.BigInteger().with_variant(sa.Integer(), "sqlite"), "missed"),
        *_columns(sa.Double, "due_at created_at"),
        sa.PrimaryKeyConstraint("schedule_id", "key"),
    )
    op.create_index("ix_schedules_next_at", "schedules", ["next_at"])
    op.create_index("ix_schedules_creator_id", "schedules", ["creator_id"])
    op.create_index(
        "ix_occurrences_schedule_id_created_at", "occurrences", ["schedule_id", "created_at"]
    )
