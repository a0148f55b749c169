"""One round of the table copy: some tables, one snapshot, one pipeline."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import psycopg

from walbeam.errors import PrerequisiteError, TransientError, WalbeamError
from walbeam.io.copy import clearing, ranges
from walbeam.io.copy.ranges import CopyJob, TableCopy
from walbeam.io.copy.resume import Resumer
from walbeam.io.copy.statistics import tables_to_analyze
from walbeam.io.copy.unchecked import put_off_unchecked
from walbeam.io.postgres.catalog import TableName, TargetTable, describe_tables, missing_table
from walbeam.io.postgres.connections import Connection, connect
from walbeam.io.schema.extension_tables import extension_tables
from walbeam.io.source import slots
from walbeam.io.source.publications import base_types, published_tables
from walbeam.io.source.slots import Export, Snapshot
from walbeam.io.state.copy_progress import CopyProgress, Start, start_copies, unfinished_copies
from walbeam.io.state.lease import connect_writer
from walbeam.io.state.store import Store, StoredTable, TableState
from walbeam.io.target.as_owner import code_owner
from walbeam.pipelines.context import Context
from walbeam.pipelines.sync.membership import resync_command
from walbeam.pipelines.sync.schema_watch import await_stream, create_missing

log = logging.getLogger(__name__)


def _refuse_repetition(
    connection: Connection, row: StoredTable, target: TargetTable, roots: Iterable[StoredTable | None]
) -> None:
    """A partition that has been detached from a published root is new, but the target may have its rows already."""
    root = next((root for root in roots if root and root.source_oid != row.source_oid), None)
    if root and connection.rows(f"SELECT FROM {target.only_sql} LIMIT 1"):
        raise PrerequisiteError(
            f"it was published through {root.label} before, so the copy would repeat its rows. Empty it on the target, "
            f"or run `{resync_command([row.label])}`"
        )


@contextmanager
def _failing_alone(store: Store, row: StoredTable) -> Iterator[None]:
    """An error voids this table's attempt, and the other tables go on."""
    try:
        yield
    except (WalbeamError, psycopg.Error) as error:
        store.fail_copy(row.source_oid, row.attempt, error)


class CopyRound:
    """Runs on a thread of its own. What became of each table is in the store: it is copied, or its attempt is void."""

    def __init__(
        self, context: Context, tables: list[StoredTable], workers: int, floor: int, export: Export | None
    ) -> None:
        self.attempts = {table.source_oid: table.attempt for table in tables}
        self.ranges = dict.fromkeys(self.attempts, workers)  # of each table, once they are known
        self.workers = workers
        self.floor = floor  # the snapshot is not older than this
        self.error: BaseException | None = None
        self.ended = False
        self.stop = threading.Event()
        self._context = context
        self._tables = tables
        self._export = export
        self._thread = threading.Thread(target=self._run, name="table copy", daemon=True)
        self._thread.start()

    def join(self, timeout: float | None = None) -> None:
        self._thread.join(timeout)

    def _run(self) -> None:
        context, subscription = self._context, self._context.subscription
        try:
            with ExitStack() as resources:
                export = self._export
                exporter = export.connection if export else self._connect("snapshot", replication=True)
                resources.callback(exporter.close)
                snapshot = export.snapshot if export else slots.create_slot(exporter, None)
                with (
                    closing(self._connect("copy")) as source,
                    closing(connect(subscription.target, "target", "copy", stop=self.stop)) as target,
                ):
                    job = self._prepare(source, Store(target, subscription.name), snapshot)
                self.ranges = {planned.table.oid: planned.ranges for planned in job.tables}
                if workers := min(self.workers, sum(self.ranges.values())):
                    from walbeam.pipelines import graphs

                    graphs.copy(context, job, workers, self.stop)
        except BaseException as error:
            self.error = error
        finally:
            self.ended = True
            context.wake.set()

    def _connect(self, purpose: str, replication: bool = False) -> Connection:
        return connect(self._context.subscription.source, "publisher", purpose, replication=replication, stop=self.stop)

    def _prepare(self, source: Connection, store: Store, snapshot: Snapshot) -> CopyJob:
        context = self._context
        self._tables = await_stream(context, store, snapshot.lsn, self._tables, self.stop)
        ranges.enter_snapshot(source, snapshot.name)
        resumer = Resumer(context.subscription, context.stored, source, store, snapshot.lsn)
        plans = self._plan(source, store, resumer)
        unfinished = unfinished_copies(store.connection, store.name)
        interrupted = [(copy, target) for row, copy, target in plans if row.source_oid in unfinished and not row.resync]
        resumed = resumer.resume(interrupted, self.stop)
        former_roots = {leaf: root for root in store.tables() for leaf in root.partitions}
        copies: list[TableCopy] = []
        filled: dict[int, TargetTable] = {}
        for row, copy, target in plans:
            with _failing_alone(store, row):
                if row.source_oid not in resumed:
                    if row.resync or row.source_oid in unfinished:
                        self._clear(row, target)
                    if row.resync and context.options.follow_ddl and not copy.as_owner:
                        put_off_unchecked(store, target, row.source_oid)
                    if not row.resync:
                        _refuse_repetition(store.connection, row, target, map(former_roots.get, copy.table.leaves))
                copies.append(resumed.get(row.source_oid, copy))
                filled |= {row.source_oid: target} if copy.pages or copy.table.foreign_leaves else {}
        store.defer_statistics(tables_to_analyze(store.connection, filled))
        starts = (Start(c.table.oid, c.attempt, c.expected_rows, c.pages, c.ranges, c.shape) for c in copies)
        start_copies(store.connection, store.name, snapshot.lsn, starts)
        copies.sort(key=lambda copy: (not copy.of_extension, copy.pages))  # other tables may need an extension's rows
        types = (base_types(source), base_types(store.connection))
        return CopyJob(context.subscription, snapshot, copies, *types, context.encoding())

    def _plan(
        self, source: Connection, store: Store, resumer: Resumer
    ) -> list[tuple[StoredTable, TableCopy, TargetTable]]:
        """Plan each table's copy as if it started from nothing, and create the tables that the target lacks."""
        context = self._context
        published = {table.oid: table for table in published_tables(source, context.stored.publications)}
        sizes = ranges.measure(source, (published[oid] for oid in self.attempts if oid in published))
        toast_pages = ranges.measure_toast(source, sizes)
        names = [context.rename(TableName(row.schema_name, row.table_name)) for row in self._tables]
        targets = describe_tables(store.connection, names)
        uncreated: dict[int, Exception] = {}
        if context.options.copy_schema:
            wanted = zip((published.get(row.source_oid) for row in self._tables), names, strict=True)
            missing = [t for t, name in wanted if t and name not in targets and name == (t.schema, t.name)]
            uncreated = create_missing(context, store, missing, list(published.values()), self.stop)
            targets = describe_tables(store.connection, names) if missing else targets
        foreign = {oid for (oid,) in store.connection.rows("SELECT ftrelid FROM pg_foreign_table")}
        of_extensions = extension_tables(store.connection)
        plans = []
        for row, name in zip(self._tables, names, strict=True):
            with _failing_alone(store, row):
                table, target = published.get(row.source_oid), targets.get(name)
                if table is None or table.gap_since(row):
                    raise TransientError("its publication has just changed")
                if target is None:
                    raise uncreated.get(row.source_oid) or missing_table(name)
                if table.all_leaves != table.leaves:
                    log.warning("%s has unlogged or foreign partitions, whose changes are never sent.", table.label)
                to_foreign = not foreign.isdisjoint(target.family)
                copy = ranges.plan_copy(table, row.attempt, target, sizes, toast_pages, to_foreign)
                if target.oid in of_extensions:  # its rows are replaced in one transaction
                    copy = replace(copy, ranges=1, of_extension=True)
                # A step may alter keys, and a change log promises the rows of one snapshot. So neither can resume.
                shape = None if context.rewrite else resumer.shape_of(copy, target)
                columns = [column.name for column in table.columns]
                if context.options.follow_ddl and (owner := code_owner(store.connection, target, columns)):
                    copy, shape = replace(copy, binary=False, as_owner=(owner, target)), None
                plans.append((row, replace(copy, binary=copy.binary and not context.rewrite, shape=shape), target))
        return plans

    def _clear(self, row: StoredTable, target: TargetTable) -> None:
        subscription = self._context.subscription
        with (
            closing(connect_writer(subscription.target, subscription.name, "copy", self.stop)) as writer,
            writer.transaction(),
        ):
            store = Store(writer, subscription.name)
            progress = CopyProgress(writer, subscription.name, row.source_oid, row.attempt)
            if row.resync:
                clearing.empty_table(store, target, progress)
                store.update_tables([row.source_oid], resync=False, state=TableState.COPYING)
            else:
                clearing.remove_unfinished_copy(store, target, progress)
            if not store.hold_attempt(row.source_oid, row.attempt):
                raise TransientError("a later copy has taken over")  # and the rows may be that one's
