"""The key by which a resumed copy finds the rows that have changed, on both servers.

A key that is given as text must select the same rows on both, whatever their collations and time zones are. So only
some types can serve, and a text is compared byte by byte.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from walbeam.io.postgres.catalog import TableName, TargetTable, describe_tables
from walbeam.io.postgres.connections import Connection, literal, quote
from walbeam.io.postgres.types import BASE_TYPES
from walbeam.io.source.publications import PublishedTable

_INTEGERS = ("int2", "int4", "int8")
# Values of these types are equal only if they are identical.
_EXACT = (*_INTEGERS, "oid", "bool", "uuid", "bytea", "date", "time", "timestamp", "timestamptz", "macaddr")
_STRINGS = ("text", "varchar", "citext", "enum")
# A value of these types has one text, whatever the session's settings are.
_BY_TEXT = (*_STRINGS, "bpchar", "name", "numeric", "inet", "cidr", "ltree")
_TYPES = f"""{BASE_TYPES}
    SELECT attname, CASE WHEN t.typtype = 'e' THEN 'enum' WHEN t.typtype = 'b' THEN t.typname END,
        greatest(atttypmod, b.modifier)
    FROM pg_attribute LEFT JOIN base_types b ON b.oid = atttypid JOIN pg_type t ON t.oid = coalesce(b.base, atttypid)
    WHERE attrelid = $1::oid AND attnum > 0"""


class _Type(NamedTuple):
    name: str | None  # below any domain
    modifier: int

    def is_kept_by(self, stored: _Type) -> bool:
        """Whether the target stores each value as it is, without rounding, padding or trimming."""
        if self.name in _INTEGERS and stored.name in _INTEGERS:
            return True
        if self.name in _STRINGS and stored.name in _STRINGS:
            return stored.modifier == -1 or stored.modifier >= self.modifier >= 0
        return self == stored and self.name in _EXACT + _BY_TEXT


class KeyColumn(NamedTuple):
    name: str
    type_sql: str  # the publisher's
    comparison: str  # follows the column, so that the publisher's index serves it
    by_text: bool


Key = tuple[KeyColumn, ...]


def find_key(source: Connection, table: PublishedTable, target: Connection, stored: TargetTable) -> Key:
    """The columns of a unique index on the publisher, preferably the replica identity. Empty if none can serve."""
    name = TableName(table.schema, table.name)
    sent = describe_tables(source, [name])[name]
    sent_types, stored_types = (
        {column: _Type(*facts) for column, *facts in connection.rows(_TYPES, oid)}
        for connection, oid in ((source, table.oid), (target, stored.oid))
    )
    usable = {column for column, _ in table.columns if sent_types[column].is_kept_by(stored_types[column])}
    for index in sent.indexes:
        if index.unique and index.whole and usable.issuperset(index.columns):
            return tuple(
                KeyColumn(
                    column,
                    sent.columns[column].type_sql,
                    f"{collation} {operator}",
                    sent_types[column].name in _BY_TEXT,
                )
                for column, operator, collation in zip(index.columns, index.operators, index.collations, strict=True)
            )
    return ()


def among_on_source(table: PublishedTable, key: Key, keys: Sequence[Sequence[str]]) -> str:
    """A condition for the publisher's rows that have one of the `keys`."""
    arrays, tests = [], []
    for place, (column, texts) in enumerate(zip(key, zip(*keys, strict=True), strict=True)):
        value, array = quote(table.schema, table.name, column.name), literal(list(texts))
        arrays.append(f"unnest({array}::{column.type_sql}[]) AS k{place}")
        tests.append(f"{value}{column.comparison} changed.k{place}")
        if column.by_text:  # as a mere filter, so that it does not lower the planner's estimates
            tests.append(f'(concat({value}) COLLATE "C" = concat(changed.k{place})) IS TRUE')
    return f"EXISTS (SELECT FROM (SELECT {', '.join(arrays)}) changed WHERE {' AND '.join(tests)})"


def among_on_target(key: Key, keys_sql: str) -> str:
    """A condition for the target's rows whose key the query `keys_sql` gives as text."""
    stored = (f'concat({quote(column.name)}) COLLATE "C"' if column.by_text else quote(column.name) for column in key)
    changed = (f"k{place}" + ("" if column.by_text else f"::{column.type_sql}") for place, column in enumerate(key))
    return f"({', '.join(stored)}) IN (SELECT {', '.join(changed)} FROM ({keys_sql}) changed)"
