"""Copies ranges of tables from a snapshot of the publisher, COPY to COPY.

Each range commits on its own, together with a record of its xid. So a task that runs twice skips what is done, and a
new attempt can remove exactly the rows that an unfinished one wrote.
"""

from __future__ import annotations

import select
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import psycopg

from walbeam.errors import RefusedError, TransientError
from walbeam.io.postgres.catalog import TargetTable
from walbeam.io.postgres.connections import Connection, Interrupted, connect, literal, quote
from walbeam.io.postgres.transport import open_transport, take_notice
from walbeam.io.postgres.types import copies_in_binary
from walbeam.io.source.publications import PublishedTable, row_filter
from walbeam.io.source.slots import Snapshot
from walbeam.io.state import lock_ids
from walbeam.io.state.lease import connect_writer
from walbeam.io.state.store import Store
from walbeam.options import Subscription
from walbeam.protocol.lsn import format_lsn
from walbeam.protocol.wire import unwrap

RANGE_PAGES = 4096
MAX_RANGES = 2000  # of one table
# A table that is locked is tried again later, so that it does not hold up the tables behind it.
_LOCK_TIMEOUT = "SET LOCAL lock_timeout = '3s'"
_UNCHANGED_SINCE_SNAPSHOT = """
    SELECT $1::regclass = $2::oid AND NOT EXISTS (
            SELECT FROM pg_class WHERE oid = ANY ($3::oid[]) AND relfilenode IS DISTINCT FROM pg_relation_filenode(oid))
        AND (NOT $4 OR (SELECT coalesce(array_agg(relid::oid ORDER BY relid::oid), '{}') FROM pg_partition_tree($2::oid)
            WHERE isleaf AND pg_relation_filenode(relid) IS NOT NULL) = $3::oid[])"""
_IS_OPEN = """
    SELECT FROM walbeam.tables t WHERE subscription = $1 AND source_oid = $2::oid AND attempt = $3 AND state = 'copying'
    AND NOT EXISTS (SELECT FROM walbeam.ranges r
        WHERE (r.subscription, r.source_oid, r.attempt, r.number) = ($1, $2::oid, $3, $4::int))"""
_COUNT_ROWS = """
    UPDATE walbeam.tables SET copied_rows = copied_rows + $4
    WHERE subscription = $1 AND source_oid = $2::oid AND attempt = $3 AND state = 'copying'"""
_RECORD = "INSERT INTO walbeam.ranges VALUES ($1, $2::oid, $3, $4, pg_current_xact_id(), $5)"
_COMPLETE = """
    WITH complete AS (
        UPDATE walbeam.tables SET state = 'copied', error = NULL, error_status = NULL
        WHERE subscription = $1 AND source_oid = $2::oid
            AND $3 = (SELECT count(*) FROM walbeam.ranges WHERE subscription = $1 AND source_oid = $2::oid) RETURNING 1)
    DELETE FROM walbeam.ranges WHERE subscription = $1 AND source_oid = $2::oid AND EXISTS (SELECT FROM complete)"""


@dataclass(frozen=True)
class TableCopy:
    table: PublishedTable
    attempt: int
    target_sql: str
    binary: bool
    pages: int  # of its largest partition
    ranges: int
    expected_rows: int


@dataclass(frozen=True)
class CopyJob:
    subscription: Subscription = field(repr=False)
    snapshot: Snapshot
    tables: list[TableCopy]


# Changes a table's COPY data on its way, which is in the text format unless `TableCopy.binary`.
Rewrite = Callable[[TableCopy, Iterator[bytes]], Iterable[bytes]]


def enter_snapshot(source: Connection, snapshot: str) -> None:
    source.run(f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {literal(snapshot)}")


def measure(source: Connection, tables: Iterable[PublishedTable]) -> dict[int, tuple[int, int]]:
    """Give the pages and the estimated rows of each leaf. The catalog's numbers stand in while a leaf is locked."""
    query = """
        SELECT oid, CASE WHEN oid IN (SELECT relation FROM pg_locks WHERE mode = 'AccessExclusiveLock') THEN relpages
                ELSE coalesce(pg_relation_size(oid), 0) / current_setting('block_size')::int END,
            CASE WHEN reltuples > 0 AND relpages > 0 THEN reltuples / relpages ELSE 60 END
        FROM pg_class WHERE oid = ANY ($1::oid[])"""
    rows = source.rows(query, [leaf for table in tables for leaf in table.leaves])
    return {oid: (pages, int(pages * density)) for oid, pages, density in rows}


def count_ranges(pages: Iterable[int]) -> int:
    return min(MAX_RANGES, max(1, round(sum(pages) / RANGE_PAGES)))


def in_range(number: int, ranges: int, pages: int) -> str:
    """An SQL condition. The last range has no end, so `pages` need not be exact."""
    bounds = [f"ctid >= '({pages * number // ranges},0)'"] if number > 0 else []
    bounds += [f"ctid < '({pages * (number + 1) // ranges},0)'"] if number < ranges - 1 else []
    return " AND ".join(bounds) or "true"


def plan_copy(
    table: PublishedTable,
    attempt: int,
    target: TargetTable,
    sizes: dict[int, tuple[int, int]],
    base_types: dict[int, int],
) -> TableCopy:
    pairs = zip(table.columns, target.columns_named(column.name for column in table.columns), strict=True)
    binary = all(copies_in_binary(base_types.get(sent.type_oid, sent.type_oid), stored.form) for sent, stored in pairs)
    pages = [sizes[leaf][0] for leaf in table.leaves]
    # Triggers may depend on the order of the rows, and what they write elsewhere could not be undone.
    ranges = 1 if target.reacts else count_ranges(pages)
    rows = sum(sizes[leaf][1] for leaf in table.leaves)
    return TableCopy(table, attempt, target.sql, binary and bool(table.columns), max(pages, default=0), ranges, rows)


def clear_target(writer: Connection, name: str, oid: int, target: TargetTable, empty: bool) -> None:
    """Remove what an unfinished copy wrote, or with `empty` all rows. Foreign keys do not fire for a writer."""
    ranges = "FROM walbeam.ranges WHERE subscription = $1 AND source_oid = $2::oid"
    with writer.transaction():
        writer.run(_LOCK_TIMEOUT)
        if empty:
            # This also waits for prepared transactions, whose rows would otherwise appear later.
            writer.run(f"LOCK TABLE {target.only_sql} IN SHARE ROW EXCLUSIVE MODE")
            referenced = writer.rows("SELECT FROM pg_constraint WHERE confrelid = ANY ($1::oid[])", target.family)
            writer.run(f"{'DELETE FROM' if referenced else 'TRUNCATE'} {target.only_sql}")
            Store(writer, name).update_tables([oid], resync=False, state="copying")
        else:
            written = writer.value(f"SELECT sum(row_count) {ranges}", name, oid)
            removed = writer.run(f"DELETE FROM {target.only_sql} WHERE xmin IN (SELECT xid::xid {ranges})", name, oid)
            if removed != written and (removed > written or writer.rows(f"SELECT FROM {target.only_sql} LIMIT 1")):
                raise RefusedError(
                    f"The rows of an unfinished copy of {target.name} have been changed on the target, so they cannot "
                    f"be told from others. Run `walbeam resync {target.name}`, which empties the table."
                )
        writer.run(f"DELETE {ranges}", name, oid)


class RangeCopier:
    """One worker. All workers go through the same list, and each takes the ranges that no other has taken."""

    def __init__(self, job: CopyJob, stop: threading.Event | None = None) -> None:
        self._job = job
        self._name = job.subscription.name
        self._stop = stop
        self._rewrite: Rewrite | None = None  # a subclass may set it
        self._source: Connection | None = None

    def copy_all(self) -> int:
        """Give the number of rows that this worker copied. A table that fails is marked, and the others go on."""
        rows = 0
        with (
            closing(connect_writer(self._job.subscription.target, self._name, "copy", self._stop)) as target,
            ExitStack() as ending,
        ):
            ending.callback(self._leave_source)
            target.configure({"synchronous_commit": "off"})  # rows and records are lost together or not at all
            for copy in self._job.tables:
                try:
                    rows += self._copy_table(copy, target)
                except (psycopg.Error, RefusedError, TransientError) as error:
                    if target.closed or isinstance(error, Interrupted):
                        raise
                    Store(target, self._name).fail_copy(copy.table.oid, copy.attempt, error)
                    self._leave_source()
        return rows

    def _enter_source(self) -> Connection:
        if self._source is None:
            self._source = connect(self._job.subscription.source, "publisher", "copy", stop=self._stop)
            self._transport = open_transport(self._source)
            enter_snapshot(self._source, self._job.snapshot.name)
            self._source.run(f"{_LOCK_TIMEOUT}; SET LOCAL synchronize_seqscans = off; SAVEPOINT unlocked")
        return self._source

    def _leave_source(self) -> None:
        if self._source:
            self._transport.socket.close()
            self._source.close()
            self._source = None

    def _copy_table(self, copy: TableCopy, target: Connection) -> int:
        rows, condition = 0, None
        for number in range(copy.ranges):
            key = (self._name, copy.table.oid, copy.attempt)
            with target.transaction():
                claim = lock_ids.for_range(*key, number)
                if not target.value("SELECT pg_try_advisory_xact_lock($1::int8)", claim):
                    continue
                if not target.rows(_IS_OPEN, *key, number):
                    continue
                condition = condition or self._lock(copy.table)
                count = self._copy_range(copy, number, condition, target)
                if not target.run(_COUNT_ROWS, *key, count):  # the attempt has been voided
                    raise psycopg.Rollback
                target.run(_RECORD, *key, number, count)
                target.run(_COMPLETE, *key[:2], copy.ranges)
                target.run("SELECT pg_replication_origin_xact_setup($1, now())", format_lsn(self._job.snapshot.lsn))
                rows += count
        if condition:
            self._enter_source().run("ROLLBACK TO unlocked")
        return rows

    def _lock(self, table: PublishedTable) -> str:
        """Lock the table until this worker is done with it, and give its row filter.

        A table that is rewritten looks empty or reordered to an older snapshot, so that must not have happened either.
        """
        source = self._enter_source()
        source.run(f"SELECT FROM {table.sql} LIMIT 0")  # LOCK would need a privilege on all columns
        facts = (quote(table.schema, table.name), table.oid, sorted(table.leaves), table.partitioned)
        if not source.value(_UNCHANGED_SINCE_SNAPSHOT, *facts):
            raise TransientError("it has been rewritten or replaced on the publisher since the snapshot")
        return row_filter(source, table)

    def _copy_range(self, copy: TableCopy, number: int, condition: str, target: Connection) -> int:
        condition += f" AND {in_range(number, copy.ranges, copy.pages)}"
        columns = ", ".join(quote(column.name) for column in copy.table.columns)
        form = f"(FORMAT {'binary' if copy.binary else 'text'})"
        chunks = self._read(f"COPY (SELECT {columns} FROM {copy.table.sql} WHERE {condition}) TO STDOUT {form}")
        target.run(
            f"{_LOCK_TIMEOUT}; LOCK TABLE ONLY {copy.target_sql} IN ROW EXCLUSIVE MODE; SET LOCAL lock_timeout = 0"
        )
        if not columns:  # COPY cannot name an empty list of columns
            count = sum(chunk.count(b"\n") for chunk in chunks)
            return target.run(f"INSERT INTO {copy.target_sql} SELECT FROM generate_series(1, $1::int8)", count)
        cursor = target.cursor()
        with cursor.copy(f"COPY {copy.target_sql} ({columns}) FROM STDIN {form}") as writer:
            for chunk in self._rewrite(copy, chunks) if self._rewrite else chunks:
                writer.write(chunk)
                target.flush()
        return cursor.rowcount

    def _read(self, command: str) -> Iterator[bytes]:
        """Each chunk holds whole rows."""
        transport, wire = self._transport, bytearray()
        transport.start(command)
        while True:
            if self._stop and self._stop.is_set():
                raise Interrupted("stopped")
            if select.select([transport.socket], [], [], 0.2)[0]:
                transport.receive(wire)
            while (chunk := unwrap(wire)) or (kind := take_notice(wire)):
                if chunk:
                    yield chunk
                elif kind == b"Z":
                    return
