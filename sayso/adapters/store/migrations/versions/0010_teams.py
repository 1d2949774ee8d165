"""Adds the search index, edits of calls, group chats, alerts, and groups of approvers."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"

_INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_SEARCH_ON_SQLITE = (
    "CREATE VIRTUAL TABLE fts_messages USING fts5"
    "(terms, content = '', detail = none, columnsize = 0, tokenize = ascii)",
    "CREATE TRIGGER fts_messages_add AFTER INSERT ON message_terms BEGIN "
    "INSERT INTO fts_messages (rowid, terms) VALUES (new.id, new.terms); END",
    "CREATE TRIGGER fts_messages_remove AFTER DELETE ON message_terms BEGIN INSERT INTO "
    "fts_messages (fts_messages, rowid, terms) VALUES ('delete', old.id, old.terms); END",
    "CREATE TRIGGER fts_messages_cascade AFTER DELETE ON entries BEGIN "
    "DELETE FROM message_terms WHERE session_id = old.session_id AND seq = old.seq; END",
)
# For `conversation_search/matching.py`. With `fastupdate`, each lookup would read a backlog.
_SEARCH_ON_POSTGRES = (
    "CREATE INDEX fts_messages ON message_terms USING gin "
    "((string_to_array(terms, ' ') || ('#' || (id >> 11)::text))) WITH (fastupdate = off)",
    "ALTER TABLE message_terms ADD CONSTRAINT fk_message_terms_session_id "
    "FOREIGN KEY (session_id, seq) REFERENCES entries (session_id, seq) ON DELETE CASCADE",
)


def upgrade() -> None:
    _conversation_search()
    _edited_calls()
    _group_chats()
    _alerts()
    _approvers()


def _conversation_search() -> None:
    column = sa.Column("indexed_entry", _INTEGER, nullable=False, server_default="0")
    op.add_column("sessions", column)
    op.execute(
        "CREATE INDEX ix_sessions_active_at ON sessions (active_at) "
        "WHERE indexed_entry < last_entry"
    )
    op.create_table(
        "message_terms",
        sa.Column("id", _INTEGER, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("tenant", "session_id", "terms")),
        sa.Column("seq", _INTEGER, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index(
        "ix_message_terms_session_id_seq", "message_terms", ["session_id", "seq"], unique=True
    )
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    for statement in _SEARCH_ON_SQLITE if is_sqlite else _SEARCH_ON_POSTGRES:
        op.execute(statement)


def _edited_calls() -> None:
    op.add_column("decisions", sa.Column("edit", sa.Text))
    op.add_column("decisions", sa.Column("replaced_by", sa.Text))


def _group_chats() -> None:
    op.add_column("sessions", sa.Column("started_by", sa.Text))
    op.add_column("facts", sa.Column("added_by", sa.Text))
    texts = ("key", "tenant", "channel", "chat", "message_id", "person_id", "reason")
    op.create_table(
        "unanswered",
        *(sa.Column(name, sa.Text, nullable=False) for name in texts),
        sa.Column("thread", sa.Text),
        *(sa.Column(name, sa.Double, nullable=False) for name in ("sent_at", "created_at")),
        sa.PrimaryKeyConstraint("key"),
    )


def _alerts() -> None:
    op.add_column("schedules", sa.Column("group_by", sa.Text))
    for name in ("named_chat", "keeps_session"):
        flag = sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())
        op.add_column("schedules", flag)
    # A session that is older than its schedule was named by the schedule's creator.
    op.execute(
        "UPDATE schedules SET keeps_session = TRUE WHERE address IS NULL AND EXISTS "
        "(SELECT 1 FROM sessions WHERE sessions.id = schedules.session_id "
        "AND sessions.created_at < schedules.created_at)"
    )
    integer = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    required = ("tenant", "source", "person_id", "key", "digest", "headline", "body", "role")
    op.create_table(
        "deliveries",
        sa.Column("id", integer, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in required),
        *(sa.Column(name, sa.Text) for name in ("session_id", "run_id", "announcement")),
        *(sa.Column(name, sa.Boolean, nullable=False) for name in ("resolved", "pending")),
        sa.Column("streak", integer, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sqlite_autoincrement=True,
    )
    for columns in (
        ("source", "id"),
        ("source", "key", "id"),
        ("source", "role", "created_at"),
        ("run_id",),
        ("session_id",),
        ("created_at",),
    ):
        op.create_index(f"ix_deliveries_{'_'.join(columns)}", "deliveries", list(columns))


def _approvers() -> None:
    op.add_column("decisions", sa.Column("briefing", sa.Text))
    op.add_column("decisions", sa.Column("escalate_at", sa.Double))
    op.add_column("decisions", sa.Column("escalated_at", sa.Double))
    op.create_index("ix_decisions_status_escalate_at", "decisions", ["status", "escalate_at"])
    op.add_column("outbox", sa.Column("mentions", sa.Text))
    key = ("tenant", "group_id", "member_id")
    op.create_table(
        "group_members",
        *(sa.Column(name, sa.Text, nullable=False) for name in key),
        sa.Column("confirmed", sa.Boolean, nullable=False),
        sa.PrimaryKeyConstraint(*key),
    )
    op.create_index("ix_group_members_member_id", "group_members", ["member_id"])
