"""Runs a subscription for as long as both servers stay reachable.

One thread decides everything, in short ticks: it starts and stops the main stream, the copies and the catch-up, which
work on threads of their own, and it never waits for any of them except just after telling it to stop.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

import psycopg

from walbeam.errors import WalbeamError
from walbeam.io.postgres.connections import SILENCE_LIMIT_S, connect
from walbeam.io.source import publications, slots
from walbeam.io.source.slots import Export
from walbeam.io.state.lease import Lease
from walbeam.io.state.pause_request import PauseWatch
from walbeam.io.state.store import BEHIND, IN_MAIN_STREAM, StoredTable, TableState
from walbeam.io.state.stored_settings import RETIRED
from walbeam.options import RunOptions
from walbeam.pipelines.context import Context
from walbeam.pipelines.follow.main_stream import MainStream
from walbeam.pipelines.run.activity import Activity
from walbeam.pipelines.sync.builds import Builds
from walbeam.pipelines.sync.copies import Copies
from walbeam.pipelines.sync.drift_watch import DriftWatch
from walbeam.pipelines.sync.handover import Handover
from walbeam.pipelines.sync.membership import reconcile
from walbeam.pipelines.sync.preparation import Preparation
from walbeam.pipelines.sync.schema_watch import SchemaWatch
from walbeam.protocol.lsn import END_OF_LOG, format_lsn

log = logging.getLogger(__name__)
_TICK_S, _SYNC_TICK_S, _PAUSED_TICK_S = 0.4, 0.1, 0.04
_LOOK_AT_TABLES_S = 1.0
# A smart shutdown waits for ordinary connections, but refuses new ones.
_RENEW_CONNECTION_S = 8.0


def _as_far_as_possible(end: Callable[[], None]) -> None:
    """A server may be gone. Whoever takes the lease next ends what is left there."""
    with suppress(WalbeamError, psycopg.Error):
        end()


class Supervisor:
    def __init__(self, context: Context, lease: Lease, export: Export | None, until: int | None) -> None:
        self._context = context
        self._store = context.store
        self._lease = lease
        self._until = until
        self._schema = SchemaWatch(context, export)
        self._copies = Copies(context, export)
        self._main_stream = MainStream(context)
        self._handover = Handover(context, self._main_stream, self._copies)
        self._builds = Builds(context)
        self._drift = DriftWatch(context)
        self._activity = Activity(context, self._drift)
        self._preparation = Preparation(context)
        self._pause = PauseWatch(context.store.connection, context.store.name)
        self._fingerprint: object = None
        self._next_membership: dict[int, set[str]] | None = None
        self._look_at = 0.0
        self._connected_at = time.monotonic()

    def run(self, stop: threading.Event) -> None:
        """Return at the stop, or once `until` is reached."""
        self._note_particulars()
        with ExitStack() as ending:
            parts = (self._activity.close, self._preparation.close, self._builds.close, self._copies.close)
            for part in (*parts, self._handover.stop, self._main_stream.stop):
                ending.callback(_as_far_as_possible, part)
            while not stop.is_set():
                self._context.wake.clear()
                interval = self._tick()
                if interval is None:
                    self._preparation.wait(stop)
                    log.info("Reached %s.", format_lsn(self._main_stream.position))
                    return
                self._context.wake.wait(interval)

    def _tick(self) -> float | None:
        """Give the time until the next tick, or None if all is done."""
        context, main_stream, copies, handover = self._context, self._main_stream, self._copies, self._handover
        self._lease.check()
        context.stored = self._store.subscription()
        if context.stored.settings.get(RETIRED):
            log.info("`walbeam cutover --reverse` is ending the subscription.")
            return None
        copies.collect()
        self._look_at_tables()
        self._drift.attend()
        unsettled = self._settle(self._store.unsettled_tables())
        copies.attend(unsettled)
        halted = main_stream.attend(unsettled)
        self._builds.attend()
        handover.attend(unsettled, self._builds.unbuilt)
        if unsettled:
            unsettled = self._settle(self._store.unsettled_tables())
        if copies.fatal and not copies.in_flight and not any(row.state in BEHIND for row in unsettled):
            raise copies.fatal
        pending = bool(unsettled or context.stored.next_publications or handover.keeps_slot or self._builds.pending)
        self._preparation.attend(is_due=not pending)
        pending = pending or self._schema.pending
        halt_lsn = END_OF_LOG if self._until is None or pending else self._until
        if halted and main_stream.position >= halt_lsn:
            return None

        due = copies.due(unsettled)
        if due and main_stream.follower:
            handover.keep_log()
        self._drift.note_copies(due)
        copies.start(due, main_stream.position if due else 0)
        syncing = bool(copies.floors) or any(row.state in BEHIND for row in unsettled)
        pause_lsn = self._pause.requested()
        # Whoever asks for a pause is waiting, and should not have to sit out a failed main stream's backoff.
        is_due = main_stream.is_due() or bool(pause_lsn and not self._pause.answered and not main_stream.follower)
        if is_due and not handover.pauses_main_stream and (not syncing or self._main_stream_has_work()):
            if syncing:
                handover.keep_log()
            main_stream.start(unsettled, halt_lsn, pause_lsn or END_OF_LOG)
        main_stream.halt_at(halt_lsn, pause_lsn or END_OF_LOG)
        self._pause.answer(pause_lsn is not None)
        self._activity.report(
            [follower for follower in (main_stream.follower, handover.follower) if follower],
            unsettled,
            main_stream.is_failing,
        )
        return _PAUSED_TICK_S if pause_lsn else _SYNC_TICK_S if pending else _TICK_S

    def _note_particulars(self) -> None:
        """So that `verify` and `cutover` do not catch up in another way than this process would."""
        options, defaults = self._context.options, RunOptions()
        rules = {kind: action for kind, action in options.on_conflict.items() if action != defaults.action_for(kind)}
        particulars = {"on_conflict": rules or None, "own_wiring": bool(self._context.wiring) or None}
        if any(self._context.stored.settings.get(key) != value for key, value in particulars.items()):
            self._store.update_settings(particulars)

    def _main_stream_has_work(self) -> bool:
        """Without a table, the main stream stays where it is, and the first tables need not catch up."""
        is_awaited = bool(self._context.awaits_stream)
        return is_awaited or self._main_stream.two_phase or self._store.has_table_in(IN_MAIN_STREAM)

    def _settle(self, unsettled: list[StoredTable]) -> list[StoredTable]:
        """Start the resyncs that were asked for, and call ready the tables that the main stream has reached."""
        again = [row for row in unsettled if row.resync and row.state != TableState.INIT]
        if self._main_stream.follower and any(row.state in IN_MAIN_STREAM for row in again):
            self._main_stream.end_at()
            again = []
        if again:
            oids = [row.source_oid for row in again]
            self._handover.stop_if_it_has(oids)
            with self._store.connection.transaction():
                self._store.void_copies(oids)
                self._store.update_tables(oids, state=TableState.INIT, start_lsn=None, error=None, error_status=None)
            for oid in oids:
                self._copies.retries.forget(oid)
        synced = [row for row in unsettled if row.state == TableState.SYNCED and not row.resync]
        position = self._main_stream.position if synced else 0
        ready = [row for row in synced if (row.start_lsn or 0) <= position]
        if ready:
            self._store.update_tables((row.source_oid for row in ready), state=TableState.READY)
            log.info("Ready: %s.", ready[0].label if len(ready) == 1 else f"{len(ready)} tables")
        return self._store.unsettled_tables() if again or ready else unsettled

    def _look_at_tables(self) -> None:
        context, stored, started = self._context, self._context.stored, time.monotonic()
        if started < self._look_at and not self._schema.is_due(self._main_stream):
            return
        if started - self._connected_at > _RENEW_CONNECTION_S:
            context.source.close()
            context.source = connect(context.subscription.source, "publisher", "control", patience_s=SILENCE_LIMIT_S)
            self._connected_at = started = time.monotonic()
        self._schema.check_triggers()
        # Old servers fail on a publication that did not exist yet at the position that they decode.
        switching = bool(stored.next_publications) and not self._handover.keeps_slot
        switching = switching and self._main_stream.position >= (stored.next_publications_at or 0)
        if stored.next_publications and stored.next_publications_at and (switching or self._next_membership is None):
            switching = not self._postpone_switch(stored.next_publications) and switching
        fingerprint = (
            publications.fingerprint(context.source),
            self._store.resync_requests(),
            self._store.absent_tables(),
        )
        self._look_at = time.monotonic() + max(_LOOK_AT_TABLES_S, 50 * (time.monotonic() - started))
        if (fingerprint == self._fingerprint and not switching) or self._schema.is_waiting(self._main_stream):
            return
        names = stored.next_publications if switching and stored.next_publications else stored.publications
        context.published = publications.published_tables(context.source, names)
        # A switch that does not wait for a position excuses no table: each must have been in the new list all along.
        excused = switching and bool(stored.next_publications_at)
        with self._store.connection.transaction():
            if not self._schema.is_level(fingerprint[0]):
                self._fingerprint = None
                return
            renamed = reconcile(self._store, context.published, context.rename, excused)
            if switching:
                self._store.update(publications=names, next_publications=None, next_publications_at=None)
                self._next_membership = None
        if renamed:  # a stream keeps the names that it started with
            self._main_stream.stop()
            self._handover.stop()
        context.stored = self._store.subscription()
        self._fingerprint = fingerprint

    def _postpone_switch(self, names: list[str]) -> bool:
        """A table that stays must be known to be in the new publications from the position of the switch on."""
        context, seen = self._context, self._next_membership
        known = {row.source_oid for row in self._store.tables()}
        now = {table.oid: set(table.membership) for table in publications.published_tables(context.source, names)}
        if seen is not None and all(now[oid] & seen.get(oid, set()) for oid in known & now.keys()):
            return False
        self._next_membership = now
        self._store.update(next_publications_at=slots.now_lsn(context.source))
        return True
