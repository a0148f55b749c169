"""Locks a table on either side of a copy, and reads what it is like under that lock.

A copy is planned long before its turn may come. Whatever its statements depend on is therefore read here again.
"""

from __future__ import annotations

from collections.abc import Iterable

import psycopg

from walbeam.errors import TransientError
from walbeam.io.postgres.connections import Connection, quote
from walbeam.io.source.publications import PublishedTable

# A table that is locked is tried again later, so that it does not hold up the tables behind it.
LOCK_TIMEOUT = "SET LOCAL lock_timeout = '3s'"
# Catalog rows are read in the snapshot, while the functions and casts give the present.
_SAME_FILES = """
    SELECT $1::regclass = $2::oid AND NOT EXISTS (
            SELECT FROM pg_class WHERE oid = ANY ($3::oid[]) AND relfilenode <> coalesce(pg_relation_filenode(oid), 0))
        AND (NOT $4 OR ARRAY(SELECT relid::oid FROM pg_partition_tree($2::oid) WHERE isleaf ORDER BY 1) = $3::oid[]),
        (SELECT json_object_agg(attname, attnum) FROM pg_attribute WHERE attrelid = $2::oid AND attnum > 0)"""
_COLUMN_TYPES = "SELECT attname, atttypid FROM pg_attribute WHERE attrelid = $1::regclass AND attnum > 0"


def lock_source(source: Connection, table: PublishedTable, base_types: dict[int, int]) -> None:
    """Lock the table, and make sure that it is still the one of the snapshot, which `base_types` describes too.

    A table that has been rewritten looks empty or reordered to an older snapshot. A column that has been replaced or
    altered would be sent in another type's form.
    """
    altered = TransientError("its columns have been altered on the publisher since the snapshot")
    columns = ", ".join(quote(column.name) for column in table.columns)
    try:  # LOCK would need a privilege on all columns
        present = source.execute(source.encode(f"SELECT {columns} FROM {table.sql} LIMIT 0")).pgresult
    except psycopg.errors.UndefinedColumn:
        raise altered from None
    facts = (quote(table.schema, table.name), table.oid, sorted(table.all_leaves), table.partitioned)
    ((same_files, numbers),) = source.rows(_SAME_FILES, *facts)
    if not same_files:
        raise TransientError("it has been rewritten or replaced on the publisher since the snapshot")
    assert present
    for place, (name, type_oid) in enumerate(table.columns):
        same_type = base_types.get(present.ftype(place), present.ftype(place)) == base_types.get(type_oid, type_oid)
        if not same_type or present.ftablecol(place) != numbers[name]:
            raise altered


def lock_target(target: Connection, table_sql: str) -> None:
    """Keep the table's definition as it is until the transaction ends."""
    target.run(f"{LOCK_TIMEOUT}; LOCK TABLE ONLY {table_sql} IN ROW EXCLUSIVE MODE; SET LOCAL lock_timeout = 0")


def column_types(target: Connection, table_sql: str, names: Iterable[str]) -> list[int]:
    """The declared type of each column, or 0 where the table has no such column."""
    types = dict(target.rows(_COLUMN_TYPES, table_sql))
    return [types.get(name, 0) for name in names]
