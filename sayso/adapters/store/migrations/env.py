"""Alembic's entry point. `database.upgrade` passes it a connection."""

from alembic import context

attributes = context.config.attributes
context.configure(
    connection=attributes["connection"], render_as_batch=True, **attributes["options"]
)
context.run_migrations()
