"""The part of a cutover that brings what the stream never sends, for a subscription with `--copy-schema`."""

from __future__ import annotations

import threading
from collections import Counter
from contextlib import closing

import psycopg

from walbeam.errors import PrerequisiteError
from walbeam.io.postgres.advisory_locks import holding_lock
from walbeam.io.postgres.connections import Connection, describe
from walbeam.io.schema.builtin_grants import move_builtin_grants
from walbeam.io.schema.database_settings import move_settings
from walbeam.io.schema.derived import refresh_views
from walbeam.io.schema.large_objects import large_object_stamps, move_large_objects
from walbeam.io.schema.remainder import Remainder
from walbeam.io.schema.unsent_rows import UnsentTable, move_rows, unsent_tables
from walbeam.io.source.publications import PublishedTable
from walbeam.io.state import lock_ids
from walbeam.io.state.lease import connect_writer
from walbeam.io.state.store import Store
from walbeam.io.state.stored_settings import read_settings
from walbeam.options import Subscription
from walbeam.pipelines.sync.membership import some_of


class WholeDatabase:
    def __init__(
        self, subscription: Subscription, source: Connection, store: Store, published: list[PublishedTable]
    ) -> None:
        self.brought: Counter[str] = Counter()
        self.lacking: list[str] = []  # what the target would not take
        self.clashes: list[str] = []  # what has changed on both sides
        self.remainder = Remainder(subscription.source, store, published, threading.Event())
        self._subscription, self._source, self._store = subscription, source, store
        self._has_step = bool(read_settings(store).step)  # which might mask what these would bring unchanged
        self._tables: dict[UnsentTable, str] = {}
        self._large_objects: dict[int, str] = {}

    def close(self) -> None:
        self.remainder.close()

    @property
    def table_oids(self) -> list[int]:
        """Of the tables that `bring` has read."""
        return [table.oid for table in self._tables]

    def bring(self) -> None:
        """All that leaves the stream able to go on, should the publisher still be in use."""
        self.brought["definitions"] += self.remainder.create(on_existing_tables=True)
        self.lacking += self.remainder.alter(sequences=True)  # their next values depend on their strides and limits
        if self._has_step:
            return
        subscription = self._subscription
        try:
            with (
                holding_lock(self._store.connection, lock_ids.CONTENTS_MOVE),
                closing(connect_writer(subscription.target, subscription.name, "cutover")) as writer,
            ):
                self._bring_contents(Store(writer, subscription.name))
        except psycopg.errors.InsufficientPrivilege as error:
            raise PrerequisiteError(f"{describe(error)}. `walbeam check` lists the grants.") from None

    def signs_of_writes(self) -> list[str]:
        if self._has_step:
            return []
        signs = [
            f"{table.name} was changed" for table, stamp in self._tables.items() if table.stamp(self._source) != stamp
        ]
        is_changed = large_object_stamps(self._source, self.remainder.scope) != self._large_objects
        return signs[:3] + ["a large object was changed"] * is_changed

    def finish(self) -> None:
        """For when the publisher's writes have ended."""
        self.lacking += self.remainder.alter(sequences=False)
        if self.remainder.drop():  # it may have been in the way of its successor
            self.brought["definitions"] += self.remainder.create(on_existing_tables=True)
        self.lacking += self.remainder.align()
        if self.remainder.scope.is_whole:
            self.lacking += move_builtin_grants(self._source, self._store, self.remainder.privileges.roles)
        self.brought["definitions"] += self.remainder.create_last()

    def _bring_contents(self, writer: Store) -> None:
        source, scope = self._source, self.remainder.scope
        self._tables = {table: table.stamp(source) for table in unsent_tables(source, scope)}
        copied, kept = move_rows(source, writer, self._tables)
        self.brought["unpublished tables"] = copied
        self.clashes += [
            f"{name} has other rows on the target. To get the publisher's, empty it there." for name in kept
        ]

        self._large_objects = large_object_stamps(source, scope)
        moves = move_large_objects(source, self._store, self.remainder.privileges, self._large_objects)
        self.brought["large objects"] = moves.copied
        if moves.kept:
            oids = some_of([str(oid) for oid in moves.kept])
            self.clashes.append(
                f"These large objects differ on the target: {oids}. To get the publisher's, lo_unlink them there."
            )

        if scope.is_whole:
            self.brought["settings"] = move_settings(source, self._store)
        progress = writer.progress()
        arrived = repr(
            (progress and progress.changes, [row.attempt for row in writer.tables()], [*self._tables.values()])
        )
        self.brought["materialized views"], failures = refresh_views(source, writer, scope, arrived)
        self.lacking += failures
