"""Links a request that an edit made with the request that it replaced."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("decisions", sa.Column("edit", sa.Text))
    op.add_column("decisions", sa.Column("replaced_by", sa.Text))
