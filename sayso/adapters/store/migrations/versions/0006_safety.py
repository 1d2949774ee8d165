"""Adds pins for grants, the exposure of sessions, a mark for restored runs, and saved files."""

import hashlib
import json
import re

import orjson
import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

_BUILT_IN = (
    "current_time read_file list_files write_file edit_file send_file shell web_fetch web_search "
    "delegate ask_user remember forget schedule list_schedules cancel_schedule load_skill "
    "load_tools search_knowledge"
).split()
_INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
# The text with which the ledger told the model where an attachment was saved.
_SAVED = re.compile(
    r"\[(?:Attached: |Attached picture: |Voice note, saved as |Attachment: )"
    r"(attachments/[^\s/,.][^\s/,]*?)(?:\. It|, transcribed| is saved)"
)
_WITH_ATTACHMENTS = """
    SELECT runs.tenant, runs.session_id, sender_id, folder, workspace, message FROM runs
    JOIN sessions ON sessions.id = runs.session_id
    JOIN entries ON entries.session_id = runs.session_id AND entries.run_id = runs.id
    WHERE attachments <> '[]' AND entries.kind = 'message' AND message LIKE :user"""


def upgrade() -> None:
    op.add_column("grants", sa.Column("pins", sa.Text))
    op.create_index("ix_inbox_created_at", "inbox", ["created_at"])
    op.create_index("ix_overheard_created_at", "overheard", ["created_at"])
    op.add_column(
        "runs", sa.Column("restored", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.add_column("decisions", sa.Column("edition", sa.Text))
    op.create_index("ix_sessions_folder", "sessions", ["folder"])
    _list_attachments(_create_files())
    unknown = '{"outside":true,"private":true}'
    op.add_column(
        "sessions", sa.Column("exposure", sa.Text, nullable=False, server_default=unknown)
    )
    op.add_column("runs", sa.Column("notices", sa.Text, nullable=False, server_default="[]"))
    _rekey_grants()
    _rename_definitions()


def _create_files() -> sa.Table:
    required = ("id", "tenant", "session_id", "person_id", "kind", "folder", "path", "digest")
    files = op.create_table(
        "files",
        *(sa.Column(name, sa.Text, nullable=False) for name in required),
        *(sa.Column(name, sa.Text) for name in ("workspace", "discarded")),
        sa.Column("size", _INTEGER, nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    for columns in (["session_id"], ["path"], ["discarded", "id"]):
        op.create_index(f"ix_files_{'_'.join(columns)}", "files", columns)
    return files


def _list_attachments(files: sa.Table) -> None:
    """Fill `files` from the ledger's text, which was the only record of a person's attachments."""
    found, rows = op.get_bind().execute(sa.text(_WITH_ATTACHMENTS), {"user": '{"role":"user"%'}), {}
    for tenant, session_id, person_id, folder, workspace, message in found:
        for name in _SAVED.findall(json.loads(message, strict=False)["content"]):
            path = name if workspace else f"{folder}/{name}"
            key = hashlib.sha256(f"{session_id} {person_id} {path}".encode()).hexdigest()[:32]
            rows[key] = {
                "id": key,
                "tenant": tenant,
                "session_id": session_id,
                "person_id": person_id,
                "kind": "attachment",
                "folder": folder,
                "workspace": workspace,
                "path": path,
                "digest": "",
                "size": 0,
            }
    op.bulk_insert(files, list(rows.values()))


def _rekey_grants() -> None:
    """Key each grant on its tool's name and version, instead of on the tool's description."""
    grants = sa.table("grants", *map(sa.column, ("id", "tool", "arguments", "key")))
    bind = op.get_bind()
    for row in bind.execute(sa.select(grants).where(grants.c.tool.in_(_BUILT_IN))).all():
        parts = (f"{row.tool}/1", row.tool, orjson.loads(row.arguments))
        key = hashlib.sha256(orjson.dumps(parts, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]
        bind.execute(grants.update().where(grants.c.id == row.id).values(key=key))


def _rename_definitions() -> None:
    """Make the same change to the tool calls in the checkpoints of unfinished runs."""
    runs = sa.table("runs", sa.column("id"), sa.column("checkpoint"))
    bind = op.get_bind()
    for row in bind.execute(sa.select(runs).where(runs.c.checkpoint.is_not(None))).all():
        checkpoint = orjson.loads(row.checkpoint)
        for step in (*checkpoint.get("journal", ()), *checkpoint.get("permits", ())):
            if step["definition"] and step["call"]["tool"] in _BUILT_IN:
                step["definition"] = f"{step['call']['tool']}/1"
        stored = orjson.dumps(checkpoint).decode()
        bind.execute(runs.update().where(runs.c.id == row.id).values(checkpoint=stored))
