"""Adds the deliveries of webhooks and triggers, and a schedule's chat, grouping and session."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("schedules", sa.Column("group_by", sa.Text))
    for name in ("named_chat", "keeps_session"):
        flag = sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())
        op.add_column("schedules", flag)
    # A session that is older than its schedule was named by the schedule's creator.
    op.execute(
        "UPDATE schedules SET keeps_session = TRUE WHERE address IS NULL AND EXISTS "
        "(SELECT 1 FROM sessions WHERE sessions.id = schedules.session_id "
        "AND sessions.created_at < schedules.created_at)"
    )
    integer = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    required = ("tenant", "source", "person_id", "key", "digest", "headline", "body", "role")
    op.create_table(
        "deliveries",
        sa.Column("id", integer, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in required),
        *(sa.Column(name, sa.Text) for name in ("session_id", "run_id", "announcement")),
        *(sa.Column(name, sa.Boolean, nullable=False) for name in ("resolved", "pending")),
        sa.Column("streak", integer, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sqlite_autoincrement=True,
    )
    for columns in (
        ("source", "id"),
        ("source", "key", "id"),
        ("source", "role", "created_at"),
        ("run_id",),
        ("session_id",),
        ("created_at",),
    ):
        op.create_index(f"ix_deliveries_{'_'.join(columns)}", "deliveries", list(columns))
