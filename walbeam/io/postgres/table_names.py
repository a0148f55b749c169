"""The names of a database's tables, and the SQL that changes one."""

from __future__ import annotations

from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import Connection, quote

_NAMES = """
    SELECT c.oid, nspname, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p') AND c.oid >= 16384"""


def table_names(connection: Connection) -> dict[int, TableName]:
    return {oid: TableName(*name) for oid, *name in connection.rows(_NAMES)}


def schema_creation_sql(schema: str) -> str:
    """Ends in a space, to stand before a statement that needs the schema."""
    return "" if schema == "public" else f"CREATE SCHEMA IF NOT EXISTS {quote(schema)}; "


def renaming_sql(old: TableName, new: TableName) -> str:
    steps = [f"ALTER TABLE {quote(*old)} RENAME TO {quote(new.name)};"] if old.name != new.name else []
    if old.schema != new.schema:
        move = f"ALTER TABLE {quote(old.schema, new.name)} SET SCHEMA {quote(new.schema)};"
        steps.append(schema_creation_sql(new.schema) + move)
    return " ".join(steps)
