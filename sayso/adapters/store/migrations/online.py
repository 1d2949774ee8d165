"""Helpers for migrations that are applied while older nodes are still serving."""

from alembic import op


def create_index(table: str, *columns: str) -> None:
    """Build an index without blocking writes. Give each such index a migration of its own."""
    name, context = f"ix_{table}_{'_'.join(columns)}", op.get_context()
    assert context.config
    options = context.config.attributes["options"]  # As passed to `database.upgrade`.
    if not options.get("transaction_per_migration"):
        op.create_index(name, table, list(columns))
        return
    with context.autocommit_block():
        # An interrupted earlier attempt may have left an invalid index.
        op.drop_index(name, if_exists=True, postgresql_concurrently=True)
        op.create_index(name, table, list(columns), postgresql_concurrently=True)
