"""Adds what the console stores: settings, the names of conversations, and sign-ins."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    _stored_settings()
    _settled_requests()
    _single_sign_on()
    _members()
    _conversations()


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


def _single_sign_on() -> None:
    op.add_column("tokens", sa.Column("subject", sa.Text))
    op.add_column("group_members", sa.Column("confirmed_until", sa.Double))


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
    op.add_column("runs", sa.Column("plan_id", sa.Text))
    # A stored plan begins with `{"id":"` and 32 digits. Parsing it would fail on a damaged row.
    op.execute('UPDATE runs SET plan_id = substr("plan", 8, 32) WHERE "plan" IS NOT NULL')
    op.execute("CREATE INDEX ix_runs_plan_id ON runs (plan_id) WHERE plan_id IS NOT NULL")


def _stored_settings() -> None:
    texts = ("tenant", "kind", "name", "fields", "secrets")
    op.create_table(
        "stored_settings",
        *(sa.Column(name, sa.Text, nullable=False) for name in texts),
        sa.Column("position", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.PrimaryKeyConstraint("kind", "name"),
    )
