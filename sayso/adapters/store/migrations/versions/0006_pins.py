"""Scripts bound to grants, marks of a restore, whose attachments lie where, and indexes."""

import hashlib
import json
import re

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

_WHOLE = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
# How the ledger tells the model where an attachment was saved.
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


def _create_files() -> sa.Table:
    required = ("id", "tenant", "session_id", "person_id", "kind", "folder", "path", "digest")
    files = op.create_table(
        "files",
        *(sa.Column(name, sa.Text, nullable=False) for name in required),
        *(sa.Column(name, sa.Text) for name in ("workspace", "discarded")),
        sa.Column("size", _WHOLE, nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    for columns in (["session_id"], ["path"], ["discarded", "id"]):
        op.create_index(f"ix_files_{'_'.join(columns)}", "files", columns)
    return files


def _list_attachments(files: sa.Table) -> None:
    """Until now, only the ledger's text said where a person's attachments are."""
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
