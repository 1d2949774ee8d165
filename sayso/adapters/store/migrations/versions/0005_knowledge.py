"""Knowledge bases."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

WHOLE = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _columns(kind: Any, names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names.split()]


def _index(table: str, columns: str) -> None:
    op.create_index(f"ix_{table}_{columns.replace(' ', '_')}", table, columns.split())


def upgrade() -> None:
    op.create_table(
        "documents",
        sa.Column("id", WHOLE, primary_key=True),
        *_columns(sa.Text, "tenant name stamp digest embedded_by"),
        *_columns(WHOLE, "agent_id size passages"),
        *(sa.Column(name, sa.Text) for name in ("folder", "problem")),
        *_columns(sa.Boolean, "current"),
        *_columns(sa.Double, "updated_at"),
        sqlite_autoincrement=True,
    )
    _index("documents", "agent_id current name")
    op.create_table(
        "passages",
        sa.Column("id", WHOLE, primary_key=True),
        *_columns(WHOLE, "agent_id document_id"),
        *_columns(sa.Text, "tenant section text terms"),
        sqlite_autoincrement=True,
    )
    _index("passages", "document_id id")
    op.create_table(
        "vectors",
        *_columns(WHOLE, "passage_id agent_id"),
        *_columns(sa.Text, "model tenant"),
        *_columns(sa.LargeBinary, "numbers"),
        sa.PrimaryKeyConstraint("passage_id", "model"),
    )
    _index("vectors", "agent_id model passage_id")
    op.execute(  # For `knowledge/fts.py`. It is not in `schema.py`, since only SQLite has it.
        "CREATE VIRTUAL TABLE fts USING fts5"
        "(terms, content = '', detail = none, columnsize = 0, tokenize = ascii)"
    )
