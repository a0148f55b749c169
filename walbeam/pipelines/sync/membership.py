"""Keeps the stored list of tables in step with the publications, and refuses a table that has missed changes."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from walbeam.errors import PrerequisiteError
from walbeam.io.postgres.catalog import TableName, describe_tables
from walbeam.io.postgres.connections import Connection
from walbeam.io.prerequisites.problem import resync_command
from walbeam.io.source.publications import PublishedTable
from walbeam.io.state.shared_tables import other_subscriptions
from walbeam.io.state.store import UNCOPIED, Store, StoredTable, TableState
from walbeam.io.state.stored_settings import StoredSettings

__all__ = ["Successors", "describe_gaps", "new_row", "reconcile", "resync_command", "resync_refusals", "some_of"]

log = logging.getLogger(__name__)


def new_row(table: PublishedTable, state: TableState = TableState.INIT) -> dict[str, Any]:
    terms = {"membership": list(table.membership), "selection": table.selection, "partitions": table.partitions}
    return {"source_oid": table.oid, "state": state, **_name(table), **terms}


def _name(table: PublishedTable) -> dict[str, Any]:
    return {"schema_name": table.schema, "table_name": table.name}


class Successors:
    """Finds the published tables that would write to a stored table's rows: by its name, or as its root or leaves."""

    def __init__(self, tables: Iterable[PublishedTable]) -> None:
        self._by_claim: dict[object, list[PublishedTable]] = defaultdict(list)
        for table in tables:
            for claim in ((table.schema, table.name), *table.relatives):
                self._by_claim[claim].append(table)

    def of(self, row: StoredTable) -> list[PublishedTable]:
        return self._by_claim[row.schema_name, row.table_name] + self._by_claim[row.source_oid]


def _judge_renamings(
    target: Connection, rows: list[tuple[StoredTable, PublishedTable]], rename: Callable[[TableName], TableName]
) -> tuple[set[int], set[int]]:
    """Give the renamed tables that the target has renamed too, and those of which its names do not tell.

    That the target has a table of the new name is not enough: it may be another one, as when two are swapped.
    """
    moves = {
        row.source_oid: (
            rename(TableName(row.schema_name, row.table_name)),
            rename(TableName(table.schema, table.name)),
        )
        for row, table in rows
        if (row.schema_name, row.table_name) != (table.schema, table.name)
    }
    present = describe_tables(target, list({name for move in moves.values() for name in move})) if moves else {}
    forward, backward = dict(moves.values()), {new: old for old, new in moves.values()}

    def ends_absent(name: TableName, steps: dict[TableName, TableName]) -> bool:
        """Follow a chain of tables that have taken each other's names. It may be a circle."""
        for _ in steps:
            name = steps.get(name, name)
        return name not in present

    arrived = {oid: move for oid, move in moves.items() if move[1] in present}
    followed = {oid for oid, (old, new) in arrived.items() if old == new or ends_absent(old, backward)}
    return followed, {oid for oid, (_, new) in arrived.items() if oid not in followed and not ends_absent(new, forward)}


def some_of(labels: list[str]) -> str:
    return ", ".join(labels[:5]) + ", ..." * (len(labels) > 5)


def resync_refusals(store: Store, rows: list[StoredTable]) -> dict[int, str]:
    """By the publisher's OID, why these tables must not be emptied: other subscriptions have rows in them."""
    rename = StoredSettings.load(store.subscription().settings).rename
    names = {row.source_oid: rename(TableName(row.schema_name, row.table_name)) for row in rows}
    shared = other_subscriptions(store, names.values())
    return {
        oid: f"The target's table {name} is also fed by the subscription {', '.join(shared[name])}, whose rows a "
        "resync would delete. Correct the rows that `walbeam verify` names. Or start this subscription over: "
        "`walbeam drop`, delete its rows on the target, and `walbeam run`."
        for oid, name in names.items()
        if name in shared
    }


def _cancel_unsafe_resyncs(store: Store) -> None:
    """Another subscription may have begun to feed a table since its resync was asked for."""
    asked = [row for row in store.tables() if row.resync and row.state != TableState.INIT]
    for oid, refusal in resync_refusals(store, asked).items():
        log.error("A resync is cancelled. %s", refusal)
        store.update_tables([oid], resync=False)


class _Survey:
    """How the stored tables stand to the published ones."""

    def __init__(self, store: Store, published: list[PublishedTable], rename: Callable[[TableName], TableName]) -> None:
        self.by_oid = {table.oid: table for table in published}
        self.stored = store.tables()
        known = {row.source_oid for row in self.stored}
        self.successors = Successors(table for table in published if table.oid not in known)
        pairs = [(row, self.by_oid[row.source_oid]) for row in self.stored if row.source_oid in self.by_oid]
        self.followed, self.unclear = _judge_renamings(store.connection, pairs, rename)

    def gap(self, row: StoredTable, switching: bool) -> str | None:
        """Why the target's table may lack changes. One that is yet to be copied cannot."""
        if row.resync or row.state == TableState.INIT:
            return None
        if heirs := self.successors.of(row):
            if heirs[0].label == row.label:
                return "has been dropped or renamed on the publisher, and created again"
            return f"is now published through {heirs[0].label}, whose copy would repeat its rows"
        if (table := self.by_oid.get(row.source_oid)) is None:
            return None
        if row.state not in UNCOPIED and (gap := table.gap_since(row, switching)):
            return gap
        if table.oid in self.unclear:
            return f"has been renamed to {table.label}, and the target has a table of either name"
        return None

    def describe_gaps(self, switching: bool) -> str | None:
        gaps = {row.label: gap for row in self.stored if (gap := self.gap(row, switching))}
        if not gaps:
            return None
        causes = " ".join(f"The table {label} {gap}." for label, gap in list(gaps.items())[:3])
        return f"{causes} The target may lack changes. To empty and copy again, run: {resync_command(gaps)}"


def describe_gaps(
    store: Store, published: list[PublishedTable], rename: Callable[[TableName], TableName]
) -> str | None:
    """The error that `reconcile` would raise, if any."""
    return _Survey(store, published, rename).describe_gaps(switching=False)


def reconcile(
    store: Store, published: list[PublishedTable], rename: Callable[[TableName], TableName], switching: bool = False
) -> bool:
    """Tell whether a table's name has changed. `switching` says that the list of publications just has."""
    if store.resync_requests():
        _cancel_unsafe_resyncs(store)
    survey = _Survey(store, published, rename)
    if gaps := survey.describe_gaps(switching):
        raise PrerequisiteError(gaps)
    known = {row.source_oid for row in survey.stored}
    to_empty = []
    renamed = False
    with store.connection.transaction():
        for row in survey.stored:
            table = survey.by_oid.get(row.source_oid)
            if heirs := survey.successors.of(row):
                store.remove_tables([row.source_oid])
                known.remove(row.source_oid)
                # If it is still published under another name, it joins again too.
                to_empty += [row.source_oid, *(heir.oid for heir in heirs)] * row.resync
            elif table is None:
                if row.published:
                    log.info("%s is no longer published. Its rows stay.", row.label)
                    store.update_tables([row.source_oid], published=False)
                    store.void_copies([row.source_oid])
            else:
                _follow(store, row, table, table.gap_since(row, switching) is not None, switching)
                # The stored name is the one that the target knows, so it follows a renaming only once the target has.
                is_new = row.state == TableState.INIT and not row.resync
                if table.oid in survey.followed or table.oid in survey.unclear or (is_new and row.label != table.label):
                    store.update_tables([table.oid], **_name(table))
                    renamed = True
        joining = [table for table in published if table.oid not in known]
        store.add_tables(map(new_row, joining))
        store.update_tables(to_empty, resync=True)
    if joining:
        log.info("Newly published: %s.", some_of([table.label for table in joining]))
    return renamed


def _follow(store: Store, row: StoredTable, table: PublishedTable, restart_copy: bool, switching: bool) -> None:
    # The stream may still be where only an earlier reason published the table, so those are kept.
    membership = sorted({*table.membership, *([] if restart_copy or switching else row.membership)})
    if not set(table.partitions) <= set(row.partitions):
        store.update_tables([row.source_oid], partitions=sorted({*row.partitions, *table.partitions}))
    if restart_copy:
        store.void_copies([row.source_oid])
    if restart_copy or row.membership != membership:
        store.update_tables([row.source_oid], published=True, membership=membership, selection=table.selection)
