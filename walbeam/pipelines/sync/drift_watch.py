"""Keeps the stored definitions of the tables up to date, and logs each change that sends no rows."""

from __future__ import annotations

import logging
import time

from walbeam.io.source.table_definitions import catalog_stamp
from walbeam.io.state.store import StoredTable, TableState
from walbeam.io.state.table_definitions import definitions_stamp, save_definitions
from walbeam.io.verify.drift import find_drift, start_afresh
from walbeam.pipelines.context import Context

log = logging.getLogger(__name__)
_INTERVAL_S = 1.0
_REST_FACTOR = 20  # a large catalog is read less often
_LONGEST_REST_S = 10.0


class DriftWatch:
    """Belongs to the supervising thread."""

    def __init__(self, context: Context) -> None:
        # For `status`, which finds the other changes in the stored definitions.
        self.to_follow: dict[str, str] = context.stored.activity.get("to_follow", {})
        self._context = context
        self._drifted: dict[str, str] = {}
        self._stamp: object = None
        self._look_at = self._recheck_at = 0.0

    def note_copies(self, tables: list[StoredTable]) -> None:
        """Call it before these tables' copies start. One that goes on from an earlier attempt keeps its definition."""
        if self._context.options.follow_ddl:
            return
        if fresh := {row.source_oid for row in tables if row.state == TableState.INIT}:
            start_afresh(self._context.source, self._context.store, fresh)

    def attend(self) -> None:
        source, store, started = self._context.source, self._context.store, time.monotonic()
        if started < self._look_at or self._context.options.follow_ddl:
            return
        stamp = (catalog_stamp(source), definitions_stamp(store))
        rest = _REST_FACTOR * (time.monotonic() - started)
        # What is mended on the target changes neither stamp.
        if stamp != self._stamp or (self._drifted and started > self._recheck_at):
            self._stamp = stamp
            self._compare()
            self._recheck_at = time.monotonic() + min(_REST_FACTOR * (time.monotonic() - started), _LONGEST_REST_S)
        self._look_at = time.monotonic() + max(_INTERVAL_S, min(rest, _LONGEST_REST_S), time.monotonic() - started)

    def _compare(self) -> None:
        drift = find_drift(self._context.source, self._context.store)
        save_definitions(self._context.store, drift.updates)
        drifted = drift.by_table()
        for label, text in drifted.items():
            if text != self._drifted.get(label):
                log.warning("%s may differ on the target. %s", label, text)
        self._drifted, self.to_follow = drifted, drift.to_follow()
