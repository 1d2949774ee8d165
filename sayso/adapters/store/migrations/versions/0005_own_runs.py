"""A person's own runs, by status."""

from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    columns = ["status", "tenant", "sender_id", "id"]
    op.create_index("ix_runs_status_tenant_sender_id_id", "runs", columns)
