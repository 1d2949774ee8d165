"""Several nodes."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    texts = "id tenant name version channels holds problems"
    op.create_table(
        "nodes",
        *(sa.Column(name, sa.Text, nullable=False) for name in texts.split()),
        sa.Column("commits", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("started_at", sa.Double, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.add_column("runs", sa.Column("node", sa.Text))
    op.drop_index("ix_outbox_lane_status")
    op.create_index("ix_outbox_status_lane", "outbox", ["status", "lane"])
