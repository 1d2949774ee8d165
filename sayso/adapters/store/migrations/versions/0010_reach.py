"""Adds the members of groups, a request's briefing and escalation, and a message's mentions."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("decisions", sa.Column("briefing", sa.Text))
    op.add_column("decisions", sa.Column("escalate_at", sa.Double))
    op.add_column("decisions", sa.Column("escalated_at", sa.Double))
    op.create_index("ix_decisions_status_escalate_at", "decisions", ["status", "escalate_at"])
    op.add_column("outbox", sa.Column("mentions", sa.Text))
    key = ("tenant", "group_id", "member_id")
    op.create_table(
        "group_members",
        *(sa.Column(name, sa.Text, nullable=False) for name in key),
        sa.Column("confirmed", sa.Boolean, nullable=False),
        sa.PrimaryKeyConstraint(*key),
    )
    op.create_index("ix_group_members_member_id", "group_members", ["member_id"])
