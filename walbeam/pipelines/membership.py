"""Keeps the stored list of tables in step with the publications, and refuses a table that has missed changes."""

from __future__ import annotations

import logging
import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any

from walbeam.errors import PrerequisiteError
from walbeam.io.catalog import TableName, describe_tables
from walbeam.io.publications import PublishedTable
from walbeam.io.store import UNCOPIED, Store, StoredTable, TableState

log = logging.getLogger(__name__)


def new_row(table: PublishedTable, state: TableState = TableState.INIT) -> dict[str, Any]:
    return {"source_oid": table.oid, "state": state, **_name(table), **_terms(table)}


def _name(table: PublishedTable) -> dict[str, Any]:
    return {"schema_name": table.schema, "table_name": table.name}


def _terms(table: PublishedTable) -> dict[str, Any]:
    return {"membership": list(table.membership), "selection": table.selection}


class Successors:
    """Finds the published tables that would write to a stored table's rows: by its name, or as its root or leaves."""

    def __init__(self, tables: Iterable[PublishedTable]) -> None:
        self._by_claim: dict[object, list[PublishedTable]] = defaultdict(list)
        for table in tables:
            for claim in ((table.schema, table.name), *table.relatives):
                self._by_claim[claim].append(table)

    def of(self, row: StoredTable) -> list[PublishedTable]:
        return self._by_claim[row.schema_name, row.table_name] + self._by_claim[row.source_oid]


def resync_command(labels: Collection[str]) -> str:
    return f"walbeam resync {shlex.join(labels) if len(labels) <= 3 else '--all'}"


def reconcile(
    store: Store, published: list[PublishedTable], rename: Callable[[TableName], TableName], switching: bool = False
) -> None:
    """`switching` says that the subscription has just changed its publications, which leaves no gap in itself."""
    by_oid = {table.oid: table for table in published}
    stored = store.tables()
    known = {row.source_oid for row in stored}
    successors = Successors(table for table in published if table.oid not in known)
    gaps: dict[str, str] = {}
    to_empty = []
    with store.connection.transaction():
        for row in stored:
            table = by_oid.get(row.source_oid)
            if heirs := successors.of(row):
                if row.resync or row.state == TableState.INIT:
                    store.remove_tables([row.source_oid])
                    known.remove(row.source_oid)
                    to_empty += [heir.oid for heir in heirs] * row.resync
                elif heirs[0].label == row.label:
                    gaps[row.label] = "has been dropped or renamed on the publisher, and created again"
                else:
                    gaps[row.label] = f"is now published through {heirs[0].label}, whose copy would repeat its rows"
            elif table is None:
                if row.published:
                    log.info("%s is no longer published. Its rows stay.", row.label)
                    store.update_tables([row.source_oid], published=False)
                    store.void_copies([row.source_oid])
            elif (gap := table.gap_since(row, switching)) and not row.resync and row.state not in UNCOPIED:
                gaps[row.label] = gap
            else:
                _follow(store, row, table, rename, restart_copy=gap is not None)
        if gaps:
            causes = " ".join(f"The table {label} {gap}." for label, gap in list(gaps.items())[:3])
            command = resync_command(gaps)
            raise PrerequisiteError(f"{causes} The target may lack changes. To empty and copy again, run: {command}")
        joining = [table for table in published if table.oid not in known]
        store.add_tables(map(new_row, joining))
        store.update_tables(to_empty, resync=True)
    if joining:
        log.info("Newly published: %s.", ", ".join(table.label for table in joining[:5]) + ", ..." * (len(joining) > 5))


def _follow(
    store: Store, row: StoredTable, table: PublishedTable, rename: Callable[[TableName], TableName], restart_copy: bool
) -> None:
    if restart_copy:
        store.void_copies([row.source_oid])
    if restart_copy or row.membership != list(table.membership):
        store.update_tables([row.source_oid], published=True, **_terms(table))
    # The stored name is the one that the target knows, so it follows a renaming only once the target has.
    renamed = (row.schema_name, row.table_name) != (table.schema, table.name)
    new_name = rename(TableName(table.schema, table.name))
    if renamed and (row.state == TableState.INIT or describe_tables(store.connection, [new_name])):
        store.update_tables([row.source_oid], **_name(table))
