"""Alembic's entry point. `database.upgrade` gives it a connection."""

from alembic import context

given = context.config.attributes
context.configure(connection=given["connection"], render_as_batch=True, **given["options"])
context.run_migrations()
