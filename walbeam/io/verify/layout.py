"""Finds where the target's tables are named or nested otherwise than the publisher's. Rows alone do not show that."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import Connection, quote
from walbeam.io.postgres.inheritance import read_inheritance
from walbeam.io.postgres.probes import probe
from walbeam.io.postgres.table_names import renaming_sql, table_names
from walbeam.io.state.store import Store, StoredTable, TableState
from walbeam.io.state.stored_settings import StoredSettings
from walbeam.io.state.table_definitions import StoredDefinition


class LayoutDifference(NamedTuple):
    label: str  # of the publisher's table that reads otherwise on the target
    source_oid: int  # of the subscribed table that causes it
    cause: str
    sql: str  # mends it on the target


def layout_differences(
    source: Connection, store: Store, rows: Sequence[StoredTable], definitions: Mapping[int, StoredDefinition]
) -> list[LayoutDifference]:
    settings = StoredSettings.load(store.subscription().settings)
    on_publisher = table_names(source)
    copied = [row for row in rows if row.state != TableState.INIT or row.resync]
    renamings = _renamings(store.connection, settings, on_publisher, copied)
    # Without a stored definition, the target's link is taken for a copy of one that the publisher had.
    children = [r for r in copied if r.source_oid not in definitions or definitions[r.source_oid].definition.had_parent]
    return list(
        dict.fromkeys([*renamings, *_removed_links(source, store.connection, settings, on_publisher, children)])
    )


def _renamings(
    target: Connection, settings: StoredSettings, on_publisher: dict[int, TableName], rows: list[StoredTable]
) -> Iterator[LayoutDifference]:
    moves = [
        (row, old, new)
        for row in rows
        if (old := TableName(row.schema_name, row.table_name)) != (new := on_publisher.get(row.source_oid, old))
        and row.published
        and old not in settings.table_map  # its name on the target is the user's choice
    ]
    on_target = set(table_names(target).values()) if moves else set()
    for row, old, new in moves:
        present, wanted = settings.rename(old), settings.rename(new)
        if present in on_target and wanted not in on_target:
            cause = f"it was renamed from {old}, and the target still calls it {present}"
            yield LayoutDifference(str(new), row.source_oid, cause, renaming_sql(present, wanted))


def _removed_links(
    source: Connection,
    target: Connection,
    settings: StoredSettings,
    on_publisher: dict[int, TableName],
    rows: list[StoredTable],
) -> Iterator[LayoutDifference]:
    """A partition that is published by itself and then dropped or detached leaves its rows in the target's parent."""
    if not rows:
        return
    sent, stored = read_inheritance(source), read_inheritance(target)
    counterparts = {settings.rename(name): name for name in on_publisher.values()}
    for row in rows:
        name = settings.rename(TableName(row.schema_name, row.table_name))
        present = on_publisher.get(row.source_oid) or counterparts.get(name)
        ancestors = sent.ancestors(present) if present else []
        for link in stored.links_above(name):
            parent = counterparts.get(link.parent)
            if parent and parent not in ancestors:
                if probe(target, f"SELECT EXISTS (SELECT FROM {quote(*name)})") is not False:
                    kind = "partition" if link.is_partition else "child"
                    cause = f"its {kind} {link.child} was dropped or detached, and the target still has its rows"
                    yield LayoutDifference(str(parent), row.source_oid, cause, link.removal_sql)
                break
