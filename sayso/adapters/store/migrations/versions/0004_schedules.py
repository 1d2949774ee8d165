"""Schedules and their occurrences."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "schedules",
        *(sa.Column(n, sa.Text, nullable=False) for n in ("id", "tenant", "creator_id")),
        sa.Column("next_at", sa.Double),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "occurrences",
        *(sa.Column(n, sa.Text, nullable=False) for n in ("tenant", "schedule_id", "key")),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("schedule_id", "key"),
    )
    op.create_index("ix_schedules_next_at", "schedules", ["next_at"])
    op.create_index("ix_schedules_creator_id", "schedules", ["creator_id"])
    op.create_index(
        "ix_occurrences_schedule_id_created_at", "occurrences", ["schedule_id", "created_at"]
    )
