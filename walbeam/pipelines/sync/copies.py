"""Decides which tables are copied when. A table that fails is retried alone, with backoff."""

from __future__ import annotations

import logging
from collections import Counter
from contextlib import suppress

import psycopg

from walbeam.errors import PrerequisiteError, RefusedError, TransientError, WalbeamError
from walbeam.io.postgres.connections import is_transient
from walbeam.io.source import slots
from walbeam.io.source.slots import Export
from walbeam.io.state.copy_progress import standings
from walbeam.io.state.lease import end_sessions
from walbeam.io.state.store import UNCOPIED, StoredTable, TableState, sync_slot_name
from walbeam.pipelines.context import Context
from walbeam.pipelines.retries import Retries
from walbeam.pipelines.sync.copy_round import CopyRound

log = logging.getLogger(__name__)
# The publisher keeps its log so that a failed copy can resume, but not for ever. These take about ten minutes.
_MOST_FRUITLESS_ATTEMPTS = 25
_ATTEMPTS_DURING_MIGRATIONS = 3


class Copies:
    def __init__(self, context: Context, export: Export | None) -> None:
        """The first round copies from `export`, the main slot's own snapshot."""
        self.retries = Retries()
        self.in_flight: dict[int, CopyRound] = {}
        self.fatal: WalbeamError | None = None  # ends the process, once the other tables have had their chance
        self._context = context
        self._export = export
        self._rounds: list[CopyRound] = []
        self._copied = 0  # tables, so far
        self._copied_before: dict[int, int] = {}  # each table's latest attempt
        self._refusals: dict[int, WalbeamError] = {}  # that end the process, unless another attempt may do better
        self._resuming_from: list[int] = []
        self._furthest: dict[int, tuple[int, int]] = {}  # a table's most finished ranges, and its failures until then

    @property
    def floors(self) -> list[int]:
        """The positions from which the copies will need the publisher's log, to catch up or to resume."""
        return [*self._resuming_from, *(copy_round.floor for copy_round in self.in_flight.values())]

    def attend(self, unsettled: list[StoredTable]) -> None:
        """Note which copies have ended. `unsettled` must have been read after `collect`."""
        rows = {row.source_oid: row for row in unsettled}
        for oid, copy_round in list(self.in_flight.items()):
            row = rows.get(oid)
            if row and row.state in UNCOPIED and row.attempt == copy_round.attempts[oid]:
                continue
            del self.in_flight[oid]
            if row and row.state in UNCOPIED and row.error:
                self._note_failure(row)
            elif row and row.state not in UNCOPIED:
                self.retries.forget(oid)
                self._copied += 1
                log.log(
                    logging.INFO if len(copy_round.attempts) <= 20 else logging.DEBUG,
                    "Copied %s: %d rows.",
                    row.label,
                    row.copied_rows,
                )
        if not self.in_flight:
            self._judge_refusals()
        self._resuming_from = self._find_resumable([row for row in unsettled if row.state == TableState.COPYING])

    def collect(self) -> None:
        """Record a failure for each table that an ended round has left undone."""
        for copy_round in [copy_round for copy_round in self._rounds if copy_round.ended]:
            self._rounds.remove(copy_round)
            for oid in [oid for oid, holder in self.in_flight.items() if holder is copy_round]:
                error = copy_round.error or TransientError("its worker was lost")
                self._context.store.fail_copy(oid, copy_round.attempts[oid], error)

    def due(self, unsettled: list[StoredTable]) -> list[StoredTable]:
        if self.fatal or self._refusals or not self._free_workers():
            return []
        waiting = (row for row in unsettled if row.state in UNCOPIED and row.source_oid not in self.in_flight)
        return [row for row in waiting if self.retries.is_due(row.source_oid)]

    def start(self, tables: list[StoredTable], position: int) -> None:
        export, self._export = self._export, None
        if not tables:
            if export:
                export.connection.close()
            return
        store, oids = self._context.store, {row.source_oid for row in tables}
        store.void_copies(oids)
        rows = [row for row in store.unsettled_tables() if row.source_oid in oids]
        log.info("Copying %s.", rows[0].label if len(rows) == 1 else f"{len(rows)} tables")
        self._rounds.append(CopyRound(self._context, rows, self._free_workers(), position, export))
        self.in_flight.update(dict.fromkeys(oids, self._rounds[-1]))
        self._copied_before.update(dict.fromkeys(oids, self._copied))

    def close(self) -> None:
        self.start([], 0)
        for copy_round in self._rounds:
            copy_round.stop.set()
        if self._rounds:
            with suppress(WalbeamError, psycopg.Error):  # tasks on Spark do not see the stop
                self._context.store.void_copies(self.in_flight)
                end_sessions(self._context.store.connection, self._context.stored.name)
        for copy_round in self._rounds:
            copy_round.join(timeout=2)

    def _judge_refusals(self) -> None:
        """A table may need another's rows, as for a CHECK. So it is tried again if any have arrived meanwhile."""
        refusals, self._refusals = self._refusals, {}
        if any(self._copied > self._copied_before[oid] for oid in refusals):
            for error in refusals.values():
                log.warning("%s Trying again, now that other tables have been copied.", error)
        else:
            self.fatal = self.fatal or next(iter(refusals.values()), None)

    def _find_resumable(self, copying: list[StoredTable]) -> list[int]:
        """Give the position of each unfinished copy for which the publisher's log is worth keeping."""
        context = self._context
        unfinished = standings(context.store.connection, context.stored.name) if copying else {}
        # Starting again keeps the mark, or a table that always fails at one row would hold the log for ever.
        self._furthest = {row.source_oid: self._furthest.get(row.source_oid, (0, 0)) for row in copying}
        # A switch of publications waits until the sync slot is gone, and an invalid slot must make way for a new one.
        if not unfinished or context.stored.next_publications:
            return []
        if (slot := slots.find_slot(context.source, sync_slot_name(context.stored.name))) and slot.invalidated:
            return []
        positions = []
        for row in copying:
            if standing := unfinished.get(row.source_oid):
                failures = self.retries.failures(row.source_oid)
                if standing.finished_ranges > self._furthest[row.source_oid][0]:
                    self._furthest[row.source_oid] = standing.finished_ranges, failures
                if failures - self._furthest[row.source_oid][1] < _MOST_FRUITLESS_ATTEMPTS:
                    positions.append(standing.lsn)
        return positions

    def _free_workers(self) -> int:
        ranges_left: Counter[CopyRound] = Counter()
        for oid, copy_round in self.in_flight.items():
            ranges_left[copy_round] += copy_round.ranges.get(oid, 0)
        busy = sum(min(copy_round.workers, ranges) for copy_round, ranges in ranges_left.items())
        return max(0, self._context.options.max_sync_workers - busy)

    def _note_failure(self, row: StoredTable) -> None:
        kind = {0: TransientError, 1: WalbeamError, 2: PrerequisiteError}.get(row.error_status or 0, RefusedError)
        error = kind(f"The copy of {row.label} failed: {(row.error or '').rstrip('.')}.")
        self._context.store.count("sync_error")
        # The publisher may have renamed or dropped the table since the snapshot, which the stream is yet to follow.
        may_pass = (
            self._context.options.follow_ddl and self.retries.failures(row.source_oid) < _ATTEMPTS_DURING_MIGRATIONS
        )
        if self._context.options.stops_on_error and not is_transient(error) and not may_pass:
            self._refusals[row.source_oid] = error
        else:
            self.retries.note_failure(error, row.source_oid)
