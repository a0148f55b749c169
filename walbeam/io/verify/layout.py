"""Finds where the target's tables are named or nested otherwise than the publisher's. Rows alone do not show that."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import Connection, quote
from walbeam.io.postgres.declared_types import in_utc
from walbeam.io.postgres.inheritance import read_inheritance
from walbeam.io.postgres.probes import probe
from walbeam.io.postgres.table_names import renaming_sql, table_names
from walbeam.io.state.store import Store, StoredTable, TableState
from walbeam.io.state.stored_settings import StoredSettings
from walbeam.io.state.table_definitions import StoredDefinition

_IS_PARTITIONED = "SELECT FROM pg_partitioned_table WHERE partrelid = $1::oid"
_BOUND = "SELECT pg_get_expr(relpartbound, 0) FROM pg_class WHERE oid = $1::oid"


class LayoutDifference(NamedTuple):
    table: TableName  # the publisher's table that reads otherwise on the target
    source_oid: int  # of the subscribed table that causes it
    cause: str
    sql: str  # mends it on the target

    @property
    def sentence(self) -> str:
        return f"On the publisher, {self.cause}."


def layout_differences(
    source: Connection, store: Store, definitions: Mapping[int, StoredDefinition]
) -> list[LayoutDifference]:
    """Renamings come last, since the other SQL knows the target's tables by their present names."""
    rows = [row for row in store.tables() if row.state != TableState.INIT or row.resync]
    # Without a stored definition, a link on the target is taken for a copy of one that the publisher had.
    standalone = {oid for oid, stored in definitions.items() if not stored.definition.had_parent}
    layouts = _Layouts(source, store.connection, StoredSettings.load(store.subscription().settings))
    removed = (each for row in rows if row.source_oid not in standalone for each in layouts.removed_link(row))
    added = (each for row in rows if row.published for each in layouts.added_link(row))
    return [*removed, *added, *layouts.renamings(rows)]


class _Layouts:
    def __init__(self, source: Connection, target: Connection, settings: StoredSettings) -> None:
        self._source, self._target, self._settings = source, target, settings
        self._on_publisher = table_names(source)
        self._on_target = {name: oid for oid, name in table_names(target).items()}
        self._counterparts = {settings.rename(name): name for name in self._on_publisher.values()}
        self._sent, self._stored = read_inheritance(source), read_inheritance(target)

    def renamings(self, rows: list[StoredTable]) -> Iterator[LayoutDifference]:
        """In an order that works where one table has taken another's name."""
        rename, taken = self._settings.rename, set(self._on_target)
        moves = {
            row.source_oid: (old, new)
            for row in rows
            if (old := TableName(row.schema_name, row.table_name))
            != (new := self._on_publisher.get(row.source_oid, old))
            and row.published
            and old not in self._settings.table_map  # its name on the target is the user's choice
        }
        while ready := [oid for oid, (old, new) in moves.items() if rename(old) in taken and rename(new) not in taken]:
            old, new = moves.pop(ready[0])
            taken ^= {rename(old), rename(new)}
            cause = f"{old} was renamed to {new}, and the target still calls it {rename(old)}"
            yield LayoutDifference(new, ready[0], cause, renaming_sql(rename(old), rename(new)))

    def removed_link(self, row: StoredTable) -> Iterator[LayoutDifference]:
        """A partition that is published by itself, and then dropped or detached, stays in the target's parent."""
        name = self._target_name(row)
        present = self._on_publisher.get(row.source_oid) or self._counterparts.get(name)
        ancestors = self._sent.ancestors(present) if present else []
        for link in self._stored.links_above(name):
            parent = self._counterparts.get(link.parent)
            if parent and parent not in ancestors:
                if self._may_have_rows(name):
                    kind = "partition" if link.is_partition else "child"
                    cause = f"the {kind} {link.child} was dropped or detached, but its rows are still in the target's"
                    cause += f" {link.parent}"
                    yield LayoutDifference(parent, row.source_oid, cause, link.removal_sql)
                return

    def added_link(self, row: StoredTable) -> Iterator[LayoutDifference]:
        """The rows of a partition that stands alone on the target are not in the parent there."""
        name, present = self._target_name(row), self._on_publisher.get(row.source_oid)
        link = next(iter(self._sent.links_above(present)), None) if present else None
        if not (link and link.is_partition and name in self._on_target) or self._stored.links_above(name):
            return
        parent = self._settings.rename(link.parent)
        if self._target.rows(_IS_PARTITIONED, self._on_target.get(parent, 0)) and self._may_have_rows(name):
            with in_utc(self._source):
                bound = self._source.value(_BOUND, row.source_oid)
            cause = f"{link.child} is a partition of {link.parent}, and the target has not attached it"
            sql = f"ALTER TABLE {quote(*parent)} ATTACH PARTITION {quote(*name)} {bound};"
            yield LayoutDifference(link.parent, row.source_oid, cause, sql)

    def _target_name(self, row: StoredTable) -> TableName:
        return self._settings.rename(TableName(row.schema_name, row.table_name))

    def _may_have_rows(self, table: TableName) -> bool:
        return probe(self._target, f"SELECT EXISTS (SELECT FROM {quote(*table)})") is not False
