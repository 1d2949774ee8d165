"""The store, on SQLite or PostgreSQL. SQLAlchemy Core defines the schema and compiles the SQL."""
