"""The store: SQLAlchemy Core over SQLite, in a schema that PostgreSQL can hold too."""
