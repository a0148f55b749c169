"""Copies the rows that no publication sends: of unlogged tables, and the user's rows in an extension's tables."""

from __future__ import annotations

from typing import NamedTuple

from walbeam.io.postgres.connections import Connection
from walbeam.io.schema.dependencies import RELATION
from walbeam.io.schema.extension_tables import extension_tables
from walbeam.io.schema.scope import Scope
from walbeam.io.state.moved import Kind, Stamps, load_moved, record_moved
from walbeam.io.state.store import Store

_TABLES = """
    SELECT oid, oid::regclass::text, relpersistence = 'u', (
        SELECT string_agg(quote_ident(attname), ', ' ORDER BY attnum) FROM pg_attribute
        WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = '')
    FROM pg_class c WHERE relkind = 'r' AND (relpersistence = 'u' OR oid = ANY ($1::oid[])) ORDER BY 2"""


class UnsentTable(NamedTuple):
    oid: int
    name: str  # as SQL
    columns: str  # as SQL
    condition: str  # a WHERE clause, or empty
    came_with_root: bool  # the copy of its partitioned table has brought the rows that it had then

    @property
    def rows(self) -> str:
        return f"FROM ONLY {self.name} {self.condition}\n"

    def stamp(self, connection: Connection) -> str:
        hashes = f'sum(hashtextextended(ROW({self.columns})::text COLLATE "C", 0))'
        with connection.transaction():
            connection.run("SET LOCAL TimeZone = 'UTC'")
            return str(connection.value(f"SELECT coalesce(count(*) || ':' || {hashes}, '') {self.rows}"))


def unsent_tables(source: Connection, scope: Scope) -> list[UnsentTable]:
    conditions = extension_tables(source)
    published = {leaf for table in scope.published for leaf in table.leaves}
    partitions = {leaf for table in scope.published if not table.filters for leaf in table.unlogged_leaves}
    listed = {each.address for each in scope.objects}
    return [
        UnsentTable(oid, name, columns, conditions.get(oid) or "", oid in partitions)
        for oid, name, is_unlogged, columns in source.rows(_TABLES, list(conditions.keys() - published))
        if columns
        and (scope.is_whole or oid in partitions)
        and (conditions[oid] is not None if oid in conditions else is_unlogged and (RELATION, oid) in listed)
    ]


def move_rows(source: Connection, store: Store, stamps: dict[UnsentTable, str]) -> tuple[int, list[str]]:
    """Copy the tables that have changed. Give their number, and those that were kept as the target's has changed too.

    `stamps` are the publisher's. The store's connection must be a writer, so that no trigger or foreign key fires.
    """
    target, moved = store.connection, load_moved(store, Kind.ROWS)
    is_in_use = bool(load_moved(store, Kind.SETTLED))
    copied, kept = 0, []
    for table, stamp in stamps.items():
        before = moved.get(table.name)
        is_unchanged = before is not None and before.source == stamp
        if (is_unchanged and is_in_use) or not target.value("SELECT to_regclass($1)", table.name):
            continue
        with target.transaction():
            target.run(f"SET LOCAL lock_timeout = '10s'; LOCK TABLE ONLY {table.name} IN EXCLUSIVE MODE")
            own = table.stamp(target)
            # A crash of the target empties its unlogged tables, so an empty one is filled again.
            if own != stamp and not (is_unchanged and own):
                if own and (own != before.target if before else not table.came_with_root):
                    kept.append(table.name)
                    continue
                _replace(source, target, table)
                own = table.stamp(target)
                copied += 1
            if not is_unchanged:
                record_moved(store, Kind.ROWS, {table.name: Stamps(stamp, own)})
    return copied, kept


def _replace(source: Connection, target: Connection, table: UnsentTable) -> None:
    target.run(f"DELETE FROM ONLY {table.name} WHERE ctid IN (SELECT ctid {table.rows})")
    with (
        source.cursor().copy(f"COPY (SELECT {table.columns} {table.rows}) TO STDOUT") as reader,
        target.cursor().copy(f"COPY {table.name} ({table.columns}) FROM STDIN") as writer,
    ):
        pending = bytearray()
        for row in reader:
            pending += row
            if len(pending) > 1 << 16:
                writer.write(bytes(pending))
                target.flush()
                pending.clear()
        writer.write(bytes(pending))
