"""The store's two shortcuts around its libraries give the same results as the libraries do."""

import sqlalchemy as sa
from alembic.migration import MigrationContext

from sayso.adapters.store import database
from sayso.adapters.store.schema import metadata
from sayso.adapters.store.statements import compile_clause
from sayso.runtime.core.states import Status


def test_a_compiled_statement_is_what_sqlalchemy_would_send(tmp_path):
    runs, person = metadata.tables["runs"].c, sa.bindparam("person")
    query = (
        sa.select(runs.id)
        .where(runs.status == sa.bindparam("status"))  # The column's type converts this value.
        .where((runs.sender_id == person) | (runs.tenant == person))
        .limit(sa.bindparam("count"))  # SQLite's dialect adds an offset of 0.
    )
    values = {"count": 7, "person": "ann", "status": Status.QUEUED}
    sent = []

    def record(connection, cursor, text, parameters, *_):
        sent.append((text, list(parameters)))

    database.prepare(path := tmp_path / "sayso.db")
    with database.connect(path) as connection:
        sa.event.listen(connection, "before_cursor_execute", record)
        connection.execute(query, values)

    statement = compile_clause(database.SqliteSql.dialect, query, list(values))
    parameters = statement.parameters(list(values.values()))
    assert sent == [(statement.text, parameters)]
    assert parameters == ["QUEUED", "ann", "ann", 7, 0]
    assert type(parameters[0]) is str


def test_a_new_database_is_stamped_as_alembic_would_stamp_it(tmp_path):
    def version_table(connection):
        inspector = sa.inspect(connection)
        columns = inspector.get_columns("alembic_version")
        return (
            [(column["name"], str(column["type"]), column["nullable"]) for column in columns],
            inspector.get_pk_constraint("alembic_version"),
            MigrationContext.configure(connection).get_current_heads(),
        )

    database.prepare(path := tmp_path / "new.db")
    with database.connect(path) as new, database.connect(tmp_path / "migrated.db") as migrated:
        database.upgrade(migrated)
        assert version_table(new) == version_table(migrated)
        assert version_table(new)[-1] == (database.REVISIONS[-1],)
