"""Repeats schema changes in a writer's open transaction, and tells a stream which tables it has as a result."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import psycopg

from walbeam.io.ddl.changes import Following, SchemaChange, parse
from walbeam.io.ddl.convergence import Convergence
from walbeam.io.ddl.drops import drop
from walbeam.io.ddl.execution import Obstacle
from walbeam.io.ddl.scope import Scope
from walbeam.io.ddl.tables import is_current
from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import Connection, describe, is_transient
from walbeam.io.postgres.pipeline_mode import StatementPipeline
from walbeam.io.state.followed_objects import FollowedObjects
from walbeam.io.state.store import Store
from walbeam.io.target.mapping import refusal

# The publisher has printed the definitions under these. A writer's own planner settings would slow validations down.
_SETTINGS = {"TimeZone": "UTC", "check_function_bodies": "off", "enable_seqscan": "on"}
_SET = """
    SELECT name, current_setting(name), set_config(name, value, true)
    FROM unnest($1::text[], $2::text[]) s(name, value)"""


@contextmanager
def in_ddl_settings(target: Connection) -> Iterator[None]:
    """After an error, the rollback restores them."""
    before = target.rows(_SET, list(_SETTINGS), list(_SETTINGS.values()))
    yield
    target.rows(_SET, [name for name, *_ in before], [value for _, value, _ in before])


class SchemaFollower:
    """One for each stream. `is_main` is False for a catch-up, which never spans a change of its tables."""

    def __init__(self, terms: Following, is_main: bool) -> None:
        self._terms = terms
        self._is_main = is_main

    def announced_tables(self, content: bytes) -> dict[int, TableName]:
        """For Read: the tables whose rows may follow this change."""
        tables = (each for each in parse(content).objects if self._terms.holder(each) == each.facts.oid)
        # A new table that has rows already is copied. One that no command has named may have been detached.
        joining = (t.facts for t in tables if not t.command or (t.is_created and not t.has_rows))
        return {table.oid: TableName(table.schema, table.name) for table in joining}

    def current_tables(self, connection: Connection, relids: Collection[int]) -> dict[int, TableName]:
        """Those of these tables whose changes are to be applied, as this connection sees it, with their names."""
        rows = FollowedObjects(Store(connection, self._terms.subscription)).tables(relids).values()
        current = (row for row in rows if (is_current(row) if self._is_main else not row.resync))
        return {row.source_oid: TableName(row.schema_name, row.table_name) for row in current}

    def apply(self, pipeline: StatementPipeline, content: bytes, finish_lsn: int) -> list[str]:
        """Give the statements that have been run, or raise RefusedError."""
        if 0 < finish_lsn < self._terms.since:
            return []
        change, scope = parse(content), Scope(self._terms, pipeline)
        try:
            scope.stored.lock()
            with in_ddl_settings(scope.target):
                _apply(scope, change)
        except (Obstacle, psycopg.Error) as error:
            if is_transient(error):
                raise
            cause = f"The publisher's {change.command} cannot be followed. {describe(error)}"
            raise refusal(cause, finish_lsn) from None
        return scope.executor.statements


def _apply(scope: Scope, change: SchemaChange) -> None:
    if change.failure:
        raise Obstacle(f"Its event trigger failed: {change.failure}. Make the change on the target yourself.")
    if change.rewritten and (table := scope.names.relation(change.rewritten)):
        for row in scope.tables.rows_for(table):
            if row.published:
                scope.tables.copy_again(row, "the publisher has rewritten its rows")
    if change.dropped:
        drop(scope, change.dropped)
    if change.objects:
        Convergence(scope, change.objects).apply()
