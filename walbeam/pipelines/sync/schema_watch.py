"""With --follow-ddl, the stream keeps the target's definitions at its own position, and the publisher's are ahead.

So whatever acts on the publisher's present catalog must wait until the stream has got that far: a table's copy, and the
comparison of the subscribed tables with the publications.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from walbeam.errors import PrerequisiteError, TransientError
from walbeam.io.copy.ranges import enter_snapshot
from walbeam.io.ddl import capture
from walbeam.io.ddl.creation import create_at_position
from walbeam.io.postgres.catalog import TableName, describe_tables
from walbeam.io.postgres.connections import Interrupted, connect, is_transient
from walbeam.io.prerequisites import require
from walbeam.io.prerequisites.schema_changes import schema_change_problems
from walbeam.io.schema.definitions import create_tables
from walbeam.io.schema.remainder import Remainder
from walbeam.io.source import publications, slots
from walbeam.io.source.publications import PublishedTable
from walbeam.io.source.slots import Export
from walbeam.io.state.followed_objects import CAPTURE, FollowedObjects
from walbeam.io.state.store import Store, StoredTable, TableState
from walbeam.io.verify.drift import drifted_tables
from walbeam.pipelines.sync.membership import new_row

if TYPE_CHECKING:  # `check` uses this module too, and starts faster without these
    from walbeam.pipelines.context import Context
    from walbeam.pipelines.follow.main_stream import MainStream

_POLL_S = 0.05


class SchemaWatch:
    """Belongs to the supervising thread. Without --follow-ddl it permits everything."""

    def __init__(self, context: Context, export: Export | None) -> None:
        self._context = context
        self._follows = bool(context.options.follow_ddl)
        self._seen: tuple[object, int] | None = None  # the publisher's tables, and a position after they were so
        # `--until now` includes the tables that have joined the publications by now.
        self.pending = self._follows and context.options.until == "now"
        if self._follows and CAPTURE not in context.stored.settings:
            self._begin(export)
        elif not self._follows and CAPTURE in context.stored.settings:
            capture.uninstall(context.source, context.store.name)
            context.store.update_settings({CAPTURE: None})
            FollowedObjects(context.store).clear()

    def is_waiting(self, main_stream: MainStream) -> bool:
        return self._seen is not None and main_stream.position < self._seen[1]

    def is_due(self, main_stream: MainStream) -> bool:
        """Whether the end of the process waits for nothing but another look at the tables."""
        return self.pending and not self.is_waiting(main_stream)

    def check_triggers(self) -> None:
        if self._follows:
            capture.require_same_triggers(self._context.source, self._context.stored.settings[CAPTURE]["stamp"])

    def is_level(self, fingerprint: object) -> bool:
        """Whether the stream has seen the tables as `context.published` has them. That lasts for this transaction."""
        if not self._follows:
            return True
        context, seen, self._seen = self._context, self._seen, None
        is_still = (
            FollowedObjects(context.store).lock(exclusive=True, wait=False)
            and publications.fingerprint(context.source) == fingerprint
        )
        is_same = has_same_tables(context.store, context.published)
        is_level = is_still and (is_same or (seen is not None and seen[0] == fingerprint))
        self.pending &= not is_level and seen is None
        if not is_level:
            self._seen = fingerprint, slots.now_lsn(context.source)
        return is_level

    def _begin(self, export: Export | None) -> None:
        """Store the definitions that the first schema change will be compared with."""
        context, store = self._context, self._context.store
        if not export and (drifted := drifted_tables(context.source, store)):
            label, text = next(iter(drifted.items()))
            raise PrerequisiteError(f"--follow-ddl must start from equal definitions, but {label} has changed. {text}")
        require(schema_change_problems(context.source, context.options))
        capture.install(context.source, store.name)
        stamp, stored = capture.trigger_stamp(context.source), FollowedObjects(store)
        with closing(connect(context.subscription.source, "publisher", "schema")) as source:
            since = 0 if export else slots.now_lsn(source)
            if export:
                enter_snapshot(source, export.snapshot.name)
            published = publications.published_tables(source, context.stored.publications)
            with store.connection.transaction():
                if export:
                    self._correct_tables(published)
                stored.clear()
                for objects in capture.read_all_facts(source):
                    stored.save(facts.as_stored() for facts in objects)
        if context.options.copy_schema:
            self._copy_schema(published)
        store.update_settings({CAPTURE: {"stamp": stamp, "since": since}})
        context.stored = store.subscription()

    def _correct_tables(self, published: list[PublishedTable]) -> None:
        """The tables were listed before the slot was made, so the stream will not tell what has changed in between."""
        store, state = self._context.store, TableState.INIT if self._context.options.copy_data else TableState.READY
        if not has_same_tables(store, published):
            store.remove_tables(row.source_oid for row in store.tables())
            store.add_tables(new_row(table, state) for table in published)

    def _copy_schema(self, published: list[PublishedTable]) -> None:
        """Create everything at once. Later, the publisher's definitions would be ahead of the stream."""
        context, stop = self._context, threading.Event()
        names = {table.oid: TableName(table.schema, table.name) for table in published}
        with closing(connect(context.subscription.target, "target", "schema")) as target:
            store, present = Store(target, context.store.name), describe_tables(target, list(names.values()))
            uncopied = {row.source_oid for row in store.unsettled_tables()}
            wanted = {oid for oid, name in names.items() if name not in present and context.rename(name) == name}
            missing = [table for table in published if table.oid in wanted & uncopied]

            def dump() -> bool:
                failures = create_tables(context.subscription, store, missing, published, stop)
                with closing(Remainder(context.subscription.source, store, published, stop)) as remainder:
                    remainder.create(on_existing_tables=False)
                return not any(map(is_transient, failures.values()))  # a table's copy reports any other failure

            _create(context, store, _members(missing), True, dump)


def create_missing(
    context: Context,
    store: Store,
    missing: list[PublishedTable],
    published: list[PublishedTable],
    stop: threading.Event,
) -> dict[int, Exception]:
    """For a copy. Give the cause for each table that could not be created."""
    failures: dict[int, Exception] = {}

    def dump() -> bool:
        failures.update(create_tables(context.subscription, store, missing, published, stop))
        return not any(map(is_transient, failures.values()))

    if not context.options.follow_ddl:
        dump()
    elif missing:
        changed = TransientError("its definition has just changed")
        _create(context, store, _members(missing), False, dump)
        return {table.oid: failures.get(table.oid, changed) for table in missing}
    return failures


def _members(tables: list[PublishedTable]) -> set[int]:
    return {oid for table in tables for oid in (table.oid, *table.all_leaves)}


def _create(context: Context, store: Store, tables: set[int], everything: bool, dump: Callable[[], bool]) -> None:
    def attempt() -> bool:
        with suppress(TransientError):  # as when pg_dump meets a table that has just been renamed
            return dump()
        return False

    store.connection.prepare_threshold = None  # psycopg would deallocate what `StatementPipeline` prepares
    with closing(connect(context.subscription.source, "publisher", "schema")) as source:
        create_at_position(context.following(source), source, store, tables, everything, attempt)


def has_same_tables(store: Store, published: list[PublishedTable]) -> bool:
    stored = {(row.source_oid, row.label) for row in store.tables() if row.published}
    return stored == {(table.oid, table.label) for table in published}


def await_stream(
    context: Context, store: Store, lsn: int, tables: list[StoredTable], stop: threading.Event
) -> list[StoredTable]:
    """Hold copies back until the target has the definitions of their snapshot. Give those that are not void by then."""
    if not context.options.follow_ddl or store.position() >= lsn:
        return tables
    context.awaits_stream.add(lsn)
    try:
        with closing(connect(context.subscription.source, "publisher", "copy", stop=stop)) as source:
            slots.now_lsn(source)  # so that the log is flushed that far
        context.wake.set()
        while True:
            has_arrived = store.position() >= lsn
            attempts = {row.source_oid: row.attempt for row in store.unsettled_tables()}
            tables = [row for row in tables if attempts.get(row.source_oid) == row.attempt]
            if not tables:
                raise TransientError("a later copy has taken over")
            if has_arrived:
                return tables
            if stop.wait(_POLL_S):
                raise Interrupted("stopped")
    finally:
        context.awaits_stream.discard(lsn)
