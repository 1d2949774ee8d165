"""The scripts that a grant is bound to, and indexes for the hourly clean-up."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("grants", sa.Column("pins", sa.Text))
    op.create_index("ix_inbox_created_at", "inbox", ["created_at"])
    op.create_index("ix_overheard_created_at", "overheard", ["created_at"])
    op.add_column(
        "runs", sa.Column("restored", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.add_column("decisions", sa.Column("edition", sa.Text))
