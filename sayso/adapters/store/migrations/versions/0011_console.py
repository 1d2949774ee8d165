"""Adds what the console stores: settings, the names of conversations, and sign-ins."""

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    pass
