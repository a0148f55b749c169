"""Decides which unfinished copies can go on under a new snapshot.

A row that has not changed keeps its ctid, and so its range. The publisher's log names the keys of all other rows. So
the finished ranges can be brought to the new snapshot (see `refresh`), unless rows may have changed or moved with no
word of it in the log. That is ruled out by comparing the table's *shape* in the two snapshots: its files, its columns
on both servers, and the publications that send it.
"""

from __future__ import annotations

import json
import logging
import threading
from dataclasses import replace

import psycopg

from walbeam.errors import WalbeamError
from walbeam.io.copy.changed_keys import ChangedKeys, collect_changed_keys
from walbeam.io.copy.keys import find_key
from walbeam.io.copy.ranges import TableCopy
from walbeam.io.copy.refresh import Refresh
from walbeam.io.postgres.catalog import TargetTable
from walbeam.io.postgres.connections import Connection, UnreachableError, describe, is_transient
from walbeam.io.state.copy_progress import CopyProgress, Layout, Shape, layouts
from walbeam.io.state.shared_tables import other_subscriptions
from walbeam.io.state.store import Store, StoredSubscription
from walbeam.options import Subscription

log = logging.getLogger(__name__)
_COLUMNS = """
    SELECT concat_ws(' ', attrelid, attnum, attname, atttypid, atttypmod) FROM pg_attribute
    WHERE attrelid = $1::oid AND attname = ANY ($2::name[]) ORDER BY attnum"""
# A partition that has been detached and attached again has a new row in pg_inherits.
_FILES = """
    SELECT oid::text, concat_ws(' ', relfilenode, (SELECT min(xmin::text) FROM pg_inherits WHERE inhrelid = c.oid))
    FROM pg_class c WHERE oid = ANY ($1::oid[])"""
_DIFFERENCES = {
    "timeline": "the publisher has moved to another timeline",
    "publications": "its publications have been altered",
    "source_columns": "its columns have been altered on the publisher",
    "target_columns": "its columns have been altered on the target",
}


class Resumer:
    """For one round of copies. `source` is in the round's snapshot, which is at `lsn`."""

    def __init__(
        self, subscription: Subscription, stored: StoredSubscription, source: Connection, store: Store, lsn: int
    ) -> None:
        self._subscription = subscription
        self._stored = stored
        self._source = source
        self._store = store
        self._lsn = lsn

    def shape_of(self, copy: TableCopy, target: TargetTable) -> Shape | None:
        """None for a copy that could never resume."""
        table = copy.table
        if copy.ranges == 1 or not table.sends_all_changes or table.all_leaves != table.leaves:
            return None
        names = [column.name for column in table.columns]
        shape = {
            "timeline": self._stored.timeline,
            "publications": [table.membership, table.selection, table.publication_versions],
            "source_columns": self._source.rows(_COLUMNS, table.oid, names),
            "target_columns": self._store.connection.rows(_COLUMNS, target.oid, names),
            "files": dict(self._source.rows(_FILES, [table.oid, *table.relatives])),
        }
        as_stored: Shape = json.loads(json.dumps(shape))
        return as_stored

    def resume(self, unfinished: list[tuple[TableCopy, TargetTable]], stop: threading.Event) -> dict[int, TableCopy]:
        """Give a new plan for each copy that can go on, by the table's OID. The others must start again."""
        if not unfinished:
            return {}
        stored_layouts = layouts(self._store.connection, self._store.name)
        shared = other_subscriptions(self._store, [target.name for _, target in unfinished])
        obstacles: dict[int, str | None] = {}
        changed: dict[int, ChangedKeys] = {}
        for copy, target in unfinished:
            oid, layout = copy.table.oid, stored_layouts.get(copy.table.oid)
            obstacles[oid] = "another subscription writes to it" if shared.get(target.name) else _obstacle(copy, layout)
            if layout and not obstacles[oid]:
                changed[oid] = self._prepare_keys(copy, target, layout)
        self._collect(list(changed.values()), stop)
        resumed = {}
        for copy, _ in unfinished:
            oid, label = copy.table.oid, copy.table.label
            if obstacle := obstacles[oid] or changed[oid].obstacle:
                log.info("The copy of %s starts again: %s.", label, obstacle)
                continue
            layout, keys = stored_layouts[oid], changed[oid]
            new_leaves = tuple(leaf for leaf in copy.table.leaves if str(leaf) not in layout.shape["files"])
            refresh = Refresh(tuple(layout.finished), keys.key if keys.changes else (), keys.longest_key, new_leaves)
            resumed[oid] = replace(copy, pages=layout.pages, ranges=layout.ranges, refresh=refresh)
            counts = (len(layout.finished), layout.ranges, keys.changes)
            log.info("Resuming the copy of %s after %d of %d ranges. Changes since: %d.", label, *counts)
        return resumed

    def _prepare_keys(self, copy: TableCopy, target: TargetTable, layout: Layout) -> ChangedKeys:
        connection = self._store.connection
        progress = CopyProgress(connection, self._store.name, copy.table.oid, copy.attempt)
        progress.forget_earlier_keys()
        any_text = all(side.info.parameter_status("server_encoding") == "UTF8" for side in (self._source, connection))
        key = find_key(self._source, copy.table, connection, target)
        return ChangedKeys(copy.table, key, layout.lsn, progress, any_text)

    def _collect(self, tables: list[ChangedKeys], stop: threading.Event) -> None:
        try:
            if tables:
                collect_changed_keys(self._subscription, self._stored, self._source, tables, self._lsn, stop)
        except (WalbeamError, psycopg.Error) as error:
            if is_transient(error) and not isinstance(error, UnreachableError):
                raise
            self._source.run("SELECT")  # raises if the publisher is away, and not just out of WAL senders
            for table in tables:
                table.obstacle = f"the changes since its snapshot cannot be read ({describe(error).rstrip('.')})"


def _obstacle(copy: TableCopy, layout: Layout | None) -> str | None:
    if copy.shape is None:
        return "it has a step, a change log or a single range, or not all its changes are published"
    if layout is None:
        return "its earlier attempt has left nothing to resume from"
    if difference := next(
        (text for part, text in _DIFFERENCES.items() if layout.shape[part] != copy.shape[part]), None
    ):
        return difference
    if not layout.shape["files"].items() <= copy.shape["files"].items():  # a partition may be added
        return "it has been rewritten or truncated on the publisher, or has lost a partition"
    return None
