"""Copies ranges of tables from a snapshot of the publisher, COPY to COPY.

Each range commits on its own, together with a record of its xid. So a task that runs twice skips what is done, and a
new attempt can go on from an unfinished one (see `resume`), or remove exactly the rows that it wrote.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, field
from functools import partial

import psycopg

from walbeam.errors import RefusedError, TransientError
from walbeam.io.copy.locks import LOCK_TIMEOUT, column_types, lock_source, lock_target
from walbeam.io.copy.refresh import CannotResume, Refresh, Refresher
from walbeam.io.postgres.catalog import TargetTable
from walbeam.io.postgres.connections import Connection, Interrupted, connect, literal, quote
from walbeam.io.postgres.transport import CopyStream
from walbeam.io.postgres.types import copies_in_binary
from walbeam.io.schema.extension_tables import remove_extension_rows
from walbeam.io.source.publications import PublishedTable, row_filter
from walbeam.io.source.slots import Snapshot
from walbeam.io.state.copy_progress import REFRESH, CopyProgress, Shape
from walbeam.io.state.lease import connect_writer
from walbeam.io.state.store import Store
from walbeam.io.target.as_owner import staging
from walbeam.options import Subscription
from walbeam.protocol.lsn import format_lsn
from walbeam.protocol.wire import unwrap

RANGE_PAGES = 4096
MAX_RANGES = 2000  # of one table
# Of the relation `c`. The catalog's number stands in while it is locked.
_PAGES = """CASE WHEN c.oid IN (SELECT relation FROM pg_locks WHERE mode = 'AccessExclusiveLock') THEN c.relpages
    ELSE coalesce(pg_relation_size(c.oid), 0) / current_setting('block_size')::int END"""


@dataclass(frozen=True)
class TableCopy:
    table: PublishedTable
    attempt: int
    target_sql: str
    target_only_sql: str  # for a FROM clause
    binary: bool  # is allowed; each range uses it only if the columns' types then fit
    pages: int  # of its largest partition
    ranges: int
    expected_rows: int
    left_out: tuple[int, ...] = ()  # partitions whose rows are not copied
    of_extension: bool = False  # the target's extension has put rows in it
    shape: Shape | None = None  # what must stay as it is for the copy to resume; None if it never can
    refresh: Refresh | None = None  # if it resumes
    as_owner: tuple[str, TargetTable] | None = None  # if writing the table runs code that this role has chosen


@dataclass(frozen=True)
class CopyJob:
    subscription: Subscription = field(repr=False)
    snapshot: Snapshot
    tables: list[TableCopy]
    base_types: dict[int, int]  # of the publisher's domains and enums
    target_base_types: dict[int, int]
    encoding: str


# Changes a table's COPY data on its way, which is in the text format unless `TableCopy.binary`.
Rewrite = Callable[[TableCopy, Iterator[bytes]], Iterable[bytes]]


def enter_snapshot(source: Connection, snapshot: str) -> None:
    source.run(f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {literal(snapshot)}")


def measure(source: Connection, tables: Iterable[PublishedTable]) -> dict[int, tuple[int, int]]:
    """Give the pages and the estimated rows of each leaf."""
    density = "CASE WHEN reltuples > 0 AND relpages > 0 THEN reltuples / relpages ELSE 60 END"
    query = f"SELECT oid, {_PAGES}, {density} FROM pg_class c WHERE oid = ANY ($1::oid[])"
    rows = source.rows(query, [leaf for table in tables for leaf in table.all_leaves])
    return {oid: (pages, int(pages * density)) for oid, pages, density in rows}


def measure_toast(source: Connection, leaves: Iterable[int]) -> dict[int, int]:
    """Give the pages of the values that each leaf stores out of line."""
    toast = "pg_class leaf JOIN pg_class c ON c.oid = leaf.reltoastrelid"
    return dict(source.rows(f"SELECT leaf.oid, {_PAGES} FROM {toast} WHERE leaf.oid = ANY ($1::oid[])", list(leaves)))


def count_ranges(pages: Iterable[int]) -> int:
    return min(MAX_RANGES, max(1, round(sum(pages) / RANGE_PAGES)))


def in_range(number: int, ranges: int, pages: int, through: int | None = None) -> str:
    """An SQL condition for one range, or for all up to `through`. The last has no end, so `pages` need not be exact."""
    last = number if through is None else through
    bounds = [f"ctid >= '({pages * number // ranges},0)'"] if number > 0 else []
    bounds += [f"ctid < '({pages * (last + 1) // ranges},0)'"] if last < ranges - 1 else []
    return " AND ".join(bounds) or "true"


def plan_copy(
    table: PublishedTable,
    attempt: int,
    target: TargetTable,
    sizes: dict[int, tuple[int, int]],
    toast_pages: dict[int, int],
    to_foreign: bool,
) -> TableCopy:
    """`to_foreign` says that the target's table has foreign partitions."""
    target.columns_named(column.name for column in table.columns)  # raises if one is missing
    pages = [sizes[leaf][0] for leaf in table.all_leaves]
    longest = max(pages, default=0)
    # Triggers may depend on the order of the rows, and what they write elsewhere could not be undone. The rows of a
    # foreign table have no place that stays the same from one query to the next.
    if target.reacts or table.foreign_leaves or to_foreign or not longest:
        ranges = 1
    else:
        ranges = min(longest, count_ranges([*pages, *(toast_pages.get(leaf, 0) for leaf in table.all_leaves)]))
    rows = sum(sizes[leaf][1] for leaf in table.all_leaves)
    # If both sides keep rows on another server, copying them would add them there a second time.
    left_out = table.foreign_leaves if to_foreign else ()
    binary = bool(table.columns)
    return TableCopy(table, attempt, target.sql, target.only_sql, binary, longest, ranges, rows, left_out)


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
            target.use_encoding(self._job.encoding)
            target.configure({"synchronous_commit": "off"})  # rows and records are lost together or not at all
            for copy in self._job.tables:
                try:
                    rows += self._copy_table(copy, target)
                except (psycopg.Error, RefusedError, TransientError) as error:
                    if target.closed or isinstance(error, Interrupted):
                        raise
                    if isinstance(error, CannotResume):
                        CopyProgress(target, self._name, copy.table.oid, copy.attempt).forget_layout()
                    Store(target, self._name).fail_copy(copy.table.oid, copy.attempt, error)
                    self._leave_source()
        return rows

    def _enter_source(self) -> Connection:
        if self._source is None:
            self._source = connect(self._job.subscription.source, "publisher", "copy", stop=self._stop)
            self._source.use_encoding(self._job.encoding)
            self._rows = CopyStream(self._source)
            enter_snapshot(self._source, self._job.snapshot.name)
            self._source.run(f"{LOCK_TIMEOUT}; SET LOCAL synchronize_seqscans = off; SAVEPOINT unlocked")
        return self._source

    def _leave_source(self) -> None:
        if self._source:
            self._rows.close()
            self._source = None

    def _copy_table(self, copy: TableCopy, target: Connection) -> int:
        rows, condition, lsn = 0, None, self._job.snapshot.lsn
        progress = CopyProgress(target, self._name, copy.table.oid, copy.attempt)
        for number in [REFRESH] * bool(copy.refresh) + [*range(copy.ranges)]:
            with target.transaction():
                if not progress.claim(number):
                    continue
                condition = condition or self._lock(copy)
                if number == REFRESH:
                    count = self._refresh(copy, progress, condition, target)
                else:
                    count = self._copy_range(copy, number, condition, target)
                if not progress.record(number, count, copy.ranges):
                    raise psycopg.Rollback
                if number == REFRESH:
                    progress.adopt_ranges(lsn, copy.shape)
                target.run("SELECT pg_replication_origin_xact_setup($1, now())", format_lsn(lsn))
                rows += count
        if condition:
            self._enter_source().run("ROLLBACK TO unlocked")
        return rows

    def _refresh(self, copy: TableCopy, progress: CopyProgress, condition: str, target: Connection) -> int:
        assert copy.refresh
        lock_target(target, copy.target_sql)
        copy_rows = partial(self._copy_rows, copy, target=target)
        refresher = Refresher(copy.table, self._enter_source(), target, copy.target_only_sql, progress, copy_rows)
        spans = [in_range(first, copy.ranges, copy.pages, last) for first, last in copy.refresh.spans()]
        return refresher.run(copy.refresh, condition, spans)

    def _lock(self, copy: TableCopy) -> str:
        """Lock the publisher's table until this worker is done with it, and give the condition for its rows."""
        source = self._enter_source()
        lock_source(source, copy.table, self._job.base_types)
        return row_filter(source, copy.table) + "".join(f" AND tableoid <> {leaf:d}" for leaf in copy.left_out)

    def _copy_range(self, copy: TableCopy, number: int, condition: str, target: Connection) -> int:
        if copy.of_extension:
            remove_extension_rows(target, copy.target_sql)
        return self._copy_rows(copy, f"{condition} AND {in_range(number, copy.ranges, copy.pages)}", target)

    def _copy_rows(self, copy: TableCopy, condition: str, target: Connection) -> int:
        lock_target(target, copy.target_sql)
        columns = ", ".join(quote(column.name) for column in copy.table.columns)
        form = f"(FORMAT {'binary' if copy.binary and self._fits_binary(copy, target) else 'text'})"
        chunks = self._read(f"COPY (SELECT {columns} FROM {copy.table.sql} WHERE {condition}) TO STDOUT {form}")
        if not columns:  # COPY cannot name an empty list of columns
            count = sum(chunk.count(b"\n") for chunk in chunks)
            return target.run(f"INSERT INTO {copy.target_sql} SELECT FROM generate_series(1, $1::int8)", count)
        cursor = target.cursor()
        names = [column.name for column in copy.table.columns]
        with (
            staging(target, *copy.as_owner, names) if copy.as_owner else nullcontext(copy.target_sql) as table,
            cursor.copy(target.encode(f"COPY {table} ({columns}) FROM STDIN {form}")) as writer,
        ):
            for chunk in self._rewrite(copy, chunks) if self._rewrite else chunks:
                writer.write(chunk)
                target.flush()
        return cursor.rowcount

    def _fits_binary(self, copy: TableCopy, target: Connection) -> bool:
        """Both tables must be locked. A domain or an enum that is newer than the job travels as text."""
        job, columns = self._job, copy.table.columns
        stored = column_types(target, copy.target_sql, (column.name for column in columns))
        return all(
            copies_in_binary(job.base_types.get(sent, sent), job.target_base_types.get(declared, declared))
            for (_, sent), declared in zip(columns, stored, strict=True)
        )

    def _read(self, command: str) -> Iterator[bytes]:
        """Each chunk holds whole rows."""
        return filter(None, self._rows.take_all(command, unwrap))
