"""Decides, from the catalogs in the two snapshots, which tables can be compared and how."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Mapping
from dataclasses import replace

from walbeam.io.copy.ranges import count_ranges, measure
from walbeam.io.postgres.catalog import TableName, TargetTable, describe_tables
from walbeam.io.postgres.connections import Connection, literal
from walbeam.io.source.publications import PublishedTable
from walbeam.io.state.shared_tables import other_subscriptions
from walbeam.io.state.store import Store, StoredTable, TableState
from walbeam.io.state.stored_settings import StoredSettings
from walbeam.io.verify.canonical import Dialects, row_text
from walbeam.io.verify.compare import SIDES, Outcome, Scan, TablePair

# What a query takes from the present instead of from its snapshot: a table's files, name, columns and partitions.
_SHAPES = """
    SELECT c.oid, concat(c.relfilenode, ' ', c.relnamespace, ' ', c.relname,
        ARRAY(SELECT (attname, atttypid) FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum),
        ARRAY(SELECT inhrelid FROM pg_inherits WHERE inhparent = c.oid AND c.relkind = 'p' ORDER BY 1))
    FROM pg_class c WHERE c.oid = ANY ($1::oid[])"""

_NAMES = """
    SELECT c.oid, nspname, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE c.oid = ANY ($1::oid[])"""
_UNPUBLISHABLE = f"{_NAMES} AND (relkind = 'f' OR (relkind = 'r' AND relpersistence <> 'p'))"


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
    """`source` and the store's connection are in their snapshots. `names` has the target's name for each table."""

    def __init__(self, source: Connection, store: Store, names: Mapping[PublishedTable, TableName]) -> None:
        target = store.connection
        self.pairs: list[TablePair] = []
        self.misfits: list[Outcome] = []
        self._dialects = Dialects(source, target)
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
        self._shared = other_subscriptions(store, names.values())
        self._unpublished = self._find_unpublished(source, store)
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

    def _find_unpublished(self, source: Connection, store: Store) -> tuple[set[int], set[int]]:
        """On each side, the OIDs of the partitions whose rows are not sent: unlogged and foreign ones."""
        members = [oid for sent, _ in self._sides.values() if sent.partitioned for oid in sent.family]
        unsent = {oid: TableName(*name) for oid, *name in source.rows(_UNPUBLISHABLE, members)}
        if not unsent:
            return set(), set()
        names = set(map(StoredSettings.load(store.subscription().settings).rename, unsent.values()))
        members = [oid for _, stored in self._sides.values() for oid in stored.family]
        return set(unsent), {oid for oid, *name in store.connection.rows(_NAMES, members) if TableName(*name) in names}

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
            left_out = sorted(self._unpublished[side].intersection(described.family))
            partitions = f"t.tableoid <> ALL ({literal(left_out)}::oid[])" if left_out else "true"
            scans[SIDES[side]] = Scan(
                described.only_sql, row_hash, key_hash, key_text, max(pages), count_ranges(pages), partitions
            )
        shared_with = tuple(self._shared.get(both[1].name, ()))
        return TablePair(table, key, self._dialects.zone_for(columns.values()), scans, shared_with)


def _key(tables: Iterable[TargetTable], published: set[str]) -> tuple[str, ...]:
    """It only names the rows that differ, so it need not be unique on both sides."""
    indexes = (index for table in tables for index in table.indexes if index.unique and index.whole)
    return next((tuple(index.columns) for index in indexes if published.issuperset(index.columns)), ())
