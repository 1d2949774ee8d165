"""Adds who started a shared session, facts for a group, and the list of unanswered messages."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("sessions", sa.Column("started_by", sa.Text))
    op.add_column("facts", sa.Column("added_by", sa.Text))
    texts = ("key", "tenant", "channel", "chat", "message_id", "person_id", "reason")
    op.create_table(
        "unanswered",
        *(sa.Column(name, sa.Text, nullable=False) for name in texts),
        sa.Column("thread", sa.Text),
        *(sa.Column(name, sa.Double, nullable=False) for name in ("sent_at", "created_at")),
        sa.PrimaryKeyConstraint("key"),
    )
