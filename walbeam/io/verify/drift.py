"""Finds the tables that have changed on the publisher without any row being sent, as by ALTER TABLE ... USING.

Each table's definition is stored at its copy. A running `walbeam run` keeps it up to date, and stores each such change
with it, until the table is copied again or verified equal. The commands compare the stored definition with the present
one themselves, so they also see what has happened while it was down.
"""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import Connection
from walbeam.io.postgres.declared_types import DeclaredColumn, declared_columns
from walbeam.io.postgres.table_names import table_names
from walbeam.io.source.definition_changes import compare_definitions, with_agreed_types
from walbeam.io.source.publications import published_tables
from walbeam.io.source.table_definitions import read_definitions
from walbeam.io.state.followed_objects import CAPTURE
from walbeam.io.state.shared_tables import other_subscriptions
from walbeam.io.state.store import Store, StoredTable, TableState
from walbeam.io.state.stored_settings import StoredSettings
from walbeam.io.state.table_definitions import (
    ColumnDefinition,
    StoredDefinition,
    TableDefinition,
    load_definitions,
    save_definitions,
)
from walbeam.io.verify.layout import LayoutDifference, layout_differences

_SHOWN_CHANGES = 3


class Drift(NamedTuple):
    """How the subscription's tables stand. `unsent` and `unfollowed` have a text for each table's label."""

    unsent: dict[str, str]  # changes that only a new copy or an equal `verify` settles
    unfollowed: dict[str, str]  # changes of columns that the target has yet to make
    layout: list[LayoutDifference]
    definitions: dict[int, TableDefinition]  # of the copied tables as they are now, by the publisher's OID
    updates: dict[int, StoredDefinition]  # the stored definitions that are out of date, as they should be now

    def to_follow(self) -> dict[str, str]:
        """The changes that SQL on the target settles."""
        layout = [(str(each.table), f"{each.sentence} Run on the target: {each.sql}") for each in self.layout]
        return merge_texts(layout, self.unfollowed.items())

    def by_table(self) -> dict[str, str]:
        return merge_texts(self.to_follow().items(), self.unsent.items())


def merge_texts(*labelled_texts: Iterable[tuple[str, str]]) -> dict[str, str]:
    texts = defaultdict(list)
    for label, text in chain(*labelled_texts):
        texts[label].append(text)
    return {label: " ".join(dict.fromkeys(texts[label])) for label in sorted(texts)}


def drifted_tables(source: Connection, store: Store) -> dict[str, str]:
    """For each such table's label: what changed without sending rows, and how to mend it. Stores nothing."""
    return find_drift(source, store).by_table()


def find_drift(source: Connection, store: Store) -> Drift:
    if CAPTURE in store.subscription().settings:  # the stream follows each change, and has tables copied again
        return Drift({}, {}, [], {}, {})
    # Loaded first: a definition that is stored later is newer than the publisher's snapshot below.
    stored, settled = load_definitions(store), _settled_tables(store)
    on_target = _target_columns(store, settled)
    changes, unfollowed, definitions, updates = {}, {}, {}, {}
    with _snapshot(source):
        present = _present_definitions(source, store, {row.source_oid for row in settled})
        layout = layout_differences(source, store, stored)
        for row in (row for row in settled if row.source_oid in present):
            oid = row.source_oid
            before = stored.get(oid) or StoredDefinition(present[oid], [])
            now, new_changes, certain = compare_definitions(source, before.definition, present[oid], on_target[oid])
            definitions[oid] = now
            changes[oid] = list(dict.fromkeys([*before.changes, *new_changes, *_doubled_columns(now, on_target[oid])]))
            if on_target[oid] and (lacking := list(_unfollowed_columns(now, on_target[oid]))):
                unfollowed[row.label] = f"On the publisher, {_some(lacking)}. `walbeam check` gives the target's SQL."
            is_same = now._replace(horizon=before.definition.horizon) == before.definition
            if certain and not (oid in stored and is_same and changes[oid] == before.changes):
                updates[oid] = StoredDefinition(now, changes[oid], before.revision)
    return Drift(_explain(store, settled, changes), unfollowed, layout, definitions, updates)


def recorded_drift(store: Store) -> dict[str, str]:
    """Like `drifted_tables`, without the publisher: the unsent changes that `walbeam run` has seen."""
    changes = {oid: stored.changes for oid, stored in load_definitions(store, changed_only=True).items()}
    return _explain(store, _settled_tables(store), changes) if changes else {}


def start_afresh(source: Connection, store: Store, oids: Collection[int], verified: bool = False) -> None:
    """Note that the target's rows of these tables are those that `source` sees: `verified`, or about to be copied."""
    rows = [row for row in store.tables() if row.source_oid in oids]
    with _snapshot(source):
        present = _present_definitions(source, store, oids)
    fresh = {oid: StoredDefinition(now, []) for oid, now in present.items()}
    if stored := load_definitions(store, oids):
        on_target = _target_columns(store, rows)
        for oid in stored.keys() & present.keys() & on_target.keys():
            now = with_agreed_types(stored[oid].definition, present[oid], on_target[oid])
            rounded = [] if verified else [c.name for c in now.columns if _is_outgrown(c, on_target[oid])]
            fresh[oid] = StoredDefinition(now, [f"the column {name} was widened before the copy" for name in rounded])
    save_definitions(store, fresh, overwrite=True)


def _settled_tables(store: Store) -> list[StoredTable]:
    """Those that are not about to be copied."""
    return [row for row in store.tables() if row.published and row.state != TableState.INIT and not row.resync]


@contextmanager
def _snapshot(source: Connection) -> Iterator[None]:
    """A connection that is in a snapshot already stays in it."""
    if source.info.transaction_status:
        yield
        return
    with source.transaction():
        source.run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        yield


def _present_definitions(source: Connection, store: Store, oids: Collection[int]) -> dict[int, TableDefinition]:
    tables = published_tables(source, store.subscription().publications)
    return read_definitions(source, [table for table in tables if table.oid in oids])


def _target_names(store: Store, rows: list[StoredTable]) -> dict[int, TableName]:
    rename = StoredSettings.load(store.subscription().settings).rename
    return {row.source_oid: rename(TableName(row.schema_name, row.table_name)) for row in rows}


def _target_columns(store: Store, rows: list[StoredTable]) -> dict[int, dict[str, DeclaredColumn]]:
    """By the publisher's OID. A table that the target lacks has no columns."""
    by_name = {name: oid for oid, name in table_names(store.connection).items()}
    target_oids = {oid: by_name.get(name, 0) for oid, name in _target_names(store, rows).items()}
    columns = declared_columns(store.connection, target_oids.values())
    return {oid: columns[target_oid] for oid, target_oid in target_oids.items()}


def _is_outgrown(column: ColumnDefinition, on_target: Mapping[str, DeclaredColumn]) -> bool:
    return column.name in on_target and column.has_outgrown(on_target[column.name].type)


def _unfollowed_columns(definition: TableDefinition, on_target: Mapping[str, DeclaredColumn]) -> Iterator[str]:
    for column in definition.columns:
        if column.name in on_target:
            if _is_outgrown(column, on_target):
                yield f"the column {column.name} was widened to {column.type.sql}"
        elif column.awaited:
            yield f"the column {column.name} was added"
        elif column.former_names:
            yield f"the column {column.former_names[-1]} was renamed to {column.name}"


def _doubled_columns(definition: TableDefinition, on_target: Mapping[str, DeclaredColumn]) -> Iterator[str]:
    """A renamed column that the target has added anew is empty there."""
    published = {column.name for column in definition.columns}
    for column in definition.columns:
        stale = [name for name in column.former_names if name in on_target and name not in published]
        if stale and column.name in on_target:
            yield f"the column {stale[0]} was renamed to {column.name}, and the target has both"


def _explain(store: Store, rows: list[StoredTable], changes: Mapping[int, list[str]]) -> dict[str, str]:
    rows = [row for row in rows if changes.get(row.source_oid)]
    names = _target_names(store, rows)
    shared = other_subscriptions(store, names.values()) if rows else {}
    explained = {}
    for row in rows:
        table = shlex.quote(row.label)
        repair = "correct its rows on the target" if names[row.source_oid] in shared else f"`walbeam resync {table}`"
        explained[row.label] = (
            f"On the publisher, {_some(changes[row.source_oid])}, which sends no rows. "
            f"Run `walbeam verify {table}`, and if the table differs, {repair}."
        )
    return explained


def _some(changes: list[str]) -> str:
    more = len(changes) - _SHOWN_CHANGES
    return " and ".join(changes[:_SHOWN_CHANGES]) + f" (and {more} more changes)" * (more > 0)
