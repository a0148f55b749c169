"""Decides, from the catalogs in the two snapshots, which tables can be compared and how."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Mapping
from dataclasses import replace

from walbeam.io.copy.ranges import count_ranges, measure
from walbeam.io.postgres.catalog import TableName, TargetTable, describe_tables
from walbeam.io.postgres.connections import Connection
from walbeam.io.source.publications import PublishedTable
from walbeam.io.state.store import StoredTable, TableState
from walbeam.io.verify.canonical import Dialects, row_text
from walbeam.io.verify.compare import SIDES, Outcome, Scan, TablePair

# What a query takes from the present instead of from its snapshot: a table's files, name, columns and partitions.
_SHAPES = """
    SELECT c.oid, concat(c.relfilenode, ' ', c.relnamespace, ' ', c.relname,
        ARRAY(SELECT (attname, atttypid) FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum),
        ARRAY(SELECT inhrelid FROM pg_inherits WHERE inhparent = c.oid AND c.relkind = 'p' ORDER BY 1))
    FROM pg_class c WHERE c.oid = ANY ($1::oid[])"""


def why_not_ready(table: PublishedTable, row: StoredTable | None) -> str | None:
    if row is None:
        return "it is newly published, and `walbeam run` has not copied it yet"
    if row.resync:
        return "it is to be copied again"
    if row.state != TableState.READY:
        return f"its state is {row.state}"
    if table.gap_since(row):
        return f"it is published on other terms than when it was copied; run `walbeam resync {table.label}`"
    return None


class TablePairs:
    """Both connections are in their snapshots. `names` has the target's name for each table."""

    def __init__(self, source: Connection, target: Connection, names: Mapping[PublishedTable, TableName]) -> None:
        self.pairs: list[TablePair] = []
        self.misfits: list[Outcome] = []
        self._dialects = Dialects.between(source, target)
        self._seed = secrets.randbits(31)  # so that no collision can hide a difference twice
        sent = describe_tables(source, [TableName(table.schema, table.name) for table in names])
        stored = describe_tables(target, list(names.values()))
        self._sides: dict[PublishedTable, tuple[TargetTable, TargetTable]] = {}
        for table, name in names.items():
            if name not in stored:
                self.misfits.append(Outcome(table.label, True, f"the target has no table {name}"))
            elif absent := [column.name for column in table.columns if column.name not in stored[name].columns]:
                self.misfits.append(Outcome(table.label, True, f"the target lacks the column {', '.join(absent)}"))
            else:
                self._sides[table] = (sent[TableName(table.schema, table.name)], stored[name])
        self._sizes = [
            measure(
                connection, [replace(table, leaves=tuple(both[side].family)) for table, both in self._sides.items()]
            )
            for side, connection in enumerate((source, target))
        ]
        self._shapes = [self._read_shapes(connection, side) for side, connection in enumerate((source, target))]
        self.pairs = [self._pair(table, both) for table, both in self._sides.items()]

    def altered(self, *present: Connection) -> set[str]:
        """The tables that were truncated, rewritten or altered since. An older snapshot may have misread them."""
        labels = set()
        for side, connection in enumerate(present):
            before, now = self._shapes[side], self._read_shapes(connection, side)
            labels |= {
                table.label
                for table, both in self._sides.items()
                if any(before[oid] != now.get(oid) for oid in both[side].family)
            }
        return labels

    def _read_shapes(self, connection: Connection, side: int) -> dict[int, str]:
        return dict(connection.rows(_SHAPES, [oid for both in self._sides.values() for oid in both[side].family]))

    def _pair(self, table: PublishedTable, both: tuple[TargetTable, TargetTable]) -> TablePair:
        columns = {name: (both[0].columns[name], both[1].columns[name]) for name, _ in table.columns}
        spelled = {name: self._dialects.spell(*column) for name, column in columns.items()}
        key = _key(both, set(columns))
        scans = {}
        for side, described in enumerate(both):
            row, key_text = (row_text(spelled[name][side] for name in names) for names in (columns, key or columns))
            row_hash, key_hash = (self._dialects.hash_sql(text, self._seed) for text in (row, key_text))
            pages = [self._sizes[side][oid][0] for oid in described.family]
            scans[SIDES[side]] = Scan(described.only_sql, row_hash, key_hash, key_text, max(pages), count_ranges(pages))
        return TablePair(table, key, self._dialects.zone_for(columns.values()), scans)


def _key(tables: Iterable[TargetTable], published: set[str]) -> tuple[str, ...]:
    """It only names the rows that differ, so it need not be unique on both sides."""
    indexes = (index for table in tables for index in table.indexes if index.unique and index.whole)
    return next((tuple(index.columns) for index in indexes if published.issuperset(index.columns)), ())
