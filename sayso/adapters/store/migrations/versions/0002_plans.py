"""Plans, sub-agents, and a chat's choice of model."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    for table, name in [("agents", "approve_plan"), ("outbox", "lasting")]:
        op.add_column(table, sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false()))
    for name, empty in [("callers", "[]"), ("thinking", "")]:
        op.add_column("runs", sa.Column(name, sa.Text, nullable=False, server_default=empty))
    for table, name in [
        ("agents", "output_schema"),
        ("sessions", "model"),
        ("sessions", "parent_id"),
        ("runs", "graph"),
        ("runs", "plan"),
        ("decisions", "child"),
    ]:
        op.add_column(table, sa.Column(name, sa.Text))
