"""Adds what the console stores: settings, the names of conversations, and sign-ins."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"

_AUDIT_SEARCH_ON_SQLITE = (
    "CREATE VIRTUAL TABLE fts_audit USING fts5"
    "(terms, content = '', detail = none, columnsize = 0, tokenize = ascii)",
    "CREATE TRIGGER fts_audit_add AFTER INSERT ON audit_groups BEGIN "
    "INSERT INTO fts_audit (rowid, terms) VALUES (new.seq, new.terms); END",
    "CREATE TRIGGER fts_audit_remove AFTER DELETE ON audit_groups BEGIN INSERT INTO "
    "fts_audit (fts_audit, rowid, terms) VALUES ('delete', old.seq, old.terms); END",
    "CREATE TRIGGER fts_audit_change AFTER UPDATE ON audit_groups BEGIN INSERT INTO "
    "fts_audit (fts_audit, rowid, terms) VALUES ('delete', old.seq, old.terms); "
    "INSERT INTO fts_audit (rowid, terms) VALUES (new.seq, new.terms); END",
)
# For `audit_search/matching.py`. With `fastupdate`, each lookup would read a backlog.
_AUDIT_SEARCH_ON_POSTGRES = (
    "CREATE INDEX fts_audit ON audit_groups USING gin "
    "(string_to_array(terms, ' ')) WITH (fastupdate = off)",
)


def upgrade() -> None:
    _stored_settings()
    _settled_requests()
    _audit_search()
    _single_sign_on()
    _members()
    _channel_state()
    _conversations()
    _burmese_and_khmer()


def _settled_requests() -> None:
    """Index settled requests by who asked. An old one counts as settled when it was made."""
    op.add_column("decisions", sa.Column("settled_at", sa.Double))
    op.add_column("decisions", sa.Column("asker_id", sa.Text, nullable=False, server_default=""))
    if op.get_bind().dialect.name == "sqlite":
        part = "iif(json_valid(asker), json_extract(asker, '$.{}'), NULL)"
    else:
        part = """substring(asker FROM '"{}":"([^"]*)"')"""
    op.execute(
        "UPDATE decisions SET settled_at = CASE WHEN status <> 'pending' THEN created_at END, "
        f"asker_id = coalesce({part.format('channel')} || ':' || {part.format('user')}, '')"
    )
    for columns in (["tenant", "settled_at"], ["tenant", "asker_id", "settled_at"]):
        op.create_index(f"ix_decisions_{'_'.join(columns)}", "decisions", columns)
    op.create_index("ix_audit_actor_kind_tenant_seq", "audit", ["actor", "kind", "tenant", "seq"])


def _audit_search() -> None:
    """Add the audit log's index. The gateway fills it in the background."""
    integer = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    texts = ("tenant", "entries", "first_at", "last_at", "terms")
    op.create_table(
        "audit_groups",
        sa.Column("seq", integer, primary_key=True, autoincrement=False),
        sa.Column("last_seq", integer, nullable=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in texts),
        sa.Column("is_stale", sa.Boolean, nullable=False),
    )
    for columns in (["last_seq"], ["last_at", "first_at", "seq"], ["is_stale"]):
        op.create_index(f"ix_audit_groups_{'_'.join(columns)}", "audit_groups", columns)
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    for statement in _AUDIT_SEARCH_ON_SQLITE if is_sqlite else _AUDIT_SEARCH_ON_POSTGRES:
        op.execute(statement)


def _single_sign_on() -> None:
    op.add_column("tokens", sa.Column("subject", sa.Text))
    op.add_column("group_members", sa.Column("confirmed_until", sa.Double))


def _channel_state() -> None:
    texts = ("tenant", "channel", "name", "value")
    op.create_table(
        "channel_state",
        *(sa.Column(name, sa.Text, nullable=False) for name in texts),
        sa.Column("person_id", sa.Text),
        sa.PrimaryKeyConstraint("channel", "name"),
    )


def _members() -> None:
    op.add_column("members", sa.Column("name", sa.Text, nullable=False, server_default=""))
    for name in ("appointed", "erased"):
        flag = sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())
        op.add_column("members", flag)


def _conversations() -> None:
    for name in ("named", "archived"):
        flag = sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())
        op.add_column("sessions", flag)
    for start in (("tenant",), ("tenant", "owner")):
        prefix = f"ix_sessions_{'_'.join(start)}"
        op.drop_index(f"{prefix}_active_at", "sessions")
        columns = [*start, "archived", "active_at"]
        op.create_index(f"{prefix}_archived_active_at", "sessions", columns)
    integer = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    op.add_column("runs", sa.Column("after_entry", integer, nullable=False, server_default="0"))
    op.execute(
        "UPDATE runs SET after_entry = firsts.seq - 1 FROM "
        "(SELECT session_id, run_id, min(seq) AS seq FROM entries GROUP BY 1, 2) AS firsts "
        "WHERE firsts.run_id = runs.id AND firsts.session_id = runs.session_id AND firsts.seq > 1"
    )
    op.add_column("runs", sa.Column("plan_id", sa.Text))
    # A stored plan begins with `{"id":"` and 32 digits. Parsing it would fail on a damaged row.
    op.execute('UPDATE runs SET plan_id = substr("plan", 8, 32) WHERE "plan" IS NOT NULL')
    op.execute("CREATE INDEX ix_runs_plan_id ON runs (plan_id) WHERE plan_id IS NOT NULL")


def _burmese_and_khmer() -> None:
    """Have the messages in these scripts indexed again, by their letters."""
    letter = "[\u1000-\u109f\u1780-\u17ff]"
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    rows = "message_terms WHERE terms " + (f"GLOB '*{letter}*'" if is_sqlite else f"~ '{letter}'")
    op.execute(f"UPDATE sessions SET indexed_entry = 0 WHERE id IN (SELECT session_id FROM {rows})")
    op.execute(f"DELETE FROM {rows}")


def _stored_settings() -> None:
    texts = ("tenant", "kind", "name", "fields", "secrets")
    op.create_table(
        "stored_settings",
        *(sa.Column(name, sa.Text, nullable=False) for name in texts),
        sa.Column("position", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.PrimaryKeyConstraint("kind", "name"),
    )
