"""Takes a snapshot of each server, such that both show the same transactions.

A new slot gives the publisher's snapshot and its LSN, but only after the open transactions have ended, and the main
stream must not pass that LSN before it is known. So the main stream is held first. While the slot waits, its LSN can
only be past the log's present end, and the pause follows that end. The main stream thus stands still only for moments.

The target's snapshot is judged by the position stored in it, so a pause that failed can cost a retry, but never gives a
wrong result.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from walbeam.errors import PrerequisiteError, TransientError
from walbeam.io.copy.ranges import enter_snapshot
from walbeam.io.postgres.connections import Connection, Side, connect
from walbeam.io.source import slots
from walbeam.io.source.pending_changes import PendingChanges
from walbeam.io.source.publications import published_tables
from walbeam.io.source.slots import Snapshot
from walbeam.io.state.lease import is_running
from walbeam.io.state.pause_request import POLL_S, PauseRequest
from walbeam.io.state.store import Store, TableState
from walbeam.io.verify.table_pairs import why_not_ready
from walbeam.options import Subscription
from walbeam.pipelines.commands.waiting import RunWatch, stand_in
from walbeam.protocol.lsn import format_lsn
from walbeam.runners import Engine

log = logging.getLogger(__name__)
_SLOT_WAIT = """
    SELECT wait_event = 'transactionid' OR lower(wait_event) = 'walsenderwaitforwal', pg_blocking_pids(pid)
    FROM pg_stat_activity WHERE pid = $1::int"""
_TELL_AFTER_S = 2.0
_LONGEST_PAUSE_S = 5.0
_LONGEST_POLL_S = 0.25


def _ready_oids(store: Store) -> set[int]:
    return {row.source_oid for row in store.tables() if row.state == TableState.READY and not row.resync}


@dataclass(frozen=True)
class MatchedSnapshots:
    """Both connections are in their snapshots, which others can import while they stay open."""

    lsn: int
    source: Connection
    target: Connection
    names: dict[Side, str]


@dataclass(frozen=True)
class SnapshotMatcher:
    subscription: Subscription
    engine: Engine
    source: Connection
    store: Store

    @contextmanager
    def match(self, oids: Collection[int]) -> Iterator[MatchedSnapshots]:
        """The promise holds for those of these tables that the target's snapshot calls ready."""
        subscription = self.subscription
        with (
            closing(connect(subscription.source, "publisher", "verify")) as source,
            closing(connect(subscription.target, "target", "verify")) as target,
        ):
            watch = RunWatch(self.store)
            with closing(PauseRequest(subscription, slots.current_lsn(self.source))) as pause:
                lsn = self._enter_publisher(source, pause)
                self._await_run(watch, pause, oids)
                position = self._enter_target(target)
            if position < lsn and self._is_behind(Store(target, subscription.name), position, lsn, oids):
                target.run("ROLLBACK")
                self._catch_up(source, lsn)
                position = self._enter_target(target)
            # A prepared transaction commits just before the position that says so is stored.
            between = Store(target, subscription.name).marked_xids()
            if position > lsn or (between and position == lsn):
                raise TransientError(f"The target moved past {format_lsn(lsn)} before it could be looked at.")
            export = "SELECT pg_export_snapshot()"
            yield MatchedSnapshots(
                lsn, source, target, {"publisher": source.value(export), "target": target.value(export)}
            )

    def _enter_publisher(self, source: Connection, pause: PauseRequest) -> int:
        """The slot is gone again afterwards, so a long comparison keeps no WAL."""
        with ExitStack() as resources:
            exporter = connect(self.subscription.source, "publisher", "verify snapshot", replication=True)
            resources.callback(exporter.close)
            snapshot = self._create_snapshot(exporter, pause)
            pause.renew(snapshot.lsn)
            enter_snapshot(source, snapshot.name)
        return snapshot.lsn

    def _create_snapshot(self, exporter: Connection, pause: PauseRequest) -> Snapshot:
        pid, earlier_end, moved_at = exporter.info.backend_pid, pause.lsn, time.monotonic()
        tell_at = moved_at + _TELL_AFTER_S
        with ThreadPoolExecutor(1) as pool:
            creation = pool.submit(slots.create_slot, exporter, None)
            try:
                while not wait([creation], 2 * POLL_S).done:
                    # The end from a moment ago, since the slot may only just have been woken.
                    ((waiting, blockers),) = self.source.rows(_SLOT_WAIT, pid) or [(False, [])]
                    pause.renew(earlier_end if waiting else None)
                    earlier_end = slots.current_lsn(self.source)
                    moved_at = time.monotonic() if waiting else moved_at
                    self._limit_pause(moved_at)
                    if blockers and time.monotonic() > tell_at:
                        tell_at = float("inf")
                        holder = f"pid {blockers[0]}" if blockers[0] else "a prepared transaction"
                        log.info("Waiting for the publisher's open transactions to end, first for %s.", holder)
            finally:
                while not creation.done():
                    exporter.cancel_safe()
                    wait([creation], 1)
        return creation.result()

    def _limit_pause(self, moved_at: float) -> None:
        """After a long wait, the slot has to read all that was logged meanwhile. A new one may not have to."""
        if time.monotonic() - moved_at > _LONGEST_PAUSE_S and is_running(self.store.connection, self.store.name):
            raise TransientError(
                f"The publisher's snapshot would pause the stream for more than {_LONGEST_PAUSE_S:.0f} s. If that "
                "lasts, verify when no long transaction is open, or while `walbeam run` is stopped."
            )

    def _await_run(self, watch: RunWatch, pause: PauseRequest, oids: Collection[int]) -> None:
        store, goal, started = self.store, f"reach {format_lsn(pause.lsn)}", time.monotonic()
        while store.position() < pause.lsn and watch.is_up(goal):
            if _ready_oids(store).isdisjoint(oids):
                return  # there is nothing to compare, and the main stream may not even have started
            pause.renew()
            time.sleep(min(POLL_S + (time.monotonic() - started) / 20, _LONGEST_POLL_S))

    def _enter_target(self, target: Connection) -> int:
        target.run("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        return Store(target, self.subscription.name).position()

    def _is_behind(self, seen: Store, position: int, lsn: int, oids: Collection[int]) -> bool:
        ready = _ready_oids(seen)
        if ready.isdisjoint(oids):
            return False
        with closing(PendingChanges(self.subscription, seen.subscription())) as pending:
            try:
                slots.check_slot(self.source, seen.name, position)
            except PrerequisiteError:
                if self.store.position() > position:
                    raise TransientError("`walbeam run` has just started.") from None
                raise
            return pending.first_change(position, lsn, ready.intersection(oids)) is not None

    def _catch_up(self, source: Connection, lsn: int) -> None:
        stored, rows = self.store.subscription(), {row.source_oid: row for row in self.store.tables()}
        for table in published_tables(source, stored.publications):
            if reason := why_not_ready(table, rows.get(table.oid)):
                raise PrerequisiteError(
                    f"The target is behind the publisher, and {table.label} is not ready: {reason}. `walbeam verify` "
                    "copies no table. Run `walbeam run --until now` first."
                )
        stand_in(self.subscription, stored, self.engine, lsn)
