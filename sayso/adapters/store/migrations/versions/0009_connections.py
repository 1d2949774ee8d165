"""Adds each person's encrypted tokens and private messages, and the service of a Connect card."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.add_column("decisions", sa.Column("service", sa.Text))
    key = ("tenant", "person_id", "service", "kind", "key")
    op.create_table(
        "personal_secrets",
        *(sa.Column(name, sa.Text, nullable=False) for name in (*key, "value")),
        *(sa.Column(name, sa.Double, nullable=False) for name in ("created_at", "expires_at")),
        sa.PrimaryKeyConstraint(*key),
    )
    op.create_index("ix_personal_secrets_expires_at", "personal_secrets", ["expires_at"])
