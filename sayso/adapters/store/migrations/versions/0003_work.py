"""Files, memory, grants and overheard talk."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def _text(names: str, *, nullable: bool = False) -> list[sa.Column[str]]:
    return [sa.Column(name, sa.Text, nullable=nullable) for name in names.split()]


def _time(name: str) -> sa.Column[float]:
    return sa.Column(name, sa.Double, nullable=False)


def _index(table: str, columns: str) -> None:
    op.create_index(f"ix_{table}_{columns.replace(' ', '_')}", table, columns.split())


def upgrade() -> None:
    op.add_column(
        "runs", sa.Column("outside", sa.Boolean, nullable=False, server_default=sa.false())
    )
    for name in ("links", "files"):
        op.add_column("runs", sa.Column(name, sa.Text, nullable=False, server_default="[]"))
    for table, names in [
        ("runs", "schedule_id downstream_token"),
        ("decisions", "diff asked_of"),
        ("outbox", "file"),
    ]:
        for column in _text(names, nullable=True):
            op.add_column(table, column)
    op.create_table(
        "facts",
        *_text("id tenant person_id text"),
        *_text("room", nullable=True),
        _time("created_at"),
        sa.PrimaryKeyConstraint("id", "tenant"),
    )
    _index("decisions", "asked_of status")
    _index("facts", "person_id")
    op.create_table(
        "grants",
        *_text("id tenant person_id tool arguments key policy"),
        *_text("schedule_id", nullable=True),
        _time("created_at"),
        sa.PrimaryKeyConstraint("id"),
    )
    _index("grants", "person_id")
    op.create_table(
        "overheard",
        *_text("key tenant place person_id author text"),
        _time("created_at"),
        sa.PrimaryKeyConstraint("key"),
    )
    _index("overheard", "place created_at")
