"""Adds the tables, columns and constraints that let several nodes write concurrently.

It also adds the columns that hold the templates of stored messages.
"""

import contextlib

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

_INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_FOREIGN_KEYS = (
    ("runs", "session_id", "sessions", ""),
    ("entries", "session_id", "sessions", ""),
    ("events", "session_id", "sessions", ""),
    ("decisions", "session_id", "sessions", ""),
    ("passages", "document_id", "documents", ""),
    ("vectors", "passage_id", "passages", ""),
    ("occurrences", "schedule_id", "schedules", ""),
    ("channel_leases", "node", "nodes", "ON DELETE CASCADE"),
    ("channel_leases", "wanted_by", "nodes", "ON DELETE SET NULL"),
)
_CHOICES = (
    (
        "runs",
        "status",
        "QUEUED RUNNING PAUSE_REQUESTED PAUSED RECOVERY_BLOCKED COMPLETED FAILED CANCELLED",
    ),
    (
        "decisions",
        "status",
        "pending approved denied retried done continued abandoned answered expired void",
    ),
    ("outbox", "status", "pending standing dead"),
    ("members", "role", "member admin removed"),
    ("schedules", "status", "active paused done"),
)
_MESSAGES = {
    "runs": ("error",),
    "events": ("data",),
    "decisions": ("reason", "warnings", "votes"),
    "outbox": ("error",),
    "documents": ("problem",),
    "schedules": ("problem",),
    "occurrences": ("problem",),
}


def upgrade() -> None:
    on_postgresql = op.get_bind().dialect.name == "postgresql"
    _add_channel_columns(on_postgresql)
    for table, fields in _MESSAGES.items():
        for field in fields:
            op.add_column(table, sa.Column(f"{field}_templates", sa.Text))
    _stripe_spending(on_postgresql)
    _create_tables()
    op.drop_column("nodes", "holds")
    op.drop_column("nodes", "commits")
    if on_postgresql:
        _create_postgresql_tables()
        _add_constraints()


def _add_channel_columns(on_postgresql: bool) -> None:
    """Copy each address's channel into a column. A row with damaged JSON is skipped."""
    op.add_column("runs", sa.Column("channel", sa.Text))
    op.add_column("outbox", sa.Column("channel", sa.Text, nullable=False, server_default=""))
    if on_postgresql:
        channel = """substring(address FROM '"channel":"([^"]*)"')"""
    else:
        channel = "iif(json_valid(address), json_extract(address, '$.channel'), NULL)"
    for table in ("runs", "outbox"):
        op.execute(f"UPDATE {table} SET channel = {channel} WHERE {channel} IS NOT NULL")


def _stripe_spending(on_postgresql: bool) -> None:
    key = ["tenant", "day", "holder", "stripe"]
    op.drop_index("ix_spending_day_tenant")
    op.add_column("spending", sa.Column("stripe", _INTEGER, nullable=False, server_default="0"))
    if on_postgresql:
        op.drop_constraint("spending_pkey", "spending")
        op.create_primary_key("spending_pkey", "spending", key)
        return
    old = sa.inspect(op.get_bind()).get_columns("spending")  # SQLite cannot change a key in place.
    columns = (sa.Column(column["name"], column["type"], nullable=False) for column in old)
    op.create_table("striped", *columns, sa.PrimaryKeyConstraint(*key))
    op.execute("INSERT INTO striped SELECT * FROM spending")
    op.drop_table("spending")
    op.rename_table("striped", "spending")


def _create_tables() -> None:
    def texts(names: str) -> list[sa.Column[str]]:
        return [sa.Column(name, sa.Text, nullable=False) for name in names.split()]

    op.create_table(
        "audit_queue",
        sa.Column("id", _INTEGER, primary_key=True),
        *texts("tenant entry"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "deferred_events",
        sa.Column("id", _INTEGER, primary_key=True),
        *texts("tenant channel chat event"),
        sa.Column("person_id", sa.Text),
        sqlite_autoincrement=True,
    )
    columns = ["channel", "chat", "id"]
    op.create_index("ix_deferred_events_channel_chat_id", "deferred_events", columns)
    op.create_table(
        "channel_leases",
        *texts("channel tenant node"),
        sa.Column("wanted_by", sa.Text),
        sa.PrimaryKeyConstraint("channel"),
    )


def _create_postgresql_tables() -> None:
    op.execute(
        """CREATE TABLE commit_marks (
            node text COLLATE "C" REFERENCES nodes ON DELETE CASCADE,
            slot int8,
            serial int8 NOT NULL DEFAULT 0,
            PRIMARY KEY (node, slot)
        ) WITH (fillfactor = 20)"""
    )
    # The oldest format whose nodes can still run on this database.
    op.execute("CREATE TABLE schema_compatibility (oldest_format text NOT NULL)")


def _add_constraints() -> None:
    for table, column, parent, action in _FOREIGN_KEYS:
        definition = f"FOREIGN KEY ({column}) REFERENCES {parent} {action}"
        _add_constraint(table, f"fk_{table}_{column}", definition)
    for table, column, choices in _CHOICES:
        _add_constraint(table, f"ck_{table}_{column}", f"CHECK ({column} IN {(*choices.split(),)})")
    not_negative = "CHECK (tokens >= 0 AND cost >= 0 AND messages >= 0)"
    _add_constraint("spending", "ck_spending_not_negative", not_negative)
    _add_constraint("channel_leases", "ck_channel_leases_wanted_by", "CHECK (wanted_by <> node)")


def _add_constraint(table: str, name: str, definition: str) -> None:
    """Add a constraint. If old rows violate it, they are kept, and only later writes must obey."""
    op.execute(f"ALTER TABLE {table} ADD CONSTRAINT {name} {definition} NOT VALID")
    with contextlib.suppress(sa.exc.IntegrityError), op.get_bind().begin_nested():
        op.execute(f"ALTER TABLE {table} VALIDATE CONSTRAINT {name}")
