"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

WHOLE = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "agents",
        sa.Column("id", WHOLE, nullable=False),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("description", sa.Text, nullable=False),
        sa.Column("agent_type", sa.Text, nullable=False),
        sa.Column("system_prompt", sa.Text, nullable=False),
        sa.Column("max_iterations", WHOLE, nullable=False),
        sa.Column("enabled", sa.Boolean, nullable=False),
        sa.Column("icon", sa.Text, nullable=False),
        sa.Column("tags", sa.Text, nullable=False),
        sa.Column("model", sa.Text),
        sa.Column("tools", sa.Text),
        sa.Column("workspace", sa.Text),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_agents_tenant_name", "agents", ["tenant", "name"], unique=True)
    op.create_table(
        "decisions",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("session_id", sa.Text, nullable=False),
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("call", sa.Text),
        sa.Column("digest", sa.Text),
        sa.Column("reason", sa.Text, nullable=False),
        sa.Column("asker", sa.Text, nullable=False),
        sa.Column("policy", sa.Text, nullable=False),
        sa.Column("cards", sa.Text, nullable=False),
        sa.Column("votes", sa.Text, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ix_decisions_session_id", "decisions", ["session_id"])
    op.create_index("ix_decisions_status_expires_at", "decisions", ["status", "expires_at"])
    op.create_table(
        "entries",
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("session_id", sa.Text, nullable=False),
        sa.Column("seq", WHOLE, nullable=False),
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("turn_id", sa.Text, nullable=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("message", sa.Text, nullable=False),
        sa.Column("parent", WHOLE),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("session_id", "seq"),
    )
    op.create_table(
        "events",
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("session_id", sa.Text, nullable=False),
        sa.Column("seq", WHOLE, nullable=False),
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("type", sa.Text, nullable=False),
        sa.Column("data", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("session_id", "seq"),
    )
    op.create_table(
        "inbox",
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("run_id", sa.Text),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("key"),
    )
    op.create_table(
        "members",
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("channel", sa.Text, nullable=False),
        sa.Column("user", sa.Text, nullable=False),
        sa.Column("role", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("tenant", "channel", "user"),
    )
    op.create_table(
        "outbox",
        sa.Column("id", WHOLE, nullable=False),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("slot", sa.Text, nullable=False),
        sa.Column("session_id", sa.Text),
        sa.Column("lane", sa.Text, nullable=False),
        sa.Column("address", sa.Text, nullable=False),
        sa.Column("text", sa.Text, nullable=False),
        sa.Column("buttons", sa.Text, nullable=False),
        sa.Column("shown", sa.Text, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("error", sa.Text),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_outbox_lane_status", "outbox", ["lane", "status"])
    op.create_index("ix_outbox_slot", "outbox", ["slot"], unique=True)
    op.create_table(
        "places",
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("channel", sa.Text, nullable=False),
        sa.Column("address", sa.Text, nullable=False),
        sa.Column("cursor", sa.Text, nullable=False),
        sa.Column("cursor_at", sa.Double, nullable=False),
        sa.Column("own", sa.Boolean, nullable=False),
        sa.PrimaryKeyConstraint("key"),
    )
    op.create_table(
        "runs",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("session_id", sa.Text, nullable=False),
        sa.Column("message_id", sa.Text, nullable=False),
        sa.Column("client_message_id", sa.Text, nullable=False),
        sa.Column("turn_id", sa.Text, nullable=False),
        sa.Column("trace_id", sa.Text, nullable=False),
        sa.Column("sender", sa.Text, nullable=False),
        sa.Column("sender_id", sa.Text, nullable=False),
        sa.Column("address", sa.Text),
        sa.Column("content", sa.Text, nullable=False),
        sa.Column("model_content", sa.Text, nullable=False),
        sa.Column("attachments", sa.Text, nullable=False),
        sa.Column("web_search", sa.Text),
        sa.Column("late", sa.Boolean, nullable=False),
        sa.Column("replaces", sa.Text),
        sa.Column("status", sa.String(32), nullable=False),
        sa.Column("position", sa.Double, nullable=False),
        sa.Column("run_version", WHOLE, nullable=False),
        sa.Column("checkpoint", sa.Text),
        sa.Column("steering", sa.Text, nullable=False),
        sa.Column("crashes", WHOLE, nullable=False),
        sa.Column("rests", WHOLE, nullable=False),
        sa.Column("pause_reason", sa.Text),
        sa.Column("decision_id", sa.Text),
        sa.Column("finish_reason", sa.String(32)),
        sa.Column("answer", sa.Text, nullable=False),
        sa.Column("error", sa.Text),
        sa.Column("usage", sa.Text, nullable=False),
        sa.Column("after_event", WHOLE, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ix_runs_session_id_created_at", "runs", ["session_id", "created_at"])
    op.create_index(
        "ix_runs_session_id_status_position", "runs", ["session_id", "status", "position"]
    )
    op.create_index("ix_runs_status", "runs", ["status"])
    op.create_table(
        "sessions",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("agent_id", WHOLE, nullable=False),
        sa.Column("owner", sa.Text),
        sa.Column("conversation", sa.Text),
        sa.Column("title", sa.Text, nullable=False),
        sa.Column("workspace", sa.Text),
        sa.Column("folder", sa.Text, nullable=False),
        sa.Column("open", sa.Boolean, nullable=False),
        sa.Column("turns", WHOLE, nullable=False),
        sa.Column("run_version", WHOLE, nullable=False),
        sa.Column("last_entry", WHOLE, nullable=False),
        sa.Column("last_event", WHOLE, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("active_at", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ix_sessions_conversation", "sessions", ["conversation"])
    op.create_index("ix_sessions_owner", "sessions", ["owner"])
    op.create_index(
        "ix_sessions_tenant_conversation",
        "sessions",
        ["tenant", "conversation"],
        unique=True,
        sqlite_where=sa.column("open", sa.Boolean),
        postgresql_where=sa.column("open", sa.Boolean),
    )
    op.create_table(
        "spending",
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("person_id", sa.Text, nullable=False),
        sa.Column("day", WHOLE, nullable=False),
        sa.Column("tokens", WHOLE, nullable=False),
        sa.PrimaryKeyConstraint("tenant", "person_id", "day"),
    )
    op.create_table(
        "tokens",
        sa.Column("hash", sa.Text, nullable=False),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("person", sa.Text, nullable=False),
        sa.Column("person_id", sa.Text, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("hash"),
    )
