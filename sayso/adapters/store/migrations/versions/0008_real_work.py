"""Adds the columns for private copies, task grants, background commands and progress messages."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    for table, name in (("agents", "workspaces"), ("sessions", "processes")):
        op.add_column(table, sa.Column(name, sa.Text, nullable=False, server_default="[]"))
    for name in ("contained", "once"):
        flag = sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())
        op.add_column("decisions", flag)
    for table, names in (
        ("runs", "activity changed writes_in"),
        ("decisions", "summary summary_templates"),
        ("grants", "run_id"),
    ):
        for name in names.split():
            op.add_column(table, sa.Column(name, sa.Text))
