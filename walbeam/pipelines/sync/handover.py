"""Brings copied tables up to the main stream's position, and hands them over to it.

A table holds exactly the transactions that finish below its start LSN, and whichever stream has it applies the rest.
One that is not behind the main stream joins it as it is. Others first catch up from the sync slot, a copy of the main
slot that is made before the main stream passes their snapshot. The catch-up never passes the main stream. Once it is
close, the main stream stops, the catch-up goes to exactly that position, and the main stream starts again with the new
tables.

With two-phase commit the main stream applies a transaction at its prepare and the catch-up at its commit. So the main
stream must stop at a position that no prepared transaction spans, and that no table is ahead of.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Collection

from walbeam.errors import RefusedError, RestartNeeded
from walbeam.io.postgres.connections import describe
from walbeam.io.source import slots
from walbeam.io.source.reader import Halt
from walbeam.io.state.store import BEHIND, StoredTable, TableState, sync_slot_name
from walbeam.pipelines.context import Context
from walbeam.pipelines.follow.advice import with_advice
from walbeam.pipelines.follow.follower import Follower, Restarts
from walbeam.pipelines.follow.main_stream import MainStream
from walbeam.pipelines.sync.copies import Copies
from walbeam.pipelines.sync.membership import resync_command

log = logging.getLogger(__name__)
_GATHER_S = 3.0  # each handover restarts the main stream, so tables that finish close together share one
_CLOSE_S = 2.0  # a lap that takes no longer shows that the main stream will not have to wait long
_MOST_LAPS = 8


class Handover:
    def __init__(self, context: Context, main_stream: MainStream, copies: Copies) -> None:
        self.follower: Follower | None = None
        self.pauses_main_stream = False
        self._context = context
        self._main_stream = main_stream
        self._copies = copies
        self._slot = sync_slot_name(context.stored.name)
        self._has_slot = slots.find_slot(context.source, self._slot) is not None
        self._tables: list[StoredTable] = []
        self._restarts = Restarts()
        self._gathering_since: float | None = None
        self._lap_started = 0.0
        self._laps = 0
        self._awaits_halt = False
        self._has_given_way = False
        self._goal = 0
        self._tried_skip = context.stored.skip_lsn

    def keep_log(self) -> None:
        """Call before the main stream may pass the snapshot of a table that it does not have."""
        if not self._has_slot:
            slots.copy_slot(self._context.source, self._context.stored.name, self._slot)
            self._has_slot = True

    def attend(self, unsettled: list[StoredTable], unbuilt: Collection[int] = ()) -> None:
        """Tables in `unbuilt` stay behind until their indexes are built."""
        behind = [row for row in unsettled if row.state in BEHIND]
        free = [row for row in behind if row.source_oid not in unbuilt and self._copies.retries.is_due(row.source_oid)]
        if self._context.stored.skip_lsn not in (None, self._tried_skip):
            self._tried_skip = self._context.stored.skip_lsn
            for row in behind:
                self._copies.retries.forget(row.source_oid)
            self.stop()
        elif self.follower:
            self._attend_catch_up(self.follower, unsettled)
        elif due := self._gather(free, more_to_come=bool(self._copies.in_flight or unbuilt)):
            self._begin(due, unsettled)
        elif self._has_slot and not behind and not self._copies.floors:
            slots.drop_slot(self._context.source, self._slot)
            self._has_slot = False

    @property
    def keeps_slot(self) -> bool:
        return self._has_slot

    def stop(self) -> None:
        follower, self.follower, self.pauses_main_stream = self.follower, None, False
        self._has_given_way = False
        if follower:
            follower.close()
            self._context.store.end_catch_up()

    def stop_if_it_has(self, oids: Collection[int]) -> None:
        if any(row.source_oid in oids for row in self._tables):
            self.stop()

    def _gather(self, tables: list[StoredTable], more_to_come: bool) -> list[StoredTable]:
        self._gathering_since = (self._gathering_since or time.monotonic()) if tables else None
        if self._gathering_since and more_to_come and time.monotonic() - self._gathering_since < _GATHER_S:
            return []
        return tables

    def _begin(self, tables: list[StoredTable], unsettled: list[StoredTable]) -> None:
        context, main_stream, store = self._context, self._main_stream, self._context.store
        oldest = min(row.start_lsn or 0 for row in tables)
        if not main_stream.two_phase and oldest >= main_stream.position:
            if main_stream.follower:  # if it gets past them meanwhile, they catch up after all
                main_stream.end_at(oldest)
            else:
                self._hand_over(tables, main_stream.position)
            return
        oids = [row.source_oid for row in tables]
        store.update_tables(oids, state=TableState.WAITING)
        store.start_progress(self._slot, oldest, context.owner)
        way_out = f"To empty and copy again, run: {resync_command([row.label for row in tables])}"
        plan = context.stream_plan(self._slot, oldest, tables, without=self._restarts.without, way_out=way_out)
        self.follower = Follower(context, plan, f"walbeam {context.stored.name}: catch-up")
        store.update_tables(oids, state=TableState.CATCHING_UP)
        self._tables, self._laps, self._awaits_halt, self._gathering_since = tables, 0, False, None
        self._start_lap(self.follower, unsettled)
        self.follower.start()

    def _start_lap(self, follower: Follower, unsettled: list[StoredTable], final: bool = False) -> None:
        self._goal, self._lap_started = self._main_stream.position, time.monotonic()
        self._laps += 1
        ours = {row.source_oid for row in self._tables}
        others = [row.start_lsn or 0 for row in unsettled if row.state in BEHIND and row.source_oid not in ours]
        # Those need the slot later. A stream that confirms nothing is never made a synchronous standby.
        is_candidate = slots.names_synchronous_standby(self._context.source, follower.stream.application_name)
        follower.stream.confirm_limit = 0 if is_candidate else min([self._goal, *others, *self._copies.floors])
        follower.stream.halt_at(Halt(self._goal, final))

    def _attend_catch_up(self, follower: Follower, unsettled: list[StoredTable]) -> None:
        if follower.ended:
            is_level = self.pauses_main_stream
            self.stop()
            if follower.error:
                self._recover(follower.error, follower.stream.position)
            elif is_level:
                self._hand_over(self._tables, self._goal)
            return
        follower.watch()
        if self.pauses_main_stream and follower.waits:  # someone's lock must not hold up the ready tables too
            self.pauses_main_stream, self._has_given_way = False, True
        if self._has_given_way:  # it ends at its goal, and a new catch-up goes on from there
            return
        # A main stream that has halted as asked must be paused in this tick, or it is started again.
        has_halted = self._awaits_halt and self._main_stream.follower is None
        if self.pauses_main_stream or (follower.stream.position < self._goal and not has_halted):
            return
        self._awaits_halt &= not has_halted
        close = has_halted or time.monotonic() - self._lap_started < _CLOSE_S or self._laps >= _MOST_LAPS
        self.pauses_main_stream = close and self._stop_main_stream()
        self._start_lap(follower, unsettled, final=self.pauses_main_stream)

    def _stop_main_stream(self) -> bool:
        main_stream = self._main_stream
        if main_stream.two_phase and main_stream.position < max(row.start_lsn or 0 for row in self._tables):
            return False
        if main_stream.follower and not self._awaits_halt:
            # Not sooner, or tables that join often could keep a large transaction from ever arriving.
            main_stream.end_at(slots.current_lsn(self._context.source), when_clear=main_stream.two_phase)
            self._awaits_halt = True
        return not (main_stream.follower or self._context.store.prepared_xids())

    def _hand_over(self, tables: list[StoredTable], position: int) -> None:
        store, self._gathering_since = self._context.store, None
        level = [row.source_oid for row in tables if (row.start_lsn or 0) <= position]
        ahead = [row.source_oid for row in tables if (row.start_lsn or 0) > position]
        store.update_tables(level, state=TableState.SYNCED, start_lsn=position, error=None, error_status=None)
        store.update_tables(ahead, state=TableState.SYNCED, error=None, error_status=None)
        self._context.wake.set()

    def _recover(self, error: BaseException, position: int) -> None:
        if isinstance(error, RestartNeeded):
            failure = self._restarts.note(error, position)
            if failure is None:
                return
            error = failure
        error = with_advice(self._context, error)
        oids = [row.source_oid for row in self._tables]
        self._context.store.update_tables(oids, error=describe(error))
        if isinstance(error, RefusedError):
            self._context.store.count(error.conflict or "sync_error")
        if not self._context.may_retry(error):
            raise error
        self._copies.retries.note_failure(error, *oids)
