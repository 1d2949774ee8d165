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
    if op.get_bind().dialect.name == "postgresql":
        _search_index()
        _first_agent()


def _search_index() -> None:
    """For `knowledge/fts/postgres.py`. With `fastupdate`, each lookup would read a backlog."""
    for table, more in (("fts", "document_id int8, shelf int8,"), ("fts_sample", "")):
        op.execute(f"CREATE TABLE {table} (id int8 PRIMARY KEY, {more} keys int8[] NOT NULL)")
        op.execute(f"CREATE INDEX ON {table} USING gin (keys) WITH (fastupdate = off)")
    op.execute("CREATE INDEX ON fts (shelf)")


def _first_agent() -> None:
    """It must be number 1, but a sequence does not take back what an undone insert drew."""
    op.execute(
        """CREATE FUNCTION next_agent_id() RETURNS int8 LANGUAGE sql AS $$
        SELECT CASE WHEN EXISTS (SELECT FROM agents)
            THEN nextval('agents_id_seq') ELSE setval('agents_id_seq', 1) END $$"""
    )
    op.execute("ALTER TABLE agents ALTER id SET DEFAULT next_agent_id()")
